"""The examples' scores when row-wise Adagrad's sum starts at 0 or at 0.1, each at its best rate.

Only the tables' optimizer varies. The loss, the length of training and the optimizers of the other
parameters are the example's.
"""

import argparse
import functools
import itertools
import statistics
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
from sklearn.metrics import roc_auc_score

import jaxkv
from benchmarks import report
from benchmarks.options import Options
from examples import dlrm, flights, movielens_model, retrieval, word2vec

Optimizer = optax.GradientTransformation

# The sum's start, and epsilon. FBGEMM adds 1e-8 outside the root, which is about 1e-16 inside.
STARTS = {"0.1": (0.1, 1e-7), "0": (0.0, 1e-7), "0, `eps=1e-16`": (0.0, 1e-16)}
SEEDS = 3
USUAL_POWER = -3  # Rates are powers of two. This one is near those that people try first.
_COARSE_POWERS = range(-7, 10, 2)
_MARGIN = 2  # The best rate has been compared with those this many doublings to either side.
_FARTHEST_POWER = 20


class Task(NamedTuple):
    """A model and its data.

    Attributes:
        init: Gives the first weights for a seed.
        batches: Gives all batches for a seed, stacked.
        optimizer: Gives the whole model's optimizer, from that of the tables.
        score: Measures trained weights on the examples that `batches` leaves out.
    """

    init: Callable[[int], Any]
    batches: Callable[[int], Any]
    loss: Callable[[Any, Any], jax.Array]
    optimizer: Callable[[Callable[..., Optimizer]], Optimizer]
    score: Callable[[Any], float]


def _shuffled(columns: dict[str, Any], size: int, epochs: int, seed: int) -> dict[str, Any]:
    rng, count = np.random.default_rng(seed), len(next(iter(columns.values())))
    order = np.concatenate([rng.permutation(count) for _ in range(epochs)])
    return {name: x[order[len(order) % size :].reshape(-1, size)] for name, x in columns.items()}


def _split(columns: dict[str, Any], is_checked: np.ndarray) -> tuple[dict[str, Any], ...]:
    return tuple({k: x[part] for k, x in columns.items()} for part in (~is_checked, is_checked))


def _auc(labels: np.ndarray, scores: jax.Array) -> float:
    return roc_auc_score(labels, scores) if np.isfinite(scores).all() else np.nan


def _ratings(tuning: bool, tiny: bool) -> Task:
    data = movielens_model.load_dataset()
    train, test = data.train, data.held_out
    if tuning:
        train, test = _split(train, np.arange(len(train["rating"])) % 10 == 0)
    return Task(
        lambda seed: movielens_model.init_params(jax.random.key(seed), data._replace(train=train)),
        functools.partial(_shuffled, train, 2048, 1 if tiny else 20),
        movielens_model.loss_fn,
        lambda tables: jaxkv.partition(
            {True: tables(), False: jaxkv.adagrad(0.05, initial_accumulator_value=1e-6)},
            lambda params: {name: name != "offset" for name in params},
        ),
        lambda params: float(movielens_model.rmse(params, test)),
    )


def _clicks(tuning: bool, tiny: bool) -> Task:
    train, test, rows = dlrm.load_examples()
    if tuning:
        by_user = pd.Series(train["user"]).groupby(train["user"])
        is_late = by_user.cumcount() >= 0.9 * by_user.transform("size")
        train, test = _split(train, is_late.to_numpy())
    return Task(
        functools.partial(dlrm.init_params, rows, train["numbers"].shape[1]),
        functools.partial(_shuffled, train, dlrm.BATCH_SIZE, 1 if tiny else dlrm.EPOCHS),
        dlrm.loss_fn,
        lambda tables: dlrm.optimizer_with(tables()),
        lambda params: _auc(test["label"], jax.jit(dlrm.log_odds)(params, test)),
    )


def _flights(tuning: bool, tiny: bool) -> Task:
    train, test = flights.load_flights(7 if tiny else 365)
    if tuning:
        train, test = _split(train, np.arange(len(train["late"])) % 10 == 0)
    return Task(
        flights.init_wide_and_deep,
        functools.partial(_shuffled, train, flights.BATCH_SIZE, flights.EPOCHS),
        functools.partial(flights.loss_fn, flights.wide_and_deep),
        lambda tables: flights.optimizer_with(tables()),
        lambda params: _auc(test["late"], flights.wide_and_deep(params, test)),
    )


def _towers(tuning: bool, tiny: bool) -> Task:
    train, test = retrieval.load_pairs()
    if tuning:
        is_late = pd.Series(train[:, 0]).groupby(train[:, 0]).cumcount(ascending=False) < 5
        train, test = train[~is_late], train[is_late]
    data = retrieval.dataset_of(train, test)

    def batches(seed: int) -> Any:
        each = retrieval.batches(data, 1 if tiny else retrieval.EPOCHS, seed)
        return jax.tree.map(lambda *columns: np.stack(columns), *each)

    def score(params: retrieval.Arrays) -> float:
        def recommend(batch: retrieval.Batch, seen: list[np.ndarray]) -> np.ndarray:
            scores = np.array(retrieval.user_tower(params, batch) @ retrieval.item_tower(params).T)
            for own, items in zip(scores, seen, strict=True):
                own[items] = -np.inf
            return np.argpartition(-scores, retrieval.TOP)[:, : retrieval.TOP]

        return retrieval.recall(recommend, data)

    init = functools.partial(retrieval.init_params, data)
    return Task(init, batches, retrieval.loss_fn, lambda tables: tables(), score)


def _words(tuning: bool, tiny: bool) -> Task:
    vocabulary, train, test = word2vec.load_text(10 if tiny else None)
    if tuning:
        is_checked = np.arange(len(train)) // 1000 % 10 == 0  # Stretches keep the windows whole.
        train, test = train[~is_checked], train[is_checked]
    text, steps = jnp.asarray(train), word2vec.STEPS_PER_ROUND * (1 if tiny else word2vec.ROUNDS)
    words, *candidates = word2vec.draw(jax.random.key(1), jnp.asarray(test), 100_000, 100_000)

    def loss(params: word2vec.Params, key: jax.Array) -> jax.Array:
        batch = word2vec.draw(key, text, word2vec.BATCH_SIZE, word2vec.NOISE_WORDS)
        return word2vec.loss_fn(params, *batch)

    def score(params: word2vec.Params) -> float:
        vectors = word2vec.rows(params["words"], words)
        true, random = ((vectors * word2vec.rows(params["contexts"], x)).sum(1) for x in candidates)
        return float(jnp.mean(jnp.sign(true - random) + 1) / 2)

    return Task(
        lambda seed: word2vec.init_params(jax.random.key(seed), len(vocabulary)),
        lambda seed: jax.random.split(jax.random.fold_in(jax.random.key(seed), 1), steps),
        loss,
        lambda tables: tables(multi_precision="stochastic"),
        score,
    )


# Each model's task and measure, and whether more of that is better.
MODELS = {
    "movielens": (_ratings, "RMSE", False),
    "dlrm": (_clicks, "AUC", True),
    "retrieval": (_towers, f"Recall@{retrieval.TOP}", True),
    "flights": (_flights, "AUC", True),
    "word2vec": (_words, "Pairs in order", True),
}


def _scorer(task: Task) -> Callable[[str, int, int], float]:
    """Trains with a start, a rate's power of two and a seed. One compilation serves them all."""
    batches_of = functools.lru_cache(1)(task.batches)

    @jax.jit
    def trained(settings: tuple[float, ...], params: Any, batches: Any) -> Any:
        optimizer = task.optimizer(functools.partial(jaxkv.rowwise_adagrad, *settings))

        def step(carry: Any, batch: Any) -> tuple[Any, None]:
            params, state = carry
            updates, state = optimizer.update(jaxkv.grad(task.loss)(params, batch), state, params)
            return (optax.apply_updates(params, updates), state), None

        return jax.lax.scan(step, (params, optimizer.init(params)), batches)[0][0]

    @functools.cache
    def score(start: str, power: int, seed: int) -> float:
        found = task.score(trained((2.0**power, *STARTS[start]), task.init(seed), batches_of(seed)))
        report.progress(f"start {start}, rate {2.0**power:g}, seed {seed}: {found:.4f}")
        return found

    return score


def best_power(merit: Callable[[int], float], first: range = _COARSE_POWERS) -> int:
    """The power with the most merit. It adds to the `first` ones until that is at no edge."""
    found: dict[int, float] = {}
    wanted = set(first)
    while wanted:
        found |= {power: np.nan_to_num(merit(power), nan=-np.inf) for power in sorted(wanted)}
        best = max(found, key=found.__getitem__)
        if abs(best) > _FARTHEST_POWER:
            raise ValueError(f"The score still improves at a rate of {2.0**best:g}.")
        wanted = set(range(best - _MARGIN, best + _MARGIN + 1)) - found.keys()
    return best


def _measured(name: str, seeds: int, tiny: bool) -> tuple[list[str], list[list[str]]]:
    """A model's row in the table of held-out scores, and its rows in that of other rates."""
    task_of, measure, is_more_better = MODELS[name]
    report.progress(f"{name}: tuning")
    checked, sign = _scorer(task_of(True, tiny)), 1 if is_more_better else -1

    def tuned(start: str) -> int:
        return USUAL_POWER if tiny else best_power(lambda power: sign * checked(start, power, 0))

    best = {start: tuned(start) for start in STARTS}
    around = []
    for start, power in best.items():
        powers = power - _MARGIN, power, power + _MARGIN, USUAL_POWER
        around.append([name, start, *(f"{checked(start, x, 0):.4f}" for x in powers)])

    report.progress(f"{name}: held out")
    tested, row = _scorer(task_of(False, tiny)), [name, measure]
    for start, power in best.items():
        scores = [tested(start, power, seed) for seed in range(1, seeds + 1)]
        row += [f"{statistics.mean(scores):.4f} ± {np.std(scores, ddof=1):.4f}", f"{2.0**power:g}"]
    return row, around


def add_options(options: Options) -> None:
    options.add_selection("--models", MODELS, "the examples")
    options.add_count("--seeds", SEEDS, "runs at each best rate", least=2)
    options.add_tiny()


def run(args: argparse.Namespace) -> None:
    """Tunes and trains each model with each start, and prints the tables."""
    held_out, around = zip(*(_measured(x, args.seeds, args.tiny) for x in args.models), strict=True)
    report.print_table(
        "Where row-wise Adagrad's sum starts",
        f"The mean and standard deviation of the held-out score over {args.seeds} seeds. Each rate "
        "is the best power of two on a part of the training data, with another seed.",
        ["Example", "Measure", *(x for start in STARTS for x in (f"From {start}", "Its rate"))],
        held_out,
    )
    report.print_table(
        "At other rates",
        "The scores on that part of the training data, of one seed.",
        [
            "Example",
            "Start",
            "A quarter of the best",
            "Best",
            "Four times",
            f"{2.0**USUAL_POWER:g}",
        ],
        itertools.chain(*around),
    )
