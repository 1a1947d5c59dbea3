"""Held-out error against training time on MovieLens, for AdamW in each `sparse_mode`."""

import argparse
import functools
import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from matplotlib.figure import Figure

import jaxkv
from benchmarks import report
from benchmarks.options import Options
from examples.movielens_model import (
    Dataset,
    Params,
    Ratings,
    init_params,
    load_dataset,
    rmse,
    select,
)

BATCH_SIZE = 256
EPOCHS = 10
SEEDS = 5


class Settings(NamedTuple):
    """What is tuned for each mode.

    Attributes:
        rate: The peak of a warm-up and a cosine decay.
        weight_decay: AdamW's, on the four tables.
        penalty: The weight in the loss of the squared factors that a batch reads.
    """

    rate: float
    weight_decay: float
    penalty: float


# What `--tune` finds. Dense and catch-up are one algorithm, so they have the same best settings.
BEST = {
    "lazy": Settings(0.00283, 0.01, 0.08),
    "dense": Settings(0.00283, 0.0025, 0.08),
    "catch_up": Settings(0.00283, 0.0025, 0.08),
}
_GRID = ((0.002, 0.008, 0.032), (0.01, 0.1, 1.0), (0.0, 0.03, 0.08))
_SEARCH_FACTORS = (2, 2**0.5)
_LEAST_GAIN = 2e-5


class Point(NamedTuple):
    """The end of an epoch: the seconds of training so far, and the held-out error."""

    seconds: float
    error: float


def _loss(params: Params, batch: Ratings, penalty: float) -> jax.Array:
    user, movie = batch["user"], batch["movie"]
    users, movies = params["user_factors"][user], params["movie_factors"][movie]
    biases = params["offset"] + params["user_bias"][user] + params["movie_bias"][movie]
    errors = biases + jnp.sum(users * movies, -1) - batch["rating"]
    return jnp.mean(errors**2 + penalty * jnp.sum(users**2 + movies**2, -1))


def _optimizer(mode: str, settings: Settings, steps: int) -> optax.GradientTransformation:
    shape = optax.warmup_cosine_decay_schedule(0.0, 1.0, steps // 20, steps)
    return jaxkv.adamw(
        lambda count: settings.rate * shape(count),
        weight_decay=settings.weight_decay,
        mask=lambda params: {name: name != "offset" for name in params},
        sparse_mode=mode,
    )


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnums=3)
def _epoch(mode: str, steps: int, settings: Settings, carry: Any, batches: Ratings) -> Any:
    optimizer = _optimizer(mode, settings, steps)

    def step(carry: Any, batch: Ratings) -> tuple[Any, None]:
        params, state = carry
        grads = jaxkv.grad(_loss)(jaxkv.current(params, state), batch, settings.penalty)
        updates, state = optimizer.update(grads, state, params)
        return (optax.apply_updates(params, updates), state), None

    return jax.lax.scan(step, carry, batches)[0]


@jax.jit
def _error(carry: Any, ratings: Ratings) -> jax.Array:
    return rmse(jaxkv.settle(*carry)[0], ratings)


def train(mode: str, settings: Settings, data: Dataset, seed: int, epochs: int) -> Iterator[Point]:
    """Trains once. The seed sets the first weights and the order of the ratings."""
    rng, count = np.random.default_rng(seed), len(data.train["rating"])
    steps = epochs * (count // BATCH_SIZE)
    params = init_params(jax.random.key(seed), data)
    carry, seconds = (params, _optimizer(mode, settings, steps).init(params)), 0.0
    for _ in range(epochs):
        order = rng.permutation(count)[: count - count % BATCH_SIZE].reshape(-1, BATCH_SIZE)
        batches = jax.block_until_ready(jax.device_put(select(data.train, order)))
        start = time.perf_counter()
        carry = jax.block_until_ready(_epoch(mode, steps, settings, carry, batches))
        seconds += time.perf_counter() - start
        yield Point(seconds, float(_error(carry, data.held_out)))


def _search(error_of: Callable[[Settings], float]) -> Settings:
    """From the best point of a grid, scales one setting at a time while that lowers the error."""
    best = min(itertools.starmap(Settings, itertools.product(*_GRID)), key=error_of)
    for factor in _SEARCH_FACTORS:
        before = None
        while best != before:
            before = best
            for name in Settings._fields:
                for scale in (factor, 1 / factor):
                    trial = best._replace(**{name: float(f"{getattr(best, name) * scale:.3g}")})
                    if error_of(trial) < error_of(best) - _LEAST_GAIN:
                        best = trial
                        break
    return best


def tune(mode: str, data: Dataset, epochs: int) -> Settings:
    """Finds the best settings on a tenth of the training ratings, never the held-out ones."""
    count = len(data.train["rating"])
    check, rest = (select(data.train, part) for part in np.split(np.arange(count), [count // 10]))
    split = data._replace(train=rest, held_out=check)

    @functools.cache
    def error_of(settings: Settings) -> float:
        *_, last = train(mode, settings, split, seed=0, epochs=epochs)
        report.progress(f"{mode}, {settings}: {last.error:.4f}")
        return last.error

    return _search(error_of)


def _print_results(curves: dict[str, np.ndarray], settings: dict[str, Settings]) -> None:
    """`curves` has each mode's points, by seed and epoch."""
    rows = []
    for mode, points in curves.items():
        seconds, errors = points[:, -1].T.tolist()
        error = f"{statistics.mean(errors):.4f} ± {statistics.stdev(errors):.4f}"
        own = [f"{value:g}" for value in settings[mode]]
        rows.append([f"`{mode}`", *own, error, f"{statistics.median(seconds):.2f}"])
    seeds, epochs, _ = points.shape
    report.print_table(
        "AdamW on MovieLens",
        f"{epochs} epochs in batches of {BATCH_SIZE}. The RMSE is the mean and standard deviation "
        f"over {seeds} seeds. The time is the median, without compiling or evaluating, with JAX "
        f"{jax.__version__} on {report.hardware()}.",
        ["Mode", "Peak rate", "Weight decay", "Penalty", "Held-out RMSE", "Seconds"],
        rows,
    )


def _plot(curves: dict[str, np.ndarray], path: Path) -> None:
    figure = Figure(figsize=(7, 4.2), layout="constrained")
    axes = figure.subplots()
    for mode, points in curves.items():
        seconds, errors = np.median(points[..., 0], axis=0), points[..., 1]
        axes.plot(seconds, errors.mean(axis=0), marker=".", label=mode)
        axes.fill_between(seconds, errors.min(axis=0), errors.max(axis=0), alpha=0.2)
    axes.set(title="AdamW on MovieLens", xlabel="Seconds of training", ylabel="Held-out RMSE")
    axes.set_xlim(left=0)
    axes.grid(alpha=0.3)
    axes.legend(title="Mean and range over seeds")
    figure.savefig(path, dpi=110)


def add_options(options: Options) -> None:
    options.add_count("--seeds", SEEDS, "runs of each mode", least=2)
    options.add_count("--epochs", EPOCHS, "passes over the ratings")
    options.add_plot("the errors", "docs/sparse-modes.png")
    options.add_argument("--tune", action="store_true", help="search for the settings again first")


def run(args: argparse.Namespace) -> None:
    """Trains in each mode, prints the table and writes the plot."""
    data, settings = load_dataset(), BEST
    if args.tune:
        settings = {mode: tune(mode, data, args.epochs) for mode in ("lazy", "catch_up")}
        settings["dense"] = settings["catch_up"]
    runs: dict[str, list[list[Point]]] = {mode: [] for mode in BEST}
    for mode in runs:
        next(train(mode, settings[mode], data, 0, args.epochs))  # Compiles.
    for seed in range(1, args.seeds + 1):  # Modes take turns, so that a slow spell reaches all.
        for mode, own in runs.items():
            report.progress(f"{mode}, seed {seed}")
            own.append(list(train(mode, settings[mode], data, seed, args.epochs)))
    curves = {mode: np.array(own) for mode, own in runs.items()}
    np.testing.assert_allclose(
        curves["catch_up"][..., 1], curves["dense"][..., 1], atol=1e-4, err_msg="The modes differ."
    )
    _print_results(curves, settings)
    _plot(curves, args.plot)
    report.progress(f"wrote {args.plot}")
