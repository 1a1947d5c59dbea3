"""Differentiation that returns the gradients of tables as rows."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxkv.core import PyTree, ordering
from jaxkv.core.tracing import is_traced, jaxprs
from jaxkv.sparse import (
    Readers,
    RowSparse,
    TableView,
    concatenate,
    in_shape,
    no_entries,
    type_of,
    with_provenance,
    with_readers,
)

from . import _interpreter
from ._costs import Wording, read_whole, report_costs
from ._decisions import Decision, SparseOption, decide, plan_for
from ._interpreter import BySite
from ._lookups import gradient_of, tap_for
from ._lost_changes import refusing_lost_changes
from ._plan import Site
from ._read_order import outputs_to_wait_for
from ._trace import Trace, trace_call


def value_and_grad(
    fun: Callable[..., Any],
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    *,
    allow_int: bool = False,
    sparse: SparseOption = "auto",
) -> Callable[..., tuple[PyTree, PyTree]]:
    """Like `jax.value_and_grad`, but a table that is only looked up gets a `RowSparse` gradient.

    Lookups are moved ahead of any row-wise work, so `f(table)[ids]` costs what `f(table[ids])`
    does. A large table that is looked up, but needs a gradient as large as itself, gets a warning.

    Densified, each gradient is JAX's up to rounding. Leaves that are not arrays pass through and
    get None. Inside `pmap` or `shard_map`, every gradient is that device's own.

    Args:
        fun: A function with a scalar result. It must be traceable, as under `jax.jit`.
        argnums: The positional argument or arguments to differentiate.
        has_aux: Whether `fun` returns a pair of the scalar and anything else.
        allow_int: Whether integer leaves get a trivial gradient instead of an error.
        sparse: By default, a leaf's gradient is sparse if it can be, and otherwise dense. True
            raises an error in place of that dense gradient, and False asks for one. It may also
            be a pytree prefix of True, False and `"auto"` over the differentiated argument (over
            their tuple if `argnums` is one), or a function from that argument to such a prefix.

    Returns:
        A function with `fun`'s arguments that returns its result and the gradient.
    """
    return worded_value_and_grad(fun, argnums, has_aux, allow_int=allow_int, sparse=sparse)


def worded_value_and_grad(
    fun: Callable[..., Any],
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    *,
    allow_int: bool = False,
    sparse: SparseOption,
    wording: Wording | None = None,
) -> Callable[..., tuple[PyTree, PyTree]]:
    """`value_and_grad`, whose messages about costs may be in other words."""
    if not callable(fun):
        raise TypeError(f"Expected a function to differentiate, but got {type(fun).__name__}.")

    @functools.wraps(fun)
    def value_and_grad_fun(*args: Any, **kwargs: Any) -> tuple[PyTree, PyTree]:
        trace = trace_call(refusing_lost_changes(fun, argnums), argnums, has_aux, args, kwargs)
        trace, decisions = decide(trace, sparse)
        reported = report_costs(trace, decisions, wording)
        result, gradients = _differentiate(trace, decisions, reported, allow_int)
        return result if has_aux else result[0], gradients

    return value_and_grad_fun


def grad(
    fun: Callable[..., Any],
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    *,
    allow_int: bool = False,
    sparse: SparseOption = "auto",
) -> Callable[..., PyTree]:
    """Like `jax.grad`, but a table that is only looked up gets a `RowSparse` gradient.

    The arguments are those of `value_and_grad`.

    Examples:
        >>> gradient = grad(lambda table, ids: table[ids].sum())(jnp.ones(1000), jnp.array([7, 3]))
        >>> gradient.indices.tolist(), gradient.values.tolist()
        ([7, 3], [1.0, 1.0])
    """
    both = value_and_grad(fun, argnums, has_aux, allow_int=allow_int, sparse=sparse)
    return without_value(both, has_aux)


def without_value(
    both: Callable[..., tuple[PyTree, PyTree]], has_aux: bool
) -> Callable[..., PyTree]:
    """Turns what a `value_and_grad` returns into what its `grad` does."""

    @functools.wraps(both)
    def grad_fun(*args: Any, **kwargs: Any) -> PyTree:
        result, gradients = both(*args, **kwargs)
        return (gradients, result[1]) if has_aux else gradients

    return grad_fun


def _differentiate(
    trace: Trace, decisions: Sequence[Decision], reported: set[int], allow_int: bool
) -> tuple[PyTree, PyTree]:
    """Returns `(loss, aux)` and the gradient."""
    plan = plan_for(trace, decisions)
    dtypes = [type_of(leaf).dtype for leaf in trace.inputs]
    dense = {
        i: read_whole(x, trace.inputs[i], i in reported)
        for i, x in enumerate(decisions)
        if not x.sparse
    }
    taps = {site.key: jaxprs.as_varying(tap_for(site, dtypes[site.leaf])) for site in plan.sites}

    def tapped(dense: dict[int, jax.Array], taps: BySite) -> tuple[Any, _interpreter.Results]:
        inputs = [dense.get(i, leaf) for i, leaf in enumerate(trace.inputs)]
        outputs, listings = _interpreter.run(plan, inputs, taps)
        outputs = [jnp.asarray(output) for output in outputs]  # A constant comes as a literal.
        return trace.result.fill(outputs)[0], (outputs, listings)

    differentiate = jax.grad(tapped, argnums=(0, 1), has_aux=True, allow_int=allow_int)
    (gradients, cotangents), (outputs, listings) = differentiate(dense, taps)
    tables = [leaf for leaf, decision in enumerate(decisions) if decision.sparse]
    # Whoever gives a remote view orders its writes, and may need the ids before any weight.
    local = [x for x in tables if not getattr(trace.given[x], "is_remote", False)]
    local = local if is_traced(outputs) else []
    awaited = outputs_to_wait_for(trace.program, local) if local else {}
    results = [[output] for output in outputs] + [jax.tree.leaves((gradients, cotangents))]

    def results_for(indices: Iterable[int]) -> list[jax.Array]:
        return [result for index in sorted(indices) for result in results[index]]

    readers = Readers(results_for({0}.union(*awaited.values())))

    def entries(site: Site) -> RowSparse:
        listing = listings[site.key]
        if site.leaf in awaited:
            ids = ordering.after_whole(listing.ids, results_for(awaited[site.leaf]))
            listing = listing._replace(ids=ids)
        return gradient_of(site, listing, cotangents[site.key], dtypes[site.leaf])

    for leaf in tables:
        shape, parts = decisions[leaf].shape, [entries(x) for x in plan.sites if x.leaf == leaf]
        parts = parts or [no_entries(shape, dtypes[leaf])]
        rows = in_shape(concatenate(parts) if len(parts) > 1 else parts[0], shape)
        rows = with_provenance(rows, at_array=not isinstance(trace.given[leaf], TableView))
        gradients[leaf] = with_readers(rows, readers if leaf in local else None)
    ordered = [gradients[leaf] for leaf in range(len(decisions))]
    return trace.result.fill(outputs), trace.arguments.fill(ordered, keep_others=False)
