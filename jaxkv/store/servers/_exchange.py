"""Pushes and pulls of several trees at once, in one message to each server."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxkv.store.servers._blocks import Parcel
from jaxkv.store.servers._holding import WHOLE
from jaxkv.store.servers._remote_tree import RemoteTree


def push(parcels: Mapping[RemoteTree, Sequence[Parcel]], step: int | None = None) -> None:
    """Sends a parcel on the host for each array. Only the first push of a kind is waited for.

    Every server gets every push, even one with none of its rows, so that all count the same steps.
    """
    first = next(iter(parcels))
    link, what = first.link, f"step {step or first.num_pushes + 1} (a push)"
    signatures = {tree: tuple(map(_signature, own)) for tree, own in parcels.items()}
    for tree, own in parcels.items():
        if signatures[tree] not in tree.signatures:
            tree.check_kinds([_is_sparse(parcel) for parcel in own])
        tree.wait_for_slowest(what)
    clocks = {tree: tree.next_clock(what) for tree in parcels}
    pushes: list[dict[int, Any]] = [{} for _ in range(link.dealer.num_servers)]
    for tree, own in parcels.items():
        dealt = list(map(link.dealer.deal, own, tree.leaf_types))
        for server, pushed in enumerate(pushes):
            pushed[tree.number] = [parts[server] for parts in dealt], clocks[tree]
    answers = link.start(what, "push", [(link.team.rank, own) for own in pushes], once=True)
    if all(signature in tree.signatures for tree, signature in signatures.items()):
        link.team.client.leave_running(answers)
    else:
        for tree, is_lazy in zip(parcels, answers()[0], strict=True):
            tree.is_lazy = is_lazy
            tree.signatures.add(signatures[tree])
    for tree in parcels:
        tree.count_push(clocks[tree])


def start_pull(
    requests: Mapping[RemoteTree, Sequence[Any]], step: int | None = None
) -> Callable[[], list[list[Any]]]:
    """Asks for nothing (None), all (`WHOLE`) or the rows of some ids of each array.

    Returns:
        A function that waits for the arrays of each tree. They hold this worker's pushes so far.
    """
    first = next(iter(requests))
    link, what = first.link, f"step {step or first.num_pushes + 1} (a pull)"
    count = link.dealer.num_servers
    asked: list[dict[int, Any]] = [{} for _ in range(count)]
    for tree, wanted in requests.items():
        tree.wait_for_slowest(what)
        is_split = map(link.dealer.splits, tree.leaf_types)
        dealt = [_deal(one, count, split) for one, split in zip(wanted, is_split, strict=True)]
        for server, own in enumerate(asked):
            own[tree.number] = [shares[server] for shares in dealt]
    is_needed = [any(x is not None for tree in own.values() for x in tree) for own in asked]
    calls = [(own,) if needed else None for own, needed in zip(asked, is_needed, strict=True)]
    answers = link.start(what, "pull", calls)

    def arrays() -> list[list[Any]]:
        by_server = [answer for answer in answers() if answer is not None]
        return [
            [
                _assembled(tree, one, [answer[position][index] for answer in by_server])
                for index, one in enumerate(wanted)
            ]
            for position, (tree, wanted) in enumerate(requests.items())
        ]

    return arrays


def on_host(parcels: Any) -> Any:
    """Parcels that a compiled program made, as NumPy arrays."""
    return jax.tree.map(np.asarray, parcels)


def _is_sparse(parcel: Parcel) -> bool:
    return parcel.rows is not None and parcel.dense is None and parcel.encoded is None


def _signature(parcel: Parcel) -> tuple[Any, ...]:
    rows = None if parcel.rows is None else parcel.rows.values.dtype.name
    return None if parcel.dense is None else parcel.dense.dtype.name, parcel.encoded is None, rows


def _deal(wanted: Any, num_servers: int, is_split: bool) -> list[Any]:
    if not is_split:
        return [wanted] + [None] * (num_servers - 1)
    if wanted is None or wanted is WHOLE:
        return [wanted] * num_servers
    local, owners = np.divmod(wanted, num_servers)
    return [local[owners == server] for server in range(num_servers)]


def _assembled(tree: RemoteTree, wanted: Any, answers: list[Any]) -> Any:
    blocks = [block for block in answers if block is not None]
    if wanted is None:
        return None
    if wanted is WHOLE or len(blocks) == 1:
        return tree.link.dealer.joined(blocks)
    rows, owners = (
        np.empty((len(wanted), *blocks[0].shape[1:]), blocks[0].dtype),
        wanted % len(blocks),
    )
    for server, block in enumerate(blocks):
        rows[owners == server] = block
    return rows
