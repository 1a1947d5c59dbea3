"""Where a Ray that jaxkv starts listens, what it uploads, and which nodes get servers."""

import sys

import pytest

from tests.hosts import jobs

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not jobs.unshare(), reason="Ray may look for an outside address"),
]

# A default route gives Ray an outside address to find. Nothing is at its other end.
WITH_A_ROUTE = """
set -e
ip link add near type veth peer name far
ip address add 192.0.2.1/24 dev near; ip link set near up; ip link set far up
ip route add default via 192.0.2.2
cd "$0"; exec "$@"
"""

IMPORTS_RAY_FIRST = """
import signal
import ray
import jaxkv
from tests.hosts.scenarios.sync import sockets

signal.signal(signal.SIGTERM, lambda *_: print("handled"))
print(jaxkv.create("dist_async").init("w", 3.0).pull("w"))
signal.raise_signal(signal.SIGTERM)
print(ray.get_runtime_context().runtime_env.get("working_dir"))
print(*sockets(0, None))
"""


def test_a_ray_that_was_imported_first_stays_on_loopback_and_uploads_nothing(tmp_path):
    (tmp_path / "train.py").write_text(IMPORTS_RAY_FIRST)
    # Ray knows `uv run` by the command line of a parent process.
    (tmp_path / "run").write_text(f"{sys.executable} train.py; exit $?")
    command = ["bash", "-c", "exec -a uv sh run train.py"]
    done = jobs.run(["sh", "-c", WITH_A_ROUTE, tmp_path, *command])

    assert done.returncode == 0, done.stderr
    *said, addresses = done.stdout.splitlines()
    assert said == ["3.0", "handled", "None"]
    assert set() < set(addresses.split()) <= jobs.LOOPBACK


ON_THREE_NODES = """
import os, time
import numpy as np
import jaxkv
from jaxkv.servers import LOOPBACK_ENVIRONMENT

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


def test_servers_take_a_working_node_each_and_reserve_their_memory():
    done = jobs.run([sys.executable, "-c", ON_THREE_NODES])

    assert done.stdout.endswith(f"{[256.0 + 8] * 2}\n"), done.stdout + done.stderr
