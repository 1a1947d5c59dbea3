"""A vocabulary is a pytree, so anyone can change its arrays. No walk may then crash or hang."""

import jax
import numpy as np
import pytest

from jaxkv import Vocabulary, to_keys
from jaxkv.kernels.reference import FIELDS, Slots
from tests.keys.test_vocabulary import ASSIGN, in_xla

ROWS = 41
SLOTS = Slots(ROWS - 1)
FIND = {"kernels": Vocabulary.find, "xla": jax.jit(in_xla(Vocabulary.find))}


def full():
    return Vocabulary(ROWS).assign(to_keys(np.arange(ROWS - 1)))[0]


def cycles(rng, words):
    return SLOTS.entry_of(rng.integers(SLOTS.capacity, size=words.shape))


def loops(rng, words):
    own = SLOTS.entry_of(np.arange(SLOTS.capacity))
    return np.concatenate([rng.choice(own, SLOTS.buckets), own.repeat(FIELDS)])


DAMAGE = [
    cycles,
    loops,
    lambda rng, words: rng.integers(-(2**31), 2**31, words.shape),
    lambda rng, words: rng.integers(-9, len(words) + 9, words.shape),
    lambda rng, words: words + 1,
]


@pytest.mark.parametrize("path", ASSIGN)
def test_changed_words_give_rows_in_range(path):
    rng, (leaves, structure) = np.random.default_rng(0), jax.tree.flatten(full())
    for damage in DAMAGE:
        for size in ROWS - 1, -5, 2**31 - 1:
            words, totals = map(np.array, leaves)
            totals[0] = size
            vocabulary = structure.unflatten([damage(rng, words).astype(np.int32), totals])
            for start in 0, 30, 60:
                keys = to_keys(np.arange(16) + start)
                found = FIND[path](vocabulary, keys)
                vocabulary, rows, _ = ASSIGN[path](vocabulary, keys)

                assert rows.min() >= -1 and rows.max() < ROWS - 1
                assert found.min() >= -1 and found.max() < ROWS - 1


@pytest.mark.parametrize("path", ASSIGN)
def test_a_long_chain_is_walked_to_its_end(path):
    ids = np.arange(20_000, dtype=np.uint32)
    colliding = ids[SLOTS.head_of(ids, 0 * ids) == 0][:64].astype(np.int64).reshape(4, 16)
    vocabulary = Vocabulary(ROWS)

    for own in colliding:
        vocabulary, rows, _ = ASSIGN[path](vocabulary, to_keys(own))
        vocabulary, again, is_new = ASSIGN[path](vocabulary, to_keys(own))

        assert rows.min() >= 0 and rows.tolist() == again.tolist() and not is_new.any()
    keys, rows = vocabulary.items()
    assert vocabulary.find(keys).tolist() == rows.tolist()


def test_arrays_of_another_size_are_refused():
    with pytest.raises(ValueError, match="arrays have been changed"):
        jax.tree.map(lambda x: x[:5], full()).find(to_keys([1]))
