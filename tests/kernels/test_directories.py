"""A directory's kernels make the plans that XLA makes, and the same words on every platform."""

import functools

import jax
import numpy as np
import pytest

from jaxkv import kernels
from jaxkv.kernels._trial import on_trial
from jaxkv.kernels.cpu import Cpu
from jaxkv.kernels.reference import COUNT, FIELDS, FORGET, MOST, PADDING_KEY, SEEN, Slots
from jaxkv.kernels.reference._slots import NEXT
from tests.kernels.helpers import on_cpu, paths
from tests.kernels.test_agreement import assert_same, pick, seeds

CPU, EVICTIONS = Cpu(), ["lru", "lfu", None]
# Rows and keys in a batch: more keys than rows, a sample of all rows, and a sample of some.
SIZES = [(37, 70), (300, 97), (2500, 130), (1, 1), (64, 32), (9000, 1100), (3, 33)]


def changed(slots, evict, keys, words, totals, is_wanted, is_forgotten, is_taken):
    plan = kernels.plan_keys(slots, evict, keys, words, totals, is_wanted)
    counts = jax.numpy.where(is_forgotten & (plan.counts > 0), FORGET, plan.counts)
    new = kernels.commit_keys(slots, keys, words, totals, plan._replace(counts=counts), is_taken)
    return plan, kernels.find_keys(slots, keys, new, totals), new


def without_chains(slots, words):
    return np.delete(words[slots.buckets :].reshape(-1, FIELDS), NEXT, axis=1)


def draw_pool(rng, slots, size):
    """Keys of which many share a half, or one of a few buckets."""
    keys = rng.integers(2**32, size=(40 * size, 2), dtype=np.uint32)
    keys[::3, 0], keys[1::3, 1] = 7, PADDING_KEY[1]
    crowded = keys[size:][slots.head_of(*keys[size:].T) < max(2, slots.buckets // 200)]
    return rng.permutation(np.concatenate([keys[:size], crowded[: size // 2]]))


def nearly_full(rng, slots, pool, count):
    """Scores tie often, and differ in each of their bytes."""
    size = max(slots.capacity - count // 16 - 1, 0)
    entries = np.zeros((slots.capacity, FIELDS), np.int32)
    entries[:size, :2] = pool[:size].view(np.int32)
    scores = rng.choice([1, 2, 255, 256, 2**16, 2**16 + 1, 2**24, MOST - 1, MOST], (size, 2))
    entries[:size, [SEEN, COUNT]] = scores
    words = np.concatenate([np.zeros(slots.buckets, np.int32), entries.ravel()])
    relinked = functools.partial(kernels.reference.directory.relinked, slots)
    return on_cpu(relinked, words, np.int32(size)), size


def check_stream(seed, capacity, count, steps):
    rng, slots = np.random.default_rng(seed), Slots(capacity)
    evict, pool = EVICTIONS[seed % 3], draw_pool(rng, slots, 2 * (capacity + count))
    (words, size), clock = nearly_full(rng, slots, pool, count), pick(rng, [1, 2**16 - 2, 2**30])
    function, evicted = functools.partial(changed, slots, evict), 0
    for step in range(steps):
        hot = rng.random(count) < pick(rng, [0, 0.5, 0.9])
        keys = pool[np.where(hot, rng.zipf(1.5, count) % 9, rng.integers(len(pool), size=count))]
        keys[rng.random(count) < pick(rng, [0, 0.1])] = PADDING_KEY
        flags = rng.random(count) < 0.9, rng.random(count) < 0.1, np.bool_(step != 2)
        given = keys, words, np.int32([size, clock + step]), *flags

        plan, rows, words = found = jax.device_get(jax.jit(function)(*given))

        with on_trial(CPU):
            assert_same(found, on_cpu(function, *given))
        with kernels.xla_only():
            *expected, others = on_cpu(function, *given)
        assert_same([plan, rows], expected)
        assert_same(without_chains(slots, words), without_chains(slots, others))
        size += (plan.tally[0] - plan.tally[1]) * flags[2]
        evicted += plan.tally[1]
    assert set(paths(function, *given).values()) == {None}
    assert bool(evicted) == bool(evict) or capacity < 9


@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize("seed", seeds(3, 3))
def test_plans_and_words_are_the_same_on_drawn_streams(seed):
    check_stream(seed + 1, *SIZES[seed % len(SIZES)], steps=8)


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize("seed", [0, 1])
def test_threads_that_take_several_keys_give_the_same(seed):
    check_stream(seed, 400_000, 2**18 + 77, steps=2)


@pytest.mark.usefixtures("backend")
def test_directories_that_share_a_call_do_as_each_does_alone():
    rng, batches = np.random.default_rng(0), []
    for evict, (capacity, count) in zip([*EVICTIONS, "lru", "lfu"], SIZES, strict=False):
        pool = draw_pool(rng, slots := Slots(capacity), 2 * (capacity + count))
        words, size = nearly_full(rng, slots, pool, count)
        given = rng.choice(pool, count), words, np.int32([size, 9])
        batches.append(kernels.KeyBatch(slots, evict, *given))

    def function(batches):
        plans = kernels.plan_each(batches, [np.ones(len(x.keys), bool) for x in batches])
        return [kernels.find_each(batches), plans, kernels.commit_each(batches, plans, np.True_)]

    together = jax.device_get(jax.jit(function)(batches))

    with on_trial(CPU):
        for i, batch in enumerate(batches):
            assert_same([own[i : i + 1] for own in together], on_cpu(function, [batch]))


def test_damaged_words_give_rows_in_range(cuda):
    rng, slots = np.random.default_rng(0), Slots(40)
    function, wanted = jax.jit(functools.partial(changed, slots, "lru")), np.ones(16, bool)
    links = slots.entry_of(np.arange(slots.capacity))
    for choices in links, links + 1, np.arange(-9, slots.num_words + 9), [-1, -MOST - 1, *links]:
        for size in 40, -5, MOST:
            words = rng.choice(choices, slots.num_words).astype(np.int32)
            for _ in range(3):
                keys = rng.choice(choices, (16, 2)).astype(np.uint32)
                totals = np.int32([size, 1])

                plan, rows, words = function(keys, words, totals, wanted, ~wanted, True)

                assert np.isin([plan.rows, rows], range(-1, slots.capacity)).all()
