"""A worker of a test's job: `worker.py DIRECTORY MODULE SCENARIO...`."""

import importlib
import os
import pickle
import sys
from pathlib import Path

import jax
import numpy as np

from jaxkv.distributed import _chunks
from jaxkv.distributed.streams import boxes


def few_pieces(shape, itemsize, workers=1, cut=boxes.piece_shape):
    """Joins pieces, since a catch-up history would otherwise take thousands of files and calls."""
    piece = cut(shape, itemsize, workers)
    return (-(-shape[0] // 5), *shape[1:]) if shape and shape[0] > 32 * piece[0] else piece


if __name__ == "__main__":
    directory = Path(sys.argv[1])
    rank = int(os.environ.get("JAXKV_RANK") or os.environ.get("TEST_RANK", 0))
    scenarios = importlib.import_module(f"tests.hosts.scenarios.{sys.argv[2]}")
    boxes.piece_shape = few_pieces
    for name in sys.argv[3:]:
        # So that small tables take many chunks and pieces, as large ones do.
        _chunks._CHUNK_BYTES = 2**20 if name in ("store_calls", "shared_evenly") else 128
        result = getattr(scenarios, name)(rank, directory)
        result = jax.tree.map(lambda x: np.asarray(x) if isinstance(x, jax.Array) else x, result)
        (directory / f"{name}-{rank}.pickle").write_bytes(pickle.dumps(result))
