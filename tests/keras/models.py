"""Small Keras models, data for them, and comparison with their stock twins."""

import keras
import numpy as np
from keras import layers

import jaxkv

LARGE = 25_000  # Rows of 4 numbers: the least for which costs are told.


def functional(rows=40, **table):
    ids = keras.Input((2,), dtype="int32")
    vectors = layers.Embedding(rows, 4, name="items", **table)(ids)
    return keras.Model(ids, layers.Dense(1, name="head")(layers.Flatten()(vectors)))


def examples(count=44, rows=40, seed=0):
    """In batches of 4, each leaves most rows out."""
    rng = np.random.default_rng(seed)
    return rng.integers(0, rows, (count, 2), np.int32), rng.normal(size=(count, 1)).astype("f4")


def every_row(batches=6):
    """In batches of 4, each touches all of 6 rows, and two of them twice."""
    rng = np.random.default_rng(0)
    ids = np.concatenate([rng.permutation(8) % 6 for _ in range(batches)]).reshape(-1, 2)
    return ids.astype(np.int32), examples(len(ids))[1]


def compiled(optimizer, make=functional, is_sparse=True, **options):
    keras.utils.set_random_seed(0)
    model = jaxkv.keras.sparse(make()) if is_sparse else make()
    model.compile(optimizer, **{"loss": "mse"} | options)
    return model


def twins(make_optimizer, make=functional, **options):
    """A sparse model and a stock one, with the same weights."""
    return [compiled(make_optimizer(), make, flag, **options) for flag in (True, False)]


def fit(model, data, **options):
    defaults = {"batch_size": 4, "epochs": 2, "shuffle": False, "verbose": 0}
    return model.fit(*data, **defaults | options).history


def arrays(model):
    return [np.array(x.value.copy()) for x in [*model.weights, *model.optimizer.variables]]


def assert_same(model, twin, tolerance=1e-5):
    for found, expected in zip(arrays(model), arrays(twin), strict=True):
        np.testing.assert_allclose(found, expected, rtol=tolerance, atol=tolerance)


def assert_trains_alike(pair, data, **options):
    histories = [fit(model, data, **options) for model in pair]

    assert_same(*pair)
    assert histories[0].keys() == histories[1].keys()
    for name, values in histories[0].items():
        np.testing.assert_allclose(values, histories[1][name], rtol=1e-4, err_msg=name)


def assert_costs_only_rows(model, *batch):
    step = jaxkv.keras.step_of(model, *batch)
    report = jaxkv.audit(*step)

    assert report.ok and report.tables
    assert (kernels := jaxkv.explain_kernels(*step)).native, kernels
