"""jaxkv's optimizers beside their optax namesakes, on dense float32 gradients."""

import functools
import time
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import optax

import jaxkv
from benchmarks import report
from benchmarks.rounds import Rounds
from benchmarks.workers import Worker

NAMESAKES = (
    *("sgd", "adam", "adamw", "adamax", "nadam", "adabelief"),
    *("adagrad", "adadelta", "rmsprop", "lamb", "lars", "lion"),
)
TARGET = 1.1
WIDTH = 1024
_LAYERS = 4
_LEARNING_RATE = 1e-3


class DenseUpdates:
    """The object that the worker serves. Both libraries run in it, on the same XLA threads."""

    def load(self, rule: str, width: int) -> None:
        """Sets up both libraries' optimizers on the weights and biases of a few square layers.

        Raises:
            AssertionError: If a few steps take the two to different weights, or nowhere.
        """
        rng = np.random.default_rng(0)
        shapes = [(width, width), (width,)] * _LAYERS
        initial = [0.01 * rng.standard_normal(shape, np.float32) for shape in shapes]
        self._grads = jax.device_put([rng.standard_normal(shape, np.float32) for shape in shapes])
        self._steps, self._carries, moves = {}, {}, {}
        for name, library in {"jaxkv": jaxkv, "optax": optax}.items():
            optimizer = getattr(library, rule)(_LEARNING_RATE)
            params = jax.device_put(initial, may_alias=False)
            self._steps[name] = jax.jit(functools.partial(_step, optimizer), donate_argnums=0)
            self._carries[name] = params, jax.jit(optimizer.init)(params)
            self.run(name, steps=3)
            moves[name] = np.asarray(self._carries[name][0][0]) - initial[0]
        gap = np.linalg.norm(moves["jaxkv"] - moves["optax"]) / np.linalg.norm(moves["optax"])
        np.testing.assert_array_less(gap, 1e-2, err_msg=f"jaxkv's {rule} differs from optax's.")

    def run(self, library: str, steps: int) -> float:
        """Takes steps with one library's optimizer, and returns the seconds they took."""
        step, carry = self._steps[library], self._carries[library]
        start = time.perf_counter()
        for _ in range(steps):
            carry = step(carry, self._grads)
        self._carries[library] = jax.block_until_ready(carry)
        return time.perf_counter() - start


def _step(optimizer: optax.GradientTransformation, carry: Any, grads: Any) -> Any:
    params, state = carry
    updates, state = optimizer.update(grads, state, params)
    return optax.apply_updates(params, updates), state


def run(rounds: Rounds, rules: Sequence[str], width: int) -> None:
    """Times each rule in both libraries, and prints the table."""
    rows = []
    with Worker(f"{__name__}:DenseUpdates", env={"JAX_PLATFORMS": "cpu"}) as worker:

        def take_steps(library: str, steps: int) -> float:
            return worker.call("run", library=library, steps=steps)

        timers = {name: functools.partial(take_steps, name) for name in ("jaxkv", "optax")}
        for rule in rules:
            report.progress(f"dense gradients, {rule}")
            worker.call("load", rule=rule, width=width)
            ours, theirs = rounds.run(timers).values()
            ratio = report.ratio(ours / theirs, at_most=TARGET)
            rows.append([rule, report.milliseconds(ours), report.milliseconds(theirs), ratio])
    report.print_table(
        "Dense gradients",
        f"Milliseconds to update {_LAYERS} float32 layers of {width} x {width}, with biases.",
        ["Rule", "jaxkv", "optax", "jaxkv over optax"],
        rows,
    )
