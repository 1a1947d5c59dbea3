"""The MovieLens model, unchanged, with its tables split over devices, workers or servers.

python examples/movielens_trainer.py --cpu-devices 4
python -m jaxkv.launch -n 2 examples/movielens_trainer.py --kvstore dist_sync
python -m jaxkv.launch -n 2 examples/movielens_trainer.py --kvstore dist_async
"""

import argparse
from collections.abc import Iterator

import jax
import numpy as np
from movielens_model import Ratings, init_params, load_dataset, loss_fn, rmse, select

import jaxkv

BATCH_SIZE = 2040  # Any number of workers up to six gets equal parts.


def shuffled_batches(ratings: Ratings, epochs: int, rank: int, workers: int) -> Iterator[Ratings]:
    """Yields one worker's part of each whole batch. All workers shuffle alike."""
    rng, count = np.random.default_rng(0), len(ratings["rating"])
    for _ in range(epochs):
        order = rng.permutation(count)[: count - count % BATCH_SIZE]
        for positions in order.reshape(-1, BATCH_SIZE):
            yield select(ratings, positions[: BATCH_SIZE - BATCH_SIZE % workers][rank::workers])


def parse_arguments() -> argparse.Namespace:
    """Reads the command line."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--kvstore", choices=["local", "dist_sync", "dist_async"], default="local")
    parser.add_argument("--servers", type=int, default=2, help="for dist_async (%(default)s)")
    parser.add_argument("--cpu-devices", type=int, default=1, help="to simulate (%(default)s)")
    parser.add_argument("--epochs", type=int, default=20, help="(%(default)s)")
    return parser.parse_args()


def main() -> None:
    """Trains, and prints the held-out RMSE."""
    args = parse_arguments()
    jax.config.update("jax_num_cpu_devices", args.cpu_devices)
    store = jaxkv.create(args.kvstore, num_servers=args.servers)
    rank, workers = store.rank, store.num_workers
    print(f"Worker {rank} of {workers}, with {jax.local_device_count()} devices")
    dataset = load_dataset()

    optimizer = jaxkv.adagrad(0.05, initial_accumulator_value=1e-6)
    trainer = jaxkv.Trainer(loss_fn, optimizer, kvstore=store, shard=True)
    state = trainer.init(lambda: init_params(jax.random.key(0), dataset))
    steps = args.epochs * (len(dataset.train["rating"]) // BATCH_SIZE)
    batches = shuffled_batches(dataset.train, args.epochs, rank, workers)
    state, _ = trainer.fit(state, batches, steps=steps)

    store.barrier()  # An asynchronous worker may be done before the others.
    print(f"Held-out RMSE: {trainer.apply(rmse, state, dataset.held_out):.4f}")


if __name__ == "__main__":
    main()
