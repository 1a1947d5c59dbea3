"""Process groups, and the signatures that their workers compare at a rendezvous.

A signature says in words what a worker is about to do, so that a difference can be named.
"""

import abc
import dataclasses
import hashlib
import json
import re
import time
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from jaxkv.core import KVStoreError, PyTree, WorkerError, by_name, plain_data

Signature = Mapping[str, str]
"""What a worker is about to do, as texts by name: its arrays' types and its settings."""

ByRank = dict[int, bytes]
"""The message that each worker brought to a rendezvous."""

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.0005, 0.05


class ProcessGroup(abc.ABC):
    """This process's place among the workers of a job. No wait takes over `timeout` seconds."""

    rank: int
    size: int
    timeout: Any

    @abc.abstractmethod
    def rendezvous(
        self, call: str, signature: Signature | None = None, message: bytes = b""
    ) -> ByRank:
        """Waits until all are at `call` with the same `Signature`. Returns their messages."""

    def leads(self) -> bool:
        """Whether this worker has the lowest rank of those still in the job."""
        return self.rank == 0

    def together(
        self, call: str, task: Callable[[], Any], signature: Signature | None = None
    ) -> dict[int, Any]:
        """Runs `task`, and returns every worker's JSON result. If it fails on one, all raise."""
        result, failure = None, None
        try:
            result = task()
        except Exception as error:
            failure = error
        try:
            note = json.dumps([failure and f"{type(failure).__name__}: {failure}", result])
            notes = self.rendezvous(call, signature, note.encode())
        finally:
            if failure is not None:
                raise failure
        results = {}
        for rank, message in sorted(notes.items()):
            problem, results[rank] = json.loads(message)
            if problem:
                raise WorkerError(f"{call} failed on rank {rank}, with {problem}")
        return results


@dataclasses.dataclass
class Alone(ProcessGroup):
    """A process that acts by itself."""

    timeout: float | None = None
    rank, size = 0, 1

    def rendezvous(
        self, call: str, signature: Signature | None = None, message: bytes = b""
    ) -> ByRank:
        return {0: message}

    def together(
        self, call: str, task: Callable[[], Any], signature: Signature | None = None
    ) -> dict[int, Any]:
        return {0: task()}


def wait_for(late: Callable[[], dict[int, Any]], what: str, timeout: float, fault: str) -> None:
    """Polls `late` until it lists no rank. The timeout counts from the answer's last change."""
    before, deadline, pause = None, 0.0, _SHORTEST_PAUSE
    while ranks := late():
        if ranks != before:
            before, deadline = ranks, time.monotonic() + timeout
        if time.monotonic() > deadline:
            faults = ", ".join(f"rank {rank} {fault}" for rank in ranks)
            raise WorkerError(f"{what} failed: timed out after {timeout:g} s; {faults}.")
        time.sleep(pause)
        pause = min(1.3 * pause, _LONGEST_PAUSE)


def check_agreement(by_rank: Mapping[int, Signature]) -> None:
    """Refuses a call whose signature differs between workers. `"call"` says which call it is."""
    (first, expected), *others = sorted(by_rank.items())
    for rank, found in others:
        if found["call"] != expected["call"]:
            raise WorkerError(
                f"rank {first} is at {expected['call']}, but rank {rank} is at {found['call']}. "
                "All workers must make the same calls in the same order, and have the same "
                "number of batches."
            )
        differences = [
            f"{name} is {expected.get(name, 'absent')} on rank {first} but "
            f"{found.get(name, 'absent')} on rank {rank}"
            for name in {**expected, **found}
            if found.get(name) != expected.get(name)
        ]
        if differences:
            raise KVStoreError(
                f"The workers disagree at {found['call']}: {'; '.join(differences[:8])}. Nothing "
                "was changed. Give all workers the same keys, shapes, settings and batch size."
            )


def type_signature(prefix: str, tree: PyTree) -> dict[str, str]:
    """The dtype and shape of each array in a tree."""
    return {prefix + name: f"{x.dtype}{list(x.shape)}" for name, x in by_name(tree).items()}


def setting_signature(settings: Mapping[str, object]) -> dict[str, str]:
    """The `repr` of each setting, without memory addresses, which differ between processes."""
    return {name: re.sub(r" at 0x[0-9a-fA-F]+", "", repr(x)) for name, x in settings.items()}


def fingerprint(traced: jax.stages.Traced, lowered: jax.stages.Lowered) -> str:
    """A digest of a program and of the arrays that it closes over."""
    digest = hashlib.sha256(lowered.as_text().encode())
    for constant in traced.jaxpr.consts:
        if isinstance(constant, jax.Array) and not constant.is_fully_addressable:
            continue
        digest.update(np.asarray(plain_data(constant)).tobytes())
    return digest.hexdigest()[:16]
