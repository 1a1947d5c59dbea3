"""What every Table must do. Each check takes `make(optimizer, params)` and a directory."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxkv
from jaxkv.autodiff import call_on_views
from jaxkv.core import by_name
from jaxkv.distributed.reducers import Message
from jaxkv.tables import DeviceTable
from tests.hosts.model import assert_close

ROWS, TABLE = 11, "['table']"  # No number of shards divides the rows.
IDS = [[3, 10, 3, 0], [1, 3, 7, -1], [10, 4, 4, 9], [2, 3, 5, 5], [8, 1, 0, 10]]


def momentum(mode):
    return jaxkv.sgd(0.1, momentum=0.9, weight_decay=0.2, sparse_mode=mode)


LAZY, CATCHING_UP = jaxkv.adam(0.1), momentum("catch_up")
ACCUMULATING = jaxkv.accumulate(jaxkv.adagrad(0.1), 2)
CLIPPING = optax.chain(jaxkv.clip_by_global_norm(0.5), jaxkv.sgd(1.0))


def make_params(seed=0, dtype=np.float32):
    random, shapes = np.random.default_rng(seed), {"table": (ROWS, 2), "w": (2,), "b": ()}
    return {name: np.asarray(random.normal(size=x)).astype(dtype) for name, x in shapes.items()}


def gradients(number):
    values = np.random.default_rng(number).normal(size=(4, 2)).astype(np.float32)
    rows = jaxkv.RowSparse(IDS[number], values, (ROWS, 2))
    return {"table": rows, "w": values[0], "b": np.asarray(values[1, 0])}


def named(grads):
    return by_name(grads, lambda node: isinstance(node, jaxkv.RowSparse))


@functools.partial(jax.jit, static_argnums=0)
def plain_step(optimizer, params, state, grads):
    updates, state = optimizer.update(grads, state, params)
    return optax.apply_updates(params, updates), state


def plain_loop(optimizer, numbers, params=None, state=None):
    params = make_params() if params is None else params
    state = optimizer.init(params) if state is None else state
    for number in numbers:
        params, state = plain_step(optimizer, params, state, gradients(number))
    return params, state


@jax.jit
def _pushing(held, grads, finite):
    return held.push(grads, finite), None


def pushed(table, numbers, finite=True, form=lambda grad: grad):
    for number in numbers:
        grads = {name: form(grad) for name, grad in named(gradients(number)).items()}
        table, _ = table.run(lambda held, grads=grads: _pushing(held, grads, finite), None, 0)
    return table


def reset(table, ids, rows):
    call = type(table).reset
    call = jax.jit(call, static_argnums=1) if isinstance(table, DeviceTable) else call
    return call(table, TABLE, np.array(ids, np.int32), rows)


def check_pulls_give_rows_in_any_order(make, directory):
    table, params, ids = make(LAZY, make_params()), make_params(), np.array([10, 0, 3, 3, 1])
    assert_close(table.pull(TABLE, ids), params["table"][ids])
    assert_close([table.pull(name) for name in by_name(params)], jax.tree.leaves(params))
    assert table.types == jax.eval_shape(lambda: params)


def check_pushes_are_a_plain_loops_steps(make, directory):
    dense = momentum("dense")
    for optimizer, oracle in (LAZY, LAZY), (ACCUMULATING, ACCUMULATING), (CATCHING_UP, dense):
        table = pushed(make(optimizer, make_params()), range(4))
        expected, _ = plain_loop(oracle, range(4))
        assert_close(table.weights(), expected)
        assert_close(table.pull(TABLE, np.arange(ROWS)), expected["table"])


def check_the_optimizer_sees_the_whole_tree(make, directory):
    grads = jax.tree.map(np.asarray, gradients(0) | {"table": gradients(0)["table"].todense()})
    clipped, _ = optax.clip_by_global_norm(0.5).update(grads, ())
    expected = jax.tree.map(np.subtract, make_params(), clipped)
    assert_close(pushed(make(CLIPPING, make_params()), [0]).weights(), expected)


def check_a_message_is_its_total(make, directory):
    def twice_over_two(grad):
        return Message.of([grad, grad])[0].replace(divisor=np.float32(2))

    table = pushed(make(LAZY, make_params()), range(2), form=twice_over_two)
    assert_close(table.weights(), plain_loop(LAZY, range(2))[0])


def check_a_step_that_is_not_finite_changes_nothing(make, directory):
    table = pushed(pushed(make(LAZY, make_params()), [0]), [3], finite=False)
    assert_close(pushed(table, [1]).weights(), plain_loop(LAZY, range(2))[0])


def check_a_program_reads_rows_that_the_weights_choose(make, directory):
    def chase(params, ids):
        return params["table"][jnp.argsort(params["table"][ids][:, 0])] * params["b"]

    read = jax.jit(lambda held, ids: (held, call_on_views(chase, held.views(), ids)))
    table, ids = pushed(make(CATCHING_UP, make_params()), range(2)), np.array([10, 4, 7])
    _, found = table.run(lambda held: read(held, ids), ids, 0, lambda held, x, _: read(held, x))
    assert_close(found, chase(plain_loop(momentum("dense"), range(2))[0], ids))


def check_a_reset_row_starts_afresh(make, directory):
    ids, rows = [3, 10], np.float32([[1, 2], [3, 4]])
    table = reset(pushed(make(CATCHING_UP, make_params()), range(2)), ids, rows)
    params, state = plain_loop(momentum("dense"), range(2))
    params["table"] = params["table"].at[np.array(ids)].set(rows)
    state.slots["trace"]["table"] = state.slots["trace"]["table"].at[np.array(ids)].set(0)
    assert_close(table.weights(), params)
    expected, _ = plain_loop(momentum("dense"), [2, 3], params, state)
    assert_close(pushed(table, [2, 3]).weights(), expected)


def check_padding_resets_no_row(make, directory):
    table = reset(pushed(make(LAZY, make_params()), [0]), [-1, -2, ROWS], np.ones((3, 2), "f"))
    assert_close(pushed(table, [1]).weights(), plain_loop(LAZY, range(2))[0])


def check_a_reset_row_loses_its_pending_gradient_and_its_master(make, directory):
    optimizer, rows = jaxkv.accumulate(jaxkv.sgd(1.0), 2), np.ones((1, 2), jnp.bfloat16)
    table = reset(pushed(make(optimizer, make_params(dtype=jnp.bfloat16)), [0]), [3], rows)
    expected = (1 - np.asarray(gradients(1)["table"].todense())[3:4] / 2).astype(jnp.bfloat16)
    assert np.array_equal(pushed(table, [1]).pull(TABLE, np.array([3])), expected)


def check_it_streams_out_and_in(make, directory):
    for optimizer, oracle in (ACCUMULATING, ACCUMULATING), (CATCHING_UP, momentum("dense")):
        jaxkv.save(directory / "table", pushed(make(optimizer, make_params()), range(3)).arrays())
        other, expected = make(optimizer, make_params(1)), plain_loop(oracle, range(5))[0]
        other = other.with_arrays(*jaxkv.restore(directory / "table", other.arrays()))
        assert_close(pushed(other, [3, 4]).weights(), expected)
        plain = jaxkv.restore(directory / "table", (make_params(1), optimizer.init(make_params())))
        assert_close(jaxkv.settle(*plain_loop(optimizer, [3, 4], *plain))[0], expected)


def check_new_weights_owe_no_earlier_steps(make, directory):
    table = pushed(make(CATCHING_UP, make_params()), range(2)).with_weights(make_params(1))
    _, state = plain_loop(momentum("dense"), range(2))
    expected, _ = plain_loop(momentum("dense"), [2], make_params(1), state)
    assert_close(pushed(table, [2]).weights(), expected)


def check_shared_state_can_be_read_and_set(make, directory):
    table = make(optax.inject_hyperparams(jaxkv.sgd)(1.0), make_params()).with_learning_rate(0.25)
    assert_close(pushed(table, [0]).weights(), plain_loop(jaxkv.sgd(0.25), [0])[0])
    assert pushed(make(ACCUMULATING, make_params()), range(3)).unapplied() == (0, 1)


CHECKS = {name[6:]: check for name, check in dict(vars()).items() if name.startswith("check_")}
