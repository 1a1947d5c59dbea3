"""A rewritten model trains as its twin written by hand, wherever its tables are."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxkv
from tests.tables.mesh.runs import make_trainer
from tests.train.test_stores import Wrapping
from tests.train.twins import WIDTH, assert_trained_as_by_hand, by_rows, loss_of, predict, trained

ADAM = jaxkv.adam(0.05)
slow = pytest.mark.slow


@slow
@pytest.mark.parametrize(
    "options",
    [{"shard": True, "pack": True}, {"devices": 2, "kvstore": Wrapping()}],
    ids=lambda options: ",".join(options),
)
def test_every_placement(options):
    trainer = make_trainer(by_rows(), loss=loss_of(predict), **options)

    assert_trained_as_by_hand(by_rows(), *trained(trainer))


OPTIMIZERS = {
    "lazy": jaxkv.apply_if_finite(jaxkv.lazy(optax.adagrad(0.1)), 2),
    "averaging": jaxkv.ema(jaxkv.rowwise_adam(0.05), 0.5),
}


@pytest.mark.parametrize(
    ("optimizer", "options"),
    [
        (jaxkv.rowwise_adagrad(0.1), {"shard": True}),
        *((x, {"devices": 1}) for x in (ADAM, OPTIMIZERS["lazy"], OPTIMIZERS["averaging"])),
    ],
)
def test_a_step_costs_only_its_rows(optimizer, options):
    shapes = {"stack": (4, 400_000, WIDTH), "items": (400_000, WIDTH)}
    trainer = make_trainer(optimizer, loss=loss_of(predict), **options)
    template = trainer.template(lambda: {name: jnp.ones(x) for name, x in shapes.items()})

    report = jaxkv.audit(trainer.lower(template, np.ones((8, 4), np.int32)))

    assert report.ok and report.scratch_bytes < 100_000
