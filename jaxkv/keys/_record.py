"""What a vocabulary has learnt or been told, and keeps in checkpoints and exports."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Self

import jax
import numpy as np

from jaxkv.batches import INTEGERS, TEXT
from jaxkv.distributed.streams import JsonLeaf, to_host

from ._first_rows import Likeness
from ._padding import NO_ID, Padding

EITHER = "either"
_AS_TEXT = (
    "To read a file's ids as text, pass `dtype={column: str}` to pandas, "
    "`schema_overrides={column: pl.String}` to polars, or `column_types` with "
    "`strings_can_be_null=True` to pyarrow."
)


@dataclasses.dataclass(frozen=True)
class Record:
    """What a vocabulary knows on the host about its ids and its tables.

    It is static, so a step compiles anew when it changes. After the first step it seldom does.

    Attributes:
        kind: Its ids' kind: `INTEGERS`, `TEXT`, `EITHER` if some came unchecked, or None so far.
        is_pinned: Whether its first ids have the rows that a user gave them, for good.
        tables: The labels of the tables that steps have found.
        frozen: Those of them that are not trained, and so are never changed.
        cleared_rows: Its `num_rows` when the rows that no id owns were last made blank.
        is_migrated: Whether 81e6be5 stored it, which measured and cleared nothing.
    """

    kind: str | None = None
    padding: Padding = NO_ID
    is_pinned: bool = False
    tables: tuple[str, ...] = ()
    frozen: tuple[str, ...] = ()
    cleared_rows: int | None = None
    is_migrated: bool = False

    @property
    def kinds(self) -> frozenset[str]:
        """As `Keys.kinds`."""
        return frozenset([self.kind]) & {INTEGERS, TEXT}  # type: ignore[return-value]

    def check_kinds(self, kinds: frozenset[str], subject: str) -> None:
        """Refuses ids of another kind: 17 and "17" have different keys, and so different rows."""
        if self.kinds and kinds - self.kinds:
            (other,) = kinds - self.kinds
            raise TypeError(
                f"{subject} holds {other}, but its vocabulary's ids are {self.kind}, and 17 is "
                f"another id than '17'. Convert these to {self.kind}, or train on text. {_AS_TEXT}"
            )

    def having_seen(self, kinds: frozenset[str], subject: str, is_used: Callable[[], bool]) -> Self:
        """Records the kind of the first ids, or `EITHER` if keys of unknown kind came before."""
        if self.kind is not None or not kinds:
            return self
        if is_used():
            return dataclasses.replace(self, kind=EITHER)
        if len(kinds) > 1:
            raise TypeError(
                f"{subject} holds both integers and text, and 17 is another id than '17'. Convert "
                f"all to one kind. {_AS_TEXT}"
            )
        return dataclasses.replace(self, kind=min(kinds))

    def migrated(self, has_minus_one: bool) -> "Record":
        """The record for keys that were saved before records existed. `self` is the template's."""
        is_id = has_minus_one and self.padding == NO_ID
        padding = Padding(has_minus_one=False) if is_id else self.padding
        return Record(EITHER, padding, self.is_pinned, is_migrated=True)

    def resumed_as(self, template: "Record", evict: str | None) -> Self:
        """This saved record, with the template's `padding` if the user gave one."""
        padding = self.padding if template.padding == NO_ID else template.padding
        return dataclasses.replace(self, padding=padding, is_pinned=self.is_pinned and not evict)

    def described(self) -> dict[str, Any]:
        """The fields as JSON values."""
        return dataclasses.asdict(self)

    @classmethod
    def from_described(cls, fields: Mapping[str, Any]) -> Self:
        padding = Padding(**{**fields["padding"], "keys": tuple(fields["padding"]["keys"])})
        lists: Any = {name: tuple(fields[name]) for name in ("tables", "frozen")}
        return cls(**{**fields, "padding": padding, **lists})


class SavedRecord(JsonLeaf):
    """A record and the likenesses of the tables."""

    def __init__(self, record: Record, likenesses: Mapping[str, Likeness]) -> None:
        self._record, self._likenesses = record, likenesses

    def to_json(self) -> Any:
        likenesses = {
            label: {"dtype": str(own.blank.dtype), "rows": jax.tree.map(_listed, own)}
            for label, own in self._likenesses.items()
        }
        return {"record": self._record.described(), "likenesses": likenesses}

    def from_json(self, saved: Any) -> tuple[Record, dict[str, Likeness]]:
        likenesses = {
            label: Likeness(
                *(row if row is None else np.array(row, own["dtype"]) for row in own["rows"])
            )
            for label, own in saved["likenesses"].items()
        }
        return Record.from_described(saved["record"]), likenesses


def _listed(array: Any) -> Any:
    return to_host(array).tolist()
