"""Matrix factorisation of 100,004 MovieLens ratings, with sparse gradients.

Prints the held-out RMSE and plots the learning curve. Run it with `make example`.
"""

import argparse
import functools
from pathlib import Path

import jax
import optax
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from movielens_model import Params, Ratings, init_params, load_dataset, loss_fn, rmse, select
from tqdm import trange

import jaxkv

BATCH_SIZE = 2048
EPOCHS = 20

# A mean over the batch makes each row's gradient small, so the accumulator starts small too.
optimizer = jaxkv.adagrad(0.05, initial_accumulator_value=1e-6)

Carry = tuple[Params, optax.OptState]


def train_step(carry: Carry, batch: Ratings) -> tuple[Carry, None]:
    """Updates the rows that the batch reads. The only jaxkv in it is `grad` and the optimizer."""
    params, state = carry
    grads = jaxkv.grad(loss_fn)(params, batch)  # A RowSparse for each table.
    updates, state = optimizer.update(grads, state, params)
    return (optax.apply_updates(params, updates), state), None


@functools.partial(jax.jit, donate_argnums=0)  # Donation lets the tables change in place.
def train_epoch(carry: Carry, ratings: Ratings, key: jax.Array) -> Carry:
    """Shuffles the ratings and trains on all their whole batches."""
    count = len(ratings["rating"])
    order = jax.random.permutation(key, count)[: count - count % BATCH_SIZE]
    carry, _ = jax.lax.scan(train_step, carry, select(ratings, order.reshape(-1, BATCH_SIZE)))
    return carry


def plot_curves(curves: dict[str, list[float]], path: Path) -> None:
    """Draws each named series of errors against the epoch."""
    figure = Figure(figsize=(7, 4.2), layout="constrained")
    axes = figure.subplots()
    for name, errors in curves.items():
        epochs = range(1, len(errors) + 1)
        axes.plot(epochs, errors, marker=".", label=f"{name} (ends at {errors[-1]:.3f})")
    axes.set(title="Matrix factorisation on MovieLens", xlabel="Epoch", ylabel="RMSE (stars)")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=120)


def parse_arguments() -> argparse.Namespace:
    """Reads the command line, and refuses now what would fail after training."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=EPOCHS, help="default: %(default)s")
    parser.add_argument("--plot", type=Path, default="movielens.png", help="default: %(default)s")
    args = parser.parse_args()
    if args.epochs < 1:
        parser.error(f"--epochs must be at least 1, but got {args.epochs}")
    if not args.plot.parent.is_dir():
        parser.error(f"--plot is in {args.plot.parent}, which does not exist; create it first")
    return args


def main() -> None:
    """Trains for a fixed number of epochs; the held-out ratings only ever get reported."""
    args = parse_arguments()
    dataset = load_dataset()
    splits = jax.device_put({"Training": dataset.train, "Held-out": dataset.held_out})
    print(
        f"{dataset.num_users:,} users, {dataset.num_movies:,} movies, "
        f"{len(dataset.train['rating']):,} ratings to train on and "
        f"{len(dataset.held_out['rating']):,} held out"
    )

    init_key, shuffle_key = jax.random.split(jax.random.key(0))
    params = init_params(init_key, dataset)
    state = optimizer.init(params)
    evaluate = jax.jit(rmse)
    curves: dict[str, list[float]] = {name: [] for name in splits}
    with trange(args.epochs, desc="Training", unit="epoch") as epochs:
        for epoch in epochs:
            key = jax.random.fold_in(shuffle_key, epoch)
            params, state = train_epoch((params, state), splits["Training"], key)
            for name, ratings in splits.items():
                curves[name].append(float(evaluate(params, ratings)))
            epochs.set_postfix_str(f"held-out RMSE {curves['Held-out'][-1]:.3f}", refresh=False)

    print(f"Held-out RMSE: {curves['Held-out'][-1]:.4f}")
    plot_curves(curves, args.plot)
    print(f"Learning curve: {args.plot}")


if __name__ == "__main__":
    main()
