"""What `Trainer.step` costs: beside a bare loop, and on several devices as the table grows."""

import functools
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxkv
from benchmarks import report
from benchmarks.contenders.lineup import RULES
from benchmarks.contenders.with_jax import make_optimizer, squared_error
from benchmarks.rounds import Rounds, Samples
from benchmarks.workers import Worker
from benchmarks.workloads import Workload

OVERHEAD_TARGET, SCALING_TARGET = 1.2, 1.5
DEVICES = 4


def _loss(tables: list[jax.Array], batch: dict[str, jax.Array]) -> Any:
    return squared_error(tables, [batch["ids"]], [batch["target"]])


class TrainingLoops:
    """The object that the worker serves. It holds several loops on one table each."""

    def __init__(self) -> None:
        self._loops: dict[str, list[Any]] = {}

    def load(self, name: str, workload: dict[str, Any], rule: str, options: Any) -> float:
        """Sets up a Trainer with `options`, or with None a bare loop. Returns its third loss."""
        problem, optimizer = Workload(**workload).draw(), make_optimizer(jaxkv, rule)
        target = jnp.asarray(problem.targets[0])
        batches = [{"ids": jnp.asarray(ids[0]), "target": target} for ids in problem.ids]
        params = problem.initial_tables()
        if options is None:
            step = jax.jit(functools.partial(_bare_step, optimizer), donate_argnums=0)
            state = jax.jit(lambda params: (params, optimizer.init(params)))(params)
        else:
            trainer = jaxkv.Trainer(_loss, optimizer, **options)
            step, state = trainer.step, trainer.init(params)
        for _ in range(3):
            state, metrics = step(state, batches[0])
        self._loops[name] = [step, state, batches, 0]
        return float(metrics["loss"])

    def run(self, name: str, steps: int) -> float:
        """Takes steps in one loop, and returns the seconds they took."""
        step, state, batches, taken = self._loops[name]
        start = time.perf_counter()
        for count in range(taken, taken + steps):
            state, _ = step(state, batches[count % len(batches)])
        self._loops[name] = [step, jax.block_until_ready(state), batches, taken + steps]
        return time.perf_counter() - start


def _bare_step(optimizer: optax.GradientTransformation, carry: Any, batch: Any) -> Any:
    params, state = carry
    loss, grads = jaxkv.value_and_grad(_loss)(params, batch)
    updates, state = optimizer.update(grads, state, params)
    return (optax.apply_updates(params, updates), state), {"loss": loss}


def _time(
    rounds: Rounds, devices: int, rule: str, loops: Mapping[str, tuple[Workload, Any]]
) -> list[Samples]:
    """Times loops in one worker, after checking that those on one workload agree."""
    env = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)}
    losses: dict[Workload, float] = {}
    with Worker(f"{__name__}:TrainingLoops", env=env) as worker:
        for name, (workload, options) in loops.items():
            loss = worker.call(
                "load", name=name, workload=vars(workload), rule=rule, options=options
            )
            np.testing.assert_allclose(loss, losses.setdefault(workload, loss), rtol=1e-5)

        def take_steps(name: str, steps: int) -> float:
            return worker.call("run", name=name, steps=steps)

        return list(
            rounds.run({name: functools.partial(take_steps, name) for name in loops}).values()
        )


def run_overhead(rounds: Rounds, workload: Workload, rules: Sequence[str]) -> None:
    """Prints `Trainer.step` on one device beside the same step written by hand."""
    rows = []
    for rule in rules:
        report.progress(f"Trainer on one device, {rule}")
        bare, ours = _time(rounds, 1, rule, {"bare": (workload, None), "trainer": (workload, {})})
        ratio = report.ratio(ours / bare, at_most=OVERHEAD_TARGET)
        rows.append([RULES[rule], report.milliseconds(bare), report.milliseconds(ours), ratio])
    report.print_table(
        "Trainer on one device",
        f"Milliseconds for a step that returns its loss, on {workload}. Only the Trainer guards "
        "against non-finite steps.",
        ["Rule", "Bare loop", "Trainer", "Ratio"],
        rows,
    )


def run_scaling(rounds: Rounds, workload: Workload, rule: str) -> None:
    """Prints what ten times the rows cost on several devices, replicated and sharded."""
    report.progress(f"Trainer on {DEVICES} devices")
    larger = replace(workload, rows=(10 * workload.rows[0],))
    layouts = {"Replicated": False, "Sharded": True}
    loops = {
        f"{layout}, {own}": (own, {"shard": shard})
        for layout, shard in layouts.items()
        for own in (workload, larger)
    }
    times, rows = _time(rounds, DEVICES, rule, loops), []
    for layout, small, large in zip(layouts, times[::2], times[1::2], strict=True):
        growth = report.ratio(large / small, at_most=SCALING_TARGET)
        rows.append([layout, report.milliseconds(small), report.milliseconds(large), growth])
    report.print_table(
        "Trainer on several devices",
        f"Milliseconds for {RULES[rule]} on {workload}, and on a larger table. The {DEVICES} "
        "devices are simulated, and share the machine's cores.",
        ["Tables", f"{workload.rows[0]:,} rows", f"{larger.rows[0]:,} rows", "Ratio"],
        rows,
    )
