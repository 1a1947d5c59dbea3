"""What a round of `"dist_sync"` workers costs, and which kernels they use in it."""

import functools
import signal
import time
import warnings
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import jaxkv
from jaxkv.distributed import _collectives, _links, sync_group
from jaxkv.kernels.cpu import _library
from tests.hosts.model import failure_of

from .sync import store_calls

__all__ = ["store_calls"]

ROWS, WORKERS, STEPS = 300, 2, 3


def first_table(width):
    return np.random.default_rng(0).normal(size=(ROWS, width)).astype(np.float32)


def entries(rank, step, width):
    """Ids and their rows. At a width of 40 they are too many bytes for the coordinator."""
    random = np.random.default_rng([rank, step])
    return random.permutation(ROWS)[:250], random.normal(size=(250, width)).astype(np.float32)


def gradient(rank, step, width):
    return jaxkv.RowSparse(*entries(rank, step, width), (ROWS, width))


def loss_fn(table, batch):
    ids, rows = batch
    return jnp.sum(table[ids] * rows)


def new_store(width):
    kv = jaxkv.create("dist_sync", optimizer=jaxkv.adam(0.1), donate=True)
    return kv.init(["w", "other"], [first_table(width)] * 2)


def pushed(rank, width):
    kv = new_store(width)
    for step in range(STEPS):
        kv = kv.push("w", gradient(rank, step, width))
    return kv


@functools.cache
def the_trainer():
    return jaxkv.Trainer(loss_fn, jaxkv.adam(0.1), "dist_sync")


def trained(rank, width):
    state = the_trainer().init(first_table(width))
    for step in range(STEPS):
        state, _ = the_trainer().step(state, entries(rank, step, width))
    return state


def _exchanges(call):
    """The result of a call, and how often it used the links, the coordinator and a gather."""
    connection = sync_group(None).connection
    spy = lambda owner, name: mock.patch.object(owner, name, wraps=getattr(owner, name))  # noqa: E731
    with (
        spy(connection.links, "swap") as links,
        spy(connection, "_client") as coordinator,
        spy(_collectives, "_run") as gathers,
    ):
        return call(), (links.call_count, len(coordinator.mock_calls), gathers.call_count)


def steady(rank, directory):
    """After some like steps, rank 1 goes on to other calls while rank 0 repeats the last."""
    kv, state, trainer = pushed(rank, 40), trained(rank, 40), the_trainer()
    rows, batch = gradient(rank, STEPS, 40), entries(rank, STEPS, 40)
    push, step = lambda: kv.push("w", rows), lambda: trainer.step(state, batch)[0]
    in_jit = jax.jit(lambda kv, rows: kv.push("w", rows))
    instead = {
        "another key": (push, lambda: kv.push("other", rows)),
        "a dense value": (push, lambda: kv.push("w", first_table(40))),
        "a save": (push, lambda: jaxkv.save(directory / "unsaved", kv)),
        "a step": (push, step),
        "a shorter batch": (step, lambda: trainer.step(state, [x[:8] for x in batch])),
        "apply": (step, lambda: trainer.apply(loss_fn, state, batch)),
    }
    failures = {name: failure_of(calls[rank]) for name, calls in instead.items()}
    (kv, of_push), (state, of_step) = _exchanges(push), _exchanges(step)
    return {
        "failures": failures,
        "exchanges": (of_push, of_step),
        "weights": (kv.pull("w"), trainer.params(state)),
        "kernels": jaxkv.explain_kernels(trainer, state, batch).paths,
        "the store's kernels": jaxkv.explain_kernels(in_jit, kv, rows).paths,
    }


def _signalled_in_a_push(rank, mark, handle):
    """Rank 0 gets a signal while it waits, and only then does rank 1 come."""
    kv, rows = pushed(rank, 40), gradient(rank, STEPS, 40)
    usual = _links.Swap._wait

    def wait(*arguments):
        if rank == 0 and not mark.exists():
            try:
                signal.raise_signal(signal.SIGUSR1)
            finally:
                mark.touch()
        return usual(*arguments)

    signal.signal(signal.SIGUSR1, lambda *_: handle(kv))
    while rank and not mark.exists():
        time.sleep(0.01)
    with mock.patch.object(_links.Swap, "_wait", wait):
        return kv.push("w", rows)


def a_handler_calls(rank, directory):
    refusals = []
    handle = lambda kv: refusals.append(failure_of(kv.barrier))  # noqa: E731
    return _signalled_in_a_push(rank, directory / "called", handle).pull("w"), refusals


def a_handler_raises(rank, directory):
    """Runs last."""
    failure = failure_of(_signalled_in_a_push, rank, directory / "raised", lambda _: 1 / 0)
    return failure, failure_of(jaxkv.create("dist_sync").barrier)


def into_a_program(rank, directory):
    """Runs last, since JAX raises a failed callback's error again at every later barrier."""
    kv, rows = pushed(rank, 40), gradient(rank, STEPS, 40)
    push = lambda kv, rows: kv.push("w", rows)  # noqa: E731
    return failure_of(lambda: jax.block_until_ready((jax.jit(push) if rank else push)(kv, rows)))


def _with_warnings(work):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        return work(), [str(warning.message) for warning in caught]


def _failing_builds(rank):
    build = mock.Mock(side_effect=OSError("no space left")) if rank else _library.compiled_cpp
    return mock.patch.object(_library, "compiled_cpp", build)


def a_build_fails_in_a_push(rank, directory):
    with _failing_builds(rank):
        return _with_warnings(lambda: pushed(rank, 21).pull("w"))


def a_build_fails_in_a_step(rank, directory):
    with _failing_builds(rank):
        return _with_warnings(lambda: the_trainer().params(trained(rank, 21)))


def a_build_fails_in_a_program(rank, directory):
    push = jax.jit(lambda kv, rows: kv.push("w", rows))
    kv, rows = new_store(21), gradient(rank, 0, 21)
    with _failing_builds(rank):
        return _with_warnings(lambda: failure_of(lambda: jax.block_until_ready(push(kv, rows))))[0]


def behind_a_firewall(rank, directory):
    """Runs first."""
    with mock.patch.object(_links.socket.socket, "listen", side_effect=PermissionError("refused")):
        return _with_warnings(lambda: jaxkv.create("dist_sync"))[1]


def on_unlike_workers(rank, directory):
    def work():
        kv, state, trainer = pushed(rank, 21), trained(rank, 21), the_trainer()
        paths = jaxkv.explain_kernels(trainer, state, entries(rank, 0, 21)).paths
        return kv.pull("w"), trainer.params(state), paths

    return _with_warnings(work)
