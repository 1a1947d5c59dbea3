"""What many tables cost to trace and compile, in a new process that has built no kernel yet."""

import tempfile
from collections.abc import Sequence

import numpy as np

from benchmarks import report
from benchmarks.contenders.lineup import LIBRARIES, RULES
from benchmarks.workers import Worker

TABLES, MANY_TABLES = 60, 500
RATIO_TARGET, SECONDS_TARGET = 1, 30


def run(rules: Sequence[str], tables: int, many_tables: int) -> None:
    """Prints jaxkv's time beside dense optax's for `tables`, and alone for `many_tables`."""
    rows = []
    for rule in (rule for rule in rules if rule in LIBRARIES["optax"].rules):
        report.progress(f"compiling, {rule}")
        own, dense = (_seconds(name, rule, tables) for name in ("jaxkv", "optax"))
        many = _seconds("jaxkv", rule, many_tables)
        ratio = report.judged(f"{own / dense:.2f}", own / dense, at_most=RATIO_TARGET)
        seconds = report.judged(f"{many:.1f}", many, at_most=SECONDS_TARGET)
        rows.append([RULES[rule], f"{own:.1f}", f"{dense:.1f}", ratio, seconds])
    report.print_table(
        "Compiling many tables",
        "Seconds to trace and compile a step, measured once, with the first build of the kernels. "
        "The tables have width 16 and from 100 to 1,000,000 rows, and each gets 512 ids.",
        ["Rule", f"jaxkv, {tables}", f"Dense optax, {tables}", "Ratio", f"jaxkv, {many_tables}"],
        rows,
    )


def _seconds(name: str, rule: str, tables: int) -> float:
    shapes = [(round(rows), 16) for rows in np.geomspace(100, 10**6, tables)]
    with tempfile.TemporaryDirectory() as empty:
        env = {"JAX_PLATFORMS": "cpu", "JAX_ENABLE_COMPILATION_CACHE": "false"}
        target = f"benchmarks.contenders.{LIBRARIES[name].target}"
        with Worker(target, env=env | {"XDG_CACHE_HOME": empty}) as worker:
            return worker.call("compile_seconds", shapes=shapes, num_ids=512, rule=rule)
