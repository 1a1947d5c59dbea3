"""A batch's floats that are cast to an index, where a NaN or a rounded one picks another row."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxkv.batches import MISSING_ID_ADVICE
from jaxkv.core import PyTree, by_name, is_float
from jaxkv.core.tracing import Program, jaxprs

from ._facts import (
    CAST_NAN,
    COLUMN,
    NAN,
    ROUNDED,
    Axis,
    Case,
    Facts,
    Mask,
    Number,
    Other,
    Value,
    ValueOrigin,
)
from ._flow import run


def column_cases(name: str, like: Any, masks: Sequence[Mask] = (None, None)) -> list[Any]:
    """The cases of a column that no vocabulary maps, with where it has NaN and large numbers."""
    column = ValueOrigin(COLUMN, name)
    cases: list[Case] = [
        Number(None, frozenset([ValueOrigin(NAN, name)])),
        Other(frozenset([column, ValueOrigin(ROUNDED, name)])),
    ]
    return [(Other(frozenset([column])), None), *zip(cases, masks, strict=True)][
        : 3 if is_float(like) else 1
    ]


class FloatIds:
    """Checks batches for a program whose last inputs are their leaves.

    Most programs cast no float to an index, and their batches are then never looked at.
    """

    def __init__(self, program: Program, suspects: set[ValueOrigin]) -> None:
        self._program, self._names = program if suspects else None, {x.leaf for x in suspects}
        self._known: dict[Any, set[ValueOrigin]] = {}

    def __bool__(self) -> bool:
        return bool(self._names)

    def check(self, batch: PyTree) -> None:
        """Raises if a NaN or a rounded number is in a column that reaches an index."""
        leaves = by_name(batch)
        masks = {name: _unfit(leaves[name]) for name in sorted(self._names)}
        if not any(mask.any() for both in masks.values() for mask in both):
            return
        key = tuple(mask.tobytes() for both in masks.values() for mask in both)
        if key not in self._known:
            self._known = {key: self._reaching(leaves, masks)}
        for kind, name in sorted(self._known[key]):
            if kind == CAST_NAN:
                raise ValueError(
                    f"batch{name} has missing values, and is cast to integer ids, which turns a "
                    f"NaN into the id of a real row. {MISSING_ID_ADVICE}"
                )
            raise ValueError(
                f"batch{name} is cast to integer ids, but holds floats that are too large to have "
                "kept their last digits. Pass the ids as integers, or give them a vocabulary."
            )

    def _reaching(self, leaves: Mapping[str, Any], masks: Mapping[str, Any]) -> set[ValueOrigin]:
        assert self._program is not None
        variables = jaxprs.open_program(self._program)[0].invars
        inputs = [Value(tuple(Axis() for _ in jaxprs.shape_of(var))) for var in variables]
        for i, (name, leaf) in enumerate(leaves.items(), len(inputs) - len(leaves)):
            if name in masks:
                inputs[i] = Value.of(inputs[i].axes, column_cases(name, leaf, masks[name]))
        run(facts := Facts(), self._program, inputs)
        return facts.float_ids


def _unfit(leaf: Any) -> list[np.ndarray]:
    """Two masks: where any example has a NaN, and where any has a number that may be rounded."""
    if isinstance(leaf, jax.Array) and not leaf.is_fully_addressable:
        leaf = np.concatenate([np.atleast_1d(shard.data) for shard in leaf.addressable_shards])
    values = np.asarray(leaf)
    least = 2.0 ** (jnp.finfo(jax.dtypes.canonicalize_dtype(values.dtype)).nmant + 1)
    masks = np.isnan(values), np.abs(values) >= least
    return [mask.any(axis=0, keepdims=True) if values.ndim else np.asarray(mask) for mask in masks]
