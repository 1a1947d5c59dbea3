"""Arrays that a template has, and that checkpoints of earlier releases lack."""

from collections.abc import Collection
from typing import Any

import numpy as np

from jaxkv.distributed.streams import HostStream
from jaxkv.optim.catch_up import History

from ._trees import Leaves


def added_since(saved: Collection[str], tree: Leaves) -> dict[str, Any]:
    """The restored value of each such array that is not among the names `saved`.

    Up to 81e6be5, the history of catching up had no `cuts`. Zeros say that no span is cut.
    """
    names = (f"{name}.cuts" for name, _ in tree.nodes_of(History))
    lacking = {name: tree.saved[name] for name in names if name in tree.saved and name not in saved}
    return {
        name: leaf.restored(HostStream(np.zeros(leaf.shape, leaf.dtype)))
        for name, leaf in lacking.items()
    }
