"""`Vocabulary` against a plain Python dictionary, with kernels and in XLA."""

import collections
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest

import jaxkv
from jaxkv import Vocabulary, to_keys
from jaxkv.kernels import xla_only
from jaxkv.kernels.reference import PADDING_KEY
from tests.keys.test_hashing import TEXTS

EXTREMES = [0, -1, 2**63 - 1, -(2**63), 2**32, 2**64 - 2]
POOL = [*EXTREMES, *(7 + (k << 40) for k in range(150)), *TEXTS, *(f"ид{k}" for k in range(150))]


def in_xla(function):
    def without_kernels(*arguments):
        with xla_only():
            return function(*arguments)

    return without_kernels


ASSIGN = {
    "kernels": jax.jit(Vocabulary.assign, donate_argnums=0),
    "xla": jax.jit(in_xla(Vocabulary.assign), donate_argnums=0),
}


def rows_by_key(vocabulary):
    keys, rows = vocabulary.items()
    return dict(zip(keys.view(np.uint64)[:, 0].tolist(), rows.tolist(), strict=True))


def number_of(value):
    return to_keys([value], padding=()).view(np.uint64).item()


def test_keys_never_change():
    keys = to_keys([-2, 2**40 + 1, "apple", "東京", b"apple"])

    assert keys[:2].tolist() == [[2**32 - 2, 2**32 - 1], [1, 256]]
    assert keys[2:].tolist() == [
        [1858712340, 3070659936],
        [877886142, 4255886473],
        [1858712340, 3070659936],
    ]
    assert len({*map(number_of, POOL)}) == len({*POOL})


def test_keys_do_not_depend_on_the_container():
    expected, padding = to_keys([[5, 9], [9]]), PADDING_KEY.tolist()

    assert expected.tolist() == [[[5, 0], [9, 0]], [[9, 0], padding]]
    np.testing.assert_array_equal(to_keys(np.int8([[5, 9], [9, -1]]), padding=-1), expected)
    np.testing.assert_array_equal(to_keys(jnp.array([[5, 9]]).T), expected[0, :, None])
    assert to_keys(pd.Series([9, None], dtype="Int64"), padding=None).tolist() == [[9, 0], padding]
    assert to_keys(9).tolist() == to_keys(np.array(9)).tolist() == [9, 0]


def test_keys_keep_their_type_through_indexing_joining_and_jit():
    keys, vocabulary = to_keys([[5, 6], [7, 8]]), Vocabulary.from_keys([5, 6, 7, 8])
    mask, stored = np.array([[False, True], [True, False]]), np.asarray(keys)

    for own, rows in [
        (keys[1], [2, 3]),
        (keys[:, 0], [0, 2]),
        (keys[mask], [1, 2]),
        (keys[..., 1, :], [1, 3]),
        (np.concatenate(list(keys)), [0, 1, 2, 3]),
        (np.stack([keys[1], keys[0]], axis=1)[0], [2, 0]),
        (np.split(keys, 2)[1][0], [2, 3]),
        (np.roll(keys, 1, axis=1)[0], [1, 0]),
        (jax.jit(lambda x, i: x[i])(keys, 1), [2, 3]),
        (jaxkv.Keys(stored).reshape(-1, 2)[3:], [3]),
    ]:
        assert vocabulary.find(own).tolist() == rows
    assert keys[..., 0].tolist() == keys.view(np.int64)[..., 0].tolist() == [[5, 6], [7, 8]]
    assert type(keys[0, :, ::-1]) is type(keys[0, 0, :1]) is np.ndarray
    assert type(np.roll(keys, 1)) is type(np.split(keys, 2, 2)[0]) is np.ndarray


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: to_keys([1.5]), TypeError, "float"),
        (lambda: to_keys(["a", None], padding=()), TypeError, "lacks None"),
        (lambda: Vocabulary(9).find(np.ones((3, 2), "u4")), TypeError, r"Keys\(array\).*int64"),
        (lambda: jaxkv.Keys(np.ones((3, 2), int)), TypeError, "to_keys"),
        (lambda: to_keys(PADDING_KEY.view(np.uint64)), ValueError, "stands for padding"),
        (lambda: to_keys([PADDING_KEY.view(np.uint64).item()]), ValueError, "stands for padding"),
        (lambda: Vocabulary(9).assign(np.arange(4)), TypeError, "to_keys"),
        (lambda: Vocabulary(1), ValueError, "num_rows"),
        (lambda: Vocabulary(2**29), ValueError, "at most"),
        (lambda: Vocabulary(9, evict="oldest"), ValueError, "evict"),
        (lambda: Vocabulary(9, min_count=0), ValueError, "min_count"),
        (lambda: Vocabulary(9, initializer=0.1), TypeError, "initializer"),
    ],
)
def test_bad_input_is_refused(call, error, words):
    with pytest.raises(error, match=words):
        call()


@pytest.mark.parametrize("path", ASSIGN)
@pytest.mark.parametrize(
    ("evict", "min_count", "rows"), [("lru", 1, 60), ("lfu", 3, 330), ("lfu", 1, 60)]
)
def test_a_small_vocabulary_is_a_dictionary_that_evicts_exactly(evict, min_count, rows, path):
    rng, vocabulary = np.random.default_rng(0), Vocabulary(rows, min_count, evict)
    table, counts, last = {}, collections.Counter(), {}
    for step in range(40):
        values = [POOL[i % len(POOL)] if i % 9 else None for i in rng.zipf(1.2, 48)]
        keys = to_keys(values, padding=None).reshape(6, 8, 2)
        numbers = [None if value is None else number_of(value) for value in values]
        present = {*numbers} - {None}
        counts.update(numbers)
        last |= dict.fromkeys(present, step)
        scores = {k: (last[k], counts[k])[:: 1 if evict == "lru" else -1] for k in table}

        vocabulary, found, is_new = ASSIGN[path](vocabulary, keys)

        now, new = (
            rows_by_key(vocabulary),
            {k for k in present - {*table} if counts[k] >= min_count},
        )
        gone = table.keys() - now.keys()
        assert now.keys() - table.keys() == new and gone.isdisjoint(present)
        assert len(now) == min(len(table) + len(new), rows - 1) == vocabulary.size
        assert all(now.get(key, row) == row for key, row in table.items())
        assert all(scores[a] <= scores[b] for a in gone for b in table.keys() - gone - present)
        assert found.ravel().tolist() == [now.get(key, -1) for key in numbers]
        assert is_new.ravel().tolist() == [key in new for key in numbers]
        table = now
        for key in gone:
            del counts[key]
    everything = [table.get(number_of(value), -1) for value in POOL]
    assert vocabulary.find(to_keys(POOL, padding=())).tolist() == everything
    assert vocabulary.counts["admitted"] - vocabulary.counts["evicted"] == len(table)


def stream(steps, size, hot):
    """Half of each batch is from a few keys, and the rest never come again."""
    ids = 2**40 + np.arange(steps * size).reshape(steps, size)
    ids[:, ::2] = np.random.default_rng(0).integers(hot, size=(steps, size // 2))
    return to_keys(ids)


@pytest.mark.parametrize(("evict", "min_count"), [("lru", 1), ("lfu", 1), ("lru", 2)])
@pytest.mark.slow
def test_frequent_keys_keep_their_rows_through_a_flood(evict, min_count):
    def run(vocabulary, keys):
        return jax.lax.scan(
            lambda x, own: (lambda new, *rest: (new, rest))(*x.assign(own)), vocabulary, keys
        )

    keys = stream(4000, 256, hot=200)
    vocabulary, (rows, is_new) = jax.jit(run)(Vocabulary(5000, min_count, evict), keys)
    _, (same, _) = jax.jit(in_xla(run))(Vocabulary(5000, min_count, evict), keys[:150])

    assert not is_new[100:, ::2].any() and rows[100:, ::2].min() >= 0
    assert vocabulary.size == (4999 if min_count == 1 else 200)
    np.testing.assert_array_equal(same, rows[:150])


@pytest.mark.parametrize("evict", [None, "lru"])
@pytest.mark.parametrize("assign", [Vocabulary.assign, *ASSIGN.values()], ids=["eager", *ASSIGN])
def test_keys_that_find_no_room_are_refused_with_a_warning(evict, assign):
    with pytest.warns(UserWarning, match="refuses new keys"):
        vocabulary, rows, _ = assign(Vocabulary(4, evict=evict), to_keys([9, 8, 9, 7, 6, 5, 6]))
        jax.effects_barrier()

    assert rows.tolist() == [0, 1, 0, 2, -1, -1, -1]
    assert vocabulary.counts == {"admitted": 3, "evicted": 0, "refused": 2}


@pytest.mark.parametrize("path", ASSIGN)
def test_a_step_has_no_scratch_that_grows_with_the_vocabulary(path):
    vocabulary = jax.eval_shape(lambda: Vocabulary(4_000_000, min_count=2))

    compiled = ASSIGN[path].lower(vocabulary, to_keys(np.arange(64))).compile()

    assert compiled.memory_analysis().temp_size_in_bytes < 200_000


def test_a_loop_of_ones_own_resets_a_reused_row():
    optimizer, vocabulary = jaxkv.adam(0.1), Vocabulary(2, initializer=jax.nn.initializers.ones)
    params = {"table": jnp.zeros((2, 3)), "other": jnp.zeros(2)}

    @jax.jit
    def step(vocabulary, params, state, keys):
        vocabulary, rows, is_new = vocabulary.assign(keys)
        picks = {"table": True, "other": False}
        params, state = vocabulary.reset(optimizer, params, state, keys, rows, is_new, picks)
        updates, state = optimizer.update(
            jaxkv.grad(lambda p: p["table"][rows].sum())(params), state
        )
        return vocabulary, optax.apply_updates(params, updates), state

    carry = vocabulary, params, optimizer.init(params)
    for key in "aab":
        carry = step(*carry, to_keys([key]))

    np.testing.assert_allclose(carry[2].slots["mu"]["table"][:, 0], [0.1, 0], rtol=1e-6)
    step_size = 0.1 * (0.1 / (1 - 0.9**3)) / (0.001 / (1 - 0.999**3)) ** 0.5
    np.testing.assert_allclose(carry[1]["table"][:, 0], [1 - step_size, 0], rtol=1e-5)


def test_first_weights_are_independent_normal_draws_by_key_and_table():
    def weights(ids):
        keys, params = to_keys(ids), {name: jnp.zeros((2001, 16)) for name in "ab"}
        vocabulary, rows, is_new = Vocabulary(2001).assign(keys)
        params, _ = vocabulary.reset(None, params, None, keys, rows, is_new)
        return 100 * np.concatenate([params[name][rows] for name in "ab"], axis=1)

    ids = np.concatenate([np.arange(1000), np.arange(1, 1001) << 32])
    found = weights(ids)

    np.testing.assert_array_equal(found, weights(ids[::-1])[::-1])
    np.testing.assert_allclose(np.cov(found.T), np.eye(32), atol=0.12)
    assert abs(np.mean(found[1:] * found[:-1])) < 0.02 > abs(found.mean())


def test_it_lasts_through_a_pickle_and_a_checkpoint_and_can_grow(tmp_path):
    vocabulary, *_ = Vocabulary(5, min_count=2).assign(to_keys([*"abcabcd"]))
    jaxkv.save(tmp_path / "saved", {"keys": vocabulary, "table": np.arange(5.0)})
    like = {"keys": Vocabulary(8, min_count=2), "table": np.zeros(8)}

    grown = jaxkv.restore(tmp_path / "saved", like, grow=True)

    for copy in grown["keys"], pickle.loads(pickle.dumps(vocabulary)):
        assert copy.assign(to_keys([*"cbade"]))[1].tolist() == [2, 1, 0, 3, -1]
    assert grown["table"][[0, 1, 2, -1]].tolist() == [0, 1, 2, 4]
    with pytest.raises(ValueError, match="can only grow"):
        jaxkv.restore(tmp_path / "saved", {"keys": Vocabulary(4, 2), "table": np.zeros(5)})
