"""Refusing a step for a reason that is known only when its program runs."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec

from jaxkv.core.tracing import is_traced
from jaxkv.sparse import mesh_of


def required(holds: jax.Array, error: str) -> jax.Array:
    """Returns `holds`, or raises the error. The step must use the result, or XLA drops the check.

    A compiled program fails as a whole, so none of its results can be used or saved. It calls
    Python only to fail.
    """

    def refuse(holds: Any) -> Any:
        if not np.all(holds):  # Under `vmap`, both branches of the `cond` run.
            raise ValueError(error)
        return holds

    def check(holds: jax.Array) -> jax.Array:
        def fail() -> jax.Array:
            like = jax.ShapeDtypeStruct((), jnp.bool_)
            return holds & jax.pure_callback(refuse, like, holds, vmap_method="broadcast_all")

        return lax.cond(holds, lambda: holds, fail)

    if not is_traced(holds):
        return refuse(holds)
    if (mesh := mesh_of(holds)).empty or mesh.manual_axes:
        return check(holds)
    # If one device failed alone, the others would wait for it in the next collective.
    whole = PartitionSpec()
    return jax.shard_map(check, mesh=mesh, in_specs=whole, out_specs=whole)(holds)
