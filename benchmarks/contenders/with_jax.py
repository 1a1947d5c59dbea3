"""jaxkv and dense optax: the same step, with a different `grad` and optimizer."""

import functools
import platform
import time
from collections.abc import Callable
from importlib.metadata import version
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxkv
from benchmarks.contenders.base import (
    ADAGRAD_EPSILON,
    LEARNING_RATE,
    Contender,
    Step,
    learning_rate,
)
from benchmarks.workloads import Problem


def squared_error(
    tables: list[jax.Array], ids: Any, targets: list[jax.Array]
) -> jax.typing.ArrayLike:
    def output(table: jax.Array, ids: jax.Array, bags: int) -> jax.Array:
        return table[ids] if len(ids) == bags else jnp.sum(table[ids.reshape(bags, -1)], axis=1)

    return 0.5 * sum(
        jnp.sum((output(table, table_ids, len(target)) - target) ** 2)
        for table, table_ids, target in zip(tables, ids, targets, strict=True)
    )


def make_optimizer(
    library: ModuleType, rule: str, rate: float = LEARNING_RATE
) -> optax.GradientTransformation:
    is_adagrad = rule.endswith("adagrad")
    options = {"initial_accumulator_value": 0.0, "eps": ADAGRAD_EPSILON} if is_adagrad else {}
    return getattr(library, rule)(rate, **options)


def _jitted_step(grad: Callable, optimizer: optax.GradientTransformation) -> Any:
    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(params: Any, state: Any, ids: jax.Array, targets: list[jax.Array]) -> Any:
        grads = grad(squared_error)(params, ids, targets)
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    return step


class _JaxStep(Step):
    def __init__(
        self, problem: Problem, grad: Callable, optimizer: optax.GradientTransformation, dtype: str
    ) -> None:
        self._step = _jitted_step(grad, optimizer)
        self._ids = jax.device_put(list(problem.ids))
        self._targets = jax.device_put(list(problem.targets))
        # One compiled call, where eager code would compile each operation for each table.
        cast = jax.jit(lambda tables: [table.astype(dtype) for table in tables])
        self._params = cast(problem.initial_tables())
        self._state = jax.jit(optimizer.init)(self._params)

    def __call__(self, batch: int) -> None:
        self._params, self._state = self._step(
            self._params, self._state, self._ids[batch], self._targets
        )

    def tables(self) -> list[np.ndarray]:
        return [np.asarray(table) for table in self._params]

    def wait(self) -> None:
        jax.block_until_ready((self._params, self._state))

    def facts(self) -> dict[str, float]:
        start = time.perf_counter()
        lowered = self._step.lower(self._params, self._state, self._ids[0], self._targets)
        compiled = lowered.compile()
        seconds = time.perf_counter() - start
        memory: Any = compiled.memory_analysis()
        return {"compile_seconds": seconds, "scratch_bytes": memory.temp_size_in_bytes}


class _WithJax(Contender):
    library: ModuleType
    grad: Callable

    def build(self, problem: Problem, rule: str, dtype: str = "float32") -> Step:
        optimizer = make_optimizer(self.library, rule, learning_rate(problem, rule))
        return _JaxStep(problem, self.grad, optimizer, dtype)

    def compile_seconds(self, shapes: list[list[int]], num_ids: int, rule: str) -> float:
        """The time to trace and compile a step on tables of these shapes, which are never made."""
        optimizer = make_optimizer(self.library, rule)
        params = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
        targets = [jax.ShapeDtypeStruct((num_ids, width), jnp.float32) for _, width in shapes]
        ids = jax.ShapeDtypeStruct((len(shapes), num_ids), jnp.int32)
        state = jax.eval_shape(optimizer.init, params)
        jax.devices()  # Starts the backend.
        start = time.perf_counter()
        _jitted_step(self.grad, optimizer).lower(params, state, ids, targets).compile()
        return time.perf_counter() - start


class Jaxkv(_WithJax):
    """Sparse gradients and lazy updates, through the public API."""

    library, grad = jaxkv, staticmethod(jaxkv.grad)

    def versions(self) -> str:
        path = "native kernels" if jaxkv.explain_kernels().native else "no native kernels"
        python = f"Python {platform.python_version()}"
        return f"jax {jax.__version__} on {jax.default_backend()}, {path}, {python}"


class Optax(_WithJax):
    """Dense gradients and updates."""

    library, grad = optax, staticmethod(jax.grad)

    def versions(self) -> str:
        return f"optax {version('optax')}, jax {jax.__version__}"
