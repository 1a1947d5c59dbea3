"""What raw ids cost beside hashed ones and beside TorchRec, and what offloading costs."""

import contextlib
import functools
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import jaxkv
from benchmarks import report
from benchmarks.contenders.lineup import RULES
from benchmarks.contenders.with_jax import make_optimizer, squared_error
from benchmarks.raw_ids.streams import KNOWN, RawStream
from benchmarks.rounds import Rounds, Samples
from benchmarks.workers import Worker
from benchmarks.workloads import Workload
from jaxkv.tables.cache import _rows as cached_rows

TARGETS = {KNOWN: 1.3, "evicting": 1.6}
TORCHREC_TARGET, GROWTH_TARGET, OFFLOAD_TARGET = 3, 1.3, 2
CACHED_SHARE = 0.2


def _loss(table: jax.Array, batch: dict[str, jax.Array]) -> Any:
    return squared_error([table], [batch["ids"]], [batch["target"]])


class RawLoop:
    """The object that a worker serves: a Trainer, with the host's work on each batch."""

    def load(self, workload: dict[str, Any], stream: str, rule: str, kind: str) -> None:
        """`kind` is "hashed", "raw", or for offloaded hashed ids "memory", "files" or "cached"."""
        own = Workload(**workload)
        (rows,), self._stream = own.rows, RawStream(own.rows[0], own.ids_per_table, stream)
        self._folder, self._target = (
            tempfile.TemporaryDirectory(),
            jnp.ones((own.ids_per_table, own.width)),
        )
        options: dict[str, Any] = {
            "offload": self._folder.name if kind == "files" else kind in ("memory", "cached"),
            "cache": CACHED_SHARE if kind == "cached" else None,
        }
        self._ids = functools.partial(jaxkv.hash_ids, num_rows=rows)
        if kind == "raw":
            full = jaxkv.Vocabulary(rows)
            for ids in self._stream.commonest():
                full = _assign(full, jaxkv.to_keys(ids))
            options, self._ids = {"vocabularies": {"ids": full}}, lambda ids: ids
        self._trainer = jaxkv.Trainer(_loss, make_optimizer(jaxkv, rule), **options)
        self._state = self._trainer.init(lambda: jnp.zeros((rows, own.width)))
        self.run(5)

    def run(self, steps: int) -> float:
        """Takes steps, and returns the seconds they took."""
        batches = self._stream.take(steps)
        start = time.perf_counter()
        for ids in batches:
            batch = {"ids": self._ids(ids), "target": self._target}
            self._state, self._metrics = self._trainer.step(self._state, batch)
        jax.block_until_ready(self._state)
        return time.perf_counter() - start

    def new_keys(self) -> int:
        """How many the last step admitted."""
        return int(self._metrics["ids/admitted"])


class FitLoop(RawLoop):
    """The same in `fit`, which reads a batch ahead, on ids that have been hashed beforehand."""

    def load(self, workload: dict[str, Any], stream: str, rule: str, kind: str) -> None:
        super().load(workload, stream, rule, kind)
        if kind == "cached":  # A cache that is not full yet evicts nothing.
            self.run(4 * workload["rows"][0] // len(self._target))

    def run(self, steps: int) -> float:
        return self._fit(self._stream.take(steps))

    def traffic(self) -> list[float]:
        """The hit rate, the bytes of rows that a step moves, and those of its distinct weights."""
        batches = self._stream.take(steps := 16)
        with mock.patch.object(cached_rows, "_swap", wraps=cached_rows._swap) as swap:
            self._fit(batches)
        entered = sum(x.nbytes for call in swap.call_args_list for x in call.args[2])
        distinct = np.mean([len(np.unique(self._ids(ids))) for ids in batches])
        hit_rate = float(self._metrics["cache/hit_rate"].mean())
        return [hit_rate, 2 * entered / steps, float(distinct) * self._target[0].nbytes]

    def _fit(self, raw: Any) -> float:
        batches = [{"ids": self._ids(ids), "target": self._target} for ids in raw]
        start = time.perf_counter()
        self._state, self._metrics = self._trainer.fit(self._state, batches, progress=False)
        self._state.step.block_until_ready()
        return time.perf_counter() - start


_assign = jax.jit(lambda vocabulary, keys: vocabulary.assign(keys)[0], donate_argnums=0)


def _time(
    rounds: Rounds,
    loops: Mapping[str, dict[str, Any]],
    ask: tuple[str, str] | None = None,
    torch: str = "",
    loop: str = "RawLoop",
) -> tuple[dict[str, Samples], Any]:
    """Each loop's times, and what one of them answers to a further call."""
    with contextlib.ExitStack() as stack:
        workers = {}
        for name, given in loops.items():
            peer = given["kind"] == "torchrec"
            target = (
                ("benchmarks.contenders.with_torchrec:ManagedLoop", torch)
                if peer
                else (f"{__name__}:{loop}",)
            )
            workers[name] = stack.enter_context(Worker(*target, env={"JAX_PLATFORMS": "cpu"}))
            workers[name].call("load", **given | {"workload": vars(given["workload"])})
        times = rounds.run({k: lambda n, x=x: x.call("run", steps=n) for k, x in workers.items()})
        return times, ask and workers[ask[0]].call(ask[1])


def run_raw_ids(
    rounds: Rounds, workload: Workload, rules: Sequence[str], torch: str | None
) -> None:
    """Prints a step on raw ids beside one on hashed ids, and with `torch` beside TorchRec's."""
    rows = []
    for rule in rules:
        for stream, target in TARGETS.items():
            report.progress(f"Raw ids, {rule}, {stream}")
            given = {"workload": workload, "stream": stream, "rule": rule}
            loops = {
                kind: given | {"kind": kind}
                for kind in ["hashed", "raw", *["torchrec"] * bool(torch)]
            }
            times, new = _time(rounds, loops, ("raw", "new_keys"), torch or "")
            ours, peer = times["raw"], times.get("torchrec")
            row = [RULES[rule], str(new), *map(report.milliseconds, (times["hashed"], ours))]
            row.append(report.ratio(ours / times["hashed"], at_most=target))
            rows.append(
                [
                    *row,
                    *(
                        [
                            report.milliseconds(peer),
                            report.ratio(peer / ours, at_least=TORCHREC_TARGET),
                        ]
                        if peer
                        else ["", ""]
                    ),
                ]
            )
    report.print_table(
        "Raw ids",
        f"Milliseconds for a step with the host's work, on {workload}. The vocabulary is full.",
        ["Rule", "New keys a step", "Hashed", "Raw", "Ratio", "TorchRec", "Times faster"],
        rows,
    )
    rows, larger = [], replace(workload, rows=(10 * workload.rows[0],))
    for stream in TARGETS:
        report.progress(f"Ten times the vocabulary, {stream}")
        given = {"stream": stream, "rule": rules[-1], "kind": "raw"}
        small, large = _time(rounds, {str(x): given | {"workload": x} for x in (workload, larger)})[
            0
        ].values()
        rows.append(
            [
                stream,
                *map(report.milliseconds, (small, large)),
                report.ratio(large / small, at_most=GROWTH_TARGET),
            ]
        )
    sizes = [f"{x.rows[0]:,} rows" for x in (workload, larger)]
    report.print_table(
        "Ten times the vocabulary",
        f"Milliseconds for {RULES[rules[-1]]}.",
        ["Keys", *sizes, "Ratio"],
        rows,
    )


def run_offload(rounds: Rounds, workload: Workload, rules: Sequence[str]) -> None:
    """Prints an offloaded `fit` beside a plain one, with a cache and without."""
    rows = []
    for rule in rules:
        report.progress(f"Offloading, {rule}")
        given = {"workload": workload, "stream": KNOWN, "rule": rule}
        loops = {kind: given | {"kind": kind} for kind in ("hashed", "memory", "cached", "files")}
        times, (hit_rate, *sizes) = _time(rounds, loops, ("cached", "traffic"), loop="FitLoop")
        ratios = [times[kind] / times["hashed"] for kind in ("memory", "cached")]
        rows.append(
            [
                RULES[rule],
                *map(report.milliseconds, times.values()),
                *(report.ratio(ratio, at_most=OFFLOAD_TARGET) for ratio in ratios),
                f"{hit_rate:.2f}",
                *(f"{x / 1e3:.0f} kB" for x in sizes),
            ]
        )
    report.print_table(
        "Offloading",
        f"Milliseconds for a step of `Trainer.fit` on {workload}. The cache has {CACHED_SHARE:.0%} "
        "of the rows. The CPU is both the host and the device.",
        [
            *("Rule", "Plain", "In memory", "Cached", "In files"),
            *("Memory over plain", "Cached over plain", "Hit rate"),
            *("Moved by the cache", "Distinct rows"),
        ],
        rows,
    )
