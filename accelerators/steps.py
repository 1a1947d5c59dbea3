"""The steps that are compiled. Each takes devices and a width, and returns a `Lowered`."""

import functools

import jax
import jax.numpy as jnp
import optax

import jaxkv

USERS, ITEMS = 4_000_000, 400_000  # At width 256, these nearly fill a TPU v5e.
EXAMPLES = 2048  # Each has two ids.
OPTIMIZER = jaxkv.adam(1e-2)
WRAPPED = jaxkv.accumulate(
    optax.chain(jaxkv.clip_by_global_norm(1.0), jaxkv.adam(1e-2, sparse_mode="catch_up")), 2
)
BATCH = {
    name: jax.ShapeDtypeStruct((EXAMPLES,), dtype)
    for name, dtype in [("user", jnp.int32), ("item", jnp.int32), ("rating", jnp.float32)]
}


def loss_fn(params, batch):
    users, items = params["users"][batch["user"]], params["items"][batch["item"]]
    return jnp.mean((jnp.sum(users * items, -1) - batch["rating"]) ** 2)


def make_params(width):
    return {"users": jnp.ones((USERS, width)), "items": jnp.ones((ITEMS, width))}


def own_loop(devices, width, shard=False, optimizer=OPTIMIZER, donate=(0, 1), turns=1):
    """The README's step, or a `scan` of several."""

    def step(params, state, batch):
        loss, grads = jaxkv.value_and_grad(loss_fn)(params, batch)
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state, loss

    def scanned(params, state, batch):
        def turn(both, shift):
            *both, loss = step(*both, batch | {"user": batch["user"] + shift})
            return both, loss

        both, losses = jax.lax.scan(turn, [params, state], jnp.arange(turns))
        return *both, losses

    params = jax.eval_shape(lambda: make_params(width))
    given = placed((params, jax.eval_shape(optimizer.init, params), BATCH), devices, shard)
    return jaxkv.jit(step if turns == 1 else scanned, donate_argnums=donate).lower(*given)


def with_a_metric(devices, _):
    """A step that compares its update with a few rows that it also looks up in plain JAX."""

    def step(table, state, ids):
        grad = jaxkv.grad(lambda table: jnp.sum(table[ids] ** 2))(table)
        updates, state = OPTIMIZER.update(grad, state, table)
        return table + updates, state, jaxkv.global_norm(updates) / jnp.sum(table[ids] ** 2)

    table, ids = jax.ShapeDtypeStruct((ITEMS, 8), "float32"), jax.ShapeDtypeStruct((3,), "int32")
    given = placed((table, jax.eval_shape(OPTIMIZER.init, table), ids), devices)
    return jaxkv.jit(step, donate_argnums=(0, 1)).lower(*given)


def scoring(devices, width):
    """Rows and bags in a plain `jit`, for a batch that is split over the devices."""

    def read(params, ids):
        return jaxkv.lookup(params["users"], ids), jaxkv.embedding_bag(params["items"], ids)

    params = placed(jax.eval_shape(lambda: make_params(width)), devices)
    ids = placed(jax.ShapeDtypeStruct((EXAMPLES, 4), jnp.int32), devices, shard=True)
    return jax.jit(read).lower(params, ids)


def dense_gradient(devices, width):
    """JAX's own, which sums repeats with a scatter."""
    given = jax.eval_shape(lambda: make_params(width)), BATCH
    return jax.jit(jax.grad(loss_fn)).lower(*placed(given, devices))


def placed(tree, devices, shard=False):
    def place(x):
        spec = jax.P("rows") if shard and x.ndim == 2 else jax.P()
        sharding = jax.NamedSharding(jax.sharding.Mesh(devices, ("rows",)), spec)
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)

    return jax.tree.map(place, tree)


def trainer_step(devices, width, optimizer=OPTIMIZER, **options):
    trainer = jaxkv.Trainer(loss_fn, optimizer, devices=devices, **options)
    return trainer.lower(trainer.template(lambda: make_params(width)), BATCH)


def raw_ids_step(devices, width, initializer=None, **options):
    """One vocabulary evicts the least recent keys, and one waits until a key has come twice."""
    vocabularies = {
        "user": jaxkv.Vocabulary(USERS, initializer=initializer),
        "item": jaxkv.Vocabulary(ITEMS, min_count=2, evict="lfu"),
    }
    return trainer_step(devices, width, vocabularies=vocabularies, **options)


def bounded(key, shape, dtype):
    """An initializer that no kernel can draw."""
    return jnp.tanh(jax.random.normal(key, shape, dtype))


# The name, the number of chips, and the step.
IN_PLACE = [
    ("jaxkv.jit", 1, own_loop),
    ("jaxkv.jit, scan", 1, functools.partial(own_loop, turns=3)),
    ("jaxkv.jit, with a metric", 1, with_a_metric),
    ("jaxkv.jit, replicated", 4, own_loop),
    ("jaxkv.jit, sharded", 4, functools.partial(own_loop, shard=True)),
    ("Trainer", 1, trainer_step),
    ("Trainer, replicated", 4, trainer_step),
    ("Trainer, packed", 1, functools.partial(trainer_step, pack=True)),
    ("Trainer, sharded", 1, functools.partial(trainer_step, shard=True)),
    ("Trainer, sharded", 4, functools.partial(trainer_step, shard=True)),
    ("Trainer, sharded, packed", 4, functools.partial(trainer_step, shard=True, pack=True)),
    ("Trainer, wrapped", 1, functools.partial(trainer_step, optimizer=WRAPPED)),
    ("Trainer, wrapped", 4, functools.partial(trainer_step, optimizer=WRAPPED, shard=True)),
]
# Kernels must do all their work on rows.
FUSED = {
    "clipping": optax.chain(jaxkv.clip_by_global_norm(1.0), OPTIMIZER),
    "lazy": jaxkv.lazy(optax.adam(1e-2)),
    "ema": jaxkv.ema(OPTIMIZER, 0.99),
    "accumulate": jaxkv.accumulate(OPTIMIZER, 4),
    "catching up": jaxkv.adamw(1e-2, sparse_mode="catch_up"),
}
# On a GPU, which waits for the host at each turn of a loop, these must have none.
WITHOUT_LOOPS = [
    ("raw ids", 1, raw_ids_step),
    ("raw ids, any initializer", 1, functools.partial(raw_ids_step, initializer=bounded)),
    ("raw ids, replicated", 4, raw_ids_step),
]
# An audit that could not read a compiler's programs would pass them all, so these must fail.
COSTLY = {
    "no donation": functools.partial(own_loop, donate=()),
    "dense mode": functools.partial(own_loop, optimizer=jaxkv.adam(1e-2, sparse_mode="dense")),
}
