"""Runs on raw ids, as 81e6be5 stored them: `python -m tests.release.vocabularies FOLDER`.

Run that with the release's code first on the path, and with the oldest supported JAX. It writes
`fixtures/vocabularies.tar.xz`.
"""

import pickle
import sys
import tarfile
from pathlib import Path

import jax
import numpy as np

import jaxkv
from tests.release.write_fixtures import FIXTURES, without_owner, write_arrays

# -1 is a user, and the items are of both kinds. No tag is -1.
BATCHES = [
    {"user": [-1, 2**60 + n % 3], "item": [f"é{n % 4}", 17], "tag": [n % 2, 5], "y": np.ones(2) * n}
    for n in range(6)
]
BATCHES[4]["item"] = ["17", 18]
REQUEST = {"user": [-1, 2**60, 3], "item": ["é1", 17, "17"], "tag": [0, 5, 9]}


def make_params():
    rng = np.random.default_rng(0)
    return {name: rng.normal(size=(9, 2)).astype("f") for name in ("users", "items", "tags")}


def predict(params, batch):
    context = params["users"][batch["user"]] + params["tags"][batch["tag"]]
    return (context * params["items"][batch["item"]]).sum(-1)


def make_trainer():
    return jaxkv.Trainer(
        lambda params, batch: ((predict(params, batch) - batch["y"]) ** 2).mean(),
        jaxkv.adam(0.1),
        devices=jax.devices()[:1],
        vocabularies={name: jaxkv.Vocabulary(9) for name in REQUEST},
    )


def outcome(trainer, state):
    """The scores of a state after three batches, and its weights after the others."""
    scores = np.array(trainer.apply(predict, state, REQUEST))
    state, _ = trainer.fit(state, BATCHES[3:], progress=False)
    return {"scores": scores, **jax.device_get(trainer.params(state))}


def write(folder):
    trainer = make_trainer()
    state, _ = trainer.fit(trainer.init(make_params()), BATCHES[:3], progress=False)
    jaxkv.save(folder / "checkpoint", state)
    trainer.export(folder / "model.safetensors", state)
    (folder / "state.pickle").write_bytes(pickle.dumps(state))
    write_arrays(folder / "outcome.npz", outcome(trainer, state))
    with tarfile.open(FIXTURES / "vocabularies.tar.xz", "w:xz") as archive:
        archive.add(folder, ".", filter=without_owner)


if __name__ == "__main__":
    write(Path(sys.argv[1]))
