"""A `TableView` reads and differentiates as its array does."""

import contextlib

import chex
import jax
import numpy as np
import pytest

import jaxkv
from jaxkv.autodiff import call_on_views
from jaxkv.sparse._view import TableView, Unordered
from tests.autodiff import test_finding_lookups as forms
from tests.autodiff.test_batched_branches import per_example, three_ways
from tests.sparse.helpers import IDS, TABLE, densify, is_sparse, normal, run, score


class UpsideDown(TableView):
    """Stores the rows in reverse, and reads NaN for an id that is out of range."""

    def __init__(self, table):
        self.stored, self.read_whole = table[::-1], False

    @property
    def type(self):
        return jax.ShapeDtypeStruct(self.stored.shape, self.stored.dtype)

    def rows(self, ids):
        assert ids.ndim == 1
        places = len(self.stored) - 1 - ids
        return self.stored.at[places].get(mode="fill", wrap_negative_indices=False)

    def whole(self):
        self.read_whole = True
        return self.stored[::-1]


def check(reads, ids, table=TABLE, whole=False):
    """Compares all of `reads` in one program, which compiles much faster than one for each."""

    def compare(read, table, ids):
        def loss(table):
            values = read(table, ids)
            return score(values), values

        view = UpsideDown(table)
        gradient, values = jaxkv.grad(loss, has_aux=True)(view)
        assert view.read_whole == whole and is_sparse(gradient) != whole
        return (gradient, values), jax.grad(loss, has_aux=True)(table)

    results = run(lambda t, i: {name: compare(r, t, i) for name, r in reads.items()}, table, ids)
    actual, expected = ({name: pair[side] for name, pair in results.items()} for side in (0, 1))
    chex.assert_trees_all_equal_shapes_and_dtypes(densify(actual), expected)
    chex.assert_trees_all_close(densify(actual), expected, rtol=1e-5, atol=1e-5)


def test_every_form_of_lookup():
    windows = ("static window", "strided window", "traced window", "shifted full row")
    others = {
        "stopped table": lambda t, i: jax.lax.stop_gradient(t)[i] * t[i + 1],
        "bag": lambda t, i: jaxkv.embedding_bag(t, i.reshape(2, 2) - 1),
        "batched switch": per_example(three_ways),
    }
    check(forms.LOOKUPS | {name: forms.NEAR_LOOKUPS[name] for name in windows} | others, IDS)


def test_every_mode_with_ids_out_of_range():
    check(forms.OUT_OF_RANGE, forms.WILD_IDS)


@pytest.mark.parametrize("shape", [(11,), (11, 2, 3)])
def test_tables_of_other_ranks(shape):
    check({"both": lambda t, i: t[i] * t[i[1]][None]}, IDS, normal(*shape))


def test_any_other_use_reads_the_whole_view():
    names = ("whole read", "columns", "tied projection", "scanned over", "swapped in the carry")
    check({name: forms.FALLBACKS[name] for name in names}, IDS, whole=True)


@pytest.mark.parametrize("whole", [False, True])
def test_calling_a_function_on_views(whole):
    def predict(params, ids, *, scale):
        rows = forms.scanned(lambda one: params["table"][one], ids) @ params["head"]
        return {"scores": scale * rows, "other": params["table"] if whole else params["table"][2]}

    def both(table, head, ids):
        view = UpsideDown(table)
        actual = call_on_views(predict, {"table": view, "head": head}, ids, scale=2)
        assert view.read_whole == whole
        return actual, predict({"table": table, "head": head}, ids, scale=2)

    chex.assert_trees_all_close(*run(both, TABLE, TABLE.T, forms.WILD_IDS))


def counted(table, ids):
    return jax.lax.while_loop(lambda x: x < 3, lambda x: x + 1 + table[ids[0], 0] ** 2, 0.0)


@jax.custom_vjp
def scaled_rows(table, ids):
    return (3 * table)[ids]


scaled_rows.defvjp(lambda table, ids: (scaled_rows(table, ids), None), lambda _, g: (None, None))


def test_a_function_with_its_own_derivative_works_only_on_the_rows_that_it_looks_up():
    class NeverWhole(UpsideDown):
        def whole(self):
            return jax.numpy.full_like(self.stored, np.nan)

    found = run(lambda t, i: call_on_views(scaled_rows, NeverWhole(t), i), TABLE, IDS)

    np.testing.assert_array_equal(found, 3 * TABLE[IDS])


def test_parts_of_rows_and_loops_read_only_rows_where_no_gradient_is_taken():
    def reads(table, ids):
        _unused = table + 1
        parts = table[ids, 1:], (2 * table.T)[:, ids], table[3, 1], table.T[:, 2:4]
        each = jax.vmap(lambda one: counted(jax.numpy.tanh(table), one))(ids[:, None])
        return *parts, counted(table, ids), each

    def both(table, ids):
        view = UpsideDown(table)
        actual = call_on_views(reads, view, ids)
        assert not view.read_whole
        return actual, reads(table, ids)

    chex.assert_trees_all_close(*run(both, TABLE, forms.WILD_IDS))


def test_a_view_that_only_notes_ids_stays_out_of_a_loop_that_might_never_end():
    class Listening(UpsideDown):
        def rows(self, ids):
            jax.debug.callback(lambda _: None, ids)
            return super().rows(ids)

    view = Listening(jax.numpy.asarray(TABLE))

    assert not jax.make_jaxpr(lambda ids: call_on_views(counted, view, ids))(IDS).effects
    assert view.read_whole


@pytest.mark.parametrize("order", ["upside down", None])
def test_tables_in_the_same_order_are_combined_as_they_are(order):
    class Remote(UpsideDown):
        is_remote = True

        def unordered(self):
            return Unordered(self.stored, np.arange(len(self.stored))[::-1], jax.numpy.flip, order)

    def best(tables):
        return (tables[0] + tables[1]).argmax(axis=0)

    tables = [normal(25_000, 4), normal(25_000, 4)[::-1]]
    with contextlib.nullcontext() if order else pytest.warns(UserWarning, match="`add`"):
        found = jax.jit(lambda x: call_on_views(best, [*map(Remote, x)]))(tables)

    np.testing.assert_array_equal(found, best(tables))
