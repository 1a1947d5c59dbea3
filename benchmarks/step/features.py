"""What each feature costs `fit`, beside plain Adam on the same ids."""

import functools
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxkv
from benchmarks import report
from benchmarks.contenders.with_jax import squared_error
from benchmarks.raw_ids.streams import KNOWN, RawStream
from benchmarks.rounds import Rounds, Samples
from benchmarks.workers import Worker
from benchmarks.workloads import Workload

_RATE, _EVERY = 1e-3, 4
_LEAST_WARM_STEPS, _MOST_WARM_STEPS = 20, 2000


def _adam(**options: Any) -> optax.GradientTransformation:
    return jaxkv.adam(_RATE, **options)


@dataclass(frozen=True)
class Feature:
    """A way to train, and the most times that it should take as long as the plain one.

    `stream` is a kind of `RawStream`. Unless the feature `has_vocabularies`, its ids are hashed to
    rows before the clock starts.
    """

    title: str = "Plain"
    target: float = 1
    optimizer: Callable[[], optax.GradientTransformation] = _adam
    options: Mapping[str, Any] = field(default_factory=dict)
    stream: str = KNOWN
    has_vocabularies: bool = False


FEATURES = {
    "clip": Feature(
        "`clip_by_global_norm`", 1.4, lambda: optax.chain(jaxkv.clip_by_global_norm(1.0), _adam())
    ),
    "lazy": Feature("`lazy(optax.adam)`", 1.3, lambda: jaxkv.lazy(optax.adam(_RATE))),
    "ema": Feature("`ema`", 1.6, lambda: jaxkv.ema(_adam(), 0.999)),
    "accumulate": Feature(
        f"`accumulate`, for each of {_EVERY} batches",
        1.2,
        lambda: jaxkv.accumulate(_adam(), _EVERY),
    ),
    "catch_up": Feature('`"catch_up"`', 2, lambda: _adam(sparse_mode="catch_up")),
    "offload": Feature("`offload=True`", 2, options={"offload": True}),
    "cache": Feature("`offload=True, cache=0.2`", 2, options={"offload": True, "cache": 0.2}),
    "evicting": Feature(
        "A full vocabulary that evicts", 2, stream="evicting", has_vocabularies=True
    ),
}


class _Fit:
    """A trainer on one workload, with an endless stream of batches."""

    def __init__(self, workload: Workload, feature: Feature) -> None:
        self._rows = {f"table_{i}": rows for i, rows in enumerate(workload.rows)}
        count, self._is_raw = workload.ids_per_table, feature.has_vocabularies
        self._streams = {
            k: RawStream(rows, count, feature.stream) for k, rows in self._rows.items()
        }
        target = jnp.ones((count // workload.bag_size, workload.width))

        def loss(tables: dict[str, jax.Array], batch: dict[str, jax.Array]) -> Any:
            ids = [batch[name] for name in tables]
            return squared_error([*tables.values()], ids, [target] * len(ids))

        options, self._has_cache = dict(feature.options), "cache" in feature.options
        if self._is_raw:
            options["vocabularies"] = {name: self._full(name) for name in self._rows}
        self._trainer = jaxkv.Trainer(loss, feature.optimizer(), **options)
        self._state = self._trainer.init(
            lambda: {k: jnp.zeros((rows, workload.width)) for k, rows in self._rows.items()}
        )
        # Long enough to fill a cache, and for rows to lag as they do in a long run.
        self.run(np.clip(2 * max(workload.rows) // count, _LEAST_WARM_STEPS, _MOST_WARM_STEPS))

    def _full(self, name: str) -> jaxkv.Vocabulary:
        ids = np.concatenate(list(self._streams[name].commonest()))
        return jaxkv.Vocabulary.from_keys(ids)

    def run(self, steps: int) -> float:
        """Returns the seconds that `fit` takes for so many steps, by whole accumulations."""
        count = steps + -steps % _EVERY
        columns = {name: stream.take(count) for name, stream in self._streams.items()}
        if not self._is_raw:
            columns = {k: np.asarray(jaxkv.hash_ids(x, self._rows[k])) for k, x in columns.items()}
        batches = [{name: ids[i] for name, ids in columns.items()} for i in range(count)]
        start = time.perf_counter()
        self._state, history = self._trainer.fit(self._state, batches, progress=False)
        # Waiting for the whole state would also bring a cache's rows home, which no step does.
        jax.block_until_ready(history["loss"] if self._has_cache else self._state)
        return (time.perf_counter() - start) * steps / count


class Fits:
    """The object that the worker serves: a feature's trainer, and the plain one."""

    def __init__(self) -> None:
        self._fits: dict[bool, _Fit] = {}
        self._stream = ""

    def load(self, workload: dict[str, Any], name: str) -> None:
        own, feature = Workload(**workload), FEATURES[name]
        self._fits.pop(False, None)
        if feature.stream != self._stream:
            self._fits.clear()
            self._fits[True], self._stream = (
                _Fit(own, Feature(stream=feature.stream)),
                feature.stream,
            )
        self._fits[False] = _Fit(own, feature)

    def run(self, is_plain: bool, steps: int) -> float:
        return self._fits[is_plain].run(steps)


def _time(rounds: Rounds, workload: Workload, names: Sequence[str]) -> dict[str, list[Samples]]:
    """For each feature, the times of the plain `fit` and its own."""
    times = {}
    with Worker(f"{__name__}:Fits", env={"JAX_PLATFORMS": "cpu"}) as worker:

        def take_steps(is_plain: bool, steps: int) -> float:
            return worker.call("run", is_plain=is_plain, steps=steps)

        for name in names:
            report.progress(f"{name} on {workload}")
            worker.call("load", workload=vars(workload), name=name)
            timers = {x: functools.partial(take_steps, x) for x in (True, False)}
            times[name] = list(rounds.run(timers).values())
    return times


def run(rounds: Rounds, workloads: Mapping[str, Workload], names: Sequence[str]) -> None:
    """Prints each feature's time over that of plain Adam, on each workload with Zipf ids."""
    workloads = {key: replace(own, zipf=True) for key, own in workloads.items()}
    times = {key: _time(rounds, workload, names) for key, workload in workloads.items()}
    report.print_table(
        "Workloads of the features",
        "Milliseconds for a step of a plain `fit` with Adam.",
        ["Workload", "Tables and ids", "Plain"],
        [[k, str(x), report.milliseconds(times[k][names[0]][0])] for k, x in workloads.items()],
    )
    rows = []
    for name in names:
        ratios = [own[name][1] / own[name][0] for own in times.values()]
        mean = statistics.geometric_mean(ratio.median for ratio in ratios)
        judged = report.judged(f"{mean:.2f}", mean, at_most=FEATURES[name].target)
        rows.append([FEATURES[name].title, *map(report.ratio, ratios), judged])
    report.print_table(
        "Features",
        "Times as long as a plain `fit` with Adam.",
        ["With", *workloads, "Geometric mean"],
        rows,
    )
