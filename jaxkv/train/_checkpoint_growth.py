"""Restoring into a template whose tables have more rows than the saved ones."""

from __future__ import annotations

import dataclasses
import itertools
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal

import jax
import numpy as np

from jaxkv.store._layout import chunk_bounds
from jaxkv.train._checkpoint_index import Entry
from jaxkv.train._checkpoint_protocol import HostLeaf

How = bool | Literal["repeat"]
Grow = How | Callable[[str], How]

WHICH_TO_USE = (
    'To grow a hashed table, give it a whole multiple of its rows and pass grow="repeat". '
    "grow=True is only for ids that are row numbers: it would move most hashed ids to other rows."
)
# A trainer's weights and a store's value. Their state's names have the same start, and the end too.
_WEIGHTS = re.compile(r"(?P<start>.*?)(?:\['params'\]|\.params\b|\.value$)(?P<keys>.*)", re.DOTALL)


@dataclasses.dataclass(frozen=True)
class Growth:
    """An array that has more rows, along `axis`, in the template than in the checkpoint."""

    how: How
    axis: int
    saved_rows: int
    rows: int

    def obstacle(self, is_abstract: bool) -> str | None:
        """Says why the array cannot grow in this way, if it cannot."""
        if not self.how:
            return "grow=True takes the new rows from the template"
        if self.how != "repeat":
            no_values = "a ShapeDtypeStruct has no new rows to give; pass an array"
            return no_values if is_abstract else None
        if not self.saved_rows:
            return "there are no saved rows to repeat; pass grow=True"
        if self.rows % self.saved_rows == 0:
            return None
        enough = -(-self.rows // self.saved_rows) * self.saved_rows
        return (
            f'grow="repeat" needs a whole multiple of {self.saved_rows} rows, such as {enough}: at '
            "any other size, hashed ids move to other rows"
        )

    def whole(self, saved: np.ndarray) -> np.ndarray:
        """All the rows that come from the checkpoint."""
        return self._repeated(saved, 0, self.rows) if self.how == "repeat" else saved

    def chunks(
        self, saved: Iterator[np.ndarray], again: Callable[[], Iterator[np.ndarray]]
    ) -> Iterator[np.ndarray]:
        """`whole`, a few rows at a time. `again` reads the saved array from its start."""
        if self.how != "repeat":
            yield from saved
        elif len(first := next(saved)) == self.saved_rows:  # A small table is read only once.
            like = jax.ShapeDtypeStruct((self.rows, *first.shape[1:]), first.dtype)
            yield from (self._repeated(first, *bounds) for bounds in chunk_bounds(like))
        else:
            yield from itertools.chain([first], saved)
            for _ in range(1, self.rows // self.saved_rows):
                yield from again()

    def _repeated(self, saved: np.ndarray, start: int, stop: int) -> np.ndarray:
        return saved.take(np.arange(start, stop) % self.saved_rows, self.axis)


def checked(grow: Any) -> Grow:
    """`grow` as True, False, "repeat" or a function."""
    if callable(grow):
        return grow
    return _checked(grow, 'grow must be True, False, "repeat" or a function that returns one')


def plan(
    entries: Mapping[str, Entry], leaves: Mapping[str, HostLeaf], grow: Grow
) -> dict[str, Growth]:
    """What `grow` says of each leaf that differs from the saved array by having more rows."""
    growths = {}
    for name, leaf in leaves.items():
        axis = leaf.row_axis if leaf.any_shape else 0
        if axis is None or name not in entries:
            continue
        saved, shape = entries[name].shape[axis:], tuple(leaf.shape)[axis:]
        if saved and shape and saved[1:] == shape[1:] and saved[0] < shape[0]:
            how = grow(name) if callable(grow) else grow
            how = _checked(how, f'grow must return True, False or "repeat" for {name}')
            growths[name] = Growth(how, axis, saved[0], shape[0])
    if callable(grow):
        _check_state_follows_weights(growths)
    return growths


def _checked(how: Any, rule: str) -> How:
    if isinstance(how, str) and how == "repeat":
        return "repeat"
    # A misspelt word or a dict is truthy, and must not pass for True.
    is_number = isinstance(how, int | float | np.generic | np.ndarray | jax.Array)
    if how is None or (is_number and np.size(how) == 1 and np.asarray(how).dtype.kind in "biuf"):
        return bool(how)
    raise ValueError(f"{rule}, not {how!r}. {WHICH_TO_USE}")


def _check_state_follows_weights(growths: Mapping[str, Growth]) -> None:
    """Refuses to pair repeated weights with the template's masters or moments, or the reverse."""
    weights = {name: match for name in growths if (match := _WEIGHTS.fullmatch(name))}
    for name, growth in growths.items():
        owners = [
            owner
            for owner, match in weights.items()
            if name.startswith(match["start"])
            and match["keys"] in name
            and (growths[owner].saved_rows, growths[owner].rows) == (growth.saved_rows, growth.rows)
        ]
        if owners and all(growths[owner].how != growth.how for owner in owners):
            raise ValueError(
                f"grow returned {growths[owners[0]].how!r} for {owners[0]}, but {growth.how!r} for "
                f"its state {name}. They must grow alike: look for the table's key in the name, as "
                "in `\"'words'\" in name`, and do not compare whole names."
            )
