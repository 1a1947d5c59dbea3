"""A worker of a test's job: `worker.py DIRECTORY MODULE SCENARIO...`."""

import importlib
import os
import pickle
import sys
from pathlib import Path

import jax
import numpy as np

from jaxkv.checkpoint import _stream
from jaxkv.distributed import _chunks

if __name__ == "__main__":
    directory, rank = Path(sys.argv[1]), int(os.environ.get("JAXKV_RANK", 0))
    scenarios = importlib.import_module(f"tests.hosts.scenarios.{sys.argv[2]}")
    for name in sys.argv[3:]:
        # So that small tables take many chunks and pieces, as large ones do.
        _chunks._CHUNK_BYTES = 2**20 if name == "store_calls" else 128
        _stream._PIECE_BYTES = 256 if sys.argv[2] == "sync" else 2**15
        result = getattr(scenarios, name)(rank, directory)
        result = jax.tree.map(lambda x: np.asarray(x) if isinstance(x, jax.Array) else x, result)
        (directory / f"{name}-{rank}.pickle").write_bytes(pickle.dumps(result))
