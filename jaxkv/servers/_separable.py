"""Refusing an update that each server could not compute from its own rows."""

from collections.abc import Collection
from typing import Any

import jax

from jaxkv.common import KVStoreError
from jaxkv.optim.state import StateSpec
from jaxkv.tables import Policy

from ._partitioner import Partitioner


def checked_spec(policy: Policy, types: Any, partitioner: Partitioner) -> StateSpec:
    """The state spec of a policy, if that is known to go row by row for dense pushes."""
    layouts = partitioner.split_layouts(types)
    spec = policy.spec(types, layouts)
    if not (layouts and policy.takes_gradients):
        return spec
    sizes = [  # The first server has the most rows, and the last the fewest.
        {name: len(layout.ids_of(server)) for name, layout in layouts.items()}
        for server in (0, partitioner.num_servers - 1)
    ]
    try:
        _refuse(spec.probe.dense_dependence(sizes))
    except (AttributeError, jax.errors.JAXTypeError) as error:
        if policy.updater is None:
            raise
        raise KVStoreError(
            "Several servers each compile the updater for their own rows, so it must be a pure "
            "function that also takes a dense sum and does not go by row ids. Use num_servers=1, "
            "or an optimizer."
        ) from error
    if not spec.goes_by_row(sizes[0]):
        raise KVStoreError(
            "The optimizer's state does not go row by row, so it cannot be split over servers. "
            "Use num_servers=1."
        )
    return spec


def check_sparse_push(spec: StateSpec, sparse: Collection[str]) -> None:
    """The same for a push in which the leaves named in `sparse` have only rows."""
    _refuse(spec.sparse_mixing(sparse, may_mix_entries=False))


def _refuse(dependence: str | None) -> None:
    if dependence:
        raise KVStoreError(
            f"This update {dependence}, but each server sees only its own rows, under other ids. "
            "Use num_servers=1, or a rule that treats each row alike and by itself; norms and "
            "checks for NaN do not. Choose masks and labels by name."
        )
