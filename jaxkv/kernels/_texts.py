"""The digests of texts, which the host makes before a step."""

import contextlib

import numpy as np

from jaxkv.kernels import cpu, reference
from jaxkv.kernels.core import Declined, is_switched_off
from jaxkv.kernels.reference import Texts

_FEW = 256  # For so few texts, as in a request to a server, a kernel is not worth building.


def digest_texts(texts: Texts, seed: int) -> np.ndarray:
    """The `uint64` digest of each text."""
    if len(texts) >= _FEW and not is_switched_off():
        with contextlib.suppress(Declined):  # The build has given its warning.
            return cpu.digest_texts(texts, seed)
    return reference.digest_texts(texts, seed)
