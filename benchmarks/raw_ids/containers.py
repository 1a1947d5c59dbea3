"""What `fit` costs on the same raw ids in each container, and how much of that is the host's."""

import functools
import itertools
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa

import jaxkv
from benchmarks import report
from benchmarks.rounds import Rounds, Samples

COLUMNS, BATCH, ROWS, WIDTH, NUM_BATCHES = 26, 4096, 50_000, 16, 8
HOST_TARGET, CONTAINER_TARGET = 30, 1.5

# Each takes all rows, as a dict of NumPy arrays, and gives a function of a slice of them.
CONTAINERS: dict[str, Callable[[dict[str, Any]], Callable[[slice], Any]]] = {
    "NumPy": lambda data: lambda own: {name: x[own] for name, x in data.items()},
    "Arrow": lambda data: pa.record_batch(data).__getitem__,
    "polars": lambda data: pl.DataFrame(data).__getitem__,
    "pandas": lambda data: pd.DataFrame(data).iloc.__getitem__,
    "Lists": lambda data: lambda own: {name: x[own].tolist() for name, x in data.items()},
}


def _draw(is_text: bool, size: int, rows: int, seed: int) -> dict[str, np.ndarray]:
    """Zipf ids. Each column's texts have a length of their own, from 4 to 36 bytes."""
    rng, data = np.random.default_rng(seed), {}
    for column in range(COLUMNS):
        letters = rng.choice([*"0123456789abcdef"], (rows - 1, length := rng.integers(4, 37)))
        ids = letters.view(f"U{length}")[:, 0] if is_text else rng.integers(2**62, size=rows - 1)
        data[f"c{column}"] = ids[rng.zipf(1.1, size) % len(ids)]
    return data | {"label": rng.random(size, np.float32)}


def _loss(params: dict[str, jax.Array], batch: dict[str, jax.Array]) -> jax.Array:
    scores = sum(table[batch[name]].sum(-1) for name, table in params.items())
    return jnp.mean((scores - batch["label"]) ** 2)


class _Run:
    """One trainer, which takes the batches of every container in turn."""

    def __init__(self, names: list[str], rows: int) -> None:
        vocabularies = {name: jaxkv.Vocabulary(rows) for name in names}
        self._trainer = jaxkv.Trainer(_loss, jaxkv.adam(1e-3), vocabularies=vocabularies)
        self._state = self._trainer.init({name: jnp.zeros((rows, WIDTH)) for name in names})

    def fit(self, batches: list[Any], steps: int) -> float:
        start = time.perf_counter()
        own = itertools.islice(itertools.cycle(batches), steps)
        self._state, _ = self._trainer.fit(self._state, own, progress=False)
        jax.block_until_ready(self._state)
        return time.perf_counter() - start

    def on_host(self, batches: list[Any], steps: int) -> float:
        """The time of `step` until it calls the compiled program: all that reads a batch."""
        seconds, workers = 0.0, self._trainer._workers
        run = workers.run

        def timed(*arguments: Any) -> Any:
            nonlocal seconds
            seconds += time.perf_counter()
            return run(*arguments)

        program = self._trainer._step._stepping
        program.run = timed
        for batch in itertools.islice(itertools.cycle(batches), steps):
            seconds -= time.perf_counter()
            self._state, _ = jax.block_until_ready(self._trainer.step(self._state, batch))
        program.run = run
        return seconds


def run(rounds: Rounds, seed: int, is_tiny: bool) -> None:
    """Prints a table for ids that are text and for integers."""
    size, rows, lines = *((8, 20) if is_tiny else (BATCH, ROWS)), []
    spans = [slice(start, start + size) for start in range(0, NUM_BATCHES * size, size)]
    for kind in "Text", "Integers":
        report.progress(f"Containers, {kind}")
        data = _draw(kind == "Text", NUM_BATCHES * size, rows, seed)
        batches = {name: list(map(cut(data), spans)) for name, cut in CONTAINERS.items()}
        own = _Run([name for name in data if name != "label"], rows)
        own.fit(batches["NumPy"], NUM_BATCHES)
        fits, hosts = (
            rounds.run({name: functools.partial(timer, x) for name, x in batches.items()})
            for timer in (own.fit, own.on_host)
        )
        for name in CONTAINERS:
            each = Samples(tuple(1e9 * x / (COLUMNS * size) for x in hosts[name].values))
            target = HOST_TARGET if (kind, name) == ("Text", "Arrow") else None
            ratio = report.ratio(fits[name] / fits["NumPy"], at_most=CONTAINER_TARGET)
            times = report.ratio(each, at_most=target), report.milliseconds(fits[name])
            lines.append([kind, name, *times, "" if name == "NumPy" else ratio])
    report.print_table(
        "Containers",
        f"Adam on {COLUMNS} columns of {size} known ids, each with a table of {rows:,} x {WIDTH}.",
        ["Ids", "Container", "Host, ns a value", "`fit`, ms a step", "`fit` over NumPy's"],
        lines,
    )
