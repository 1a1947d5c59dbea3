"""Making all workers end a save or a restore alike, when saves from elsewhere overlap it."""

import functools
from collections.abc import Callable, Mapping
from pathlib import Path

from jaxkv.distributed import ProcessGroup

from . import _directory as directory
from . import _drafts as drafts
from ._index import Index

_MOST_READS = 20


def unless_revoked(group: ProcessGroup, data: Path, task: Callable[[], None]) -> bool:
    """Runs every worker's `task`. False if one failed because another save took `data` away."""
    failures: list[OSError] = []

    def attempt() -> str:
        try:
            task()
        except OSError as error:
            failures.append(error)
        return "failed" if failures else ""

    def withdraw() -> str:  # Rank 0 alone decides, so that all end alike.
        return "own fault" if group.rank == 0 and drafts.withdraw(data) else ""

    def fail() -> None:
        if failures:
            raise failures.pop()

    if not any(group.together("save", attempt).values()):
        return True
    if group.together("save", withdraw)[0]:
        group.together("save", fail)
    failures.clear()  # Through its traceback, an error held here would keep the arrays alive.
    return False


def read_one_checkpoint(path: Path, group: ProcessGroup, read: Callable[[Index], None]) -> None:
    """Calls `read` until every worker has read the same checkpoint to its end."""

    def replaced_since(found: Mapping[int, str]) -> str:
        return "replaced" if directory.is_replaced(path, found[group.rank]) else ""

    for _ in range(_MOST_READS):
        found = group.together("restore", lambda: directory.read(path, group.timeout, read))
        if None in found.values():
            continue
        if len(set(found.values())) == 1:
            return
        if not any(group.together("restore", functools.partial(replaced_since, found)).values()):
            raise ValueError(f"The workers found different checkpoints at {path}. Give them one.")
    raise OSError(
        f"Could not read {path}: saves replaced it during each of {_MOST_READS} tries. Save less "
        "often, or give each save a path of its own."
    )
