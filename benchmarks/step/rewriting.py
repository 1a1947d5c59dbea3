"""What a step costs when jaxkv moves its lookups, beside a twin that moves them by hand."""

import functools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxkv
from benchmarks import report
from benchmarks.rounds import Rounds
from benchmarks.workers import Worker
from benchmarks.workloads import Workload

TARGET, FIELDS, RANK = 1.2, 8, 8

Read = Callable[[dict[str, jax.Array], jax.Array, jax.Array], jax.Array]
"""Takes the parameters, a frozen table and ids."""


class Twins(NamedTuple):
    rewritten: Read
    by_hand: Read


def _unit(rows: jax.Array) -> jax.Array:
    return rows / jnp.linalg.norm(rows, axis=-1, keepdims=True)


def _in_fields(stack: jax.Array, ids: jax.Array) -> jax.Array:
    return ids[: len(ids) // FIELDS * FIELDS].reshape(FIELDS, -1) % stack.shape[1]


def _flat_ids(table: jax.Array, ids: jax.Array) -> jax.Array:
    rows = len(table) // FIELDS
    return _in_fields(table.reshape(FIELDS, rows, -1), ids) + rows * jnp.arange(FIELDS)[:, None]


MODELS = {
    "`(table * scale)[ids]`": Twins(
        lambda p, _, ids: (p["table"] * 0.5)[ids], lambda p, _, ids: p["table"][ids] * 0.5
    ),
    "`normalize(table)[ids]`": Twins(
        lambda p, _, ids: _unit(p["table"])[ids], lambda p, _, ids: _unit(p["table"][ids])
    ),
    "`(frozen + a @ b)[ids]`": Twins(
        lambda p, frozen, ids: (frozen + p["a"] @ p["b"])[ids],
        lambda p, frozen, ids: frozen[ids] + p["a"][ids] @ p["b"],
    ),
    "`concatenate([zeros, table])[ids]`": Twins(
        lambda p, _, ids: jnp.concatenate([jnp.zeros_like(p["table"][:1]), p["table"]])[ids],
        lambda p, _, ids: jnp.where((ids > 0)[:, None], p["table"][ids - 1], 0),
    ),
    "`relu(table)[ids].sum(1)`": Twins(
        lambda p, _, ids: jax.nn.relu(p["table"])[_in_fields(p["table"][None], ids).T].sum(1),
        lambda p, _, ids: jax.nn.relu(p["table"][_in_fields(p["table"][None], ids).T]).sum(1),
    ),
    "`vmap` over stacked tables": Twins(
        lambda p, _, ids: jax.vmap(lambda t, i: t[i])(p["stack"], _in_fields(p["stack"], ids)),
        lambda p, _, ids: p["stack"][_flat_ids(p["stack"], ids)],
    ),
}


def _params(model: str, twin: str, table: jax.Array) -> dict[str, jax.Array]:
    if "frozen" in model:
        return {"a": table[:, :RANK] + 0, "b": table[:RANK] + 0}
    if "stack" not in model:
        return {"table": table + 0}
    flat = table[: len(table) // FIELDS * FIELDS] + 0
    return {"stack": flat if twin == "by_hand" else flat.reshape(FIELDS, -1, table.shape[1])}


class TwinLoops:
    """The object that the worker serves."""

    def __init__(self) -> None:
        self._loops: dict[str, list[Any]] = {}

    def load(self, model: str, twin: str, workload: dict[str, Any]) -> float:
        """Sets up one twin's loop, and returns its third loss."""
        problem, optimizer = Workload(**workload).draw(), jaxkv.adam(1e-2)
        frozen, read = jnp.asarray(problem.initial_tables()[0]), getattr(MODELS[model], twin)

        @functools.partial(jax.jit, donate_argnums=0)
        def step(carry: Any, frozen: jax.Array, ids: jax.Array) -> Any:
            loss_fn = lambda params: jnp.sum((read(params, frozen, ids) - 1) ** 2)  # noqa: E731
            loss, grads = jaxkv.value_and_grad(loss_fn)(carry[0])
            updates, state = optimizer.update(grads, carry[1], carry[0])
            return (optax.apply_updates(carry[0], updates), state), loss

        params, batches = _params(model, twin, frozen), [jnp.asarray(x[0]) for x in problem.ids]
        carry = params, optimizer.init(params)
        for _ in range(3):
            carry, loss = step(carry, frozen, batches[0])
        self._loops[twin] = [lambda carry, ids: step(carry, frozen, ids)[0], carry, batches]
        return float(loss)

    def run(self, twin: str, steps: int) -> float:
        """Takes steps in one loop, and returns the seconds they took."""
        step, carry, batches = self._loops[twin]
        start = time.perf_counter()
        for count in range(steps):
            carry = step(carry, batches[count % len(batches)])
        self._loops[twin][1] = jax.block_until_ready(carry)
        return time.perf_counter() - start


def run(rounds: Rounds, workload: Workload) -> None:
    """Prints each model's two times, after checking that the twins agree."""
    rows = []
    with Worker(f"{__name__}:TwinLoops", env={"JAX_PLATFORMS": "cpu"}) as worker:
        timers = {x: lambda n, x=x: worker.call("run", twin=x, steps=n) for x in Twins._fields}
        for model in MODELS:
            report.progress(f"Rewriting {model}")
            given = {"model": model, "workload": vars(workload)}
            losses = [worker.call("load", twin=twin, **given) for twin in timers]
            np.testing.assert_allclose(*losses, rtol=1e-4)
            ours, twin = rounds.run(timers).values()
            times = map(report.milliseconds, (twin, ours))
            rows.append([model, *times, report.ratio(ours / twin, at_most=TARGET)])
    report.print_table(
        "Rewritten lookups",
        f"Milliseconds for a step of Adam on {workload}.",
        ["The loss reads", "By hand", "Rewritten", "Ratio"],
        rows,
    )
