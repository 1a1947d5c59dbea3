"""The table whose arrays are whole: a store's key, or one server's shard."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

import jax

from jaxkv.common import map_with_name, types_of
from jaxkv.optim.catch_up import current
from jaxkv.optim.state import reset_rows
from jaxkv.reducers import as_gradient

from ._policy import Policy
from ._table import DeviceTable


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LocalTable(DeviceTable):
    """Plain arrays, wherever they lie. Other tables do their arithmetic through one of these."""

    params: Any
    opt_state: Any
    policy: Policy = dataclasses.field(metadata={"static": True})

    @property
    def types(self) -> Any:
        return types_of(self.params)

    def views(self) -> Any:
        return current(self.params, self.opt_state)

    def push(self, grads: Mapping[str, Any], finite: Any = True, row_ids: Any = None) -> Self:
        """`row_ids` is as for `Policy.apply`."""
        tree = map_with_name(lambda name, _: as_gradient(grads.get(name)), self.params)
        return self.with_arrays(*self.policy.apply(*self.arrays(), tree, finite, row_ids))

    def reset(self, name: str, ids: Any, rows: Any) -> Self:
        return self.with_arrays(*reset_rows(self.policy.optimizer, *self.arrays(), name, ids, rows))

    def arrays(self) -> tuple[Any, Any]:
        return self.params, self.opt_state

    def with_arrays(self, params: Any, opt_state: Any) -> Self:
        return type(self)(params, opt_state, self.policy)
