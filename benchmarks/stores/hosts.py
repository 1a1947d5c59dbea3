"""Times "dist_sync" and "dist_async" beside MXNet's, with two workers."""

import argparse
import contextlib
import functools
import os
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks import environments, report
from benchmarks.contenders.agreement import DisagreementError
from benchmarks.options import Options, rounds_of
from benchmarks.rounds import Rounds
from benchmarks.stores import hosts_inputs as inputs
from benchmarks.workers import ALLOCATOR, Worker, isolate
from jaxkv.store.servers import private_environment


class Case(NamedTuple):
    """The table's rows, each worker's ids, and how many times MXNet's speed "dist_sync" aims at."""

    table_rows: int
    num_ids: int | None
    target: float | None = None


STORES = ("dist_sync", "dist_async")
CASES = {  # The dense case is first, as it has no optimizer.
    "Dense, 16 MB": Case(65_536, None, 1),
    "16 rows": Case(1_000_000, 16, 0.8),
    "4096 rows": Case(1_000_000, 4096, 1.5),
}
_WORKERS = 2
_CHECKED_STEPS = 3


def add_options(options: Options) -> None:
    options.add_selection("--stores", STORES, "the kinds of store")
    options.add_count("--drawn", 2, "how many more cases to draw", least=0)
    options.add_count("--seed", 0, "of the drawn cases", least=0)
    options.add_rounds(turn_seconds=0.5)
    options.add_interpreters(["mxnet"])


def _drawn_cases(seed: int, count: int) -> dict[str, Case]:
    powers = np.random.default_rng(seed).uniform([16, 2], [20, 14], (count, 2))
    cases = [Case(*map(int, 2**own)) for own in powers]
    return {f"{case.num_ids} rows of {case.table_rows:,}": case for case in cases}


def _call_all(workers: Sequence[Worker], method: str, **arguments: Any) -> list[Any]:
    with ThreadPoolExecutor(len(workers)) as pool:
        return list(pool.map(lambda worker: worker.call(method, **arguments), workers))


def _start_jaxkv(stack: contextlib.ExitStack, store: str) -> list[Worker]:
    private = private_environment()
    env = private | {
        "STORE": store,
        "JAX_PLATFORMS": "cpu",
        "JAXKV_JOB": "benchmark",
        "JAXKV_NUM_WORKERS": str(_WORKERS),
        "JAXKV_COORDINATOR": "127.0.0.1:7000",
    }
    if store == "dist_async":
        ray = stack.enter_context(Worker("benchmarks.stores.hosts_jaxkv:Ray", env=private))
        env["RAY_ADDRESS"] = ray.call("start")
    return [
        stack.enter_context(
            Worker("benchmarks.stores.hosts_jaxkv:Jaxkv", env=env | {"JAXKV_RANK": str(r)})
        )
        for r in range(_WORKERS)
    ]


def _start_mxnet(stack: contextlib.ExitStack, store: str, python: str) -> list[Worker]:
    env = {
        "STORE": store,
        "DMLC_NUM_WORKER": str(_WORKERS),
        "DMLC_NUM_SERVER": "1",
        "DMLC_NODE_HOST": "127.0.0.1",
        "DMLC_PS_ROOT_URI": "127.0.0.1",
        "DMLC_PS_ROOT_PORT": str(7100 + STORES.index(store)),
        "OMP_NUM_THREADS": "1",  # The processes already outnumber the cores.
    }
    for role in "scheduler", "server":  # In these roles, importing MXNet runs them.
        own = {**os.environ, **env, "DMLC_ROLE": role, "GLIBC_TUNABLES": ALLOCATOR}
        process = subprocess.Popen([python, "-c", "import mxnet"], env=own, stdout=sys.stderr)
        stack.enter_context(process)
        stack.callback(process.kill)
    env["DMLC_ROLE"] = "worker"
    target = "benchmarks.stores.hosts_mxnet:Mxnet"
    return [stack.enter_context(Worker(target, python, env)) for _ in range(_WORKERS)]


def _loopback_bytes() -> int:
    lines = Path("/proc/self/net/dev").read_text().splitlines()
    return next(int(line.split(":")[1].split()[0]) for line in lines if "lo:" in line)


def _check_agreement(jobs: dict[str, list[Worker]], table_rows: int, num_ids: int | None) -> None:
    rows = inputs.batches(0, table_rows, num_ids or 16)[0].tolist()
    values = []
    for workers in jobs.values():
        for _ in range(_CHECKED_STEPS):
            _call_all(workers, "run", steps=1)
        values.append(np.array(_call_all(workers, "read", rows=rows)))
    if not values[0].all() or not np.array_equal(*values):
        raise DisagreementError("The two stores do not hold the same values after the same pushes.")


def _seconds(workers: list[Worker], steps: int, method: str = "run", **arguments: Any) -> float:
    return max(_call_all(workers, method, steps=steps, **arguments))


def _race(jobs: dict[str, list[Worker]], rounds: Rounds, target: float | None) -> list[str]:
    def kilobytes(workers: list[Worker], steps: int = 32) -> str:
        before = _loopback_bytes()
        _seconds(workers, steps)
        return f"{(_loopback_bytes() - before) / steps / _WORKERS / 1e3:,.0f}"

    seconds = rounds.run({name: functools.partial(_seconds, own) for name, own in jobs.items()})
    speedup = report.ratio(seconds["mxnet"] / seconds["jaxkv"], at_least=target)
    return [*map(report.milliseconds, seconds.values()), speedup, *map(kilobytes, jobs.values())]


def _time_trainers(workers: list[Worker], rounds: Rounds, case: Case) -> list[str]:
    _call_all(workers, "make_trainers", table_rows=case.table_rows, num_ids=case.num_ids)
    timer = functools.partial(_seconds, workers, method="train")
    seconds = rounds.run({x: functools.partial(timer, shard=x) for x in (False, True)})
    return list(map(report.milliseconds, seconds.values()))


def run(args: argparse.Namespace) -> None:
    """Runs every case on the stores that the command line selects."""
    mxnet_python = args.mxnet_python or environments.prepare("mxnet")
    # MXNet listens on every address that it can find.
    isolate(os.environ, "--mxnet-python", mxnet_python)
    rounds, lines, trainers = rounds_of(args), [], []
    cases = CASES | _drawn_cases(args.seed, args.drawn)
    for store in args.stores:
        with contextlib.ExitStack() as stack:
            jobs = {
                "jaxkv": _start_jaxkv(stack, store),
                "mxnet": _start_mxnet(stack, store, mxnet_python),
            }
            versions = "; ".join(_call_all(own, "versions")[0] for own in jobs.values())
            # MXNet's asynchronous server refuses a push until it has an optimizer.
            first_with_optimizer = 1 if store == "dist_sync" else 0
            for key, (name, case) in enumerate(cases.items()):
                report.progress(f"{store}, {name}")
                table_rows, num_ids, target = case
                for workers in jobs.values():
                    if key == first_with_optimizer:
                        _call_all(workers, "use_optimizer")
                    _call_all(workers, "load", key=key, table_rows=table_rows, num_ids=num_ids)
                _check_agreement(jobs, table_rows, num_ids)
                is_sync = store == "dist_sync"
                lines.append([f"`{store}`", name, *_race(jobs, rounds, target if is_sync else 1)])
                if is_sync and num_ids:
                    trainers.append([name, *_time_trainers(jobs["jaxkv"], rounds, case)])
    report.print_table(
        "Pull and push between processes",
        f"Milliseconds for each of {_WORKERS} workers to pull and push, and the kilobytes that "
        f"cross loopback for each. Medians of {rounds.count} alternating rounds, with the "
        f"quartiles in brackets. {report.hardware()}; {versions}.",
        ["Store", "Case", "jaxkv", "MXNet", "Times faster", "jaxkv, kB", "MXNet, kB"],
        lines,
    )
    if trainers:
        report.print_table(
            "A synchronous Trainer",
            f"Milliseconds for a step of SGD on {_WORKERS} workers, which each read those rows.",
            ["Case", "Replicated", "Sharded"],
            trainers,
        )
