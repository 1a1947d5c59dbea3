"""Times eager push and pull beside MXNet's "device" store."""

import argparse
import contextlib
import functools
import tempfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from benchmarks import environments, report
from benchmarks.contenders.agreement import DisagreementError
from benchmarks.options import Options, rounds_of
from benchmarks.rounds import Rounds, Samples
from benchmarks.workers import Worker
from benchmarks.workloads import WORKLOADS, Problem, Workload

# By name: whether pushes and pulls go by rows, and the table.
CASES = {
    "small": (False, Workload((64,), 64, 64, zipf=False)),
    "dense": (False, Workload((16384,), 64, 64, zipf=False)),
    "sparse": (True, WORKLOADS["a"]),
}
RULES = ("sgd", "adam")
DEVICE_COUNTS = (1, 4)
_CHECKED_STEPS = 3


def add_options(options: Options) -> None:
    options.add_selection("--cases", CASES, "what is pushed")
    options.add_selection("--rules", RULES, "the store's optimizer")
    options.add_selection("--devices", DEVICE_COUNTS, "how many push", type=int)
    options.add_rounds()
    options.add_tiny()
    options.add_interpreters(["mxnet"])


def _check_agreement(workers: Mapping[str, Worker], problem: Problem) -> None:
    rows = np.unique(problem.ids[0])
    moves = {}
    for name, worker in workers.items():
        worker.call("run", steps=_CHECKED_STEPS)
        moves[name] = np.array(worker.call("read", rows=rows.tolist())) - problem.initial_at(rows)
    if not moves["jaxkv"].all() or not np.allclose(*moves.values(), rtol=1e-3, atol=0):
        raise DisagreementError("The two stores did not move the same rows by the same amounts.")


def _race(
    workers: Mapping[str, Worker], rounds: Rounds, problem: Problem, **options: object
) -> dict[str, Samples]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "problem.npz"
        problem.save(path)
        for worker in workers.values():
            worker.call("load", path=str(path), **options)
    _check_agreement(workers, problem)

    def timer(worker: Worker, steps: int) -> float:
        return worker.call("run", steps=steps)

    seconds = rounds.run({name: functools.partial(timer, w) for name, w in workers.items()})
    for worker in workers.values():
        worker.call("unload")
    return seconds


def run(args: argparse.Namespace) -> None:
    """Runs the cases that the command line selects."""
    rounds = rounds_of(args)
    mxnet_python = args.mxnet_python or environments.prepare("mxnet")
    lines = []
    with contextlib.ExitStack() as stack:
        devices = {"JAX_NUM_CPU_DEVICES": str(max(args.devices)), "JAX_PLATFORMS": "cpu"}
        workers = {
            "jaxkv": stack.enter_context(
                Worker("benchmarks.stores.kvstore_jaxkv:Jaxkv", env=devices)
            ),
            "mxnet": stack.enter_context(
                Worker("benchmarks.stores.kvstore_mxnet:Mxnet", mxnet_python)
            ),
        }
        versions = "; ".join(worker.call("versions") for worker in workers.values())
        for case in args.cases:
            sparse, workload = CASES[case]
            workload = workload.tiny() if args.tiny else workload
            problem = workload.draw()
            table = str(workload) if sparse else f"{workload.rows[0]:,} x {workload.width}, dense"
            for rule in args.rules:
                for count in args.devices:
                    report.progress(f"{case}, {rule}, {count} devices")
                    seconds = _race(workers, rounds, problem, rule=rule, sparse=sparse, count=count)
                    speedup = report.ratio(seconds["mxnet"] / seconds["jaxkv"], at_least=1)
                    times = map(report.milliseconds, seconds.values())
                    lines.append([table, rule, str(count), *times, speedup])
    report.print_table(
        "Eager push and pull",
        'Milliseconds to push a gradient from each CPU device to a "device" store that holds the '
        "optimizer, and to pull to each: the whole value, or the rows of that device's next ids. "
        f"jaxkv runs with `donate=True`. Medians of {rounds.count} alternating rounds, with the "
        f"quartiles in brackets. {report.hardware()}; {versions}.",
        ["Key", "Rule", "Devices", "jaxkv", "MXNet", "Times faster"],
        lines,
    )
