"""Comparing a device's CUDA kernels with XLA on a small input, before a process trusts them."""

import contextlib
import threading
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkv.core import PyTree
from jaxkv.kernels.core import (
    Backend,
    Bags,
    Log,
    Lookup,
    failed_builds,
    logging_to,
    without_kernels,
)
from jaxkv.kernels.cuda import Cuda, warn_once
from jaxkv.kernels.reference import PADDING_KEY, Slots

from ._directories import commit_keys, find_keys, plan_keys
from ._lookups import look_up
from ._merging import Entries, merge
from ._rows import add_rows
from ._starting import NewRows, Start, Undo, put_back, start_rows
from ._stepping import KernelStep, step

_WIDTH, _BAGS, _LENGTH = 20, 300, 4  # Some lanes are idle, and a hot id has two levels of tiles.
_ROWS = 7, 2000  # Fewer than the ids, and more.
# Several blocks race for each hot key. The first batches fill the rows, and the others evict.
_SLOTS, _BATCHES, _KEYS = Slots(1500), 4, 1100

_on_trial = jax.make_user_context(None)
_lock = threading.Lock()
_verdicts: dict[tuple[Cuda, str], str | None] = {}


def on_trial(backend: Backend) -> contextlib.AbstractContextManager[None]:
    """Makes lowerings use this backend's kernels, so that they can be compared with XLA."""
    return _on_trial(backend)


def backend_on_trial() -> Backend | None:
    return _on_trial.value


def objection_to(backend: Cuda, device: jax.Device, trial: str = "rows") -> str | None:
    """Why a backend's kernels must not be used, or None if they agree with XLA on `device`.

    There is a trial for the work on "rows", and one for a vocabulary's "keys", which most programs
    do not need. Each runs once for each backend, and its verdict is remembered.
    """
    if trial != "rows" and (objection := objection_to(backend, device)):
        return objection
    with _lock:
        if (backend, trial) not in _verdicts:
            found: list[str | None] = []
            # The caller is in the middle of a trace, and a new thread has none of its contexts.
            given = backend, device, *_TRIALS[trial]
            thread = threading.Thread(target=lambda: found.append(_try(*given)))
            try:
                thread.start()
            except RuntimeError as error:  # Some versions of Python refuse while they shut down.
                found.append(f"the CUDA kernels could not be tried: {error}")
            else:
                thread.join()
            [_verdicts[backend, trial]] = found
            if found[0]:
                failed_builds.add(f"the trial of {trial}")
                warn_once(f"{found[0]}.")
        return _verdicts[backend, trial]


def _try(
    backend: Cuda, device: jax.Device, inputs: Callable[[], PyTree], work: Callable[..., PyTree]
) -> str | None:
    def results() -> list[np.ndarray]:
        with jax.transfer_guard("allow"):
            given = jax.device_put(inputs(), device)
            return jax.tree.leaves(jax.device_get(jax.jit(lambda x: work(*x))(given)))

    log = Log()
    try:
        with on_trial(backend), logging_to(log):
            found = results()
        if refusals := [reason for _, reason in log.entries if reason]:
            return refusals[0]
        with without_kernels():
            pairs = zip(found, results(), strict=True)
    except Exception as error:  # On unknown hardware, anything may go wrong.
        return f"a trial of the CUDA kernels failed: {error}"
    if all(_agree(x, y) for x, y in pairs):
        return None
    return "the CUDA kernels disagreed with XLA in a trial on this device"


def _agree(found: np.ndarray, expected: np.ndarray) -> bool:
    """Sums of eighths are exact in any order. XLA's roots and quotients are not exact on a GPU."""
    if np.issubdtype(expected.dtype, np.integer):
        return np.array_equal(found, expected)
    return np.allclose(found, expected, rtol=1e-5, atol=1e-6)


def _inputs() -> tuple[PyTree, ...]:
    rng = np.random.default_rng(0)

    def eighths(*shape: int) -> np.ndarray:
        return rng.integers(-8, 9, shape).astype(np.float32) / 8

    ids = rng.integers(-1, _ROWS[1] + 1, (_BAGS, _LENGTH), np.int32)
    ids[rng.random(ids.shape) < 0.6] = 3
    offsets = np.sort(rng.integers(ids.size, size=_BAGS, dtype=np.int32))
    tables = [eighths(rows, _WIDTH) for rows in _ROWS]
    states = [[np.ones(len(x), np.float32), x.astype(np.float16)] for x in tables]
    return tables, states, ids, offsets, eighths(ids.size), eighths(_BAGS, _WIDTH)


def _rule(
    _: jax.Array, sums: jax.Array, weight: jax.Array, state: list[jax.Array]
) -> tuple[jax.Array, list[jax.Array]]:
    squares = state[0] + jnp.sum(sums * sums, axis=1)
    mean = state[1].astype(jnp.float32) / 2 + sums
    return -sums / jnp.sqrt(squares)[:, None] - weight / 8, [squares, mean.astype(jnp.float16)]


def _work(
    tables: list[jax.Array],
    states: list[list[jax.Array]],
    bags: jax.Array,
    offsets: jax.Array,
    factors: jax.Array,
    shared: jax.Array,
) -> PyTree:
    ids = bags.reshape(-1)
    lookups = [Lookup(tables[0], ids), Lookup(tables[1], bags, pools=True, fill=0)]
    lookups.append(Lookup(tables[1], ids, factors, offsets, pools=True))
    sources = jnp.arange(len(ids), dtype=jnp.int32) // _LENGTH
    entries = ids, shared[sources] * factors[:, None], Bags(shared, sources, factors)
    steps = [
        KernelStep(Entries(len(table), *entries), table, state, _rule)
        for table, state in zip(tables, states, strict=True)
    ]
    stepped = [
        (x.ids, add_rows(table, x.ids, x.update) if x.added is None else x.added, x.state)
        for table, x in zip(tables, step(steps), strict=True)
    ]
    return look_up(lookups), stepped, [merge(ids, rows) for rows in _ROWS]


def _batches_of_keys() -> tuple[PyTree, ...]:
    rng = np.random.default_rng(0)
    pool = rng.integers(2**32, size=(4 * _SLOTS.capacity, 2), dtype=np.uint32)
    pool[0] = PADDING_KEY
    picks = rng.integers(len(pool), size=(_BATCHES, _KEYS))
    batches = pool[np.where(rng.random(picks.shape) < 0.3, picks % 5, picks)]
    return pool, batches, rng.random((_SLOTS.capacity, _WIDTH), np.float32)


def _work_on_keys(pool: jax.Array, batches: jax.Array, table: jax.Array) -> PyTree:
    """The order of a chain is not compared, but that each key is found in the end."""

    def admit(carry: tuple[jax.Array, ...], keys: jax.Array) -> PyTree:
        words, totals = carry
        plan = plan_keys(_SLOTS, "lfu", keys, words, totals, jnp.ones(_KEYS, bool))
        words = commit_keys(_SLOTS, keys, words, totals, plan, jnp.bool_(True))
        return (words, totals + jnp.stack([plan.tally[0] - plan.tally[1], jnp.int32(1)])), plan

    empty = jnp.zeros(_SLOTS.num_words, jnp.int32), jnp.array([0, 1], jnp.int32)
    (words, totals), plans = lax.scan(admit, empty, batches)
    new = NewRows.of(batches[-1], plans.rows[-1], plans.fresh[-1], plans.tally[-1, 0])
    [started] = start_rows([Start(new, [table], _first_row)])
    undone = put_back([Undo(new.ids, new.number // 2, started)])
    return plans, find_keys(_SLOTS, pool, words, totals), undone


def _first_row(_: jax.Array, key: jax.Array, old: list[jax.Array]) -> list[jax.Array]:
    return [lax.erf_inv((key[0] >> 24).astype(jnp.float32) / 512 + old[0] / 4)]


_TRIALS: dict[str, tuple[Callable[[], PyTree], Callable[..., PyTree]]] = {
    "rows": (_inputs, _work),
    "keys": (_batches_of_keys, _work_on_keys),
}
