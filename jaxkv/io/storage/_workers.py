"""Making all workers end a save or a restore alike, when saves from elsewhere overlap it."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, TypeVar

from jaxkv.distributed import ProcessGroup, Signature

from ._index import CheckpointIndex, DamagedCheckpointError
from ._location import Location
from ._reader import CheckpointReader
from ._zarr import Writer

_MOST_READS = 20

Result = TypeVar("Result")


def write_together(
    location: Location,
    group: ProcessGroup,
    signature: Signature,
    size: int,
    index: CheckpointIndex,
    write: Callable[[Writer], None],
) -> None:
    """Replaces the checkpoint with about `size` bytes. `write` adds its arrays to the `index`."""
    with contextlib.ExitStack() as commit:

        def begin() -> str:
            return commit.enter_context(location.replacing(index, size, group.timeout))

        def fill() -> Any:
            with Writer(location, data, defers_errors=group.size > 1) as writer:
                write(writer)
            return writer.checksums

        data = group.together("save", str if group.rank else begin, signature)[0]
        is_shared = functools.partial(location.check_shared, data)
        unless_revoked = functools.partial(_unless_revoked, location, group, data)
        if group.size == 1 or unless_revoked(is_shared):
            entries = index.arrays.values()
            written = [piece for own in unless_revoked(fill) for piece in own]
            checksums = [entry.checksums for entry in entries]
            for number, _, checksum in sorted(written):
                checksums[number].append(checksum)
        group.together("save", commit.close)


def _unless_revoked(
    location: Location, group: ProcessGroup, data: str, task: Callable[[], Any]
) -> list[Any]:
    """Returns each worker's result, or none if one failed because another save deleted `data`."""
    failures: list[OSError] = []

    def attempt() -> list[Any]:
        try:
            return [task()]
        except OSError as error:
            failures.append(error)
            return []

    def withdraw() -> str:  # Rank 0 alone decides, so that all end alike.
        return "own fault" if group.rank == 0 and location.withdraw(data) else ""

    def fail() -> None:
        if failures:
            raise failures.pop()

    if all(results := group.together("save", attempt).values()):
        return [result for (result,) in results]
    if group.together("save", withdraw)[0]:
        group.together("save", fail)
    failures.clear()  # Through its traceback, an error held here would keep the arrays alive.
    return []


def read_together(
    location: Location, group: ProcessGroup, read: Callable[[CheckpointReader], Result]
) -> Result:
    """Calls `read` until every worker has read the same checkpoint to its end."""
    results: list[Result] = []

    def keep(reader: CheckpointReader) -> None:
        results.clear()  # An earlier attempt's arrays must not stay in memory beside the new ones.
        results.append(read(reader))

    for _ in range(_MOST_READS):
        with contextlib.ExitStack() as lock:
            if _read_once(location, group, keep, lock):
                return results[0]
    raise OSError(
        f"Could not read {location}: saves replaced it during each of {_MOST_READS} tries. Save "
        "less often, or give each save a path of its own."
    )


def _read_once(
    location: Location,
    group: ProcessGroup,
    read: Callable[[CheckpointReader], None],
    lock: contextlib.ExitStack,
) -> bool:
    readers: list[CheckpointReader] = []

    def begin() -> str | None:
        if (index := lock.enter_context(location.opened(group.timeout))) is None:
            return None
        readers.append(CheckpointReader(location, index, defers_errors=group.size > 1))
        return index.data

    def attempt() -> list[str] | None:
        try:
            read(readers[0])
        except (DamagedCheckpointError, OSError) as error:
            readers[0].failure = readers[0].failure or error
        failure = readers[0].failure
        return None if failure is None else [type(failure).__name__, str(failure)]

    def is_replaced() -> bool:
        data = found[group.rank]
        return any(group.together("restore", lambda: location.is_replaced(data)).values())

    found = group.together("restore", begin)
    if None in found.values():
        return False
    if len(set(found.values())) > 1:
        if is_replaced():
            return False
        raise ValueError(f"The workers found different checkpoints at {location}. Give them one.")
    failures = list(filter(None, group.together("restore", attempt).values()))
    if not failures or is_replaced():
        return not failures
    kind, message = failures[0]
    is_damaged = kind == DamagedCheckpointError.__name__
    raise readers[0].failure or (DamagedCheckpointError if is_damaged else OSError)(message)
