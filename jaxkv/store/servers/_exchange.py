"""Pushes and pulls of several `RemoteTable`s at once, in one call to each server."""

from collections.abc import Callable, Collection, Hashable, Mapping
from typing import Any

import numpy as np

from jaxkv.distributed.reducers import Message
from jaxkv.tables import LookupTarget, Wanted

from ._group import AsyncGroup
from ._partitioner import check_sparse_push


def push_to_servers(messages: Mapping[Any, Mapping[str, Message]], step: int | None = None) -> None:
    """Sends each table's messages. Only the first push of a kind is waited for.

    Every server gets every push, even one with none of its rows, so that all count the same steps.
    """
    group, what = _begin(messages, step, "a push")
    servers, split = range(group.partitioner.num_servers), group.partitioner.split_message
    kinds = {table: frozenset(map(_kind, own, own.values())) for table, own in messages.items()}
    new = [table for table in messages if kinds[table] not in table.kinds]
    for table in new:
        if table.policy.takes_gradients:
            check_sparse_push(table.spec, [k for k, m in messages[table].items() if m.is_sparse])
    clocks = {table: table.staleness.next_clock(what) for table in messages}
    pushes: list[dict[int, Any]] = [{} for _ in servers]
    for table, own in messages.items():
        parts = [split(own[name]) if name in own else None for name in table.leaf_types]
        for server in servers:
            pushes[server][table.number] = [part and part[server] for part in parts], clocks[table]
    bookmarks = {table.number: table.bookmark() for table in messages}
    calls = [(group.rank, own, bookmarks) for own in pushes]
    if new:
        group.start(what, "push", calls, once=True)()
    else:
        group.heartbeat.client.push(what, group.timeout, calls)
    for table in messages:
        table.kinds.add(kinds[table])
        table.staleness.count_push(clocks[table])


def pull_from_servers(
    requests: Mapping[Any, Wanted], step: int | None = None
) -> Callable[[], list[dict[str, np.ndarray]]]:
    """Returns a function that waits for each table's rows."""
    group, what = _begin(requests, step, "a pull")
    partitioner = group.partitioner
    asked: list[dict[int, Any]] = [{} for _ in range(partitioner.num_servers)]
    for table, wanted in requests.items():
        for own in asked:
            own[table.number] = {}
        for key, ids in wanted.items():
            source, like = _source(table, key)
            for own, part in zip(asked, partitioner.split_request(source, like, ids), strict=True):
                own[table.number] |= {} if part is None else {source: part}
    calls = [(own,) if any(own.values()) else None for own in asked]
    answers = group.start(what, "pull", calls)

    def arrive() -> list[dict[Any, np.ndarray]]:
        by_server = [answer for answer in answers() if answer is not None]

        def joined(index: int, source: LookupTarget, like: Any, ids: Any) -> np.ndarray:
            blocks = [own[index][source] for own in by_server if source in own[index]]
            return partitioner.join_answers(source, like, ids, blocks)

        return [
            {key: joined(index, *_source(table, key), ids) for key, ids in wanted.items()}
            for index, (table, wanted) in enumerate(requests.items())
        ]

    return arrive


def _source(table: Any, key: Any) -> tuple[LookupTarget, Any]:
    """What a key of `Wanted` stands for, and the type of its parameter."""
    source = key if isinstance(key, LookupTarget) else LookupTarget(key, is_flat=False)
    return source, table.leaf_types[source.name]


def _begin(tables: Collection[Any], step: int | None, call: str) -> tuple[AsyncGroup, str]:
    """Waits until this worker is not too far ahead. Returns the group and the call's name."""
    first = next(iter(tables))
    what = f"step {step or first.staleness.num_pushes + 1} ({call})"
    for table in tables:
        table.staleness.wait_for_slowest(what)
    return first.group, what


def _kind(name: str, message: Message) -> Hashable:
    arrays = message.dense, message.words, message.rows and message.rows.values
    return (
        name,
        message.rows and message.rows.is_stacked,
        *(x is None or x.dtype.name for x in arrays),
    )
