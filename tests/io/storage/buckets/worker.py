"""A worker that saves to a bucket with another: `worker.py URL`."""

import sys
from unittest import mock

import numpy as np
import pytest

import jaxkv
from jaxkv.distributed import _chunks
from jaxkv.io.storage import Writer

_chunks._CHUNK_BYTES = 512
url, table = sys.argv[1], np.zeros((300, 2), "f")
trainer = jaxkv.Trainer(lambda x, ids: x[ids].sum(), jaxkv.sgd(1.0), "dist_sync", shard=True)
rank = trainer.kvstore.rank
batches = [np.array([2 * step + rank]) for step in range(4)]
options = {"checkpoint": f"{url}/fit", "checkpoint_every": 2, "resume": True, "progress": False}


def crashing():
    yield from batches[:3]
    raise KeyError


with pytest.raises(KeyError):
    trainer.fit(trainer.init(table), crashing(), **options)
assert jaxkv.restore(f"{url}/fit", trainer.template(table)).step in (2, 3)
state, _ = trainer.fit(trainer.init(table), batches, **options)

outsider = [lambda: jaxkv.save(f"{url}/overtaken", 7)] * rank
write = Writer.write


def overtaken(*arguments):
    while outsider:
        outsider.pop()()
    write(*arguments)


with mock.patch.object(Writer, "write", overtaken):
    jaxkv.save(f"{url}/overtaken", state)

with pytest.raises((FileNotFoundError, jaxkv.WorkerError), match="not where rank 0 saves"):
    jaxkv.save(f"{url}/of-{rank}", state)
