"""Trees that tell which save they are from. As a script: `trees.py URL STEP...` saves some."""

import sys

import numpy as np

import jaxkv
from jaxkv.distributed import _chunks

PIECE_BYTES = 512
INDEX = "jaxkv-checkpoint.json"


def tree_at(step):
    """Its table has two pieces."""
    return {"step": step, "table": np.arange(256, dtype="f").reshape(64, 4) + step}


def saved_step(path):
    found = jaxkv.restore(path, like=tree_at(0))
    np.testing.assert_array_equal(found["table"], tree_at(found["step"])["table"])
    return found["step"]


def assert_no_leftovers(server, key):
    names = {name.partition("/")[0] for name in server.keys(key)}
    assert len(names) == 2 and INDEX in names, names


if __name__ == "__main__":
    _chunks._CHUNK_BYTES = PIECE_BYTES
    for step in sys.argv[2:]:
        jaxkv.save(sys.argv[1], tree_at(int(step)))
