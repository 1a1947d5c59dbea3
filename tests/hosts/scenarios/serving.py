"""Deltas and `top_k` of several processes. Each scenario takes a rank and a directory."""

import numpy as np

import jaxkv
from tests.hosts.model import failure_of

IDS = np.arange(40) << 40
TABLE = np.random.default_rng(0).integers(-3, 4, (70, 8)).astype("f")


def two_days(trainer, ids, rank, directory):
    state = trainer.init({"items": TABLE})
    for day in range(2):
        state, _ = trainer.step(state, {"id": ids[[rank, 5 + 20 * day]]})
        since = directory / "day-0" if day else None
        trainer.export(directory / f"day-{day}", state, "int8", since=since, tables=True)
    trainer.export(directory / "whole", state, "int8", tables=True)
    models = jaxkv.load([directory / "day-0", directory / "day-1"]), jaxkv.load(directory / "whole")
    queries = np.random.default_rng(rank).integers(-3, 4, (1 + 5 * rank, 8))
    exclude, among = [ids[n::7] for n in range(len(queries))], ids[: 3 + 33 * rank]
    return {
        "exported": [model.params()["items"] for model in models],
        "table": trainer.params(state)["items"],
        "request": (queries, ids, exclude, len(among)),
        "of all": trainer.top_k(state, queries, "items", 4, exclude=exclude),
        "of some": trainer.top_k(state, queries, "items", 4, among, exclude),
        "bad base": failure_of(
            lambda: trainer.export(directory / "x", state, since=directory / "y")
        ),
        "bad query": failure_of(trainer.top_k, state, queries[:, rank:], "items"),
    }


def trainer_for(store, **options):
    optimizer = jaxkv.sgd(1.0, weight_decay=0.5, sparse_mode="catch_up")
    return jaxkv.Trainer(
        lambda p, batch: p["items"][batch["id"]].sum(), optimizer, store, **options
    )


def sharded(rank, directory):
    vocabularies = {"id": jaxkv.Vocabulary.from_keys(IDS, len(TABLE))}
    trainer = trainer_for("dist_sync", shard=True, vocabularies=vocabularies)
    return two_days(trainer, IDS, rank, directory)


def on_servers(rank, directory):
    trainer = trainer_for(jaxkv.create("dist_async", num_servers=2))
    return two_days(trainer, np.arange(len(TABLE)), rank, directory)
