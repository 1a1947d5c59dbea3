"""Times a Trainer's step on raw ids beside one on row numbers. Both have batches on the device."""

import gc
import itertools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import jax
import numpy as np

import jaxkv
from benchmarks import report
from benchmarks.rounds import Rounds

from .loops import Batches, Loop
from .models import RATE, Model, first_tables, loss_fn

MOST_FOR_RAW_IDS = 1.4
_BATCHES, _NEW_SHARE = 8, 0.2


def _loss(tables: list[jax.Array], batch: dict[str, jax.Array]) -> jax.Array:
    return loss_fn(tables, [batch[str(i)] for i in range(len(tables))])


class Steps(Loop):
    """`Trainer.step`. If the ids `are_raw`, each table has a vocabulary."""

    def __init__(self, model: Model, batches: Batches, are_raw: bool) -> None:
        sizes = enumerate(rows for rows, _ in model.tables)
        vocabularies = {str(i): jaxkv.Vocabulary(rows) for i, rows in sizes} if are_raw else None
        self._trainer = jaxkv.Trainer(
            _loss, jaxkv.adam(RATE), devices=jax.devices()[:1], vocabularies=vocabularies
        )
        self._state = self._trainer.init(lambda: first_tables(model))
        column: Any = jaxkv.to_keys if are_raw else np.asarray
        given = [{str(i): column(ids) for i, ids in enumerate(own)} for own in batches]
        self._batches = itertools.cycle(jax.device_put(given))
        self.run(2 * len(batches))

    def run(self, steps: int) -> None:
        for batch in itertools.islice(self._batches, steps):
            self._state, self._metrics = self._trainer.step(self._state, batch)
        jax.block_until_ready(self._state)

    def rows(self, table: int, ids: np.ndarray) -> np.ndarray:
        return np.asarray(self._trainer.params(self._state)[table][ids])

    def evicted(self) -> int:
        """How many keys the last step evicted."""
        return sum(int(x) for name, x in self._metrics.items() if name.endswith("/evicted"))


def _with_new_keys(rng: np.random.Generator, batches: Batches) -> Batches:
    def renewed(ids: np.ndarray) -> np.ndarray:
        unseen = rng.integers(2**32, 2**63, ids.shape)
        return np.where(rng.random(ids.shape) < _NEW_SHARE, unseen, ids)

    return [list(map(renewed, own)) for own in batches]


def _row(model: Model, evicts: bool, rounds: Rounds) -> list[str]:
    if evicts:  # With room for one batch, a key is gone before its batch comes round again.
        model = replace(model, tables=[(model.bags * n + 1, n) for _, n in model.tables])
    rng = np.random.default_rng(0)
    batches = [model.draw_batch(rng) for _ in range(_BATCHES)]
    keys, seconds = _with_new_keys(rng, batches) if evicts else batches, {}
    for name, own in {"rows": batches, "raw": keys}.items():
        loop = Steps(model, own, are_raw=name == "raw")
        seconds |= rounds.run({name: loop.seconds})
        evicted = loop.evicted()
        del loop  # A GPU has room for one at a time.
        gc.collect()
    ratio = report.ratio(seconds["raw"] / seconds["rows"], at_most=MOST_FOR_RAW_IDS)
    return [str(model), f"{evicted:,}", *map(report.milliseconds, seconds.values()), ratio]


def raw_over_row_numbers(models: Mapping[str, Model], rounds: Rounds) -> None:
    rows = []
    for (name, model), evicts in itertools.product(models.items(), (False, True)):
        report.progress(f"{name}, raw ids")
        rows.append([name, *_row(model, evicts, rounds)])
    header = ["Model", "Shape", "Evicted a step", "Row numbers", "Raw ids", "Ratio"]
    report.print_table("Raw ids", "Milliseconds for `Trainer.step` with Adam.", header, rows)
