"""Uses an installed jaxkv's extras, for `check-install`: `use_extras.py [--floors] EXTRA...`."""

import importlib.metadata
import os
import re
import subprocess
import sys
import tempfile

import jax.numpy as jnp
import numpy as np

import jaxkv

IDS = np.array([1, 3, 3])


def checkpoint():
    table = jnp.arange(6.0).reshape(3, 2)
    with tempfile.TemporaryDirectory() as directory:
        jaxkv.save(directory, {"table": table})
        restored = jaxkv.restore(directory, like={"table": jnp.zeros((3, 2))})
    np.testing.assert_array_equal(restored["table"], table)


def flax():
    differentiate = jaxkv.nnx.grad(lambda model: model(IDS).sum())  # It explains a failed import.
    from flax import linen, nnx

    model = nnx.Embed(5, 1, embedding_init=linen.initializers.zeros, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, jaxkv.sgd(1.0), wrt=nnx.Param)
    assert isinstance(differentiate(model)["embedding"].get_value(), jaxkv.RowSparse)
    nnx.jit(lambda model, optimizer: optimizer.update(model, differentiate(model)))(
        model, optimizer
    )
    np.testing.assert_array_equal(model.embedding[:, 0], [0, -1, 0, -2, 0])


def keras():
    os.environ["KERAS_BACKEND"] = "jax"
    sparse = jaxkv.keras.sparse  # It explains a failed import.
    from keras import Sequential, layers, optimizers

    model = sparse(Sequential([layers.Embedding(5, 1, "zeros")]))
    optimizer = optimizers.SGD(1.0, gradient_accumulation_steps=3, use_ema=True)
    model.compile(optimizer, loss=lambda _, scores: 3 * scores)
    model.fit(IDS, IDS, batch_size=1, verbose=0)
    np.testing.assert_array_equal(model.get_weights()[0][:, 0], [0, -1, 0, -2, 0])


def ray():
    if "MAY_START_RAY" not in os.environ:
        for name in "flatbuffers", "ray":
            importlib.import_module(name)
        print("Ray was imported but not started, for want of a network namespace.")
        return
    store = jaxkv.create("dist_async", num_servers=2)
    trainer = jaxkv.Trainer(lambda table, ids: table[ids].sum(), jaxkv.sgd(1.0), store)
    state = trainer.init(lambda: jnp.zeros((5, 1)))  # Sending a function needs flatbuffers.
    state, _ = trainer.fit(state, [IDS] * 2, progress=False)
    np.testing.assert_array_equal(trainer.params(state)[:, 0], [0, -2, 0, -4, 0])
    rows = jaxkv.RowSparse(IDS, np.ones((3, 1), np.float32), (5, 1))
    store = jaxkv.create("dist_async").init("w", np.zeros((5, 1), np.float32))
    store = store.push("w", [rows, rows])  # SciPy merges these.
    np.testing.assert_array_equal(store.pull("w")[:, 0], [0, 2, 0, 4, 0])


def examples():
    for script, *arguments in [
        ("movielens.py", "--epochs=1"),
        ("flights.py", "--days=5", "--epochs=1"),
        ("word2vec.py", "--speeches=10", "--rounds=1", "--words", "congress"),
    ]:
        command = [sys.executable, f"examples/{script}", *arguments]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr


def floors(extras):
    """The least version of each package that jaxkv or one of `extras` asks for."""
    for line in importlib.metadata.requires("jaxkv"):
        extra = re.search(r"extra == .([\w-]+)", line)
        floor = re.match(r"([\w-]+)[^;]*[>=]=([\d.]+)", line)
        if floor and (extra is None or extra[1] in extras):
            yield floor.groups()


if __name__ == "__main__":
    extras = [argument for argument in sys.argv[1:] if argument != "--floors"]
    versions = {name: importlib.metadata.version(name) for name, _ in floors(extras)}
    print(", ".join(f"{name} {version}" for name, version in versions.items()), flush=True)
    if "--floors" in sys.argv:
        for name, floor in floors(extras):  # A resolver passes over a floor that cannot be had.
            assert re.fullmatch(rf"{re.escape(floor)}(\.0)*", versions[name]), (name, floor)
    for use in checkpoint, examples, flax, keras, ray:
        if use.__name__ in extras:
            use()
