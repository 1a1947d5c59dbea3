"""Ways to use rows and to read tables, which a seed composes into losses.

Each has a flag: whether the analysis must accept it. The others may be right or wrong.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.sparse import BCOO

import jaxkv

N, WIDTH, COUNT = 7, 3, 4
ORDER = np.array([3, 0, 5, 1, 2, 6, 4])


def joined(r, b):
    return jnp.stack([r, b["raw"]], 1)


def looped(turn, first):
    return lax.fori_loop(0, 3, lambda _, x: turn(x), first)


def through_callback(x):
    return jax.pure_callback(lambda x: x, jax.ShapeDtypeStruct(x.shape, x.dtype), x)


def through_reference(x):
    reference = jax.new_ref(jnp.zeros_like(x))
    reference[...] = x
    return reference[...]


# From COUNT rows and the batch to COUNT indices.
ROWS = {
    "as they are": (True, lambda r, b: r),
    "reversed": (True, lambda r, b: r[::-1]),
    "rolled": (True, lambda r, b: jnp.roll(r, 1)),
    "tiled": (True, lambda r, b: jnp.tile(r[:2], 2)),
    "transposed": (True, lambda r, b: r.reshape(2, 2).T.ravel()),
    "picked": (True, lambda r, b: r[b["picks"]]),
    "by score": (True, lambda r, b: r[jnp.argsort(b["y"])]),
    "repeated": (True, lambda r, b: jnp.repeat(r, b["lengths"], total_repeat_length=COUNT)),
    "cut short": (True, lambda r, b: jnp.where(jnp.arange(COUNT) < b["lengths"][0], r, -1)),
    "to the last row": (True, lambda r, b: jnp.where(r < 0, N - 1, r)),
    "modulo all": (True, lambda r, b: r % N),
    "through floats": (True, lambda r, b: r.astype(float).astype(int)),
    "beside a column": (True, lambda r, b: joined(r, b)[:, 0]),
    "interleaved": (True, lambda r, b: joined(r, b).ravel()[::2]),
    "shuffled beside": (True, lambda r, b: joined(r, b)[b["picks"]].T[0]),
    "unstacked": (True, lambda r, b: jnp.unstack(joined(r, b), axis=1)[0]),
    "mapped": (True, lambda r, b: lax.map(lambda x: x, r)),
    "branched": (True, lambda r, b: lax.cond(b["y"][0] > 0, lambda: r, lambda: r[::-1])),
    "carried": (True, lambda r, b: looped(lambda x: x[::-1], r)),
    "padded": (True, lambda r, b: jnp.pad(r[:-1], (1, 0), constant_values=-1)),
    "overwritten": (True, lambda r, b: r.at[0].set(-1)),
    "unless equal": (True, lambda r, b: jnp.where(r == r[::-1], -1, r)),
    "plus one": (False, lambda r, b: r + 1),
    "halved": (False, lambda r, b: r // 2),
    "modulo some": (False, lambda r, b: r % 3),
    "clamped": (False, lambda r, b: jnp.maximum(r, 0)),
    "absolute": (False, lambda r, b: jnp.abs(r)),
    "zero as padding": (False, lambda r, b: jnp.where(r != 0, r, -1)),
    "below a bound": (False, lambda r, b: jnp.where(r < b["raw"], r, -1)),
    "among constants": (False, lambda r, b: jnp.where(jnp.isin(r, np.array([1, 2])), -1, r)),
    "padded with zero": (False, lambda r, b: jnp.pad(r[:-1], (1, 0))),
    "counted up": (False, lambda r, b: looped(lambda x: x + 1, r)),
    "summed": (False, lambda r, b: jnp.cumsum(r)),
    "remapped": (False, lambda r, b: jnp.asarray(ORDER)[r]),
    "the other column": (False, lambda r, b: joined(r, b)[:, 1]),
    "mixed with it": (False, lambda r, b: joined(r, b).ravel()[:COUNT]),
    "offset by it": (False, lambda r, b: r + b["raw"]),
    "called back": (False, lambda r, b: through_callback(r) // 2),
    "stored": (False, lambda r, b: through_reference(r) // 2),
}

# From a table of N rows to an array that is read in its place.
TABLES = {
    "as it is": (True, lambda t: t),
    "projected": (True, lambda t: jnp.tanh(t) @ jnp.tri(WIDTH)),
    "normalized": (True, lambda t: t / jnp.linalg.norm(t, axis=1, keepdims=True)),
    "centred": (True, lambda t: t - t.mean(0)[None]),
    "softmax": (True, lambda t: jax.nn.softmax(t, axis=0)),
    "twice transposed": (True, lambda t: t.T[::-1].T),
    "mapped": (True, lambda t: lax.map(jnp.sin, t)),
    "vmapped": (True, lambda t: jax.vmap(jnp.cumsum)(t)),
    "rematerialized": (True, lambda t: jax.checkpoint(jax.nn.relu)(t)),
    "branched": (True, lambda t: lax.cond(t.sum() > 0, lambda: t, lambda: 2 * t)),
    "looped": (True, lambda t: looped(jnp.cos, t)),
    "with a last row": (True, lambda t: jnp.concatenate([t[:-1], jnp.zeros((1, WIDTH))])),
    "last row set": (True, lambda t: t.at[-1].set(0)),
    "last row masked": (True, lambda t: t * (jnp.arange(N) < N - 1)[:, None]),
    "masked by a constant": (True, lambda t: t * (np.arange(N) < N - 1)[:, None]),
    "read in order": (True, lambda t: t[jnp.arange(N)]),
    "reversed": (False, lambda t: t[::-1]),
    "rolled": (False, lambda t: jnp.roll(t, 1, 0)),
    "summed up": (False, lambda t: jnp.cumsum(t, 0)),
    "sorted": (False, lambda t: jnp.sort(t, 0)),
    "reshaped": (False, lambda t: t.reshape(WIDTH, N).T),
    "with a first row": (False, lambda t: jnp.concatenate([jnp.zeros((1, WIDTH)), t[:-1]])),
    "first row masked": (False, lambda t: t * (jnp.arange(N) != 0)[:, None]),
    "first rows masked": (False, lambda t: t * (jnp.arange(N) >= 2)[:, None]),
    "plus a fixed row": (False, lambda t: t + t[:1]),
    "plus fixed rows": (False, lambda t: t + t[np.array([1, 2])].sum(0)[None]),
    "plus all but one": (False, lambda t: t + t[1:].sum(0)[None]),
    "plus the last row": (True, lambda t: t + t[-1][None]),
    "first row set": (False, lambda t: t.at[0].set(0)),
    "permuted": (False, lambda t: t[ORDER]),
    "read backwards": (False, lambda t: t[jnp.arange(N)[::-1]]),
    "read further on": (False, lambda t: t[(jnp.arange(N) + 1) % N]),
    "scattered": (False, lambda t: jnp.zeros_like(t).at[ORDER].set(t)),
    "mixed": (False, lambda t: np.tri(N, dtype="f") @ t),
    "weighted by place": (False, lambda t: t * jnp.arange(N)[:, None]),
    "weighted by a constant": (False, lambda t: t * ORDER[:, None]),
    "solved": (False, lambda t: jnp.linalg.solve(jnp.tri(N), t)),
    "stored": (False, lambda t: through_reference(t)[::-1]),
}


def counts(r):
    return jnp.zeros(N).at[r].add(1.0)


def ones_at(r):
    return BCOO((jnp.ones(COUNT), r[:, None] % N), shape=(N,))


# From such an array and such indices to numbers.
READS = {
    "indexed": (True, lambda t, r: t[r]),
    "taken": (True, lambda t, r: jnp.take(t, r, axis=0)),
    "a column": (True, lambda t, r: t[r, 0]),
    "along an axis": (True, lambda t, r: jnp.take_along_axis(t.T, r[None], axis=1)),
    "looked up": (True, lambda t, r: jaxkv.lookup(t, r)),
    "pooled": (True, lambda t, r: jaxkv.embedding_bag(t, r.reshape(2, 2), combiner="mean")),
    "ragged": (True, lambda t, r: jaxkv.embedding_bag(t, r, offsets=jnp.array([0, 1, 3]))),
    "vmapped": (True, lambda t, r: jax.vmap(lambda i: t[i])(r)),
    "scanned": (True, lambda t, r: lax.scan(lambda x, i: (x + t[i], x), t[-1], r)[1]),
    "masked": (True, lambda t, r: t[r] * (r >= 0)[:, None]),
    "one hot": (True, lambda t, r: jax.nn.one_hot(r, N) @ t),
    "multi hot": (True, lambda t, r: jax.nn.one_hot(r, N).sum(0) @ t),
    "compared": (
        True,
        lambda t, r: jnp.where(r[:, None] == jnp.arange(N)[None], t[:, 0][None], 0).sum(1),
    ),
    "counted": (True, lambda t, r: counts(r) @ t),
    "in a softmax": (True, lambda t, r: jax.nn.log_softmax(t[r] @ t.T)[jnp.arange(COUNT), r]),
    "with the best": (True, lambda t, r: t[r] * t[lax.top_k(t[:, 0], COUNT)[1]].sum()),
    "in order": (True, lambda t, r: t[r][jnp.argsort(r)].sum(0)),
    "distinct": (
        True,
        lambda t, r: jaxkv.lookup(t, jnp.unique(r, size=COUNT, fill_value=-1)).sum(0),
    ),
    "spread out": (False, lambda t, r: jax.nn.one_hot(r, N) * t.T[:1]),
    "clipped": (False, lambda t, r: jnp.take(t, r, axis=0, mode="clip")),
    "unwrapped": (False, lambda t, r: t.at[r].get(wrap_negative_indices=False)),
    "of the owned": (False, lambda t, r: t[:-1][r]),
    "in windows": (False, lambda t, r: lax.dynamic_slice_in_dim(t, r[0], 2)),
    "flat": (False, lambda t, r: t.ravel()[r * WIDTH]),
    "counted backwards": (False, lambda t, r: counts(r)[::-1] @ t),
    "counted flat": (False, lambda t, r: jnp.repeat(counts(r), WIDTH) @ t.T.ravel()),
    "after others": (False, lambda t, r: jnp.append(1.0, counts(r))[:N] @ t),
    "convolved": (False, lambda t, r: jnp.convolve(counts(r), t[:, 0])),
    "sparse": (False, lambda t, r: ones_at(r) @ t),
    "scaled by them": (False, lambda t, r: t[r] * r[:, None]),
}
KINDS = ROWS, TABLES, READS


def composed(rows, table, read):
    """A loss that reads `deep` plainly and `wide` in these ways, and whether it is a safe one."""
    parts = [kind[name] for kind, name in zip(KINDS, (rows, table, read), strict=True)]
    (_, use), (_, change), (_, take) = parts

    def loss(params, batch):
        found = take(change(params["wide"]), use(batch["id"], batch)).ravel()
        plain = jnp.sum(params["deep"][batch["id"]] * params["dense"][None, :WIDTH])
        return plain + jnp.sum(jnp.sin(found) * np.cos(np.arange(found.size)))

    return loss, all(flag for flag, _ in parts)


def each_alone():
    firsts = [next(iter(kind)) for kind in KINDS]
    return [(*firsts[:i], name, *firsts[i + 1 :]) for i, kind in enumerate(KINDS) for name in kind]


def drawn(seed, count):
    """Most parts are safe ones, so that a single bad part has to be found among them."""
    rng = np.random.default_rng(seed)

    def one(kind):
        is_safe = rng.random() < 0.75
        return str(rng.choice([name for name, (flag, _) in kind.items() if flag == is_safe]))

    return [tuple(map(one, KINDS)) for _ in range(count)]


def make_batch(ids):
    return {
        "id": ids,
        "raw": np.array([2, 0, 5, 3], np.int32),
        "picks": np.array([2, 2, 0, 3], np.int32),
        "lengths": np.array([2, 0, 1, 1], np.int32),
        "y": np.array([0.3, -1, 2, 0.1], np.float32),
    }
