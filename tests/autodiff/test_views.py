"""A `TableView` reads and differentiates as its array does."""

import chex
import jax
import pytest

import jaxkv
from jaxkv.autodiff import call_on_views
from jaxkv.sparse._view import TableView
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
    names = ("whole read", "columns", "tied projection", "scanned over", "chosen by cond")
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
