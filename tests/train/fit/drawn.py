"""A drawn training script, and a drawn way to interrupt it: `drawn.py FOLDER SCRIPT [TROUBLE]`.

Each batch adds 1 to rows of its own, so the table counts how often each was trained.
"""

import itertools
import json
import os
import signal
import sys
import threading
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

import jaxkv
from jaxkv.io.storage import Writer

BATCHES, WIDTH = 7, 2  # Of one epoch, for one worker.
PLACEMENTS = {
    "one device": lambda _: {"devices": jax.devices()[:1]},
    "sharded": lambda _: {"devices": jax.devices()[:2], "shard": True},
    "in a store": lambda _: {"devices": jax.devices()[:2], "update_on_kvstore": True},
    "offloaded": lambda _: {"devices": jax.devices()[:1], "offload": True},
    "cached": lambda _: {"devices": jax.devices()[:1], "offload": True, "cache": 4},
    "in files": lambda folder: {"devices": jax.devices()[:1], "offload": folder / "rows"},
    "dist_sync": lambda _: {"kvstore": jaxkv.create("dist_sync", timeout=60), "shard": True},
    "dist_async": lambda _: {"kvstore": jaxkv.create("dist_async", num_servers=1, timeout=60)},
}
PLACES = "data", "on_step", "evaluate", "on_evaluation", "on_checkpoint", "save", "any time"


class Script(NamedTuple):
    placement: str
    epochs: int
    calls: str  # "one", "each epoch", or "one stream" that each epoch's call takes a part of.
    source: str
    checkpoint_every: int | None
    callbacks: bool
    restores: bool  # Whether it starts from the checkpoint, as for the daily recipe.

    @classmethod
    def draw(cls, rng, placement):
        calls = rng.choice(["one", "each epoch", "one stream"])
        source = rng.choice(["list", "generator", "stateful"])
        every = rng.choice([None, 1, 3, BATCHES])
        callbacks, restores = rng.random() < 0.6, rng.random() < 0.4
        return cls(placement, rng.choice([2, 3]), calls, source, every, callbacks, restores)


class Trouble(NamedTuple):
    """It strikes when its place has been reached so many times."""

    kind: str
    place: str
    count: int
    rank: int = 0

    @classmethod
    def draw(cls, rng, kinds, workers=1):
        kind = rng.choice(kinds)
        place = "data" if kind == "error" else rng.choice(["data", *PLACES])
        count = rng.randrange(1, 12 if place in ("data", "on_step", "any time") else 4)
        return cls(kind, place, count, rng.randrange(workers))


class Stateful:
    def __init__(self, batches, reach):
        self.batches, self.reach, self.next = batches, reach, 0

    def __iter__(self):
        return self

    def __next__(self):
        if self.next == len(self.batches):
            raise StopIteration
        self.reach("data")
        self.next += 1
        return self.batches[self.next - 1]

    def get_state(self):
        return self.next

    def set_state(self, state):
        self.next = state


class Listed(list):
    def __iter__(self):
        return (self.reach("data") or batch for batch in super().__iter__())


class Log(jaxkv.Callback):
    def __init__(self, reach):
        self.reach, self.events = reach, []

    def on_step(self, step, metrics):
        self.events.append(step)
        self.reach("on_step")

    def on_evaluation(self, step, results, state):
        self.events.append(-step)
        self.reach("on_evaluation")

    def on_checkpoint(self, step):
        self.reach("on_checkpoint")

    def get_state(self):
        return self.events

    def set_state(self, saved):
        self.events = list(saved)


def trainer_for(placement, folder):
    options = PLACEMENTS[placement](folder)
    return jaxkv.Trainer(lambda table, ids: -table[ids].sum(), jaxkv.sgd(1.0), **options)


class Attempt:
    """One run of the script. After an exception, `go_on` retries the call, as in a notebook."""

    def __init__(self, script, trainer, folder, trouble=None):
        self.script, self.trainer, self.folder, self.trouble = script, trainer, folder, trouble
        store, self.timer, self.has_struck = trainer.kvstore, None, False
        self.rank, self.workers = (store.rank, store.num_workers) if store else (0, 1)
        self.reached, self.call = {place: itertools.count(1) for place in PLACES}, 0
        rows = 3 * BATCHES * self.workers * WIDTH
        ids = np.random.default_rng(0).permutation(rows)[: rows * script.epochs // 3]
        self.expected = np.bincount(ids, minlength=rows).tolist()
        self.ids = ids.reshape(script.epochs, BATCHES, self.workers, WIDTH)[:, :, self.rank]
        self.state, self.log = trainer.init(np.zeros(rows, np.float32)), Log(self.reach)
        if script.restores and (folder / "last").exists():
            self.state = jaxkv.restore(folder / "last", self.state)
        self.stopping = jaxkv.EarlyStopping(patience=99, best=folder / "best")
        self.stream = self.source(np.concatenate(self.ids))

    def reach(self, place):
        trouble = self.trouble
        if not trouble or trouble.rank != self.rank:
            return
        if trouble.place == "any time" and self.timer is None:
            self.timer = threading.Timer(trouble.count / 500, self.strike)
            self.timer.start()
        elif place == trouble.place and next(self.reached[place]) == trouble.count:
            self.strike()

    def strike(self):
        self.has_struck = True
        if self.trouble.kind == "error":
            raise OSError("A file of the data cannot be read.")
        os.kill(os.getpid(), signal.Signals[self.trouble.kind])

    def source(self, batches):
        if self.script.source == "stateful":
            return Stateful(batches, self.reach)
        listed = Listed(batches)
        listed.reach = self.reach
        is_list = self.script.source == "list" and self.script.calls != "one stream"
        return listed if is_list else iter(listed)

    def evaluate(self, state):
        self.reach("evaluate")
        return abs(int(state.step) - 9)

    def go_on(self):
        script, write = self.script, Writer.write
        watching = {"evaluate": self.evaluate, "evaluate_every": 2}
        watching["callbacks"] = [self.log] + [self.stopping] * (self.rank == 0 or self.in_lockstep)
        Writer.write = lambda *arguments: self.reach("save") or write(*arguments)
        try:
            for self.call in range(self.call, 1 if script.calls == "one" else script.epochs):  # noqa: B020
                own = self.source(self.ids[self.call])
                self.state, _ = self.trainer.fit(
                    self.state,
                    own if script.calls == "each epoch" else self.stream,
                    steps=BATCHES if script.calls == "one stream" else None,
                    progress=False,
                    checkpoint=self.folder / "last",
                    checkpoint_every=script.checkpoint_every,
                    resume=True,
                    **watching if script.callbacks else {},
                )
        finally:
            Writer.write = write

    @property
    def in_lockstep(self):
        return self.script.placement != "dist_async"

    def check(self):
        """Each batch was trained once, and each step and evaluation was told once, in order."""
        script, total = self.script, self.script.epochs * BATCHES
        if not self.in_lockstep:
            self.trainer.kvstore.barrier()
        assert np.asarray(self.trainer.params(self.state)).tolist() == self.expected
        saved = jaxkv.restore(
            self.folder / "last", {"params": np.zeros(len(self.expected), "f")}, partial=True
        )
        assert saved["params"].tolist() == self.expected
        if script.callbacks and self.in_lockstep:
            length = total if script.calls == "one" else BATCHES
            evaluated = [x + 1 for x in range(total) if x % length % 2 or (x + 1) % length == 0]
            told = [[step] + [-step] * (step in evaluated) for step in range(1, total + 1)]
            assert self.log.events == list(itertools.chain(*told))
            best = jaxkv.restore(self.folder / "best", {"step": 0}, partial=True)["step"]
            assert best == self.stopping.best_step == min(evaluated, key=lambda x: abs(x - 9))


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)
    folder, (script, *trouble) = Path(sys.argv[1]), map(json.loads, sys.argv[2:])
    trainer, troubles = trainer_for(script[0], folder), [Trouble(*x) for x in trouble]
    attempt = Attempt(Script(*script), trainer, folder, *troubles)
    attempt.go_on()
    if attempt.timer:
        attempt.timer.cancel()
    attempt.check()
    print("checked")
