"""A job that is started again under its name gets new servers, and ends those of the killed run."""

import json
import sys
from types import SimpleNamespace

import pytest

from jaxkv import KVStoreError
from jaxkv.store.servers import _registry
from jaxkv.store.servers._registry import JoinAnswer, Registry
from tests.hosts import jobs

WORKER = """
import os, sys
import numpy as np
import jaxkv
from jaxkv.store.servers import _heartbeat

_heartbeat.SECONDS_TO_START = 0
kv = jaxkv.create("dist_async", num_servers=2, timeout=int(sys.argv[1]))
kv = kv.set_updater(lambda key, new, old: new + old).init("w", np.zeros(2, "f"))
print(kv.push("w", np.ones(2, "f")).barrier().pull("w").tolist(), flush=True)
kv.barrier()
if sys.argv[2] == "killed":
    os.kill(os.getpid(), 9)
"""

THREE_RUNS = """
import json, os, subprocess, sys
from jaxkv.store.servers import start_on_loopback

os.environ |= {"RAY_ADDRESS": start_on_loopback(), "SLURM_STEP_NUM_TASKS": "2"}
os.environ |= {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0"}
import ray

# In the second, only the count can tell in time that the first is over. The third has no new one.
for count, *arguments in ("", "2000", "killed"), ("1", "2000", "killed"), ("1", "20", "ends"):
    command = [sys.executable, "-c", sys.argv[1], *arguments]
    own = [os.environ | {"SLURM_RESTART_COUNT": count, "SLURM_PROCID": rank} for rank in "01"]
    workers = [subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) for env in own]
    said = [worker.communicate()[0].count("[2.0, 2.0]") for worker in workers]
    print("run", json.dumps([said, len(ray.util.list_named_actors(all_namespaces=True))]))
"""


@pytest.mark.slow
@pytest.mark.skipif(not jobs.unshare(), reason="Ray may look for an outside address")
def test_a_restarted_job_replaces_its_servers():
    done = jobs.run([sys.executable, "-c", THREE_RUNS, WORKER])

    runs = [json.loads(line[4:]) for line in done.stdout.splitlines() if line.startswith("run ")]
    assert runs == [[[1, 1], 2], [[1, 1], 2], [[1, 1], 0]], done.stderr


@pytest.fixture
def entry(monkeypatch):
    """Asks to join, at a given time, a job whose rank 0 came at time 0."""
    registry = Registry()

    def ask(now, rank, beats=False):
        monkeypatch.setattr(_registry, "time", SimpleNamespace(monotonic=lambda: now))
        if beats:
            registry.beat(0)
        return registry.join(rank, "newcomer" if now else "first", 0, 100)[0]

    assert ask(0, 0) is JoinAnswer.JOINED
    return ask


def test_a_worker_joins_others_once_they_have_been_heard_from(entry):
    assert entry(1, 1) is JoinAnswer.UNDECIDED
    assert entry(2, 1, beats=True) is JoinAnswer.JOINED


@pytest.mark.parametrize("rank", [0, 1])
def test_a_run_that_stays_silent_is_over(entry, rank):
    assert [entry(now, rank) for now in (1, 99, 101)] == [JoinAnswer.UNDECIDED] * 2 + [
        JoinAnswer.RUN_IS_OVER
    ]


def test_a_run_that_lives_is_kept_though_its_server_was_busy(entry):
    assert entry(500, 0) is JoinAnswer.UNDECIDED
    with pytest.raises(KVStoreError, match="is running, and already has a rank 0"):
        entry(501, 0, beats=True)
