"""The layers of keras-rs, and Keras's distributions."""

import jax
import keras
import keras_rs
import numpy as np
import pytest
from keras import distribution, layers
from keras.optimizers import Adagrad, Adam

import jaxkv
from tests.keras import models
from tests.keras.models import LARGE, assert_same, assert_trains_alike, examples, fit, twins


def crossed():
    ids = keras.Input((2,), dtype="int32")
    weights = keras.ops.cast(ids % 3, "float32")
    bags = [keras_rs.layers.EmbedReduce(LARGE, 4, combiner=x) for x in ("mean", "sum", "sqrtn")]
    joined = layers.Concatenate()([bags[0](ids), *(bag(ids, weights) for bag in bags[1:])])
    return keras.Model(ids, layers.Dense(1)(keras_rs.layers.FeatureCross()(joined)))


class Distributed(keras.Model):
    def __init__(self):
        super().__init__()
        table = keras_rs.layers.TableConfig("items", LARGE, 4)
        shapes = {"one": (4,), "many": (4, 2)}
        features = {
            k: keras_rs.layers.FeatureConfig(k, table, x, (4, 4)) for k, x in shapes.items()
        }
        self.tables, self.head = keras_rs.layers.DistributedEmbedding(features), layers.Dense(1)
        self(examples(4)[0])

    def call(self, ids):
        vectors = self.tables({"one": ids[:, 0], "many": ids})
        return self.head(vectors["one"] + vectors["many"])


@pytest.mark.parametrize("make", [pytest.param(crossed, marks=pytest.mark.slow), Distributed])
def test_the_layers_of_keras_rs_stay_sparse(make):
    pair = twins(lambda: Adagrad(0.1), make)

    assert_trains_alike(pair, examples())
    models.assert_costs_only_rows(pair[0], *examples(4))


def data_parallel():
    return distribution.DataParallel(devices=jax.devices())


def by_rows():
    mesh = distribution.DeviceMesh((2, 2), ["batch", "model"], jax.devices())
    layout = distribution.LayoutMap(mesh)
    layout["items/embeddings"] = ("model", None)
    return distribution.ModelParallel(layout_map=layout, batch_dim_name="batch")


OPTIMIZERS = {
    "Adam": lambda: Adam(0.05),
    "options": lambda: Adam(0.05, clipnorm=0.1, use_ema=True, gradient_accumulation_steps=3),
    "ours": lambda: jaxkv.keras.Optimizer(jaxkv.rowwise_adam, 0.05),
}


@pytest.mark.parametrize(
    ("make", "name"),
    [
        pytest.param(make, name, marks=[] if is_quick else pytest.mark.slow)
        for make in (data_parallel, by_rows)
        for name in OPTIMIZERS
        for is_quick in [(make, name) == (data_parallel, "Adam")]
    ],
)
def test_a_distribution_gives_the_weights_of_one_device(make, name):
    def trained():
        model = models.compiled(OPTIMIZERS[name](), lambda: models.functional(LARGE))
        fit(model, (x * (LARGE // 40), y))
        return model

    x, y = examples()
    alone = trained()
    with make().scope():
        model = trained()
        report = jaxkv.audit(*jaxkv.keras.step_of(model, x[:4], y[:4]))

    assert len(model.weights[0].value.sharding.device_set) == 4
    assert_same(model, alone)
    assert report.ok
    assert max(collective.bytes for collective in report.collectives) < np.float32().nbytes * LARGE
