"""A run on raw ids, as 81e6be5 stored it."""

import jax
import numpy as np

import jaxkv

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


def alone():
    """Vocabularies for a loop of one's own. They are full, and keys wait in the second."""
    keys = jaxkv.to_keys(["a", "b", "a", "c", "b", "d", "e"])
    made = {"lru": jaxkv.Vocabulary(6), "lfu": jaxkv.Vocabulary(3, min_count=2, evict="lfu")}
    return {name: vocabulary.assign(keys)[0] for name, vocabulary in made.items()}


def use_alone(made):
    keys = jaxkv.to_keys(["a", "d", "z"])
    return {name: np.asarray(vocabulary.assign(keys)[1]) for name, vocabulary in made.items()}
