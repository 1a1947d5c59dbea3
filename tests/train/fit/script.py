"""A user's script, which is sent a signal: `script.py FOLDER [SIGNAL RANK WHEN]`.

`WHEN` is a batch's number, with a `+` for the middle of the next save after it.
"""

import os
import signal
import sys
import warnings
from pathlib import Path

import jax
import numpy as np

import jaxkv
from jaxkv.distributed import _chunks
from jaxkv.io.storage import Writer
from tests.train.vocabularies import stream

folder, (name, victim, when) = Path(sys.argv[1]), sys.argv[2:] or [None, -1, ""]
warnings.filterwarnings("ignore", "`fit` skipped")
store = jaxkv.create("dist_sync", timeout=60)
rank, workers = store.rank, store.num_workers


def send(*_):
    os.kill(os.getpid(), signal.Signals[name])


def batches():
    for number, batch in enumerate(stream.make_batches(24)):
        y = np.random.default_rng(number).normal(size=stream.BATCH) * (
            np.nan if number % 7 == 3 else 1
        )
        if rank == int(victim) and when == str(number):
            send()
        if rank == int(victim) and when == f"{number}+":
            Writer.__exit__ = send
        yield jax.tree.map(lambda x: np.split(x, workers)[rank], batch | {"y": y.astype("f")})


def loss_fn(params, batch, key):
    return stream.loss_fn(params, batch) * jax.random.uniform(key, minval=0.5)


def evaluate(state):
    """It differs between the workers. Rank 0's is best at the second evaluation."""
    return abs(int(state.step) - 7 - 9 * rank)


optimizer = jaxkv.accumulate(jaxkv.adam(0.01), 3)
vocabularies = stream.vocabularies()
trainer = jaxkv.Trainer(loss_fn, optimizer, store, shard=True, vocabularies=vocabularies)
state = trainer.init(stream.make_params(), key=jax.random.key(0))
_chunks._CHUNK_BYTES = 256
stopping = jaxkv.EarlyStopping(patience=3, best=folder / "best")
state, _ = trainer.fit(
    state,
    batches(),
    progress=False,
    checkpoint=folder / "last",
    checkpoint_every=5,
    resume=True,
    evaluate=evaluate,
    evaluate_every=4,
    callbacks=[stopping] + [lambda step, metrics: None] * (rank == 0),
)
trainer.export(folder / "model", state)
