"""Gradient compression with error feedback."""

import dataclasses
import math
import numbers

import jax
import jax.numpy as jnp

from jaxkv.core import KVStoreError

_BITS = {"2bit": 2, "1bit": 1}
_WORD_BITS = 32
_ZERO, _NOT_FINITE, _MINUS, _PLUS = range(4)  # The 2-bit codes.


@dataclasses.dataclass(frozen=True)
class Compression:
    """Sends each number as two bits or one, and keeps what was left out for the next time.

    With `e = residual + value` and `T = threshold`, the number sent is

        "2bit":  q = T if e >= T, -T if e <= -T, else 0
        "1bit":  q = 1 if e > T, else -1

    and the new residual is `e - q`. A number that is not finite leaves its residual as it was, and
    arrives as NaN so that an overflow can still be seen: by itself in `"2bit"`, which has a code
    to spare, and with the whole value in `"1bit"`, which appends one bit.
    """

    kind: str
    threshold: float = 0.5

    def __post_init__(self) -> None:
        if not isinstance(self.kind, str) or self.kind not in _BITS:
            raise KVStoreError(f"Unknown compression {self.kind!r}. Choose from {list(_BITS)}.")
        if not isinstance(self.threshold, numbers.Real) or not math.isfinite(self.threshold):
            raise KVStoreError(
                f"The threshold must be a finite Python number, but got {self.threshold!r}."
            )
        if self.kind == "2bit" and self.threshold <= 0:
            raise KVStoreError(
                f"2-bit compression sends multiples of its threshold, so {self.threshold} would "
                "lose or reverse the gradient. Give a positive threshold."
            )
        object.__setattr__(self, "threshold", float(self.threshold))

    def encode(self, value: jax.Array, residual: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns the uint32 words to send, and the new residual."""
        error = residual + value.astype(jnp.float32)
        finite = jnp.isfinite(error)
        if self.kind == "2bit":
            above, below = error >= self.threshold, error <= -self.threshold
            codes = jnp.select([~finite, above, below], [_NOT_FINITE, _PLUS, _MINUS], _ZERO)
            stream = codes.reshape(-1)
        else:
            codes = error > self.threshold
            stream = jnp.append(codes.reshape(-1), ~jnp.all(finite))
        residual = jnp.where(finite, error - self._levels(codes), residual)
        return _pack(stream, _BITS[self.kind]), residual

    def encode_each(
        self, by_position: dict[int, jax.Array], residual: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """A row of words for each dense value of a pushed list, and the list's new residuals."""
        if (missing := max(by_position) + 1 - len(residual)) > 0:
            residual = jnp.pad(residual, [(0, missing)] + [(0, 0)] * (residual.ndim - 1))
        rows = []
        for position, value in by_position.items():
            words, left_over = self.encode(value, residual[position])
            rows.append(words)
            residual = residual.at[position].set(left_over)
        return jnp.stack(rows), residual

    def select(self, words: jax.Array, shape: tuple[int, ...], rows: range) -> jax.Array:
        """The words for some `rows` of the values of `shape` that `words` stand for."""
        bits, size = _BITS[self.kind], math.prod(shape)

        def repack(stream: jax.Array) -> jax.Array:
            codes = stream[:size].reshape(shape)[rows.start :: rows.step].reshape(-1)
            return _pack(jnp.append(codes, stream[size : size + (self.kind == "1bit")]), bits)

        return jax.vmap(repack)(_unpack(words, bits))

    def num_words(self, shape: tuple[int, ...]) -> int:
        """How many words `encode` gives for a value of `shape`."""
        codes = math.prod(shape) + (self.kind == "1bit")
        return -(-codes * _BITS[self.kind] // _WORD_BITS)

    def decode_sum(self, words: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        """Sums the values of `shape` that the rows of `words` stand for."""
        size = math.prod(shape)
        stream = _unpack(words, _BITS[self.kind])
        total = jnp.sum(self._levels(stream[:, :size]), axis=0).reshape(shape)
        return total if self.kind == "2bit" else jnp.where(jnp.any(stream[:, size]), jnp.nan, total)

    def _levels(self, codes: jax.Array) -> jax.Array:
        if self.kind == "1bit":
            return jnp.where(codes, jnp.float32(1), jnp.float32(-1))
        step = jnp.float32(self.threshold)
        cases = [codes == _PLUS, codes == _MINUS, codes == _NOT_FINITE]
        return jnp.select(cases, [step, -step, jnp.float32(jnp.nan)], jnp.float32(0))


def _shifts(bits: int) -> jax.Array:
    """Where each code sits in a word: the first in the top bits."""
    return jnp.arange(0, _WORD_BITS, bits, dtype=jnp.uint32)[::-1]


def _pack(codes: jax.Array, bits: int) -> jax.Array:
    per_word = _WORD_BITS // bits
    padded = jnp.pad(codes.astype(jnp.uint32), (0, -codes.size % per_word))
    return jnp.sum(padded.reshape(-1, per_word) << _shifts(bits)[None], axis=1, dtype=jnp.uint32)


def _unpack(words: jax.Array, bits: int) -> jax.Array:
    codes = (words[:, :, None] >> _shifts(bits)[None, None]) & (2**bits - 1)
    return jax.lax.collapse(codes, 1)
