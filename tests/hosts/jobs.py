"""Running real jobs, each in a network namespace with only loopback where that is allowed."""

import contextlib
import functools
import os
import pickle
import secrets
import shlex
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]
SECONDS = 900  # Only ends a job that hangs: the longest takes four minutes on a slow machine.
_MARK = "JAXKV_TEST_MARK"
LOOPBACK = {"0100007F", "0000000000000000FFFF00000100007F"}  # As /proc/net/tcp writes it.


@functools.cache
def unshare():
    """The command that gives its arguments a network of their own, or nothing if none can."""
    for flags in ["-n"], ["-r", "-n"]:
        command = ["unshare", *flags, "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
        with contextlib.suppress(FileNotFoundError):
            if subprocess.run([*command, "true"], capture_output=True).returncode == 0:
                return command
    return []


def environment(devices=1, **more):
    """Every process that inherits it carries a mark, by which `survivors` finds it."""
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("RAY_", "JAXKV_"))}
    return inherited | {
        "PYTHONPATH": str(ROOT),
        "JAX_PLATFORMS": "cpu",
        "JAX_NUM_CPU_DEVICES": str(devices),
        "JAX_DISABLE_MOST_OPTIMIZATIONS": "1",
        _MARK: secrets.token_hex(8),
        **more,
    }


def sharing_compilations(folder):
    """Variables with which processes compile each program only once between them."""
    return {
        "JAX_COMPILATION_CACHE_DIR": str(folder / "compiled"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }


def survivors(env):
    """The command line of each, by its id."""
    found = {}
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if f"{_MARK}={env[_MARK]}".encode() in (process / "environ").read_bytes():
                found[int(process.name)] = (process / "cmdline").read_bytes()
    return found


def assert_all_end(env):
    deadline = time.monotonic() + 10
    while survivors(env) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert survivors(env) == {}


def launcher(workers, script, *arguments):
    return [sys.executable, "-m", "jaxkv.launch", "-n", *map(str, [workers, script, *arguments])]


def scheduler(variables, ranks=None):
    """Starts workers as a scheduler does: each with `variables(rank)`, and with no watcher."""

    def start(workers, *script):
        python = shlex.join(map(str, [sys.executable, *script]))
        lines = [
            f"(env TEST_RANK={rank} {shlex.join(f'{k}={v}' for k, v in variables(rank).items())} "
            f'{python}; echo "rank {rank} ended with $?") &'
            for rank in (range(workers) if ranks is None else ranks)
        ]
        return ["sh", "-c", "\n".join([*lines, "wait"])]

    return start


# Nothing is beyond the link. A `spare` address leads nowhere.
_TWO_HOSTS = """
set -e
names() {{ printf '127.0.0.1 localhost\\n%b\\n' "$1" > "$2"; mount --bind "$2" /etc/hosts; }}
if [ "$1" = second ]; then
    until ip link set far up 2> /dev/null; do sleep 0.05; done
    ip link set lo up; ip address add 192.0.2.2/24 dev far
    names "192.0.2.1 first" "$0.second"
    {second}
    until [ -e "$0.done" ]; do sleep 0.05; done  # The link ends with this host.
    exit
fi
unshare -n -m sh "$0" second &
until [ "$(readlink /proc/$!/ns/net)" != "$(readlink /proc/$$/ns/net)" ]; do sleep 0.05; done
ip link add near type veth peer name far
ip address add 192.0.2.1/24 dev near; ip link set near up
{spare}
ip link set far netns $!
until ip link show near | grep -q "state UP"; do sleep 0.05; done
names "{names}" "$0.first"
{first}
touch "$0.done"
wait
"""


def two_hosts(directory, variables, on_second, names="127.0.1.1 first", has_spare=False):
    """As `scheduler`, with some ranks on a second host. The first knows itself by `names`."""

    def start(workers, *script):
        def on(ranks):
            return shlex.join(scheduler(variables, ranks)(workers, *script))

        first = on([rank for rank in range(workers) if rank not in on_second])
        spare = "ip address add 198.51.100.1/24 dev near" if has_spare else ""
        text = _TWO_HOSTS.format(first=first, second=on(on_second), names=names, spare=spare)
        (directory / "hosts.sh").write_text(text)
        return ["unshare", "-m", "sh", directory / "hosts.sh"]

    return start


def run(command, env=None):
    """Runs a command to its end, and checks that it leaves no process behind."""
    env = env or environment()
    done = subprocess.run(
        [*unshare(), *map(str, command)], env=env, capture_output=True, text=True, timeout=SECONDS
    )
    assert_all_end(env)
    return done


class Job:
    """Scenarios of `tests/hosts/scenarios`, run one after another by the same workers."""

    def __init__(self, directory, workers, module, *names, devices=1, start=launcher):
        self.directory, self.workers = directory, workers
        script = Path(__file__).with_name("worker.py")
        self.done = run(start(workers, script, directory, module, *names), environment(devices))

    def result(self, name, rank):
        """What a scenario returned on one worker."""
        path = self.directory / f"{name}-{rank}.pickle"
        assert path.exists(), self.done.stdout + self.done.stderr
        return pickle.loads(path.read_bytes())

    def results(self, name):
        return [self.result(name, rank) for rank in range(self.workers)]
