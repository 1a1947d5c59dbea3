"""Calls of the kernels in `native/directory.h`, which map a vocabulary's keys to rows.

One thread does a directory's work, so each has a call of its own, which XLA runs beside the others.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jaxkv.kernels.core import IDS, WORDS, KeyWork

from ._calls import Call, CpuKernel, as_numbers, joined_call
from ._library import target_for

_EVICTIONS = {None: "kNever", "lru": "kLeastRecent", "lfu": "kLeastFrequent"}
_DIRECTORY = [WORDS, ("uint32", 2), IDS, IDS]  # After the numbers: keys, words and totals.


def find_keys(work: KeyWork) -> list[jax.Array]:
    operands = *work.operands, jnp.zeros(work.num_keys, bool)
    return plan_keys(KeyWork(work.numbers, None, 0, operands))[:1]


def plan_keys(work: KeyWork) -> list[jax.Array]:
    count, samples = work.num_keys, work.samples
    scratch = 3 * count, 2 ** (4 * count - 1).bit_length(), samples + 1, 4 * samples + 2
    types = [jax.ShapeDtypeStruct((size,), jnp.int32) for size in (*[count] * 4, 3, *scratch)]
    function, declared = f"plan<{_EVICTIONS[work.evict]}>", [*_DIRECTORY, ("bool", 1)]
    return _call(function, declared, work.numbers, work.operands, types, {})[: -len(scratch)]


def commit_keys(work: KeyWork) -> list[jax.Array]:
    words = jax.ShapeDtypeStruct(work.operands[1].shape, jnp.int32)
    declared = [*_DIRECTORY, IDS, IDS, IDS, ("bool", 0)]
    return _call("commit", declared, work.numbers, work.operands, [words], {2: 0})


def blanks(types: Sequence[jax.ShapeDtypeStruct], ids: jax.Array) -> list[jax.Array]:
    """Allocates arrays and leaves them uninitialized. On a CPU, `lax.empty` would fill them."""
    return _call("leave_blank", [WORDS, IDS], [0], [ids], list(types), {})


def _call(
    function: str,
    declared: Sequence[tuple[str, int]],
    numbers: Sequence[int],
    operands: Sequence[jax.Array],
    types: list[jax.ShapeDtypeStruct],
    aliases: dict[int, int],
) -> list[jax.Array]:
    kernel = CpuKernel("directory.h", function, declared, [(x.dtype.name, x.ndim) for x in types])
    own = Call(kernel, [as_numbers(*numbers), *operands], types, aliases)
    return joined_call(target_for(kernel.source), [own])
