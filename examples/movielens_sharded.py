"""The MovieLens model, unchanged, with its tables split by rows over several devices.

On a machine with no accelerator, the devices are simulated on the CPU.
"""

import argparse
from collections.abc import Iterator

import jax
import numpy as np
from movielens_model import Ratings, init_params, load_dataset, loss_fn, rmse, select

import jaxkv

BATCH_SIZE = 2048
EPOCHS = 20


def shuffled_batches(ratings: Ratings, batches_per_epoch: int) -> Iterator[Ratings]:
    """Yields whole batches for ever, in a new order in each epoch."""
    rng = np.random.default_rng(0)
    while True:
        order = rng.permutation(len(ratings["rating"]))[: batches_per_epoch * BATCH_SIZE]
        yield from (select(ratings, positions) for positions in order.reshape(-1, BATCH_SIZE))


def main() -> None:
    """Trains, and prints the held-out RMSE after every fifth epoch and at the end."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpu-devices", type=int, default=4, help="default: %(default)s")
    jax.config.update("jax_num_cpu_devices", parser.parse_args().cpu_devices)
    dataset = load_dataset()
    batches_per_epoch = len(dataset.train["rating"]) // BATCH_SIZE
    print(f"Sharding the tables over {jax.local_device_count()} devices")

    optimizer = jaxkv.adagrad(0.05, initial_accumulator_value=1e-6)
    trainer = jaxkv.Trainer(loss_fn, optimizer, shard=True)
    state = trainer.init(lambda: init_params(jax.random.key(0), dataset))
    state, history = trainer.fit(
        state,
        shuffled_batches(dataset.train, batches_per_epoch),
        steps=EPOCHS * batches_per_epoch,
        evaluate=lambda state: trainer.apply(rmse, state, dataset.held_out),
        evaluate_every=5 * batches_per_epoch,
    )

    evaluation = history.get("evaluation", {"step": [], "value": []})  # Ctrl-C may come first.
    for step, error in zip(evaluation["step"], evaluation["value"], strict=True):
        print(f"After epoch {step // batches_per_epoch}, held-out RMSE: {error:.4f}")


if __name__ == "__main__":
    main()
