"""The data and the checks that the three frameworks share."""

import jax
import numpy as np
import optax

import jaxkv

ROWS, WIDTH = 50_000, 8
TABLE_BYTES = ROWS * WIDTH * 4
LAYOUTS = ["one device", "sharded"]

_rng = np.random.default_rng(0)
# Ids repeat within a batch, and some rows are absent from one batch and back in the next.
BATCHES = [
    {
        "id": _rng.integers(0, 20, 16, dtype=np.int32) * 2000,
        "y": _rng.normal(size=16).astype(np.float32),
    }
    for _ in range(4)
]


def optimizers():
    """Ours and optax's. Adagrad leaves rows with zero gradients alone, so lazy equals dense."""
    return jaxkv.adagrad(0.1), optax.adagrad(0.1)


def assert_close(actual, expected):
    def as_numbers(leaf):
        is_key = jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        return np.asarray(jax.random.key_data(leaf) if is_key else leaf)

    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for ours, theirs in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert ours.dtype == theirs.dtype
        np.testing.assert_allclose(as_numbers(ours), as_numbers(theirs), rtol=1e-5, atol=1e-6)


def assert_in_place(compiled):
    """Neither a dense gradient nor a copy of the table fits in what the step allocates."""
    memory = compiled.memory_analysis()
    new_outputs = memory.output_size_in_bytes - memory.alias_size_in_bytes
    assert memory.alias_size_in_bytes >= TABLE_BYTES
    assert memory.temp_size_in_bytes + new_outputs < TABLE_BYTES / 20


def is_sparse(leaf):
    return isinstance(leaf, jaxkv.RowSparse)


def sparse_paths(grads):
    named = jax.tree.leaves_with_path(grads, is_sparse)
    return [
        jax.tree_util.keystr(path, simple=True, separator="/")
        for path, leaf in named
        if is_sparse(leaf)
    ]


def densified(grads):
    return jax.tree.map(lambda g: g.todense() if is_sparse(g) else g, grads, is_leaf=is_sparse)


def fit(loss_fn, params, layout, **init):
    """Trains with a Trainer, which raises unless `layout["sparse"]` can be met."""
    trainer = jaxkv.Trainer(loss_fn, optimizers()[0], has_aux=True, **layout)
    state, history = trainer.fit(trainer.init(params, **init), BATCHES, progress=False)
    return trainer.params(state), state.model_state, history["loss"]


def layout(name, sparse):
    devices = jax.devices()[: 1 if name == "one device" else 2]
    return {"devices": devices, "shard": name == "sharded", "sparse": sparse}
