"""An exponential moving average of the weights, at the cost of the rows touched.

The state holds the *gap*, which is the average minus the weights. While a row is absent its weights
stay as they are, so its gap is only multiplied by `decay` at each step. That is done when it is
next needed.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.tree_util import KeyPath

from jaxkv import sparse
from jaxkv.core import PyTree, Shape, flatten_with_path, is_trainable, ordering, sum_dtype, widen
from jaxkv.core.tracing import trusted
from jaxkv.optim.analysis import AVERAGED, as_final, checked_update, counting_finals
from jaxkv.optim.catch_up import lags
from jaxkv.optim.core import factory
from jaxkv.optim.settings import check_transformation
from jaxkv.optim.step import declared_stacks, round_to_nearest, rounds
from jaxkv.sparse import Gradient, RowSparse, is_row_sparse, per_row


class Gap(NamedTuple):
    """The average of one leaf.

    Attributes:
        values: The average minus the weights, in float32 or wider.
        steps: The step at which they were that, for each vector along the last axis. A stack of
            tables thus has a number for each row, as a table has.
    """

    values: jax.Array
    steps: jax.Array

    @staticmethod
    def shape_of_steps(shape: Shape) -> Shape:
        """The shape of `steps` for a leaf of this shape."""
        return shape[: max(len(shape) - 1, 1)]

    def at(self, count: jax.Array, decay: jax.Array) -> jax.Array:
        """The gap after step `count`, if the weights have not moved since."""
        missed = jnp.maximum((count - self.steps).astype(jnp.int32), 0).astype(self.values.dtype)
        kept = jnp.where(missed == 0, 1, jnp.exp(missed * jnp.log(decay.astype(missed.dtype))))
        return self.values * per_row(kept, self.values)


class EmaState(NamedTuple):
    """The state of `ema`.

    Attributes:
        count: The number of steps taken, as uint32.
        decay: The setting, which `averaged` needs too.
        gaps: A `Gap` of two trees like the parameters, with None for what is no float array.
        inner_state: The optimizer's state.
    """

    count: jax.Array  # type: ignore[assignment]  # Optax's name; it hides `tuple.count`.
    decay: jax.Array
    gaps: PyTree
    inner_state: PyTree


@factory
def ema(optimizer: optax.GradientTransformation, decay: float) -> optax.GradientTransformation:
    """Keeps a moving average of the weights that `optimizer` trains. Read it with `averaged`.

    The average starts at the first weights, and takes `decay * average + (1 - decay) * weights`
    after every step. That holds for absent rows too, though a step costs only the rows touched.
    The updates are the optimizer's own, so no transformation may change them afterwards.

    Args:
        optimizer: The optimizer. One with `sparse_mode="catch_up"` is refused.
        decay: A fixed number in [0, 1).

    Examples:
        >>> import jaxkv
        >>> optimizer, table = ema(jaxkv.sgd(1.0), 0.75), jnp.zeros(2)
        >>> grad = RowSparse([0], [-4.0], table.shape)
        >>> updates, state = optimizer.update(grad, optimizer.init(table), table)
        >>> averaged(optax.apply_updates(table, updates), state).tolist()
        [1.0, 0.0]
    """
    check_transformation("optimizer", optimizer)
    if isinstance(decay, jax.core.Tracer):
        raise TypeError(
            "The decay of jaxkv.ema cannot change while rows are absent, so it must be a fixed "
            "number. With optax.inject_hyperparams, list 'decay' in static_args."
        )
    inner = optax.with_extra_args_support(optimizer)

    def init(params: PyTree) -> EmaState:
        if lags(inner_state := inner.init(params)):
            raise ValueError(
                'jaxkv.ema has no exact form around sparse_mode="catch_up", under which absent '
                'rows keep moving. Use the default lazy mode, or sparse_mode="dense".'
            )
        gaps = Gap(
            *(
                jax.tree.map(lambda x, i=i: _no_gap(x)[i] if is_trainable(x) else None, params)
                for i in (0, 1)
            )
        )
        return EmaState(jnp.uint32(0), jnp.asarray(float(decay), float), gaps, inner_state)

    @trusted
    def update(
        grads: PyTree, state: PyTree, params: PyTree = None, **extra: Any
    ) -> tuple[PyTree, PyTree]:
        if params is None:
            raise ValueError(
                "jaxkv.ema reads the weights. Pass them: `update(grads, state, params)`."
            )
        updates, inner_state = checked_update(
            lambda *x: inner.update(*x, **extra), grads, state.inner_state, params
        )
        named, structure = flatten_with_path(updates, sparse.is_gradient_leaf)
        weights = sparse.aligned_leaves(structure, params, "the parameters have")
        parts = (
            sparse.aligned_leaves(structure, x, "the optimizer's state is for") for x in state.gaps
        )
        gaps = list(map(Gap, *parts))
        count, changes = state.count + 1, [change for _, change in named]
        errors = {
            i: sparse.final_error(change) or AVERAGED
            for i, change in enumerate(changes)
            if sparse.has_gradient(change) and gaps[i].values is not None
        }
        leaves = [(sparse.unchanged(changes[i]), jnp.asarray(weights[i]), gaps[i]) for i in errors]
        dense: dict[str, str] = {}  # The error for changing each dense update.
        for i, (change, gap) in zip(errors, _followed(leaves, count, decay), strict=True):
            name = jax.tree_util.keystr(named[i][0])
            changes[i], gaps[i] = as_final(change, errors[i], name, extra), gap
            dense |= {} if is_row_sparse(change) else {name: errors[i]}
        count = counting_finals(count, dense)
        trees = Gap(*(structure.unflatten(gap[i] for gap in gaps) for i in (0, 1)))
        new_state = EmaState(count, jnp.full_like(state.decay, decay), trees, inner_state)
        return structure.unflatten(changes), new_state

    return optax.GradientTransformationExtraArgs(init, update)


def averaged(params: PyTree, state: PyTree) -> PyTree:
    """The average that `ema` keeps of `params`, in the optimizer's `state`."""
    gaps = {_without_variable(path): found for path, found in gaps_in(state)}
    if not gaps:
        raise ValueError(
            "This state holds no average. Wrap the optimizer in `jaxkv.ema`, and pass the "
            "parameters first and the state second."
        )

    stacks = declared_stacks(state)

    def average(path: KeyPath, weight: Any) -> jax.Array:
        if (path := _without_variable(path)) not in gaps:
            return weight
        gap, own = gaps.pop(path)
        shape = stacks.shape_of(jax.tree_util.keystr(path)) or gap.values.shape
        if jnp.shape(weight) != shape:
            raise _mismatch(path, gap)
        weight = jnp.asarray(weight)
        return (widen(weight) + gap.at(own.count, own.decay).reshape(shape)).astype(weight.dtype)

    result = jax.tree.map_with_path(average, params)
    for path, (gap, _) in gaps.items():
        raise _mismatch(path, gap)
    return result


def gaps_in(state: PyTree) -> Iterator[tuple[KeyPath, tuple[Gap, EmaState]]]:
    """Each leaf's path and gap. Under `partition`, a state has only some of the leaves."""
    for node in jax.tree.leaves(state, lambda node: isinstance(node, EmaState)):
        if isinstance(node, EmaState):
            yield from gaps_in(node.inner_state)
            values, steps = (
                jax.tree.leaves_with_path(node.gaps.values),
                jax.tree.leaves(node.gaps.steps),
            )
            for (path, own), last in zip(values, steps, strict=True):
                yield path, (Gap(own, last), node)


def _without_variable(path: KeyPath) -> KeyPath:
    """A path without the `.value` that Flax NNX adds to a weight in only some trees."""
    return path[:-1] if path[-1:] == (jax.tree_util.GetAttrKey("value"),) else path


def _mismatch(path: KeyPath, gap: Gap) -> ValueError:
    return ValueError(
        f"The state has an average of shape {gap.values.shape} for "
        f"params{jax.tree_util.keystr(path)}, which the parameters do not have. Pass the tree "
        "that `init` was called on."
    )


def _no_gap(weight: jax.Array) -> Gap:
    values = jnp.zeros_like(weight, sum_dtype(jnp.result_type(weight)))
    return Gap(values, jnp.zeros(Gap.shape_of_steps(values.shape), jnp.uint32))


def _followed(
    leaves: Sequence[tuple[Any, jax.Array, Gap]], count: jax.Array, decay: jax.Array | float
) -> list[tuple[Gradient, Gap]]:
    """For each leaf's update, weight and gap: the update with repeats summed, and the new gap."""

    def moved(change: jax.Array, old: jax.Array, gap: Gap) -> Gap:
        exact = widen(old) + change.astype(gap.values.dtype)
        new = exact if exact.dtype == old.dtype else round_to_nearest(exact, old.dtype)
        values = decay * (gap.at(count - 1, jnp.asarray(decay)) - (new - widen(old)))
        return Gap(values.astype(gap.values.dtype), jnp.broadcast_to(count, gap.steps.shape))

    def step(rows: RowSparse, weight: jax.Array, gap: Gap) -> sparse.RowStep:
        def follow(
            ids: jax.Array, sums: jax.Array, old: jax.Array, gap: Gap
        ) -> tuple[jax.Array, Gap]:
            return ordering.replacing(old, sums, ids < rows.shape[0]), moved(sums, old, gap)

        return sparse.RowStep(rows, weight, gap, follow)

    def is_plain(update: Any) -> bool:
        return is_row_sparse(update) and not rounds.is_pending(update)

    def one(update: Any, weight: jax.Array, gap: Gap) -> tuple[Gradient, Gap]:
        if is_plain(update):
            merged, new = next(stepped)
            merged = sparse.in_shape(merged, weight.shape)
            return sparse.with_provenance(merged, sparse.provenance_of(update)), new
        if not is_row_sparse(update):
            return update, moved(jnp.asarray(update), weight, gap)
        if not update.is_in_state:  # Written back, the update comes after these reads of its rows.
            new, gap, _ = rounds.step_in_rounds(lambda x, own: step(x, weight, own), update, gap)
            return sparse.with_provenance(new, sparse.provenance_of(update)), gap
        return update, rounds.fold_rows(
            lambda rows, own: sparse.step_rows([step(rows, weight, own)])[0][1], update, gap
        )

    plain = [leaf for leaf in leaves if is_plain(leaf[0])]
    for update, _, gap in plain:
        if sparse.is_stacked(update) and gap.steps.ndim < 2:  # Its rows are single numbers.
            sparse.refuse_undeclared(update, "`ema`")
    stepped = iter(sparse.step_rows([step(sparse.as_flat(x), w, gap) for x, w, gap in plain]))
    return [one(*leaf) for leaf in leaves]
