"""Short forms of the examples on real data, in this process, where warnings are errors."""

import contextlib
import re
import runpy
import sys
from pathlib import Path

import pytest

from jaxkv.kernels import emulating_cuda

EXAMPLES = Path(__file__).resolve().parent.parent / "examples"


@pytest.fixture
def run(monkeypatch, capsys, full_optimisation):  # Here running takes longer than compiling.
    def run_example(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr()

    return run_example


@pytest.mark.slow
def test_flights_comes_close_to_scikit_learn_with_many_zeros(run):
    out, err = run("flights.py", "--days=31", "--epochs=2")

    lines = re.findall(r"(.+): held-out AUC (\S+), (\S+)% of the weights", out)
    auc = {name: float(score) for name, score, _ in lines}
    assert list(auc) == ["FTRL", "scikit-learn", "Wide and deep"]
    assert all(0.7 < score < 0.8 for score in auc.values())  # More would be a leak of the labels.
    assert min(auc["FTRL"], auc["Wide and deep"]) > auc["scikit-learn"] - 0.02
    assert all(30 < float(zeros) < 95 for *_, zeros in lines)
    assert "100%" in err


@pytest.mark.slow
def test_the_click_model_learns_alike_through_the_cpus_kernels_and_cudas(run):
    scores = []
    for name, context in [("CPU", contextlib.nullcontext()), ("emulated CUDA", emulating_cuda())]:
        with context:
            out, _ = run("dlrm.py", "--epochs=1")

        auc, baseline = map(float, re.search(r"AUC (\S+), against (\S+)", out).groups())
        assert baseline + 0.02 < auc < 0.85  # More would be a leak of the labels.
        assert out.count(f"native kernel ({name})") == 3 and "XLA" not in out
        assert re.search(r"[\d,]+ examples a second", out)
        scores.append(auc)
    assert scores[0] == pytest.approx(scores[1], abs=2e-3)


@pytest.mark.slow
def test_word2vec_beats_counts_and_lists_neighbours(run):
    out, err = run("word2vec.py", "--speeches=50", "--rounds=5", "--words", "treasury")

    scores = {name: float(score) for name, score in re.findall(r"  (\w+): (\S+)%", out)}
    assert scores["word2vec"] > scores["counts"] > 50
    assert "receipts" in re.search(r"  treasury: (.*)", out)[1].split(", ")
    assert "100%" in err


@pytest.mark.slow
def test_two_towers_recall_more_than_popularity(run):
    out, _ = run("retrieval.py", "--epochs=2")

    popularity, towers = map(float, re.findall(r"Recall@20 (\S+)", out))
    assert 0.03 < 1.5 * popularity < towers < 0.3


@pytest.mark.slow
def test_a_vocabulary_beats_hashing_on_a_stream(run):
    out, _ = run("raw_ids.py", "--days=40", "--rows=2000")

    hashed, raw = map(float, re.findall(r"held-out AUC (\S+)", out))
    assert 0.65 < hashed < raw < 0.85 and " and 0 evicted" not in out


@pytest.mark.slow
def test_a_job_is_killed_resumed_stopped_early_and_served(run):
    out, _ = run("train_and_serve.py", "--ratings=20000")

    before, after = map(float, re.findall(r"test RMSE (\S+)", out))
    assert 0.8 < before < 1 and after == pytest.approx(before, abs=2e-3)
    assert re.search(r"(?s)killed by SIGTERM.*Went on from step [1-9].*stopped early", out)


@pytest.mark.slow
def test_a_server_that_takes_each_days_delta_beats_the_first_days_model(run):
    out, _ = run("daily.py", "--days=3")

    days = re.findall(r"shipped (\d+) kB for a model of (\d+) kB.* is (\S+), and (\S+) ", out)
    (_, _, served, stale), _, last = ([*map(float, day)] for day in days)
    assert served == stale > 0.01
    assert last[0] < last[1] and last[2] > 1.2 * last[3]


@pytest.mark.parametrize(
    "name, arguments, cause",
    [
        ("flights.py", ["--days=0"], "--days"),
        ("word2vec.py", ["--rounds=0"], "--rounds"),
        ("word2vec.py", ["--speeches=10", "--words", "Zebra"], "Zebra"),
    ],
)
@pytest.mark.slow
def test_a_bad_option_is_refused_before_training(run, capsys, name, arguments, cause):
    with pytest.raises(SystemExit, match="2"):
        run(name, *arguments)

    assert cause in capsys.readouterr().err.splitlines()[-1]
