"""Taking on the tables that a loss has been found to use, before its first step."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxkv import keys
from jaxkv.core import PyTree, by_name, is_float, labels_of
from jaxkv.core.tracing import NO_TAGS, Equation, Tags, all_tags, propagate
from jaxkv.distributed import compiling_alike, meshes
from jaxkv.distributed.streams import to_host
from jaxkv.kernels import without_kernels, xla_only
from jaxkv.keys import Likeness, Vocabularies, Vocabulary
from jaxkv.optim.analysis import update_as_arrays
from jaxkv.tables import Run, Table

from ._measuring import RowRange, blanked, measured
from ._recording import unfrozen

Blanks = dict[str, RowRange]
"""By a table's name, its rows that no id owns, and the row to put there."""


def after_growth(
    table: Table, model_state: PyTree, vocabularies: Vocabularies, step: jax.Array
) -> tuple[Table, Vocabularies]:
    """Blanks the rows that a restore has added, which are copies of the row for unknown ids.

    `step` is the restored state's, and shows which workers have restored it.
    """
    members = list(vocabularies.members)
    grown = [keys.record_of(x).cleared_rows not in (None, x.num_rows) for x in members]
    if not any(grown):
        return table, vocabularies
    if table.policy.optimizer is None:
        raise ValueError(
            "New rows need an optimizer's first state, and a copy that was pickled has no "
            "optimizer. Restore into `trainer.template(...)`."
        )
    run = functools.partial(_run_together, step.sharding)
    fresh = [unfrozen(x) * flag for x, flag in zip(vocabularies.records, grown, strict=True)]
    members, blanks = Start(table, model_state, run).with_tables_measured(members, fresh)
    table = table.changed(blanked, blanks, run) if blanks else table
    return table, vocabularies.holding(members)


@meshes.outside_explicit_mesh()
def _run_together(sharding: Any, jitted: Callable[..., Any], *arguments: PyTree) -> PyTree:
    """Runs a program on all workers, without kernels, since some may have no C++ compiler."""
    if sharding.is_fully_addressable:
        return jitted(*arguments)
    with without_kernels(), compiling_alike(sharding.mesh):
        return jitted(*arguments)


@dataclasses.dataclass
class Start:
    """Measures the new tables of all vocabularies in one program.

    Attributes:
        table: The table of the parameters.
        model_state: The model state's arrays.
        run: Runs the program. None if the table is abstract, and so cannot be measured.
    """

    table: Table
    model_state: PyTree
    run: Run | None

    def __post_init__(self) -> None:
        types = self.table.types
        self._names = {label: name for name, label in labels_of("params", types).items()}
        self._arrays = keys.labelled(types, self.model_state)

    def with_tables_measured(
        self, members: list[Vocabulary], fresh: list[list[str]]
    ) -> tuple[list[Vocabulary], Blanks]:
        """The vocabularies once they know what their `fresh` tables' rows are like.

        Their records count the rows that no id owns as blank, so the caller must blank those.
        """
        sizes = [
            keys.size_on_host(x) if self.run and own else 0
            for x, own in zip(members, fresh, strict=True)
        ]
        spans = {}
        for vocabulary, size, labels in zip(members, sizes, fresh, strict=True):
            for label in (x for x in labels if not self._is_measured(vocabulary, x)):
                spans[label] = _span_to_measure(size, vocabulary.num_rows - 1, label in self._names)
        samples = self._samples(spans)
        results, blanks = [], {}
        for vocabulary, size, labels in zip(members, sizes, fresh, strict=True):
            record, known = keys.record_of(vocabulary), dict(keys.likenesses_of(vocabulary))
            for label in labels:
                is_weights, stop = label in self._names, self._arrays[label].shape[0] - 1
                sample, is_constant = samples.get(label, (None, False))
                own = (
                    known[label]
                    if sample is None
                    else Likeness.measured(sample, is_constant, is_weights)
                )
                if not (is_weights and record.is_migrated):
                    known[label] = own
                if is_weights and size < stop and not (is_constant and stop < vocabulary.num_rows):
                    blank = to_host(own.blank)
                    blanks[self._names[label]] = RowRange(np.int32(size), np.int32(stop), blank)
            if labels:
                rows = None if record.is_migrated else vocabulary.num_rows
                known = {label: x for label, x in known.items() if label in record.tables}
                record = dataclasses.replace(record, cleared_rows=rows)
                vocabulary = keys.recorded(vocabulary, record, known)
            results.append(vocabulary)
        return results, blanks

    def _is_measured(self, vocabulary: Vocabulary, label: str) -> bool:
        """Whether the vocabulary has measured a table of this label, row shape and dtype."""
        own, like = keys.likenesses_of(vocabulary).get(label), self._arrays[label]
        return bool(own) and (own.blank.shape, own.blank.dtype) == (like.shape[1:], like.dtype)  # type: ignore[union-attr]

    def _samples(self, spans: Mapping[str, RowRange]) -> dict[str, tuple[np.ndarray, bool]]:
        if self.run is None:
            likes = {label: self._arrays[label] for label in spans}
            return {k: (np.zeros((1, *x.shape[1:]), x.dtype), True) for k, x in likes.items()}
        named = {self._names[label]: span for label, span in spans.items() if label in self._names}
        found = self.table.computed(measured, named, self.run) if named else {}
        found = jax.tree.map(to_host, found)

        def of_state(label: str, span: RowRange) -> tuple[np.ndarray, bool]:
            array = to_host(self._arrays[label])
            return array[span.detail], bool(
                (array[span.start : span.stop] == array[span.start]).all()
            )

        return {
            label: found[self._names[label]] if label in self._names else of_state(label, span)
            for label, span in spans.items()
        }


def _span_to_measure(size: int, last: int, is_weights: bool) -> RowRange:
    """The rows to measure: those that no id owns.

    If those are too few to show a spread, weights are measured over all rows. A model state is
    then measured on the row for unknown ids, since its other rows hold counts and the like.
    """
    if last - size > 1:
        return RowRange.sampled(size, last, last)
    return RowRange.sampled(0, last, last) if is_weights else RowRange.sampled(last, last + 1, last)


def left_alone(optimizer: optax.GradientTransformation, types: PyTree) -> Collection[str]:
    """The labels of the parameters whose updates depend on no gradient, as with `set_to_zero`."""

    def updates(grads: PyTree, state: PyTree, params: PyTree) -> PyTree:
        return update_as_arrays(optimizer, grads, state, params)[0]

    def transfer(equation: Equation, operands: list[Tags]) -> Tags:
        is_flag = all(getattr(x.aval, "dtype", None) == jnp.bool_ for x in equation.outvars)
        return NO_TAGS if is_flag else all_tags(equation, operands)

    grads = jax.tree.map(lambda x: x if is_float(x) else None, types)
    with xla_only():
        state = jax.eval_shape(optimizer.init, types)
        program, result = jax.make_jaxpr(updates, return_shape=True)(grads, state, types)
    inputs = [frozenset([0] * is_float(x)) for x in jax.tree.leaves((grads, state))]
    outputs = propagate(program, inputs + [NO_TAGS] * len(jax.tree.leaves(types)), transfer)
    moved = [name for name, tags in zip(by_name(result), outputs, strict=True) if tags]
    labels = labels_of("params", types).items()
    return {label for name, label in labels if not any(x.startswith(name) for x in moved)}
