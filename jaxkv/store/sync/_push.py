"""The part of a push that crosses hosts. Each worker then applies the sums to a copy of its own."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import io_callback

from jaxkv.sparse import _ids
from jaxkv.sparse._row_sparse import RowSparse, concatenate
from jaxkv.store._base import Key
from jaxkv.store._compression import Compression
from jaxkv.store._eager import is_tracing
from jaxkv.store._host_rows import HostRows, room_for
from jaxkv.store._reduce import sum_list
from jaxkv.store._transfer import place_of, send
from jaxkv.store._update import Policy, Record, encode_each
from jaxkv.store.sync import _collectives
from jaxkv.store.sync._fingerprint import optimizer_fingerprint
from jaxkv.store.sync._job import Job


class _Share(NamedTuple):
    """What one worker sends for one key. Whatever it has none of is None."""

    dense: Any
    words: Any
    rows: Any


_encode = jax.jit(encode_each, static_argnums=0)
_decode = jax.jit(Compression.decode_sum, static_argnums=(0, 2))
_sum = jax.jit(sum_list)


def sum_over_workers(
    job: Job, policy: Policy, records: dict[Key, Record], values: dict[Key, list[Any]]
) -> tuple[dict[Key, list[Any]], dict[Key, Any]]:
    """Returns each key's sum, as a list of a dense and a sparse part, and its new residual."""
    compression, is_traced = policy.compression, _ids.is_traced((records, values)) or is_tracing()
    shares, residuals = {}, {}
    for key, parts in values.items():
        shares[key], residuals[key] = _share(parts, compression, records[key], is_traced)
    facts = policy.facts | {
        f"the push to {key!r}": _describe(share, records[key], is_traced)
        for key, share in shares.items()
    }
    if policy.optimizer is not None:
        for key, (value, _, _) in records.items():
            digest = optimizer_fingerprint(policy.optimizer, key, value.shape, value.dtype)
            facts[f"the digest of the optimizer's rates and arithmetic for {key!r}"] = digest
    exchange = _exchange_while_running if is_traced else _exchange
    sums = {}
    for key, (dense, words, rows) in zip(
        shares, exchange(job, facts, [*shares.values()]), strict=True
    ):
        if words is not None:
            dense = _decode(compression, words, records[key].value.shape)
        sums[key] = [part for part in (dense, rows) if part is not None]
    return sums, residuals


def _share(
    parts: Sequence[Any], compression: Compression | None, record: Record, is_traced: bool
) -> tuple[_Share, Any]:
    place: Any = None if is_traced else place_of(record.value)
    dense = {
        position: part if is_traced else send(part, place)
        for position, part in enumerate(parts)
        if not isinstance(part, RowSparse)
    }
    rows: Any = [part for part in parts if isinstance(part, RowSparse)] or None
    if rows and is_traced:
        rows = HostRows.unsealed(concatenate(rows))
    elif rows:
        rows = HostRows.joined([HostRows.of(part) for part in rows]).merged()
    if dense and record.residual is not None:
        words, residual = _encode(compression, dense, record.residual)
        return _Share(None, words, rows), residual
    own = list(dense.values())
    is_summed = len(own) == 1 and own[0].dtype.itemsize >= 4
    return _Share(own[0] if is_summed else _sum(own) if own else None, None, rows), record.residual


def _describe(share: _Share, record: Record, is_traced: bool) -> str:
    """All that must match. A compiled push also fixes its numbers of entries."""
    kinds = []
    if share.dense is not None:
        kinds.append(f"dense {share.dense.dtype}")
    if share.words is not None:
        kinds.append(f"{len(share.words)} compressed values")
    if share.rows is not None:
        count = f"{len(share.rows.ids)} " if is_traced else ""
        kinds.append(f"{count}rows of {share.rows.values.dtype}")
    return f"{' and '.join(kinds)} for shape {record.value.shape}"


def _gather(job: Job, facts: dict[str, str], arrays: Sequence[Any], is_running: bool) -> Any:
    job.num_pushes += 1
    call = f"step {job.num_pushes} ({'a compiled' if is_running else 'a'} push)"
    return _collectives.gather(job, call, facts, [np.asarray(x) for x in arrays], is_running)


def _exchange(job: Job, facts: dict[str, str], shares: list[_Share]) -> list[_Share]:
    def is_large(share: _Share) -> bool:
        return share.dense is not None and share.dense.nbytes > _collectives.SMALL_BYTES

    gathered = [
        share._replace(
            dense=None if share.dense is None or is_large(share) else np.asarray(share.dense)[None]
        )
        for share in shares
    ]
    structure: Any
    arrays, structure = jax.tree.flatten(gathered)
    by_worker = map(structure.unflatten, _gather(job, facts, arrays, is_running=False))
    sums = []
    for own, *everyones in zip(shares, *by_worker, strict=True):
        dense, words, rows = zip(*everyones, strict=True)
        summed = _Share(None, None if own.words is None else np.concatenate(words), None)
        if is_large(own):
            summed = summed._replace(dense=_collectives.total(job, own.dense))
        elif own.dense is not None:
            summed = summed._replace(dense=np.asarray(functools.reduce(np.add, dense)[0]))
        if own.rows is not None:
            room = room_for(sum(len(part.ids) for part in rows))
            summed = summed._replace(rows=HostRows.joined(rows, room))
        sums.append(summed)
    return sums


def _exchange_while_running(job: Job, facts: dict[str, str], shares: list[_Share]) -> list[_Share]:
    stacked = [s._replace(dense=None if s.dense is None else s.dense[None]) for s in shares]
    structure: Any
    arrays, structure = jax.tree.flatten(stacked)

    def gather(*arrays: Any) -> list[np.ndarray]:
        by_worker = _gather(job, facts, arrays, is_running=True)
        return [np.concatenate(parts) for parts in zip(*by_worker, strict=True)]

    types = [jax.ShapeDtypeStruct((job.size * len(x), *x.shape[1:]), x.dtype) for x in arrays]
    return [
        _Share(
            None if dense is None else jnp.sum(dense, axis=0),
            words,
            None if rows is None else rows.as_row_sparse(),
        )
        for dense, words, rows in structure.unflatten(
            io_callback(gather, types, *arrays, ordered=True)
        )
    ]
