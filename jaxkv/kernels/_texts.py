"""The digests of texts, which the host makes before a step."""

import contextlib
from collections.abc import Sequence

import numpy as np

from jaxkv.kernels import cpu, reference
from jaxkv.kernels.core import Declined, is_switched_off

_FEW = 256  # For so few texts, as in a request to a server, a kernel is not worth building.


def digest_texts(
    buffers: Sequence[np.ndarray],
    homes: np.ndarray | None,
    starts: np.ndarray,
    lengths: np.ndarray,
    seed: int,
) -> np.ndarray:
    """The `uint64` digest of `buffers[homes[i]][starts[i]:][:lengths[i]]` for each `i`."""
    if len(starts) >= _FEW and not is_switched_off():
        with contextlib.suppress(Declined):  # The build has given its warning.
            return cpu.digest_texts(buffers, homes, starts, lengths, seed)
    return reference.digest_texts(buffers, homes, starts, lengths, seed)
