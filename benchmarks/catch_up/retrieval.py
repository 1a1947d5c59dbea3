"""Recall of two retrieval models with lazy Adam and with catching up, each at its own best rate."""

import argparse
import functools
from collections.abc import Callable, Iterator
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxkv
from benchmarks import report
from benchmarks.options import Options
from examples import retrieval
from examples.retrieval import Arrays, Batch, Dataset

PAIRS_PER_STEP, PENALTY = 2048, 1e-3
_FIRST_RATE, _RATE_FACTOR = 0.004, 2


def _ranking_loss(params: Arrays, batch: Batch) -> jax.Array:
    """Bayesian personalised ranking, with a penalty on the rows read."""
    user, items = params["users"][batch["user"]], params["items"][batch["items"]]
    margin = jnp.sum(user * (items[:, 0] - items[:, 1]), axis=-1)
    size = jnp.sum(user**2, axis=-1) + jnp.sum(items**2, axis=(1, 2))
    return jnp.mean(jax.nn.softplus(-margin) + PENALTY * size)


def _user_factors(params: Arrays, batch: Batch) -> jax.Array:
    return params["users"][batch["user"]]


def _triples(data: Dataset, epochs: int, seed: int) -> Iterator[Batch]:
    rng, log = np.random.default_rng(seed), data.train
    for _ in range(epochs * len(log.users) // PAIRS_PER_STEP):
        places = rng.integers(len(log.users), size=PAIRS_PER_STEP)
        items = log.items[places], rng.integers(data.num_items, size=PAIRS_PER_STEP)
        yield {"user": log.users[places], "items": np.stack(items, axis=1)}


def recall_of_factors(
    data: Dataset, optimizer: optax.GradientTransformation, epochs: int, seed: int = 0
) -> float:
    trainer, params = jaxkv.Trainer(_ranking_loss, optimizer), retrieval.init_params(data, seed)
    del params["watched"]
    state, _ = trainer.fit(trainer.init(params), _triples(data, epochs, seed), progress=False)
    return retrieval.recall_of_state(trainer, state, _user_factors, data)


MODELS = {
    "Matrix factorisation": (recall_of_factors, 30),
    "Two towers": (retrieval.recall_of_towers, retrieval.EPOCHS),
}


def best_rate(recall_at: Callable[[float], float]) -> float:
    """Doubles or halves the rate for as long as that helps."""
    rate, recall_at = _FIRST_RATE, functools.cache(recall_at)
    for factor in _RATE_FACTOR, 1 / _RATE_FACTOR:
        while recall_at(rate * factor) > recall_at(rate):
            rate *= factor
    return rate


def _measured(model: str, mode: str, tuning: Dataset, data: Dataset) -> list[str]:
    def trained(data: Dataset, rate: float) -> float:
        train, epochs = MODELS[model]
        found = train(data, jaxkv.adam(rate, sparse_mode=mode), epochs)
        report.progress(f"{model}, {mode}, rate {rate:g}: {found:.4f}")
        return found

    rate = best_rate(functools.partial(trained, tuning))
    return [f"{trained(data, rate):.3f}", f"{rate:g}"]


def add_options(options: Options) -> None:
    text = "an .npz file with `train` and `test` pairs of user and item (default: MovieLens)"
    options.add_argument("--pairs", type=Path, help=text)


def run(args: argparse.Namespace) -> None:
    """Tunes and trains each model in each mode, and prints the table."""
    path = args.pairs
    train, test = (np.load(path)[x] for x in ("train", "test")) if path else retrieval.load_pairs()
    data = retrieval.dataset_of(train, test)
    is_checked = np.random.default_rng(0).random(len(train)) < 0.1
    tuning = retrieval.dataset_of(train[~is_checked], train[is_checked])
    rows = [
        [model, *(x for mode in ("lazy", "catch_up") for x in _measured(model, mode, tuning, data))]
        for model in MODELS
    ]
    report.print_table(
        "Adam for retrieval",
        f"Held-out Recall@{retrieval.TOP}. Each rate was tuned on a tenth of the training pairs.",
        ["Model", "Lazy", "Its rate", "Catching up", "Its rate"],
        rows,
    )
