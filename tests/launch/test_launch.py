"""The launcher relays its workers' output, and leaves nothing behind."""

import signal
import subprocess

import pytest

from tests.hosts import jobs

LINGERING = """
import os, signal, subprocess, sys, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
if sys.argv[1] != "alone":
    subprocess.Popen(["sleep", "1000"], start_new_session=True)
print("ready", sys.argv[1:], end="\\n" if sys.argv[1] != "fail" else "")
if sys.argv[1] == "fail" and os.environ["JAXKV_RANK"] == "1":
    raise ValueError("no such file")
time.sleep(1000)
"""


@pytest.fixture
def script(tmp_path):
    (tmp_path / "script.py").write_text(LINGERING)
    return tmp_path / "script.py"


@pytest.mark.slow
def test_a_failure_is_named_and_stops_all(script):
    done = jobs.run(jobs.launcher(2, script, "fail", "-n", "--flag"))
    assert done.returncode == 1
    lines = [f"[rank {rank}] ready ['fail', '-n', '--flag']" for rank in (0, 1)]
    assert sorted(done.stdout.splitlines()) == lines
    assert "[rank 1] Traceback" in done.stderr
    assert done.stderr.endswith("rank 1 exited with status 1: ValueError: no such file\n")


@pytest.mark.parametrize(("number", "mode"), [(signal.SIGINT, "wait"), (signal.SIGKILL, "alone")])
def test_a_signal_to_the_launcher_stops_all(script, number, mode):
    env, command = jobs.environment(), [*jobs.unshare(), *jobs.launcher(2, script, mode)]
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)  # A child inherits "ignore".
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as launcher:
        signal.signal(signal.SIGINT, usual)
        assert all("ready" in launcher.stdout.readline() for _ in range(2))
        launcher.send_signal(number)
        assert launcher.wait(jobs.SECONDS) == (130 if number == signal.SIGINT else -number)
    jobs.assert_all_end(env)


SAVING = """
import os, signal, sys, time
def save(*_):
    time.sleep(4 if os.environ["JAXKV_RANK"] == "0" else 1000)
    sys.exit(print("saved"))
signal.signal(signal.SIGUSR1, lambda *_: os.write(1, b"warned\\n"))
signal.signal(signal.SIGTERM, save)
print("GPUs", os.environ["CUDA_VISIBLE_DEVICES"])
time.sleep(1000)
"""


@pytest.mark.slow
def test_signals_reach_the_workers_and_they_have_the_grace_period_to_save(tmp_path):
    (tmp_path / "script.py").write_text(SAVING)
    env = jobs.environment(CUDA_VISIBLE_DEVICES="4,5,6,7,8", JAX_LOCAL_DEVICE_IDS="0,1,3,4")
    command = [*jobs.unshare(), *jobs.launcher(2, "--grace-period=6", tmp_path / "script.py")]
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as launcher:

        def lines():
            return sorted(launcher.stdout.readline().strip() for _ in range(2))

        assert lines() == ["[rank 0] GPUs 4,5", "[rank 1] GPUs 7,8"]
        launcher.send_signal(signal.SIGUSR1)
        assert lines() == ["[rank 0] warned", "[rank 1] warned"]
        launcher.send_signal(signal.SIGTERM)
        assert launcher.stdout.read() == "[rank 0] saved\n"
    assert launcher.returncode == 128 + signal.SIGTERM
    assert jobs.survivors(env) == {}


def test_a_missing_script_is_refused(tmp_path):
    done = jobs.run(jobs.launcher(2, tmp_path / "absent.py"))
    assert done.returncode == 2
    assert "there is no script at" in done.stderr
