"""jaxkv against itself: with ten times the rows, with other widths, and in half precision."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace

from benchmarks import report
from benchmarks.contenders.agreement import check_agreement
from benchmarks.contenders.lineup import RULES, Lineup, Setting
from benchmarks.rounds import Rounds
from benchmarks.workloads import Workload

SCALING_WORKLOAD = Workload((10**6,), 16, 4096, zipf=False)
SCALING_TARGET, WIDTH_TARGET, PRECISION_TARGET = 1.3, 1.1, 1.5
WIDTHS = (8, 13, 16, 32, 37, 64, 128, 256)
DTYPES = ("float32", "float16", "bfloat16")


def run_scaling(lineup: Lineup, rounds: Rounds, workload: Workload, rules: Sequence[str]) -> None:
    """Prints what each rule's step costs on the workload, and on one with ten times its rows."""
    larger = replace(workload, rows=tuple(10 * rows for rows in workload.rows))
    problems = {"small": workload.draw(), "large": larger.draw()}
    rows = []
    for rule in rules:
        report.progress(f"ten times the rows, {rule}")
        with contextlib.ExitStack() as stack:
            timers = {}
            for size, problem in problems.items():
                setting = Setting(size, env={"GLIBC_TUNABLES": ""})
                entry = stack.enter_context(lineup.loaded("jaxkv", setting, problem, rule))
                check_agreement({f"jaxkv ({size})": entry}, problem)
                timers[size] = entry.run
            small, large = rounds.run(timers).values()
        growth = report.ratio(large / small, at_most=SCALING_TARGET)
        rows.append([RULES[rule], report.milliseconds(small), report.milliseconds(large), growth])
    report.print_table(
        "Ten times the rows",
        f"Milliseconds for jaxkv's step on {workload}, and on a larger table, with the system's "
        "default allocator.",
        ["Rule", f"{workload.rows[0]:,} rows", f"{larger.rows[0]:,} rows", "Ratio"],
        rows,
    )


def run_widths(lineup: Lineup, rounds: Rounds, workload: Workload, rule: str) -> None:
    """Prints what a step costs at each width, and at worst beside any wider table."""
    report.progress(f"widths, {rule}")
    with contextlib.ExitStack() as stack:
        timers = {}
        for width in WIDTHS:
            problem = replace(workload, width=width).draw()
            loaded = lineup.loaded("jaxkv", Setting(f"width {width}"), problem, rule)
            timers[width] = stack.enter_context(loaded).run
        seconds = rounds.run(timers)
    rows = [[str(width), report.milliseconds(seconds[width]), report.ABSENT] for width in WIDTHS]
    for row, width in zip(rows, WIDTHS[:-1], strict=False):
        ratios = [seconds[width] / seconds[wider] for wider in WIDTHS if wider > width]
        row[2] = report.ratio(max(ratios, key=lambda x: x.median), at_most=WIDTH_TARGET)
    report.print_table(
        "Widths",
        f"jaxkv's {RULES[rule]} step on {workload}, and at other widths.",
        ["Width", "Milliseconds", "Over the fastest wider table"],
        rows,
    )


def run_precision(lineup: Lineup, rounds: Rounds, workload: Workload, rule: str) -> None:
    """Prints what a step costs with tables of each floating-point type."""
    report.progress(f"half precision, {rule}")
    problem = workload.draw()
    with contextlib.ExitStack() as stack:
        entries = {
            dtype: stack.enter_context(
                lineup.loaded("jaxkv", Setting(dtype, {"dtype": dtype}), problem, rule)
            )
            for dtype in DTYPES
        }
        seconds = rounds.run({dtype: entry.run for dtype, entry in entries.items()})
    report.print_table(
        "Half precision",
        f"jaxkv's {RULES[rule]} step on {workload}. Half-precision tables keep a float32 master.",
        ["Table", "Milliseconds", "Over float32", "Scratch memory"],
        [
            [
                dtype,
                report.milliseconds(seconds[dtype]),
                report.ratio(seconds[dtype] / seconds["float32"], at_most=PRECISION_TARGET),
                report.megabytes(entry.facts["scratch_bytes"]),
            ]
            for dtype, entry in entries.items()
        ],
    )
