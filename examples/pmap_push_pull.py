"""Data-parallel training by hand: a `pmap` loop that pulls weights and pushes gradients.

The model factorizes a synthetic matrix of ratings. Each device differentiates its own part of the
batch. The tables' gradients are rows, so only the rows that the batch touches cross devices.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import jaxkv

USERS, ITEMS, RANK = 300, 200, 4
BATCH_PER_DEVICE = 128
STEPS = 400
KEYS = ["users", "items", "mean"]


def loss_fn(params, batch):
    users, items, mean = params
    predictions = mean + jnp.sum(users[batch["user"]] * items[batch["item"]], axis=-1)
    return jnp.mean((predictions - batch["rating"]) ** 2)


@functools.partial(jax.pmap, axis_name="devices", donate_argnums=0)
def step(kv, batch):
    loss, grads = jaxkv.value_and_grad(loss_fn)(kv.pull(KEYS), batch)
    kv = kv.push(KEYS, grads, axis_name="devices")  # Sums over devices, then runs the optimizer.
    return kv, jaxkv.allreduce(loss, "devices", mean=True)


def batches(rng, num_devices):
    """Yields ratings that a model of this rank can fit exactly, with one row for each device."""
    users, items = rng.normal(size=(USERS, RANK)), rng.normal(size=(ITEMS, RANK))
    while True:
        user, item = (rng.integers(n, size=(num_devices, BATCH_PER_DEVICE)) for n in (USERS, ITEMS))
        rating = 3 + np.sum(users[user] * items[item], axis=-1) / RANK
        yield {"user": user, "item": item, "rating": rating}


def main():
    jax.config.update("jax_num_cpu_devices", 4)  # Without accelerators, split the CPU in four.
    num_devices = jax.local_device_count()
    rng = np.random.default_rng(0)

    kv = jaxkv.create("device", optimizer=jaxkv.adam(0.03, rescale_grad=1 / num_devices))
    kv = kv.init(KEYS, [rng.normal(0, 0.1, (USERS, RANK)), rng.normal(0, 0.1, (ITEMS, RANK)), 3.5])
    print(kv)

    copies = jax.tree.map(lambda x: np.stack([x] * num_devices), kv)  # A store for each device.
    for count, batch in zip(range(STEPS + 1), batches(rng, num_devices), strict=False):
        copies, loss = step(copies, batch)
        if count % 100 == 0:
            print(f"step {count:3}: loss {np.asarray(loss)[0]:.4f} on {num_devices} devices")

    kv = jax.tree.map(lambda x: np.asarray(x)[0], copies)  # The copies are equal.
    print(f"Mean rating: {kv.pull('mean'):.2f}")
    print(f"Users 0 and 7:\n{kv.row_sparse_pull('users', [7, 0]).values}")


if __name__ == "__main__":
    main()
