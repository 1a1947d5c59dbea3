"""Making all workers end a save or a restore alike, when saves from elsewhere overlap it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from jaxkv.store.sync._job import Job
from jaxkv.train import _checkpoint_directory as directory
from jaxkv.train import _checkpoint_drafts as drafts
from jaxkv.train._checkpoint_index import Index

_MOST_READS = 20


def unless_revoked(job: Job | None, data: Path, task: Callable[[], None]) -> bool:
    """Runs every worker's `task`. False if one failed because another save took `data` away."""
    failures: list[OSError] = []

    def attempt() -> str:
        try:
            task()
        except OSError as error:
            failures.append(error)
        return "failed" if failures else ""

    def withdraw() -> str:  # Rank 0 alone decides, so that all end alike.
        return "own fault" if (job is None or job.rank == 0) and drafts.withdraw(data) else ""

    def fail() -> None:
        if failures:
            raise failures.pop()

    if not any(together(job, "save", attempt).values()):
        return True
    if together(job, "save", withdraw)[0]:
        together(job, "save", fail)
    failures.clear()  # Through its traceback, an error held here would keep the arrays alive.
    return False


def read_one_checkpoint(
    path: Path, job: Job | None, timeout: float | None, read: Callable[[Index], None]
) -> None:
    """Calls `read` until every worker has read the same checkpoint to its end."""

    def replaced_since(found: Mapping[int, str]) -> str:
        return "replaced" if directory.is_replaced(path, found[job.rank if job else 0]) else ""

    for _ in range(_MOST_READS):
        found = together(job, "restore", lambda: directory.read(path, timeout, read))
        if None in found.values():
            continue
        if len(set(found.values())) == 1:
            return
        if not any(together(job, "restore", functools.partial(replaced_since, found)).values()):
            raise ValueError(f"The workers found different checkpoints at {path}. Give them one.")
    raise OSError(
        f"Could not read {path}: saves replaced it during each of {_MOST_READS} tries. Save less "
        "often, or give each save a path of its own."
    )


def together(
    job: Job | None, call: str, task: Callable[[], str | None], facts: dict[str, str] | None = None
) -> dict[int, Any]:
    """`Job.together`, also for a process that is alone."""
    return job.together(call, task, facts) if job else {0: task()}
