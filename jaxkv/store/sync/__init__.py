"""Workers that move in lockstep, on `jax.distributed`."""
