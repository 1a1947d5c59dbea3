"""`template` and `lower` describe a run without holding or running any of it."""

import gc

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jaxkv
from tests.train.plain_loop import bits, make_batches, make_params, make_trainer, mean_loss


def compressed():
    return jaxkv.create("device").set_gradient_compression("2bit")


LAYOUTS = {
    "one device": dict,
    "replicated": lambda: {"num_devices": 4},
    "sharded and packed": lambda: {"num_devices": 4, "shard": True, "pack": True},
    "compressed": lambda: {"num_devices": 2, "shard": True, "kvstore": compressed()},
}


def noisy_loss(params, batch, key, model_state):
    loss = mean_loss(params, batch) * jax.random.uniform(key)
    return loss, {"model_state": model_state + 1}


@pytest.fixture(params=LAYOUTS)
def trainer(request):
    optimizer, scale = jaxkv.adam(0.1), jaxkv.DynamicLossScale()
    options = LAYOUTS[request.param]()
    return make_trainer(noisy_loss, optimizer, has_aux=True, loss_scale=scale, **options)


def small():
    return {"key": jax.random.key(0), "model_state": 0.0}


def described(state):
    leaves, structure = jax.tree.flatten(state)
    return structure, [(leaf.shape, leaf.dtype, leaf.sharding.spec) for leaf in leaves]


@pytest.mark.slow
def test_a_template_is_the_first_state_without_values_and_resumes_a_run(trainer, tmp_path):
    template, state = (
        trainer.template(make_params, **small()),
        trainer.init(make_params(), **small()),
    )
    assert all(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in jax.tree.leaves(template))
    assert described(template) == described(state)
    first, second = make_batches(2)
    state, _ = trainer.step(state, first)
    jaxkv.save(tmp_path / "run", state)

    resumed, _ = trainer.step(jaxkv.restore(tmp_path / "run", like=template), second)

    assert bits(resumed.replace(run=None)) == bits(trainer.step(state, second)[0].replace(run=None))


def test_lower_gives_one_program_for_real_and_abstract_arguments(trainer):
    state, batch = trainer.init(make_params(), **small()), make_batches(1)[0]
    like_params, like_small, like_batch = jax.eval_shape(lambda: (make_params(), small(), batch))
    before = bits(state)

    real = trainer.lower(state, pd.DataFrame(batch))
    abstract = trainer.lower(trainer.template(like_params, **like_small), like_batch)

    assert isinstance(real, jax.stages.Lowered)
    assert real.as_text() == abstract.as_text()
    assert bits(state) == before


def test_lower_gives_the_program_that_a_step_runs(monkeypatch):
    trainer, texts = make_trainer(mean_loss, jaxkv.adam(0.1), 4, shard=True), []
    state, batch = trainer.init(make_params()), make_batches(1)[0]
    lowered, run = trainer.lower(state, batch), trainer._step._stepping.run

    def noting(jitted, *arguments):
        texts.append(jitted.lower(*arguments).as_text())
        return run(jitted, *arguments)

    monkeypatch.setattr(trainer._step._stepping, "run", noting)
    trainer.step(state, batch)

    assert texts == [lowered.as_text()]


@pytest.mark.slow
def test_nothing_is_allocated_for_a_table_that_fits_nowhere():
    trainer = make_trainer(lambda table, ids: table[ids].sum(), jaxkv.adam(0.1), 4, shard=True)
    gc.collect()
    before = sum(array.nbytes for array in jax.live_arrays())

    template = trainer.template(lambda: jax.random.normal(jax.random.key(0), (10**9, 1024)))
    trainer.lower(template, np.arange(64))

    assert sum(array.nbytes for array in jax.live_arrays()) - before < 1000


@pytest.mark.parametrize("params", [make_params(), lambda: jax.tree.map(jnp.array, make_params())])
def test_a_sharded_init_can_be_traced(params):
    trainer = make_trainer(mean_loss, jaxkv.adam(0.1), 4, shard=True, pack=True)

    traced, template = jax.eval_shape(lambda: trainer.init(params)), trainer.template(params)

    assert jax.tree.structure(traced) == jax.tree.structure(template)
    assert [*map(np.shape, jax.tree.leaves(traced))] == [*map(np.shape, jax.tree.leaves(template))]


def test_a_template_cannot_be_stepped():
    trainer = make_trainer(mean_loss, jaxkv.adam(0.1))
    with pytest.raises(TypeError, match="is a template"):
        trainer.step(trainer.template(make_params()), make_batches(1)[0])


def test_init_sends_abstract_parameters_to_template():
    with pytest.raises(TypeError, match=r"call `trainer\.template`"):
        jaxkv.Trainer(None, jaxkv.sgd(0.1)).init({"w": jax.ShapeDtypeStruct((3,), np.float32)})


def test_a_model_may_have_no_parameters():
    trainer = jaxkv.Trainer(None, jaxkv.sgd(0.1))

    assert trainer.params(trainer.init(None)) is None
