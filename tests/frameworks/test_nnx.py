"""Flax NNX, against `nnx.value_and_grad` and optax."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import PartitionSpec as P

import jaxkv
from tests.frameworks import helpers
from tests.frameworks.helpers import BATCHES, ROWS, WIDTH, assert_close, densified, sparse_paths

IDS = np.array([7, 3, 7, 1], np.int32)


class Model(nnx.Module):
    def __init__(self, rngs):
        self.embed = nnx.Embed(ROWS, WIDTH, rngs=rngs)
        self.norm = nnx.BatchNorm(WIDTH, momentum=0.5, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)
        self.head = nnx.Linear(WIDTH, 1, rngs=rngs)

    def __call__(self, ids):
        hidden = self.dropout(self.norm(self.embed(ids)))
        return self.head(hidden)[:, 0], hidden == 0


def loss_fn(model, batch):
    predictions, dropped = model(batch["id"])
    return jnp.mean((predictions - batch["y"]) ** 2), dropped


def make_step(value_and_grad):
    @nnx.jit(donate_argnums=(0, 1))
    def step(model, optimizer, batch):
        result, grads = value_and_grad(loss_fn, has_aux=True)(model, batch)
        optimizer.update(model, grads)
        return result

    return step


@pytest.fixture(scope="module")
def fresh():
    model = nnx.jit(lambda: Model(nnx.Rngs(0)))()
    return lambda: jax.tree.map(jnp.copy, model)


def train(model, tx, value_and_grad):
    optimizer, step = nnx.Optimizer(model, tx, wrt=nnx.Param), make_step(value_and_grad)
    losses, masks = zip(*(step(model, optimizer, batch) for batch in BATCHES), strict=True)
    return nnx.state(model), np.array(losses), np.array(masks)


@pytest.fixture(scope="module")
def dense(fresh):
    return train(fresh(), helpers.optimizers()[1], nnx.value_and_grad)


def small(offset=0):
    table = jnp.asarray(offset + np.eye(10, 2, dtype=np.float32))
    return nnx.Embed(10, 2, embedding_init=lambda *_: table, rngs=nnx.Rngs(0))


def squares(model, ids=IDS):
    return jnp.sum(model(ids) ** 2)


def test_training_matches_dense_with_new_masks_and_moving_statistics(fresh, dense):
    state, losses, masks = train(fresh(), helpers.optimizers()[0], jaxkv.nnx.value_and_grad)

    assert_close((state, losses, masks), dense)
    assert len({mask.tobytes() for mask in masks}) == len(BATCHES)
    assert state["dropout"]["rngs"]["count"][...] == len(BATCHES)
    assert np.all(state["norm"]["var"][...] < 0.5)  # It starts at 1.


def test_a_step_with_adam_is_in_place(fresh):
    model = fresh()
    optimizer = nnx.Optimizer(model, jaxkv.adam(0.1), wrt=nnx.Param)

    step = make_step(jaxkv.nnx.value_and_grad)

    helpers.assert_in_place(step.lower(model, optimizer, BATCHES[0]).compile())


@pytest.mark.parametrize("layout", helpers.LAYOUTS)
def test_the_trainer_matches_dense(fresh, dense, layout):
    graphdef, params, rest = nnx.split(fresh(), nnx.Param, ...)

    def trainer_loss(params, batch, model_state):
        model = nnx.merge(graphdef, params, model_state, copy=True)
        return loss_fn(model, batch)[0], {"model_state": nnx.state(model, nnx.Not(nnx.Param))}

    sparse = nnx.State({"embed": True, "norm": "auto", "head": "auto"})
    params, rest, losses = helpers.fit(
        trainer_loss, params, helpers.layout(layout, sparse), model_state=rest
    )

    assert_close((nnx.merge_state(params, rest), losses), dense[:2])


def test_outside_jit_gradients_and_state_match_and_the_table_is_not_copied(fresh):
    ours, theirs = fresh(), fresh()
    table = ours.embed.embedding.get_raw_value()

    grads, mask = jaxkv.nnx.grad(loss_fn, has_aux=True)(ours, batch=BATCHES[0])

    assert sparse_paths(grads) == ["embed/embedding/value"]
    assert_close(
        (densified(grads), mask), nnx.jit(nnx.grad(loss_fn, has_aux=True))(theirs, BATCHES[0])
    )
    assert_close(nnx.state(ours), nnx.state(theirs))
    assert ours.embed.embedding.get_raw_value() is table


def test_a_diff_state_and_a_sparse_prefix_pick_variables():
    model = nnx.Dict(first=small(), second=small(1), third=small(2))
    wrt = nnx.DiffState(0, nnx.Not(nnx.PathContains("third")))

    def total(model):
        return sum(squares(model[name]) for name in ("first", "second", "third"))

    grads = jaxkv.nnx.grad(total, wrt, sparse=nnx.State({"first": True, "second": False}))(model)

    assert sparse_paths(grads) == ["first/embedding/value"]
    assert_close(densified(grads), nnx.grad(total, argnums=wrt)(model))


def test_several_arguments_may_mix_modules_variables_and_arrays():
    def total(scale, label, parts):
        return len(label) * scale * squares(parts["model"]) + parts["bias"][...][IDS].sum()

    args = 2.0, "abc", {"model": small(), "bias": nnx.Param(jnp.ones(10))}

    grads = jaxkv.nnx.grad(total, argnums=(2, 0))(*args)

    assert sparse_paths(grads) == ["0/bias/value", "0/model/embedding/value"]
    expected = nnx.grad(lambda scale, parts: total(scale, "abc", parts), argnums=(1, 0))
    assert_close(densified(grads), expected(args[0], args[2]))


def test_a_table_shared_with_an_argument_that_is_not_differentiated_gets_both_parts():
    model = small()

    grads = jaxkv.nnx.grad(lambda other, own: squares(other) + squares(own), 1)(model, model)

    assert_close(densified(grads), nnx.grad(lambda model: 2 * squares(model))(model))


def test_every_change_to_an_argument_is_kept():
    model, rngs = small(), nnx.Rngs(0)

    def changing(model, *, rngs):
        loss = squares(model)
        model.noise = nnx.Intermediate(rngs.normal(()))
        model.embedding[...] *= 2
        model.calls = 1
        return loss, {"model": model, "label": "text"}

    _, aux = jaxkv.nnx.grad(changing, has_aux=True)(model, rngs=rngs)

    assert aux["model"] is model and aux["label"] == "text"
    assert model.noise[...] == nnx.Rngs(0).normal(())
    assert (model.calls, rngs.default.count[...], model.embedding[0, 0]) == (1, 1, 2)


def test_in_shard_map_the_weights_stay_replicated():
    model, mesh = small(), jax.sharding.Mesh(jax.devices()[:2], "i")

    @nnx.jit
    @nnx.shard_map(mesh=mesh, in_specs=(P(), P("i")), out_specs=P())
    def summed(model, ids):
        return densified(jaxkv.allreduce(jaxkv.nnx.grad(squares)(model, ids), "i"))

    assert_close(summed(model, IDS), nnx.grad(squares)(small()))


def test_the_optimizer_keeps_a_master_for_bfloat16_under_partition():
    model = small()
    model.embedding.set_value(jnp.ones((10, 2), jnp.bfloat16))
    tx = jaxkv.partition({"rows": jaxkv.sgd(2.0**-10), "rest": optax.sgd(1.0)}, "rows")
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer):
        optimizer.update(model, jaxkv.nnx.grad(lambda model: model(IDS[:1]).sum())(model))

    for _ in range(8):  # Each step alone rounds to nothing.
        step(model, optimizer)

    assert model.embedding.dtype == jnp.bfloat16
    assert model.embedding[...][6:8, 0].tolist() == [1, 1 - 2.0**-7]


def test_tied_weights_get_one_warning_that_names_the_variable(fresh):
    def tied(model):
        return model.attend(model(IDS)).sum()

    with pytest.warns(UserWarning, match=r"args\[0\]\['embedding'\].* dense") as caught:
        nnx.eval_shape(jaxkv.nnx.value_and_grad(tied), fresh().embed)

    assert len(caught) == 1


def test_explain_takes_a_module(fresh):
    report = jaxkv.explain(loss_fn, fresh(), BATCHES[0], has_aux=True)

    assert [leaf.name for leaf in report.leaves if leaf.sparse] == ["args[0].embed.embedding.value"]


def test_misuse_is_named_and_leaves_the_model_usable():
    model = small()

    with pytest.raises(ValueError, match="the same variable"):
        jaxkv.nnx.grad(lambda a, b: squares(a) + squares(b), (0, 1))(model, model)
    with pytest.raises(TypeError, match="must return a pair"):
        jaxkv.nnx.grad(squares, has_aux=True)(model)
    with pytest.raises(TypeError, match="by position"):
        jaxkv.nnx.grad(squares)(model=model)
    with pytest.raises(ValueError, match="does not fit in int32"):
        jaxkv.nnx.grad(squares)(model, np.array([2**32 + 1]))
    with pytest.raises(TypeError, match="Expected a function"):
        jaxkv.nnx.grad(1.0)

    assert jaxkv.nnx.value_and_grad(squares)(model)[0] == 1


def test_without_flax_the_first_use_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "flax.nnx", None)

    with pytest.raises(ImportError, match=r"needs Flax.*jaxkv\[flax\]"):
        jaxkv.nnx.grad(sum)


LOST = r"changes args\[0\].dropout.rngs.count, args\[0\].norm.mean, .*jaxkv.nnx.grad"


def test_plain_grad_refuses_to_lose_a_module_s_changes(fresh):
    with pytest.raises(ValueError, match=LOST):
        jax.eval_shape(jaxkv.grad(loss_fn, has_aux=True, allow_int=True), fresh(), BATCHES[0])


def test_plain_grad_is_quiet_if_the_module_is_returned_or_unchanged(fresh):
    def returning(model):
        return loss_fn(model, BATCHES[0])[0], model

    def evaluating(model):
        model.eval()
        return loss_fn(model, BATCHES[0])

    for fun in (returning, evaluating):
        grads, _ = jax.eval_shape(jaxkv.grad(fun, has_aux=True, allow_int=True), fresh())
        assert sparse_paths(grads) == ["embed/embedding/value"]


def test_the_trainer_refuses_to_lose_a_whole_module_s_changes(fresh):
    trainer = jaxkv.Trainer(
        lambda *args: loss_fn(*args)[0], jaxkv.sgd(0.1), devices=jax.devices()[:1]
    )

    with pytest.raises(ValueError, match=LOST):
        trainer.step(trainer.init(fresh()), BATCHES[0])


def test_the_average_is_read_from_an_optimizer():
    model = small()
    optimizer = nnx.Optimizer(model, jaxkv.ema(jaxkv.sgd(1.0), 0.75), wrt=nnx.Param)
    for _ in range(2):
        optimizer.update(model, jaxkv.nnx.grad(squares)(model))

    average = jaxkv.averaged(nnx.state(model, nnx.Param), optimizer.opt_state)

    assert average["embedding"][...][:2].tolist() == [[1, 0], [0, 0.625]]


def test_a_module_that_works_on_its_table_is_rewritten():
    def loss(model):
        return jnp.sum(jnp.tanh(model.embedding[...])[IDS] ** 2)

    grads = jaxkv.nnx.grad(loss)(small())

    assert len(sparse_paths(grads)) == 1
    assert_close(densified(grads), nnx.grad(loss)(small()))
