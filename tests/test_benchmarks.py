import collections
import os
import subprocess
import sys

import numpy as np
import pytest

from benchmarks import report
from benchmarks.__main__ import BENCHMARKS
from benchmarks.contenders.agreement import DisagreementError, check_agreement
from benchmarks.rounds import Rounds, Samples
from benchmarks.workers import ALLOCATOR, ROOT, Worker, WorkerError
from benchmarks.workloads import BATCHES, WORKLOADS, drawn_workloads

PROBLEM = WORKLOADS["c"].tiny().draw()


class NumpySgd:
    """A contender, with switches for the faults that the agreement check must catch."""

    def __init__(self, rate=1e-3, sums_repeats=True, decay=0.0):
        self.rate, self.sums_repeats, self.decay = rate, sums_repeats, decay
        self.problem = PROBLEM.concatenated()
        (self.table,) = self.problem.initial_tables()
        self.batches = iter(self.problem.ids[:, 0])

    def run(self, steps):
        for _ in range(steps):
            ids = next(self.batches)
            change = -self.rate * (self.table[ids] - self.problem.targets[0])
            if self.sums_repeats:
                np.add.at(self.table, ids, change)
            else:
                self.table[ids] += change
            self.table *= 1 - self.decay

    def read(self, rows):
        return self.table[rows].tolist()


def test_equal_contenders_agree():
    entries = {"first": NumpySgd(), "second": NumpySgd()}
    check_agreement(entries, PROBLEM)
    np.testing.assert_array_equal(entries["first"].table, entries["second"].table)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"rate": 1.01e-3}, "faulty's weights differ from sound's"),
        ({"sums_repeats": False}, "faulty's weights differ from sound's"),
        ({"decay": 1e-6}, "faulty changed rows that no batch looked up"),
        ({"rate": np.nan}, "faulty has weights that are not finite"),
    ],
)
def test_a_faulty_contender_is_caught(fault, message):
    with pytest.raises(DisagreementError, match=message):
        check_agreement({"sound": NumpySgd(), "faulty": NumpySgd(**fault)}, PROBLEM)


def test_contenders_cannot_agree_by_doing_nothing():
    with pytest.raises(DisagreementError, match="did not move"):
        check_agreement({"first": NumpySgd(rate=0), "second": NumpySgd(rate=0)}, PROBLEM)


def test_concatenated_tables_serve_the_same_rows():
    whole = PROBLEM.concatenated()
    separate = [t[ids] for t, ids in zip(PROBLEM.initial_tables(), PROBLEM.ids[5], strict=True)]
    together = whole.initial_tables()[0][whole.ids[5, 0]]
    np.testing.assert_array_equal(together, np.concatenate(separate))


def test_batches_differ():
    assert len(np.unique(PROBLEM.ids, axis=0)) == BATCHES


def test_drawn_shapes_follow_the_seed_and_cover_their_ranges():
    drawn = list(drawn_workloads(3, 400).values())
    widths, ids = [x.width for x in drawn], [x.ids_per_table for x in drawn]

    assert drawn[:5] == list(drawn_workloads(3, 5).values()) != list(drawn_workloads(4, 5).values())
    assert 8 <= min(widths) < 10 and 240 < max(widths) <= 256 and {w % 2 for w in widths} == {0, 1}
    assert 128 <= min(ids) < 150 and 60_000 < max(ids) < 65_600
    assert min(len(x.rows) for x in drawn) == 1 and 50 < max(len(x.rows) for x in drawn) <= 60
    assert len({(x.zipf, x.bag_size > 1) for x in drawn}) == 4
    assert all(x.ids_per_table % x.bag_size == 0 for x in drawn)


def test_rounds_alternate_and_report_seconds_per_step():
    turns = []

    def timer(name, seconds_per_step):
        return lambda steps: turns.append((name, steps)) or steps * seconds_per_step

    seconds = Rounds(3, 8.0).run({"quick": timer("quick", 0.5), "slow": timer("slow", 32.0)})

    quick, slow = ("quick", 16), ("slow", 1)
    assert turns[-6:] == [quick, slow, slow, quick, quick, slow]
    assert seconds == {"quick": Samples((0.5,) * 3), "slow": Samples((32.0,) * 3)}


def test_ratios_pair_rounds_and_are_judged_by_their_median():
    speedup = Samples((1.0, 20.0, 9.0)) / Samples((1.0, 10.0, 3.0))
    assert report.ratio(speedup) == "2.00 (1.50 to 2.50)"
    assert report.ratio(speedup, at_least=2).endswith("≥ 2: met")
    assert report.ratio(speedup, at_least=2.1).endswith("missed**")
    assert report.ratio(speedup, at_most=1.9).endswith("missed**")


SERVED = """
import os

class Served:
    def variable(self, name):
        os.write(1, b"noise from a library\\n")
        return os.environ[name]

    def die(self):
        os._exit(3)
"""


@pytest.fixture
def worker(tmp_path):
    (tmp_path / "served.py").write_text(SERVED)
    with Worker("served:Served", env={"PYTHONPATH": str(tmp_path)}) as started:
        yield started


def test_worker_gets_the_allocator_and_may_print(worker):
    assert worker.call("variable", name="GLIBC_TUNABLES") == ALLOCATOR


def test_worker_reports_an_exception_and_carries_on(worker, tmp_path):
    with pytest.raises(WorkerError, match="KeyError: 'not a variable'"):
        worker.call("variable", name="not a variable")
    assert worker.call("variable", name="PYTHONPATH") == str(tmp_path)


def test_worker_that_died_is_reported_on_every_call(worker):
    for _ in range(2):
        with pytest.raises(WorkerError, match="exited with status 3"):
            worker.call("die")


def run_benchmarks(arguments):
    return subprocess.run(
        [sys.executable, "-m", "benchmarks", *arguments.split()],
        cwd=ROOT,
        env={**os.environ, "PYTHONUTF8": "1", "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"},
        capture_output=True,
        encoding="utf-8",
        timeout=900,
    )


@pytest.mark.slow
def test_tiny_run_reports_every_section():
    result = run_benchmarks(
        "step --tiny --contenders jaxkv optax floor --workloads b d --rules adam "
        "--dense-rules lamb --draws 2 --feature-draws 0 --features clip evicting"
    )

    assert result.returncode == 0, result.stderr
    sections = collections.defaultdict(str)
    for title, text in (part.split("\n", 1) for part in result.stdout.split("## ")[1:]):
        sections[title] += text
    assert "| b | Adam | " in sections["Time of a step"]
    assert "| 0.1 | Adam | " in sections["Time of a step"]
    assert "| b | Adam | " in sections["Times faster than each library"]
    assert sections["Compile time and scratch memory"].count(" MB") == 6
    assert "| d | Adam | " in sections["Beside the fastest peer and the floor"]
    assert "target ≤ 1.3" in sections["Ten times the rows"]
    assert "| 37 | " in sections["Widths"]
    assert "target ≤ 30" in sections["Compiling many tables"]
    assert "| bfloat16 | " in sections["Half precision"]
    assert "| lamb | " in sections["Dense gradients"]
    assert "stacked tables" in sections["Rewritten lookups"]
    assert "| Text | polars | " in sections["Containers"]
    assert " kB |" in sections["Offloading"]
    assert sections["Features"].count("target ≤") == 2


@pytest.mark.slow
def test_a_tiny_run_of_the_gpu_benchmark_reports_every_section():
    result = run_benchmarks("gpu --tiny --models dlrm --drawn 1 --rules adam --peers xla")
    titles = "Steps", "fit", "The tables' own", "Raw ids"

    assert result.returncode == 0, result.stderr
    assert all(f"## {title}" in result.stdout for title in titles)
    assert "| dlrm | " in result.stdout and "| 0.0 | " in result.stdout


@pytest.mark.exhaustive
def test_a_tiny_run_of_checkpoints_reports_every_section():
    result = run_benchmarks("checkpoints --rows=20000 --rounds=2")

    assert result.returncode == 0, result.stderr
    assert result.stdout.count("target ≤") == 2 + 4 + 5 + 2 + 6


@pytest.mark.exhaustive
def test_a_tiny_run_of_serving_reports_every_section():
    result = run_benchmarks("serving --rows=5000 --rounds=2")

    assert result.returncode == 0, result.stderr
    assert result.stdout.count("target ≤") == 4 * (3 + 3 + 2)


@pytest.mark.slow
def test_a_tiny_run_of_keras_reports_every_section():
    result = run_benchmarks("keras --tiny")

    assert result.returncode == 0, result.stderr
    assert result.stdout.count("target") == 2 and "| `use_ema` | " in result.stdout


@pytest.mark.exhaustive
def test_a_tiny_run_of_the_adagrad_starts_reports_every_example():
    result = run_benchmarks("adagrad-start --tiny --seeds=2")

    assert result.returncode == 0, result.stderr
    assert result.stdout.count("±") == 5 * 3 and "nan" not in result.stdout


@pytest.mark.slow
def test_the_search_for_a_rate_passes_its_first_grid_and_runs_that_diverge():
    from benchmarks.adagrad_start import best_power  # It imports the examples' packages.

    for best in -8, 0, 14:
        assert best_power(lambda x, best=best: np.nan if x > best + 1 else -abs(x - best)) == best
    with pytest.raises(ValueError, match="still improves"):
        best_power(float)


@pytest.mark.slow
@pytest.mark.parametrize("name", BENCHMARKS)
def test_every_benchmark_lists_its_options(name):
    result = run_benchmarks(f"{name} --help")

    assert result.returncode == 0, result.stderr
    assert "options:" in result.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("store --rounds 1", "at least 2"),
        ("store --turn-seconds 0", "must be positive"),
        ("store --mxnet-python no/such/python", "neither a program"),
        ("store --draws 2", "unrecognized arguments"),
        ("nothing", "invalid choice"),
    ],
)
def test_bad_options_are_refused(arguments, message):
    result = run_benchmarks(arguments)

    assert result.returncode == 2
    assert message in result.stderr
