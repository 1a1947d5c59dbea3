"""What `sparse_mode="catch_up"` costs: beside lazy AdamW, and as tables and gaps grow."""

import argparse
import functools
import time
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import jax
import numpy as np
import optax

import jaxkv
from benchmarks import report
from benchmarks.contenders.base import LEARNING_RATE
from benchmarks.contenders.with_jax import squared_error
from benchmarks.options import Options, rounds_of
from benchmarks.rounds import Rounds, Samples
from benchmarks.step.trainer import SCALING_TARGET
from benchmarks.step.variants import SCALING_WORKLOAD
from benchmarks.workers import Worker
from benchmarks.workloads import BATCHES, WORKLOADS, Workload

TARGET = 2
LONG_GAP = 5000


def _step(optimizer: optax.GradientTransformation, carry: Any, ids: Any, target: Any) -> Any:
    params, state = carry
    grads = jaxkv.grad(squared_error)(jaxkv.current(params, state), [ids], [target])
    updates, state = optimizer.update(grads, state, params)
    return optax.apply_updates(params, updates), state


class _Loop:
    def __init__(self, workload: Workload, pause: int = 0, **options: Any) -> None:
        problem, optimizer = workload.draw(), jaxkv.adamw(LEARNING_RATE, **options)
        self._ids, self._target = jax.device_put((list(problem.ids[:, 0]), problem.targets[0]))
        self._carry = jax.jit(lambda p: (p, optimizer.init(p)))(problem.initial_tables())
        self._step = jax.jit(functools.partial(_step, optimizer), donate_argnums=0)
        self._pause, self._taken = pause, 0

    def run(self, steps: int) -> float:
        seconds = 0.0
        for done in range(0, steps, BATCHES):  # A batch that comes round again needs a new pause.
            self._idle()
            start = time.perf_counter()
            for _ in range(min(BATCHES, steps - done)):
                self._carry = self._step(
                    self._carry, self._ids[self._taken % BATCHES], self._target
                )
                self._taken += 1
            jax.block_until_ready(self._carry)
            seconds += time.perf_counter() - start
        return seconds

    def _idle(self) -> None:
        """Takes steps that read no row."""
        nothing = self._ids[0][:0], self._target[:0]
        for _ in range(self._pause):
            self._carry = self._step(self._carry, *nothing)
        jax.block_until_ready(self._carry)

    def memory(self) -> list[int]:
        compiled = self._step.lower(self._carry, self._ids[0], self._target).compile()
        analysis: Any = compiled.memory_analysis()
        return [sum(x.nbytes for x in jax.tree.leaves(self._carry)), analysis.temp_size_in_bytes]


class Loops:
    """The object that the worker serves: AdamW on one table, in several set-ups."""

    def __init__(self) -> None:
        self._loops: dict[str, _Loop] = {}

    def load(self, name: str, workload: dict[str, Any], options: dict[str, Any]) -> list[int]:
        """Sets a loop up. Returns the bytes of its weights and state, and of a step's scratch."""
        self._loops[name] = _Loop(Workload(**workload), **options)
        return self._loops[name].memory()

    def run(self, name: str, steps: int) -> float:
        """Takes steps in one loop, and returns the seconds they took without its pauses."""
        return self._loops[name].run(steps)


def _measure(
    rounds: Rounds, loops: Mapping[str, tuple[Workload, dict[str, Any]]]
) -> tuple[list[Samples], np.ndarray]:
    """Returns each loop's seconds per step, and its memory."""
    with Worker("benchmarks.catch_up.speed:Loops", env={"JAX_PLATFORMS": "cpu"}) as worker:
        memory = [
            worker.call("load", name=name, workload=vars(workload), options=options)
            for name, (workload, options) in loops.items()
        ]

        def take_steps(name: str, steps: int) -> float:
            return worker.call("run", name=name, steps=steps)

        seconds = rounds.run({name: functools.partial(take_steps, name) for name in loops})
    return list(seconds.values()), np.array(memory)


def run_beside_lazy(rounds: Rounds, uniform: Workload, skewed: Workload) -> None:
    """Prints the time and the memory that catching up adds."""
    rows = []
    for workload, b1 in [(uniform, 0.9), (skewed, 0.9), (uniform, 0.99)]:
        report.progress(f"{workload}, b1={b1}")
        loops = {mode: (workload, {"b1": b1, "sparse_mode": mode}) for mode in ("lazy", "catch_up")}
        (lazy, ours), memory = _measure(rounds, loops)
        times = [report.milliseconds(lazy), report.milliseconds(ours)]
        extra = map(report.megabytes, memory[1] - memory[0])
        rows.append(
            [str(workload), str(b1), *times, report.ratio(ours / lazy, None, TARGET), *extra]
        )
    report.print_table(
        "Beside lazy rows",
        "Milliseconds for a step of AdamW, with its gradient.",
        ["Table and ids", "`b1`", "Lazy", "Catch-up", "Ratio", "More state", "More scratch"],
        rows,
    )


def run_growth(rounds: Rounds, usual: Workload, narrow: Workload, gap: int) -> None:
    """Prints what ten times the rows cost, and what long gaps do."""
    larger, mode = replace(narrow, rows=(10 * narrow.rows[0],)), {"sparse_mode": "catch_up"}
    changes = {
        "Ten times the rows": {"before": (narrow, mode), "after": (larger, mode)},
        f"Gaps {gap:,} steps longer": {
            "before": (usual, mode),
            "after": (usual, {**mode, "pause": gap}),
        },
    }
    rows = []
    for change, loops in changes.items():
        report.progress(change.lower())
        (before, after), memory = _measure(rounds, loops)
        times = [report.milliseconds(before), report.milliseconds(after)]
        ratio = report.ratio(after / before, at_most=SCALING_TARGET)
        scratch = " and ".join(map(report.megabytes, memory[:, 1]))
        rows.append([str(loops["before"][0]), change, *times, ratio, scratch])
    report.print_table(
        "Larger tables and longer gaps",
        f"Milliseconds for a catching-up step. A batch comes round every {BATCHES} steps; for the "
        "longer gaps, steps that read no row come between, and are not timed.",
        ["Table and ids", "Change", "Before", "After", "Ratio", "Scratch"],
        rows,
    )


def add_options(options: Options) -> None:
    options.add_rounds()
    options.add_tiny()


def run(args: argparse.Namespace) -> None:
    """Prints both tables."""
    rounds = rounds_of(args)
    uniform, skewed, narrow = (
        workload.tiny() if args.tiny else workload
        for workload in (WORKLOADS["a"], WORKLOADS["b"], SCALING_WORKLOAD)
    )
    print(
        f"JAX {jax.__version__} on {report.hardware()}. Times are medians of {rounds.count} "
        "alternating rounds, with the quartiles in brackets.\n"
    )
    run_beside_lazy(rounds, uniform, skewed)
    run_growth(rounds, uniform, narrow, 5 if args.tiny else LONG_GAP)
