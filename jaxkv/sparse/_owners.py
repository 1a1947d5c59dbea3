"""Totals over a table's rows, when each device steps only the rows that it owns."""

import jax
import jax.numpy as jnp

OWNERS = "jaxkv"  # The axis of a trainer's mesh.
TOTALS = "jaxkv_totals"  # The scope of sums over rows that go on to `over_owners`.


def is_owners_own(value: jax.Array) -> bool:
    """Whether a value comes from this device's part of a sharded table."""
    if OWNERS not in jax.sharding.get_abstract_mesh().manual_axes:
        return False
    return OWNERS in jax.typeof(value).manual_axis_type.varying


def over_owners(total: jax.Array) -> jax.Array:
    """Turns a sum over the rows at hand into that over all devices' rows. Flags are and-ed.

    It must not be called in a loop over rows, whose length differs between the devices.
    """
    if not is_owners_own(total):
        return total
    if total.dtype == jnp.bool_:
        return jax.lax.psum((~total).astype(jnp.int32), OWNERS) == 0
    return jax.lax.psum(total, OWNERS)
