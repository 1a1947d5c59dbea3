"""Who can reach a Ray that jaxkv starts, what it uploads, and which nodes get servers."""

import json
import os
import sys
import tempfile

import pytest

from jaxkv import KVStoreError
from jaxkv.store.servers import private_environment
from tests.hosts import jobs

in_a_namespace = pytest.mark.skipif(not jobs.unshare(), reason="Ray may seek an outside address")

# A default route gives Ray an outside address to find. Nothing is at its other end.
WITH_A_ROUTE = """
set -e
ip link add near type veth peer name far
ip address add 192.0.2.1/24 dev near; ip link set near up; ip link set far up
ip route add default via 192.0.2.2
cd "$0"; exec "$@"
"""

IMPORTS_RAY_FIRST = """
import json, os, signal, subprocess, sys
from pathlib import Path
import ray
import jaxkv
from tests.hosts import jobs
from tests.hosts.scenarios.sync import sockets

found = {}
signal.signal(signal.SIGTERM, lambda *_: found.update(handled=True))
kv = jaxkv.create("dist_async").init("w", 3.0)
context = ray.get_runtime_context()
found |= {"uploaded": context.runtime_env.get("working_dir"), "sockets": list(sockets(0, None))}

# As a scheduler does, to every process of the job but the shells above this one.
commands = jobs.survivors(os.environ)
for number, command in commands.items():
    if number == os.getpid() or b"ray" in command:
        os.kill(number, signal.SIGTERM)

ask = f"import ray; ray._raylet.GcsClient(address={context.gcs_address!r}).get_all_node_info()"
token = os.environ["RAY_AUTH_TOKEN"]
for name, own in {"right": token, "wrong": "0" * 64}.items():
    env = os.environ | {"RAY_AUTH_TOKEN": own}
    found[name] = subprocess.call([sys.executable, "-c", ask], env=env)
files = [x for x in Path(os.environ["HOME"]).rglob("*") if x.is_file()]
texts = [*commands.values(), *map(Path.read_bytes, files)]
found |= {"files": len(files), "copies": sum(token.encode() in text for text in texts)}
print("found", json.dumps(found | {"pulled": float(kv.pull("w"))}))
"""


@pytest.fixture(scope="module")
def lone_script(tmp_path_factory):
    """What it finds of a Ray that it had imported, with authentication off, before jaxkv."""
    directory = tmp_path_factory.mktemp("lone")
    (directory / "train.py").write_text(IMPORTS_RAY_FIRST)
    # Ray knows `uv run` by the command line of a parent process.
    (directory / "run").write_text(f"{sys.executable} train.py; exit $?")
    command = ["bash", "-c", "exec -a uv sh run train.py"]
    with tempfile.TemporaryDirectory(dir="/tmp") as home:  # Short enough for Ray's sockets.
        own = {"HOME": home, "RAY_TMPDIR": home, "RAY_AUTH_MODE": "disabled"}
        env = jobs.environment(RAY_ADDRESS="local", **own)
        done = jobs.run(["sh", "-c", WITH_A_ROUTE, directory, *command], env)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.partition("found ")[2].splitlines()[0])


@pytest.mark.slow
@in_a_namespace
class TestLoneScript:
    def test_ray_stays_on_loopback_and_uploads_nothing(self, lone_script):
        assert lone_script["uploaded"] is None
        assert set() < set(lone_script["sockets"]) <= jobs.LOOPBACK

    def test_ray_needs_a_token_that_is_in_no_file_or_command_line(self, lone_script):
        assert (lone_script["right"], lone_script["wrong"]) == (0, 1)
        assert lone_script["files"] > lone_script["copies"] == 0

    def test_the_servers_outlast_a_sigterm_to_all_processes(self, lone_script):
        assert (lone_script["handled"], lone_script["pulled"]) == (True, 3)


@pytest.mark.parametrize("source", ["none", "variable", "path", "home", "home, readable by all"])
def test_a_token_of_the_users_own_is_kept_and_else_one_is_drawn(monkeypatch, tmp_path, source):
    file = tmp_path / (".ray/auth_token" if source.startswith("home") else "token")
    file.parent.mkdir(exist_ok=True)
    file.write_text("own")
    file.chmod(0o600 if source == "home" else 0o644)
    given = {"variable": {"RAY_AUTH_TOKEN": "own"}, "path": {"RAY_AUTH_TOKEN_PATH": str(file)}}
    own = {"HOME": str(tmp_path), "RAY_AUTH_MODE": "disabled"} | given.get(source, {})
    monkeypatch.setattr(os, "environ", own)

    first, second = private_environment(), private_environment()

    assert first["RAY_AUTH_MODE"] == "token"
    if source in ("variable", "path", "home"):
        assert "RAY_AUTH_TOKEN" not in first
    else:
        assert first["RAY_AUTH_TOKEN"] != second["RAY_AUTH_TOKEN"]


def test_a_path_without_a_token_is_refused(monkeypatch, tmp_path):
    monkeypatch.setattr(os, "environ", {"RAY_AUTH_TOKEN_PATH": str(tmp_path / "absent")})
    with pytest.raises(KVStoreError, match="absent, from which no token can be read"):
        private_environment()


ON_THREE_NODES = """
import os, time
import numpy as np
import jaxkv
from jaxkv.store.servers._cluster import LOOPBACK_ENVIRONMENT

os.environ.update(LOOPBACK_ENVIRONMENT)
import ray
from ray.cluster_utils import Cluster

sizes = {"object_store_memory": 80 * 2**20, "memory": 2**30, "include_dashboard": False}
cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 0, **sizes})
nodes = [cluster.add_node(num_cpus=1, **sizes).node_id for _ in range(2)]
ray.init(cluster.address)
kv = jaxkv.create("dist_async", num_servers=2).init("w", np.zeros((2**18, 16), "f"))

def reserved():
    groups = [x for x in ray.util.placement_group_table().values() if x["state"] == "CREATED"]
    found = {x["bundles_to_node_id"][0]: x["bundles"][0]["memory"] // 2**20 for x in groups}
    return [found.get(node) for node in nodes]

deadline = time.monotonic() + 30
while reserved() != [264, 264] and time.monotonic() < deadline:
    time.sleep(0.1)
print(reserved())
ray.shutdown()
cluster.shutdown()
"""


@pytest.mark.slow
@in_a_namespace
def test_servers_take_a_working_node_each_and_reserve_their_memory():
    done = jobs.run([sys.executable, "-c", ON_THREE_NODES])

    assert done.stdout.endswith(f"{[256.0 + 8] * 2}\n"), done.stdout + done.stderr
