"""A training step in jaxkv beside the same step in other libraries."""

import contextlib
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from benchmarks import report
from benchmarks.contenders.agreement import check_agreement
from benchmarks.contenders.lineup import LIBRARIES, RULES, Lineup
from benchmarks.rounds import Rounds, Samples
from benchmarks.workloads import Problem, Workload

PEERS = ("torch", "fbgemm", "mxnet")
TARGET = 3  # Times faster than the fastest peer.
FLOOR_TARGET, FLOOR_IDS = 1.5, 4096  # With fewer ids, a step's time is mostly that of calling it.


@dataclass(frozen=True)
class Result:
    """How a library did with its fastest setting."""

    seconds: Samples
    setting: str
    facts: Mapping[str, float]


Results = Mapping[tuple[str, str], Mapping[str, Result]]
"""By workload and rule, then by library."""


def run(
    lineup: Lineup,
    rounds: Rounds,
    workloads: Mapping[str, Workload],
    rules: Mapping[str, Sequence[str]],
    names: Sequence[str],
) -> Results:
    """Checks and times the named libraries on each workload's rules, and prints the tables."""
    results = {}
    for key, workload in workloads.items():
        problem = workload.draw()
        for rule in rules[key]:
            report.progress(f"workload {key}, {rule}")
            able = [name for name in names if rule in LIBRARIES[name].rules]
            able = [name for name in able if LIBRARIES[name].pools or problem.bag_size == 1]
            results[key, rule] = _race(lineup, rounds, problem, rule, able)
    report.print_table(
        "Workloads",
        "float32 tables. A step is lookup, gradient and update. Before any timing, every library "
        "moved the same sampled rows to the same weights.",
        ["Workload", "Tables and ids"],
        [[key, str(workload)] for key, workload in workloads.items()],
    )
    _print_times(results, names)
    _print_speedups(results, names)
    _print_targets(results, workloads)
    _print_compilation(results, names)
    _print_settings(results, names)
    return results


def _race(
    lineup: Lineup, rounds: Rounds, problem: Problem, rule: str, names: Sequence[str]
) -> dict[str, Result]:
    with contextlib.ExitStack() as stack:
        entries = {
            (name, setting.label): stack.enter_context(lineup.loaded(name, setting, problem, rule))
            for name in names
            for setting in LIBRARIES[name].settings_for(problem)
        }
        check_agreement(
            {f"{name} ({label})": x for (name, label), x in entries.items() if name != "floor"},
            problem,
            first_step_only=["optax (default)"] if rule == "adam" else [],
        )
        seconds = rounds.run({key: entry.run for key, entry in entries.items()})
    best: dict[str, Result] = {}
    for name, label in sorted(seconds, key=lambda key: seconds[key].median):
        best.setdefault(name, Result(seconds[name, label], label, entries[name, label].facts))
    return best


def _print_by_library(
    title: str,
    caption: str,
    results: Results,
    names: Sequence[str],
    describe: Callable[[str, str, str], str],
) -> None:
    """Prints a table whose cells are `describe(workload, rule, library)`."""
    if not names:
        return
    rows = [
        [key, RULES[rule], *(describe(key, rule, n) if n in race else report.ABSENT for n in names)]
        for (key, rule), race in results.items()
    ]
    header = ["Workload", "Rule", *(LIBRARIES[name].title for name in names)]
    report.print_table(title, caption, header, rows)


def _print_times(results: Results, names: Sequence[str]) -> None:
    def describe(key: str, rule: str, name: str) -> str:
        return report.milliseconds(results[key, rule][name].seconds)

    caption = "Milliseconds. A dash means that the library lacks the rule on CPU."
    _print_by_library("Time of a step", caption, results, names, describe)


def _print_speedups(results: Results, names: Sequence[str]) -> None:
    def describe(key: str, rule: str, name: str) -> str:
        return report.ratio(results[key, rule][name].seconds / results[key, rule]["jaxkv"].seconds)

    if "jaxkv" in names:
        caption = "The library's time over jaxkv's in the same round."
        others = [name for name in names if name not in ("jaxkv", "floor")]
        _print_by_library("Times faster than each library", caption, results, others, describe)


def _print_targets(results: Results, workloads: Mapping[str, Workload]) -> None:
    rows, speedups = [], []
    for (key, rule), race in results.items():
        if "jaxkv" not in race:
            return
        own, cells = race["jaxkv"].seconds, [key, RULES[rule], report.ABSENT, report.ABSENT]
        if peers := [race[name].seconds for name in PEERS if name in race]:
            speedups.append(min(peers, key=lambda seconds: seconds.median) / own)
            cells[2] = report.ratio(speedups[-1], at_least=TARGET)
        if "floor" in race:
            is_judged = workloads[key].ids_per_table * len(workloads[key].rows) >= FLOOR_IDS
            target = FLOOR_TARGET if is_judged else None
            cells[3] = report.ratio(own / race["floor"].seconds, at_most=target)
        rows.append(cells)
    if speedups:
        mean = statistics.geometric_mean(speedup.median for speedup in speedups)
        judged = report.judged(f"{mean:.2f}", mean, at_least=TARGET)
        rows.append(["All", "Geometric mean", judged, report.ABSENT])
    report.print_table(
        "Beside the fastest peer and the floor",
        "The floor only reads the distinct rows that the rule needs and writes them back.",
        ["Workload", "Rule", "Times faster than the fastest peer", "Time over the floor's"],
        rows,
    )


def _print_compilation(results: Results, names: Sequence[str]) -> None:
    def describe(key: str, rule: str, name: str) -> str:
        facts = results[key, rule][name].facts
        return f"{facts['compile_seconds']:.2f} s, {report.megabytes(facts['scratch_bytes'])}"

    caption = "Time to trace and compile the step, measured once, and XLA's temporary memory."
    compiled = [name for name in names if name in ("jaxkv", "optax")]
    _print_by_library("Compile time and scratch memory", caption, results, compiled, describe)


def _print_settings(results: Results, names: Sequence[str]) -> None:
    def describe(key: str, rule: str, name: str) -> str:
        return results[key, rule][name].setting

    caption = "Every setting ran in every round; the tables above show each library's fastest."
    tuned = [name for name in names if len(LIBRARIES[name].settings) > 1]
    _print_by_library("Settings", caption, results, tuned, describe)
