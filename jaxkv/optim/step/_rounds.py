"""Gradients and updates whose number of rows is known only when the program runs.

The call that ends a step of `accumulate` may have been compiled for a far smaller batch than those
before it. So the rows stay where they were gathered, and are worked through in rounds of a static
size; the usual step takes one. The optimizer writes its update over the gradient, in place.
"""

import math
import operator
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxkv import sparse
from jaxkv.core import LARGE_TABLE, PyTree, flatten, ordering, warn
from jaxkv.core.tracing import NO_TAGS, is_traced, jaxprs, propagate, trusted
from jaxkv.sparse import Derivation, Provenance, RowSparse, RowSparseType, is_row_sparse

from ._pending import Pending, listed_rows, scaled_sums, with_rows

_Carry = TypeVar("_Carry")


class _PendingType(NamedTuple):
    """The static data of `PendingRows`."""

    rows: RowSparseType
    round_size: int
    is_in_state: bool


@jax.tree_util.register_pytree_with_keys_class
class PendingRows(RowSparse):
    """The rows of a `Pending`, times a factor.

    Attributes:
        round_size: How many rows a round takes.
        is_in_state: Whether the arrays are also part of an optimizer's new state.
    """

    __slots__ = ("_arrays", "_factor", "_sealed_count", "is_in_state", "round_size")

    def __init__(
        self,
        pending: Pending,
        round_size: int,
        factor: jax.Array | float = 1,
        is_in_state: bool = False,
    ) -> None:
        self._arrays, self._shape = pending[:3], pending.sums.shape
        self._provenance, self._derivation = Provenance(), Derivation()
        self._factor = jnp.asarray(factor, pending.sums.dtype)
        # Sealed as a RowSparse's ids are, so that generic arithmetic raises.
        words = jnp.full(2, pending.num_touched.astype(jnp.uint32))
        self._sealed_count = jax.random.wrap_key_data(words, impl="threefry2x32")
        self.round_size, self.is_in_state = round_size, is_in_state

    @property
    def pending(self) -> Pending:
        return Pending(*self._arrays, jax.random.key_data(self._sealed_count)[0].astype(jnp.int32))

    @property
    def dtype(self) -> jnp.dtype:
        return self._arrays[0].dtype

    def over(self, pending: Pending, is_in_state: bool = False) -> "PendingRows":
        """The rows of another `Pending`, with this factor and this provenance."""
        rows = PendingRows(pending, self.round_size, self._factor, is_in_state)
        rows._provenance = self._provenance
        return rows

    def part(self, start: jax.Array | int, size: int) -> RowSparse:
        """Some of the rows, as a plain value."""
        rows = listed_rows(self.pending, start, size, self._factor)
        return sparse.with_provenance(rows, self._provenance)

    def including(self, ids: jax.Array) -> "PendingRows":
        """These rows, and zeros for those of `ids` that are not among them."""
        # The factor may come from a norm of these rows, which must be read before any is written.
        ids = ordering.after(ids, self._factor)
        zeros = jnp.zeros((len(ids), *self.shape[1:]), self.dtype)
        rows = sparse.from_merged(ids, zeros, jnp.zeros_like(ids), self.shape)
        pending = with_rows(self.pending, rows)
        # XLA copies a list that is written just once between two loops that read it.
        return self.over(pending._replace(touched=rewritten(pending.touched, self._factor)))

    def after(self, result: jax.Array) -> "PendingRows":
        """These rows, for a loop that writes them after another has read them for `result`."""
        return self.over(self.pending._replace(sums=rewritten(self.pending.sums, result)))

    @property
    def _sealed_ids(self) -> jax.Array:  # type: ignore[override]
        return self._whole()._sealed_ids

    @property
    def _values(self) -> jax.Array:  # type: ignore[override]
        return self._whole()._values

    @trusted
    def _whole(self) -> RowSparse:
        """All the rows as one plain RowSparse, for code that knows nothing of rounds."""
        if is_traced(self._arrays):
            _warn_of_cost("reads the entries of")
        return self.part(0, self.shape[0])

    def _with_provenance(self, provenance: Provenance) -> RowSparse:
        static = _PendingType(
            RowSparseType(self.shape, provenance), self.round_size, self.is_in_state
        )
        return self._of_type(static, self._sealed_count, self._factor, self._arrays)

    def _mapped(self, linear: Callable[[jax.Array], jax.Array]) -> RowSparse:
        factor = linear(self._factor)
        if factor.dtype != self.dtype:
            return self._whole()._mapped(linear)
        rows = self.over(self.pending, self.is_in_state)
        rows._factor = factor
        return rows

    def _added_to(self, array: jax.Array) -> jax.Array:
        array = array.astype(jax.eval_shape(operator.add, array, first_round(self)).dtype)
        return fold_rows(lambda rows, array: array + rows, self, array)

    def __repr__(self) -> str:
        return f"RowSparse(shape={self.shape}, entries=accumulated)"

    def tree_flatten_with_keys(self) -> tuple[Iterable[tuple[Any, Any]], _PendingType]:
        key, rows = jax.tree_util.GetAttrKey, RowSparseType(self.shape, self._provenance)
        children = [
            (key("count"), self._sealed_count),
            (key("factor"), self._factor),
            (key("arrays"), self._arrays),
        ]
        return children, _PendingType(rows, self.round_size, self.is_in_state)

    @classmethod
    def _of_type(cls, static: _PendingType, *children: Any) -> "PendingRows":
        self = object.__new__(cls)
        self._sealed_count, self._factor, self._arrays = children
        self._shape, self._provenance = static.rows.shape, static.rows.provenance
        self._derivation = Derivation()
        self.round_size, self.is_in_state = static.round_size, static.is_in_state
        return self

    @classmethod
    def tree_unflatten(cls, static: Any, children: Iterable[Any]) -> "PendingRows":
        self = cls._of_type(static, *children)
        has_left_jit = isinstance(self._factor, jax.Array) and not is_traced(self._factor)
        if has_left_jit and self.is_in_state and math.prod(self._shape) >= LARGE_TABLE:
            warn(
                "Each step will cost the whole table, because an update of `jaxkv.accumulate` is "
                "returned from `jit`. Call `apply_updates` in the same compiled function."
            )
        return self


def is_pending(value: object) -> bool:
    """Whether a gradient or an update has to be worked through in rounds."""
    return isinstance(value, PendingRows)


def first_round(rows: Any) -> Any:
    """The first round of pending rows, as a plain RowSparse. Anything else comes back as it is."""
    return rows.part(0, rows.round_size) if is_pending(rows) else rows


def fold_rows(
    step: Callable[[RowSparse, _Carry], _Carry], rows: RowSparse, carry: _Carry
) -> _Carry:
    """`step(rows, carry)`, or that of each round in turn. No row is in two rounds."""
    if not isinstance(rows, PendingRows):
        return step(rows, carry)
    size = rows.round_size
    return in_rounds(lambda start, carry: step(rows.part(start, size), carry), rows, carry)


def map_rows(
    step: Callable[[RowSparse, _Carry], tuple[RowSparse, _Carry]], rows: RowSparse, carry: _Carry
) -> tuple[RowSparse, _Carry]:
    """As `fold_rows`, for a `step` that also gives new values for the rows that it gets."""
    if not isinstance(rows, PendingRows):
        return step(rows, carry)

    def rewrite(part: RowSparse, sums: jax.Array, carry: _Carry) -> tuple[jax.Array, _Carry]:
        new, carry = step(part, carry)
        return sparse.put_rows(sums, new.indices, new.values), carry

    return _rewritten_in_rounds(rewrite, rows, carry)


def step_in_rounds(
    step_for: Callable[[RowSparse, PyTree], sparse.RowStep], rows: PendingRows, state: PyTree
) -> tuple[PendingRows, PyTree, jax.Array]:
    """`map_rows` for the step of each round, whose kernel writes the update over the sums.

    Returns:
        The update, the new state, and a zero that depends on the other lists that the steps give.
    """

    def rewrite(part: RowSparse, sums: jax.Array, carry: Any) -> tuple[jax.Array, Any]:
        own = step_for(part, carry[0])

        def function(ids: jax.Array, _: jax.Array, __: None, old: Any) -> tuple[PyTree, Any]:
            grad = scaled_sums(ids, old[0], rows._factor, len(sums))
            updates, new = own.function(ids, grad, *old[1:])
            update, *others = jax.tree.leaves(updates)
            return others, (update.astype(sums.dtype), old[1], new)

        tables = sums, own.weight, own.state
        others, (sums, _, new) = sparse.visit_ids(part.indices, rows.shape, tables, function)
        return sums, (new, ordering.after(carry[1], *others))

    update, (state, zero) = _rewritten_in_rounds(rewrite, rows, (state, jnp.uint32(0)))
    return update, state, zero


def _rewritten_in_rounds(
    rewrite: Callable[[RowSparse, jax.Array, _Carry], tuple[jax.Array, _Carry]],
    rows: PendingRows,
    carry: _Carry,
) -> tuple[PendingRows, _Carry]:
    """Folds `rewrite(part, sums, carry)`, which gives the sums new rows, over the rounds."""
    if rows.is_in_state:
        _warn_of_cost("comes after")
    pending = rows.after(rows._factor).pending  # The factor may come from a norm of these rows.

    def one_round(start: jax.Array, both: tuple[jax.Array, _Carry]) -> tuple[jax.Array, _Carry]:
        current = rows.over(pending._replace(sums=both[0]))
        return rewrite(current.part(start, rows.round_size), *both)

    sums, carry = in_rounds(one_round, rows, (pending.sums, carry))
    return PendingRows(pending._replace(sums=sums), rows.round_size), carry


def in_rounds(
    step: Callable[[jax.Array, _Carry], _Carry], rows: PendingRows, carry: _Carry
) -> _Carry:
    """Calls `step` with the first place of each round."""
    size, count, start = rows.round_size, rows.pending.num_touched, jnp.int32(0)
    num_rows = rows.shape[0]  # The derivative outlives this trace, so it must not hold `rows`.
    if jax.sharding.get_abstract_mesh().manual_axes:
        start = sparse.varying_like(start, count)
        carry = jax.tree.map(sparse.varying_like, carry, jax.eval_shape(step, start, carry))
    leaves, structure = flatten(carry)

    def flat_step(start: jax.Array, *leaves: jax.Array) -> list[jax.Array]:
        # JAX does not remove dead code from every loop, and a kernel must know what is used.
        carry = jaxprs.call_without_dead_code(step, start, structure.unflatten(leaves))
        return jax.tree.leaves(carry)

    run_step, constants = jaxprs.without_constants(flat_step, start, *leaves)

    @jax.custom_jvp
    def loop(
        count: jax.Array, constants: list[jax.Array], leaves: list[jax.Array]
    ) -> list[jax.Array]:
        def one_round(number: jax.Array, leaves: list[jax.Array]) -> list[jax.Array]:
            return run_step(*constants, number * size, *leaves)

        return lax.fori_loop(count * 0, (count + size - 1) // size, one_round, leaves)

    def static_loop(
        count: jax.Array, constants: list[jax.Array], leaves: list[jax.Array]
    ) -> list[jax.Array]:
        """Reverse mode cannot differentiate a loop whose length is not static."""

        def one_round(leaves: list[jax.Array], start: jax.Array) -> tuple[list[jax.Array], None]:
            def run() -> list[jax.Array]:
                return run_step(*constants, start + count * 0, *leaves)

            return lax.cond(start < count, run, lambda: leaves), None

        return lax.scan(one_round, leaves, jnp.arange(0, num_rows, size, jnp.int32))[0]

    loop.defjvp(lambda primals, tangents: jax.jvp(static_loop, primals, tangents))
    return structure.unflatten(loop(count, constants, leaves))


def update_in_place(
    update: Callable[[PyTree], tuple[PyTree, PyTree]], grads: PyTree
) -> tuple[PyTree, PyTree, PyTree]:
    """Calls `update`, and returns its updates, its state, and what became of `grads`.

    A gradient's arrays may have been written over. XLA would copy them if the old ones were kept.
    """
    updates, state = update(grads)
    given, structure = flatten(grads, is_row_sparse)
    if not any(map(is_pending, given)):
        return updates, state, grads
    results = structure.flatten_up_to(updates)
    for i, is_constant in enumerate(_constant_updates(update, grads)):
        old, new = given[i], results[i]
        if not (is_pending(old) and is_pending(new)) or new.is_in_state:
            continue
        if is_constant:  # As from `optax.set_to_zero`, which would fill a table with zeros.
            none = jnp.minimum(old.pending.num_touched, 0)
            results[i] = old.over(old.pending._replace(num_touched=none))
        else:
            count = jnp.maximum(old.pending.num_touched, new.pending.num_touched)
            given[i] = old.over(new.pending._replace(num_touched=count))
    return structure.unflatten(results), state, structure.unflatten(given)


def rewritten(array: jax.Array, result: jax.Array) -> jax.Array:
    """Returns `array` unchanged, by way of an empty write that XLA must run after `result`."""
    # XLA may not scatter a single row in place.
    padding = ordering.after(jnp.full(2, len(array), jnp.int32), result)
    return sparse.put_rows(array, padding, jnp.zeros((2, *array.shape[1:]), array.dtype))


def _constant_updates(
    update: Callable[[PyTree], tuple[PyTree, PyTree]], grads: PyTree
) -> list[bool]:
    """For each gradient, whether the number of rows in its update is written into the program."""
    structure: Any = jax.tree.structure(grads, is_row_sparse)

    def counts(traced: PyTree) -> list[jax.Array | int]:
        updates = structure.flatten_up_to(update(traced)[0])
        return [u.pending.num_touched if is_pending(u) else 0 for u in updates]

    program = jax.make_jaxpr(counts)(grads)
    return [
        tags == NO_TAGS for tags in propagate(program, [frozenset([0])] * len(program.in_avals))
    ]


def _warn_of_cost(relation: str) -> None:
    warn(
        f"Each step will cost the whole table, because a transformation {relation} what "
        "`jaxkv.accumulate` gathered. Put it inside `accumulate`, and if it is your own, write it "
        "for dense rows and wrap it in `jaxkv.lazy`."
    )
