"""The time and memory of saving, restoring, exporting and loading, and what they cost `fit`."""

import argparse
import ctypes
import functools
import os
import re
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxkv
from benchmarks.options import Options
from benchmarks.report import (
    hardware,
    judged,
    megabytes,
    milliseconds,
    print_table,
    progress,
    ratio,
)
from benchmarks.rounds import Rounds, Samples
from benchmarks.workers import Worker
from jaxkv.train.fit._digests import checksum

WIDTH, BATCH_SIZE = 64, 4096
PLACEMENTS = "One device", "Sharded over 4", "With a vocabulary", "In files"


def loss_fn(table: jax.Array, batch: Any) -> jax.Array:
    return jnp.sum(table[batch["id"]] ** 2)


def maker(rows: int) -> Callable[[], jax.Array]:
    return lambda: jax.random.normal(jax.random.key(0), (rows, WIDTH))


def batch_of(rows: int, seed: int = 0) -> dict[str, np.ndarray]:
    return {"id": np.random.default_rng(seed).integers(rows, size=BATCH_SIZE, dtype=np.int32)}


def seconds_of(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    result = jax.block_until_ready(call())
    seconds = time.perf_counter() - start
    del result
    return seconds


class Fresh:
    """What needs a process of its own."""

    def memory(self, folder: str, rows: int, placement: str) -> list[int]:
        """The most bytes that saving, exporting and restoring each hold besides the state."""
        options: dict[str, Any] = {"devices": jax.devices()[:1]}
        if placement == "Sharded over 4":
            options = {"shard": True}
        elif placement == "In files":
            options["offload"] = f"{folder}/rows"
        elif placement == "With a vocabulary":
            full, *_ = jaxkv.Vocabulary(rows).assign(jaxkv.to_keys(np.arange(rows - 1)))
            options["vocabularies"] = {"id": full}
        trainer, path = jaxkv.Trainer(loss_fn, jaxkv.adam(0.1), **options), f"{folder}/memory"
        state, _ = jax.block_until_ready(trainer.step(trainer.init(maker(rows)), batch_of(rows)))
        like = trainer.template(maker(rows))
        calls = [
            lambda: jaxkv.save(path, state),
            lambda: trainer.export(f"{path}.safetensors", state, quantize="int8"),
            lambda: jaxkv.restore(path, like),
        ]
        return list(map(further_memory, calls))

    def first_scores(self, path: str, rows: int) -> float:
        batch = batch_of(rows)
        jnp.zeros(1).block_until_ready()  # Starts the backend.
        return seconds_of(lambda: jaxkv.load(path).apply(loss_fn, batch))


def further_memory(call: Callable[[], Any]) -> int:
    def status(name: str) -> int:
        return 1024 * int(re.findall(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[0])

    ctypes.CDLL(None).malloc_trim(0)  # Or this call could reuse what the last one has freed.
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before, result = status("VmRSS"), jax.block_until_ready(call())
    arrays = [leaf for leaf in jax.tree.leaves(result) if isinstance(leaf, jax.Array)]
    return status("VmHWM") - before - sum(array.nbytes for array in arrays)


def fresh() -> Worker:
    # An empty value gives the system's allocator, as users have it.
    return Worker(
        "benchmarks.checkpoints:Fresh", env={"JAX_NUM_CPU_DEVICES": "4", "GLIBC_TUNABLES": ""}
    )


def beside_orbax(folder: Path, rows: int, rounds: int) -> None:
    import orbax.checkpoint as ocp

    trainer = jaxkv.Trainer(loss_fn, jaxkv.adam(0.1), devices=jax.devices()[:1])
    like = trainer.template(maker(rows))
    # Zeros, as in a new optimizer's state, would compress to nothing.
    draw = lambda x: jax.random.normal(jax.random.key(1), x.shape) if x.ndim else x  # noqa: E731
    state = trainer.init(maker(rows))
    state = jax.tree.map(draw, state.replace(run=None)).replace(run=state.run)
    jax.block_until_ready(state)
    arrays, types, orbax = jax.tree.leaves(state), jax.tree.leaves(like), ocp.StandardCheckpointer()

    def save_plainly() -> None:
        with (folder / "plain").open("wb") as file:
            file.writelines(np.asarray(array).data for array in arrays)
            file.flush()
            os.fsync(file.fileno())

    calls = {
        ("Save", "jaxkv"): lambda: jaxkv.save(folder / "jaxkv", state),
        ("Save", "Orbax"): lambda: (
            orbax.save(folder / "orbax", arrays, force=True),
            orbax.wait_until_finished(),
        ),
        ("Save", "plain"): save_plainly,
        ("Restore", "jaxkv"): lambda: jaxkv.restore(folder / "jaxkv", like),
        ("Restore", "Orbax"): lambda: orbax.restore(folder / "orbax", types),
        ("Restore", "plain"): lambda: np.fromfile(folder / "plain", np.uint8),
    }
    timers = {name: lambda _, call=call: seconds_of(call) for name, call in calls.items()}
    times = Rounds(rounds, 0).run(timers)
    print_table(
        "Beside Orbax",
        f"Milliseconds for {megabytes(sum(x.nbytes for x in arrays))}, read from the page cache.",
        ["Call", "jaxkv", "Orbax", "One plain file", "Over Orbax"],
        [
            [
                call,
                *(milliseconds(times[call, own]) for own in ("jaxkv", "Orbax", "plain")),
                ratio(times[call, "jaxkv"] / times[call, "Orbax"], at_most=1.2),
            ]
            for call in ("Save", "Restore")
        ],
    )


def memory(folder: Path, rows: int, rounds: int) -> None:
    lines = []
    for placement in PLACEMENTS:
        found = []
        for size in rows // 4, 10 * (rows // 4):
            with fresh() as worker:
                found += worker.call("memory", folder=str(folder), rows=size, placement=placement)
        cells = [
            f"{megabytes(a)}, {megabytes(b)}" for a, b in zip(found[:3], found[3:], strict=True)
        ]
        lines.append([placement, *cells, judged("", max(found) / 1e6, at_most=512)[2:]])
    caption = f"Peak memory besides the state, for {rows // 4:,} rows and ten times as many."
    print_table("Host memory", caption, ["Table", "Save", "Export", "Restore", "In MB"], lines)


def serving(folder: Path, rows: int, rounds: int) -> None:
    sizes, lines = (rows // 4, 10 * (rows // 4)), []
    for kind in None, "float16", "int8", "int4":
        paths = [folder / f"{size}.safetensors" for size in sizes]
        for path, size in zip(paths, sizes, strict=True):
            jaxkv.export(path, maker(size)(), kind)
        times: list[list[float]] = [[], []]
        for _ in range(rounds):
            for own, path, size in zip(times, paths, sizes, strict=True):
                with fresh() as worker:
                    own.append(worker.call("first_scores", path=str(path), rows=size))
        small, large = (Samples(tuple(own)) for own in times)
        share = paths[1].stat().st_size / (sizes[1] * WIDTH * 4)
        size_cell = judged(f"{share:.3f}", share, at_most=0.3 if kind == "int8" else None)
        cells = milliseconds(small), milliseconds(large), ratio(large / small, at_most=1.2)
        lines.append([str(kind), size_cell, *cells])
    caption = "Milliseconds from `load` to the first scores, in a new process, with compiling."
    header = ["quantize", "Size over float32", *(f"{size:,} rows" for size in sizes), "Ratio"]
    print_table("Exports", caption, header, lines)


def callbacks(folder: Path, rows: int, rounds: int) -> None:
    trainer, lines = jaxkv.Trainer(loss_fn, jaxkv.adam(0.1), devices=jax.devices()[:1]), []
    state, losses = trainer.init(maker(rows // 2)), []

    def timer(batches: list[Any], callbacks: list[Any], _: int) -> float:
        nonlocal state
        start = time.perf_counter()
        state, _ = trainer.fit(state, batches, progress=False, callbacks=callbacks)
        return (time.perf_counter() - start) / len(batches)

    kinds = [], [lambda step, metrics: losses.append(float(metrics["loss"]))]
    for count in 256, BATCH_SIZE:
        batches = [{"id": batch_of(rows // 2, seed)["id"][:count]} for seed in range(512)]
        timers = {len(own): functools.partial(timer, batches, own) for own in kinds}
        plain, logged = Rounds(4 * rounds, 0).run(timers).values()
        cells = milliseconds(plain), milliseconds(logged), ratio(logged / plain, at_most=1.05)
        lines.append([str(count), *cells])
    header = ["Ids a step", "Without", "With a callback", "Ratio"]
    print_table("Callbacks", "Milliseconds for a step of `fit`.", header, lines)


def batch_checks(folder: Path, rows: int, rounds: int) -> None:
    def loss_fn(table: jax.Array, batch: Any) -> jax.Array:
        return sum(jnp.sum(table[ids] ** 2) for ids in batch.values())

    trainer, lines = jaxkv.Trainer(loss_fn, jaxkv.adam(0.1), devices=jax.devices()[:1]), []
    state, rng = trainer.init(maker(size := rows // 20)), np.random.default_rng(0)

    def timer(batches: list[Any], checkpoint: Path | None, _: int) -> float:
        """The time from one batch to the next, which leaves the save at the end out."""
        nonlocal state
        times = []
        timed = (times.append(time.perf_counter()) or batch for batch in batches)
        state, _ = trainer.fit(state, timed, progress=False, checkpoint=checkpoint)
        return (times[-1] - times[40]) / (len(times) - 41)

    def alone(batches: list[Any], _: int) -> float:
        return seconds_of(lambda: [checksum(batch, 0) for batch in batches]) / len(batches)

    for columns, count, steps in (1, 256, 2048), (1, BATCH_SIZE, 512), (26, BATCH_SIZE, 72):
        for dtype in np.int32, np.int64:
            ids = rng.integers(size, size=(steps, columns, count), dtype=dtype)
            batches = [dict(enumerate(own)) for own in ids]
            timers = {x: functools.partial(timer, batches, x) for x in (None, folder / "run")}
            timers["alone"] = functools.partial(alone, batches)
            plain, checked, own = Rounds(4 * rounds, 0).run(timers).values()
            cells = milliseconds(plain), ratio(checked / plain, at_most=1.02), ratio(own / plain)
            lines.append([f"{columns} x {count}", np.dtype(dtype).name, *cells])
    header = ["Ids a step", "Type", "Milliseconds", "With a checkpoint", "The checksum's share"]
    print_table("Checking batches", "A step of `fit`, which sums up each batch.", header, lines)


SECTIONS = {x.__name__: x for x in (beside_orbax, memory, serving, callbacks, batch_checks)}


def add_sections(options: Options, sections: Iterable[str], rounds: int) -> None:
    """The options of a benchmark whose sections each take a folder, the rows and the rounds."""
    options.add_selection("--sections", sections, "parts of the report")
    options.add_rounds(rounds, turn_seconds=None)
    options.add_argument("--folder", help="on the disk to measure (the temporary one)")


def add_options(options: Options) -> None:
    add_sections(options, SECTIONS, rounds=5)
    options.add_count("--rows", 2_604_167, "of the table; the default takes 2 GB under Adam")


def run(args: argparse.Namespace, sections: Mapping[str, Any] = SECTIONS) -> None:
    """Runs the sections that the command line selects."""
    print(f"{hardware()}; JAX {jax.__version__}\n")
    for name in args.sections:
        progress(name)
        with tempfile.TemporaryDirectory(dir=args.folder) as folder:
            sections[name](Path(folder).resolve(), args.rows, args.rounds)
