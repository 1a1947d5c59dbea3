"""The kernels of a map from keys to rows, which `native/directory.h` has."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from ._calls import Call, as_numbers, call_together, source_of
from ._switch import Declined

_EVICTIONS = {None: "kNever", "lru": "kLeastRecent", "lfu": "kLeastFrequent"}
_MOST_KEYS = 2**26


def plan_keys(
    numbers: Sequence[int], evict: str | None, samples: int, *operands: jax.Array
) -> list[jax.Array]:
    """The arrays of a plan. The operands start with the keys, and `samples` bounds the sample."""
    count = len(operands[0])
    scratch = 3 * count, 2 ** (4 * count - 1).bit_length(), samples + 1, 4 * samples + 2
    types = [jax.ShapeDtypeStruct((size,), jnp.int32) for size in (*[count] * 4, 3, *scratch)]
    return _call(f"plan<{_EVICTIONS[evict]}>", numbers, operands, types, {})[: -len(scratch)]


def commit_keys(numbers: Sequence[int], *operands: jax.Array) -> jax.Array:
    """The next words, in place. The operands start with the keys and the words."""
    words = jax.ShapeDtypeStruct(operands[1].shape, jnp.int32)
    return _call("commit", numbers, operands, [words], {2: 0})[0]


def blanks(types: Sequence[jax.ShapeDtypeStruct], keys: jax.Array) -> list[jax.Array]:
    """Arrays of any contents, which a CPU's `lax.empty` would spend time on filling."""
    return _call("leave_blank", [0], [keys], list(types), {})


def _call(
    function: str,
    numbers: Sequence[int],
    operands: Sequence[jax.Array],
    types: list[jax.ShapeDtypeStruct],
    aliases: dict[int, int],
) -> list[jax.Array]:
    if len(operands[0]) > _MOST_KEYS:
        raise Declined("there are too many keys for 32-bit positions")
    # With no cost for each key, one thread does it all.
    kernel = f"{1 + len(operands)}, {len(types)}, 0, false, false, {function}"
    source = source_of("directory.h", 1, kernel)
    return call_together([Call(source, [as_numbers(*numbers), *operands], types, aliases)])[0]
