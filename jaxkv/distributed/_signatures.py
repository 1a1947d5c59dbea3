"""Signatures: what each worker says of a call, in words, so that a difference can be named."""

import hashlib
import re
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxkv.common import KVStoreError, WorkerError, by_name, plain_data

Signature = Mapping[str, str]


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


def type_signature(prefix: str, tree: Any) -> dict[str, str]:
    """The dtype and shape of each array in a tree."""
    return {prefix + name: f"{x.dtype}{list(x.shape)}" for name, x in by_name(tree).items()}


def setting_signature(settings: Mapping[str, Any]) -> dict[str, str]:
    """Each `repr`, without the addresses of functions, which differ between processes."""
    return {name: re.sub(r" at 0x[0-9a-fA-F]+", "", repr(x)) for name, x in settings.items()}


def fingerprint(traced: Any, lowered: Any) -> str:
    """A digest of a program and of the arrays that it closes over."""
    digest = hashlib.sha256(lowered.as_text().encode())
    for constant in traced.jaxpr.consts:
        if isinstance(constant, jax.Array) and not constant.is_fully_addressable:
            continue
        digest.update(np.asarray(plain_data(constant)).tobytes())
    return digest.hexdigest()[:16]
