"""What a `fit` saves beside the state. All these fields are part of the checkpoint format.

A script may call `fit` with one path several times, as for epochs. So a checkpoint has a position
for each of those calls, and a new run of the script passes over the calls that were finished.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self


class Position(NamedTuple):
    """A place in the batches. What is None was not recorded.

    Attributes:
        batches: How many have been stepped on, whether or not those steps were skipped.
        source: What the source's `get_state` gave after the last of them, as a Python literal.
        is_at_end: Whether the source has been asked for more, and had none.
        first: The `fingerprint` of the first of them.
        checksum: The checksum of them all, in their order.
    """

    batches: int = 0
    source: str | None = None
    is_at_end: bool = False
    first: int | None = None
    checksum: int | None = None


class FitCall(NamedTuple):
    """How far one call has come.

    Attributes:
        first_step: The `state.step` that it began with.
        evaluations: For each so far, its batch and those of its results that are numbers.
        is_opening: Whether it was its script's first with this path.
        is_finished: Whether it has taken all its steps.
    """

    position: Position
    first_step: int
    evaluations: list[Any]
    is_opening: bool
    is_finished: bool


class FitRecord(NamedTuple):
    """One worker's part of a checkpoint's notes.

    Attributes:
        calls: The script's calls of `fit`, each at the index of its number.
        is_evaluated: Whether the last has made an evaluation at its position.
        stop: The batch after which a callback ends that call, and the callback's name.
        callbacks: The callbacks' states, by name.
        metrics: The names of a step's metrics.
    """

    calls: list[FitCall]
    is_evaluated: bool
    stop: list[Any] | None
    callbacks: dict[str, Any]
    metrics: list[str]

    @classmethod
    def from_notes(cls, fields: Mapping[str, Any]) -> Self:
        """Reads a saved record. Older ones lack the two flags of a call, which are inferred."""
        calls, stop = [], fields["stop"]
        for index, (saved, first_step, evaluations, *rest) in enumerate(fields["calls"]):
            position, is_last = Position(*saved), index == len(fields["calls"]) - 1
            is_stopped = stop is not None and stop[0] <= position.batches
            flags = rest or (index == 0, position.is_at_end or is_stopped or not is_last)
            calls.append(FitCall(position, first_step, evaluations, *flags))
        return cls(**{**fields, "calls": calls})

    def with_call(self, number: int, call: FitCall) -> Self:
        return self._replace(calls=[*self.calls[:number], call, *self.calls[number + 1 :]])


def for_workers(records: list[FitRecord], size: int) -> list[FitRecord]:
    """Adapts the saved records to `size` workers.

    If that number has changed, the new workers must divide the same global batches among them.
    """
    if len(records) == size:
        return records

    def shared(calls: tuple[FitCall, ...], rank: int) -> FitCall:
        positions = [call.position for call in calls]
        if len({position.batches for position in positions}) > 1:
            raise ValueError(
                f"The checkpoint's {len(records)} workers had had different numbers of batches, so "
                f"{size} workers cannot go on from there. Resume with {len(records)}, or get the "
                "state with `jaxkv.restore` and `fit` it without `resume`."
            )
        firsts = [position.first for position in positions]
        first = None if None in firsts else 0 if rank else sum(firsts)  # type: ignore[arg-type]
        position = positions[0]._replace(source=None, first=first, checksum=None)
        return calls[0]._replace(position=position)

    by_call = list(zip(*(record.calls for record in records), strict=True))
    return [records[0]._replace(calls=[shared(x, rank) for x in by_call]) for rank in range(size)]
