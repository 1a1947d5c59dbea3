"""The size and time of deltas, and `top_k` beside faiss's exact search."""

import argparse
import functools
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jaxkv
from benchmarks import checkpoints
from benchmarks.checkpoints import further_memory, seconds_of
from benchmarks.contenders.agreement import DisagreementError
from benchmarks.options import Options
from benchmarks.report import judged, milliseconds, print_table, ratio
from benchmarks.rounds import Rounds, Samples
from benchmarks.workers import Worker

WIDTH, IDS, QUERIES, TOP, DAYS = 64, 4096, 256, 20, 100
KINDS = None, "float16", "int8", "int4"
ROW_BYTES = {None: 4 * WIDTH, "float16": 2 * WIDTH, "int8": WIDTH + 8, "int4": WIDTH // 2 + 8}
KEY_BYTES = 8


class Drift:
    """A table with a vocabulary. Each day some rows change, and a tenth of those get new keys."""

    def __init__(self, folder: Path, rows: int, kind: str | None, has_keys: bool = True) -> None:
        self._rng, self._kind, self._has_keys = np.random.default_rng(0), kind, has_keys
        self.table = self._rng.standard_normal((rows, WIDTH), np.float32)
        self.ids = self._rng.integers(2**62, size=rows - 1)
        self.folder = Path(tempfile.mkdtemp(dir=folder))
        self._list_keys()

    def change(self, count: int) -> None:
        rows = self._rng.choice(len(self.ids), count, replace=False)
        self.table[rows] = self._rng.standard_normal((count, WIDTH), np.float32)
        self.ids[rows[: count // 10]] = self._rng.integers(2**62, size=count // 10)
        self._list_keys()

    def export(self, name: str, since: Any = None) -> Path:
        options = {"since": since, "vocabularies": self._vocabularies, "tables": True}
        jaxkv.export(self.folder / name, {"items": self.table}, self._kind, **options)
        return self.folder / name

    def _list_keys(self) -> None:
        make = functools.partial(jaxkv.Vocabulary.from_keys, self.ids, tables=["items"])
        self._vocabularies = {"id": make()} if self._has_keys else None


def timed(calls: dict[Any, Callable[[], Any]], rounds: int) -> list[Samples]:
    timers = {
        name: lambda count, call=call: sum(seconds_of(call) for _ in range(count))
        for name, call in calls.items()
    }
    return list(Rounds(rounds, 0.1).run(timers).values())


def deltas(folder: Path, rows: int, rounds: int) -> None:
    lines, count = [], rows // 100
    for kind in KINDS:
        updates = {}
        for size in 10 * rows, rows:
            drift = Drift(folder, size, kind)
            base = drift.export("base")
            drift.change(count)
            delta = drift.export("delta", base)
            updates[size] = functools.partial(jaxkv.load(base).updated, delta)
        large, small = timed(updates, rounds)
        calls = {x: functools.partial(drift.export, "again", x) for x in (None, base)}
        whole, changes = timed(calls, rounds)
        share = delta.stat().st_size / (count * ROW_BYTES[kind] + count // 10 * 2 * KEY_BYTES)
        cells = [judged(f"{share:.2f}", share, at_most=1.3), milliseconds(changes)]
        cells += [ratio(changes / whole, at_most=1), milliseconds(small)]
        lines.append([str(kind), *cells, ratio(large / small, at_most=1.3)])
    caption = (
        f"{count:,} of {rows:,} rows change, and a tenth of those get new keys. Times are in ms. "
        f"A key that comes or goes counts as {KEY_BYTES} bytes."
    )
    header = ["quantize", "Size over its rows and keys", "Writing", "Over a whole export"]
    print_table("Deltas", caption, [*header, "`updated`", "At ten times the rows"], lines)


def single_rows(params: Any, batch: Any) -> jax.Array:
    return (params["items"][batch["id"]] ** 2).sum(-1)


def bags(params: Any, batch: Any) -> jax.Array:
    return (jaxkv.embedding_bag(params["items"], batch["id"]) ** 2).sum(-1)


def after_deltas(folder: Path, rows: int, rounds: int) -> None:
    lines, rng = [], np.random.default_rng(1)
    for kind, has_keys in (None, False), (None, True), ("int8", False), ("int8", True):
        drift = Drift(folder, rows, kind, has_keys)
        model = jaxkv.load(drift.export("0"))
        for day in range(DAYS):
            drift.change(rows // 100)
            model = model.updated(drift.export(f"delta-{day}", model))
        models, cells = (jaxkv.load(drift.export("whole")), model), []
        for fn, shape in (single_rows, [256]), (single_rows, [IDS]), (bags, [1024, 20]):
            drawn = rng.integers(rows - 1, size=(64, *shape), dtype=np.int32)
            batches = [{"id": ids} for ids in (drift.ids[drawn] if has_keys else drawn)]
            if not np.array_equal(*(own.apply(fn, batches[0]) for own in models)):
                raise DisagreementError("An updated model's scores are not a whole export's.")
            calls = {own: functools.partial(_apply_to_each, own, fn, batches) for own in models}
            fresh, updated = timed(calls, rounds)
            cells += [
                f"{1e3 * fresh.median / len(batches):.2f}",
                ratio(updated / fresh, at_most=1.3),
            ]
        lines.append([str(kind), "Raw" if has_keys else "Rows", *cells])
    caption = f"Milliseconds for a fresh export, and the ratio after {DAYS} deltas of 1% each."
    header = [x for name in ("256 ids", f"{IDS} ids", "1024 bags of 20") for x in (name, "Ratio")]
    print_table("`apply` after deltas", caption, ["quantize", "Ids", *header], lines)


def _apply_to_each(model: jaxkv.ExportedModel, fn: Any, batches: list[Any]) -> None:
    for batch in batches:
        model.apply(fn, batch)


def queries_of(count: int) -> np.ndarray:
    return np.random.default_rng(1).standard_normal((count, WIDTH), np.float32)


class Fresh:
    """What needs a process of its own."""

    def memory(self, path: str) -> int:
        """The most bytes that a first search holds, besides the file's pages."""
        jax.numpy.zeros(1).block_until_ready()  # Starts the backend.
        (model := jaxkv.load(path)).verify()
        return further_memory(lambda: model.top_k(queries_of(QUERIES), "items", TOP))


def top_k(folder: Path, rows: int, rounds: int) -> None:
    import faiss

    lines = []
    for kind in KINDS:
        drift = Drift(folder, rows + 1, kind)
        model, index = jaxkv.load(path := drift.export("whole")), faiss.IndexFlatIP(WIDTH)
        index.add(model.params()["items"][:-1])
        cells = []
        for count in QUERIES, 1:
            calls = {
                "jaxkv": functools.partial(model.top_k, queries_of(count), "items", TOP),
                "faiss": functools.partial(index.search, queries_of(count), TOP),
            }
            (ids, scores), (expected, places) = (call() for call in calls.values())
            is_same = np.mean(ids == drift.ids[places]) > 0.99  # Rounding may swap neighbours.
            if not (is_same and np.allclose(scores, expected, rtol=1e-5)):
                raise DisagreementError("top_k and faiss find different rows.")
            own, theirs = timed(calls, rounds)
            cells += [milliseconds(own), ratio(own / theirs, at_most=1.2 if count > 1 else None)]
        with Worker("benchmarks.serving:Fresh", env={"GLIBC_TUNABLES": ""}) as worker:
            peak = worker.call("memory", path=str(path)) / 1e6
        lines.append([str(kind), *cells, judged(f"{peak:.0f}", peak, at_most=256)])
    caption = (
        f"Milliseconds for the best {TOP} of {rows:,} raw ids. faiss {faiss.__version__} has "
        "the same rows in float32, in an `IndexFlatIP`."
    )
    header = ["quantize", f"{QUERIES} queries", "Over faiss", "1 query", "Over faiss", "Peak MB"]
    print_table("`top_k`", caption, header, lines)


SECTIONS = {x.__name__: x for x in (deltas, after_deltas, top_k)}


def add_options(options: Options) -> None:
    checkpoints.add_sections(options, SECTIONS, rounds=7)
    options.add_count("--rows", 1_000_000, "of the table")


def run(args: argparse.Namespace) -> None:
    checkpoints.run(args, SECTIONS)
