"""Keras's `fit` on a sparse model, beside stock Keras on JAX."""

import argparse
import functools
import os
import time
from collections.abc import Callable
from typing import Any

os.environ["KERAS_BACKEND"] = "jax"

import keras
import numpy as np

import jaxkv
from benchmarks.contenders.agreement import DisagreementError
from benchmarks.options import Options, rounds_of
from benchmarks.report import hardware, milliseconds, print_table, progress, ratio
from benchmarks.rounds import Rounds

WIDTH, IDS = 64, 4096
Adam = keras.optimizers.Adam
OTHERS: dict[str, Callable[[], keras.Optimizer]] = {
    "`global_clipnorm`": functools.partial(Adam, global_clipnorm=1.0),
    "`use_ema`": functools.partial(Adam, use_ema=True),
    "`gradient_accumulation_steps=4`": functools.partial(Adam, gradient_accumulation_steps=4),
    "`LossScaleOptimizer`": lambda: keras.optimizers.LossScaleOptimizer(Adam()),
    "`Optimizer(jaxkv.adam)`": lambda: jaxkv.keras.Optimizer(jaxkv.adam, 1e-3),
    "`Optimizer(jaxkv.rowwise_adagrad)`": lambda: jaxkv.keras.Optimizer(jaxkv.rowwise_adagrad, 0.1),
}


class Fit:
    """Times one whole call of `fit`, on new uniform ids, for a table with a dense layer on top."""

    def __init__(self, rows: int, optimizer: Any, is_sparse: bool = True) -> None:
        keras.utils.set_random_seed(0)
        layers = keras.layers.Embedding(rows, WIDTH), keras.layers.Dense(1)
        self.model = keras.Sequential([keras.Input((), dtype="int32"), *layers])
        if is_sparse:
            jaxkv.keras.sparse(self.model)
        self.model.compile(optimizer, loss="mse")
        self._rows, self._rng = rows, np.random.default_rng(0)

    def warm(self) -> "Fit":
        """Passes the early step at which the tables move to huge pages."""
        self(16)
        return self

    def __call__(self, steps: int, among: int | None = None) -> float:
        ids = self._rng.integers(among or self._rows, size=steps * IDS, dtype=np.int32)
        targets = self._rng.standard_normal((steps * IDS, 1), np.float32)
        start = time.perf_counter()
        self.model.fit(ids, targets, IDS, shuffle=False, verbose=0)
        for variable in self.model.weights:
            variable.value.block_until_ready()
        return time.perf_counter() - start


def beside_stock(rows: int, rounds: Rounds) -> None:
    fits = {"stock": Fit(rows, Adam(), False), "sparse": Fit(rows, Adam())}
    for fit in fits.values():  # A first step of Adam moves no absent row, so the two must agree.
        fit(1)
    pairs = zip(*(fit.model.get_weights() for fit in fits.values()), strict=True)
    if not all(np.allclose(*pair, atol=1e-5) for pair in pairs):
        raise DisagreementError("The sparse model's weights are not stock Keras's.")
    larger = Fit(10 * rows, Adam()).warm()
    timers = {name: fit.warm() for name, fit in fits.items()}
    # The same ids in the larger table tell the cost of its size from that of more cache misses.
    timers |= {"larger": larger, "same ids": functools.partial(larger, among=rows)}
    stock, own, large, same = rounds.run(timers).values()
    cells = [milliseconds(stock), milliseconds(own), ratio(stock / own, at_least=30)]
    print_table(
        "`fit` with Adam",
        f"Milliseconds a step, on {rows:,} x {WIDTH} with {IDS} ids. Keras {keras.__version__}.",
        ["Stock Keras", "Sparse", "Speed-up", "At ten times the rows", "There, with the same ids"],
        [[*cells, ratio(large / own, at_most=1.2), ratio(same / own)]],
    )


def options(rows: int, rounds: Rounds) -> None:
    plain, lines = Fit(rows, Adam()).warm(), []
    for name, make in OTHERS.items():
        progress(name)
        base, own = rounds.run({"plain": plain, name: Fit(rows, make()).warm()}).values()
        lines.append([name, milliseconds(own), ratio(own / base)])
    caption = "Milliseconds a step of the sparse model."
    print_table("Options and rules", caption, ["With", "Time", "Over plain Adam"], lines)


def add_options(options: Options) -> None:
    options.add_count("--rows", 1_000_000, "of the table")
    options.add_rounds(turn_seconds=1.0)
    options.add_tiny()


def run(args: argparse.Namespace) -> None:
    print(f"{hardware()}\n")
    for section in beside_stock, options:
        section(1000 if args.tiny else args.rows, rounds_of(args))
