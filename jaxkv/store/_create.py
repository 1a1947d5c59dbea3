"""Making a store from its name."""

import optax

from jaxkv.core import POSITIVE, KVStoreError, check_count, check_number
from jaxkv.distributed import join
from jaxkv.store.servers import AsyncGroup

from ._backend import StoreSettings
from ._kvstore import KVStore, assembled

_NAMES = ("local", "device", "dist_sync", "dist_async")


def create(
    name: str = "local",
    *,
    optimizer: optax.GradientTransformation | None = None,
    donate: bool = False,
    timeout: float | None = None,
    num_servers: int | None = None,
    max_staleness: int | None = None,
) -> KVStore:
    """Makes an empty store. A store ignores the options that it has no use for.

    Args:
        name: `"local"` copies pushed values to the device that holds their key and sums them
            there. `"device"` sums them with a collective across the devices that hold them.
            `"dist_sync"` also sums over all workers of the job. `"dist_async"` keeps the values on
            servers, which apply each worker's push when it arrives; it needs the extra `ray`.
        optimizer: As for `KVStore.set_optimizer`.
        donate: Whether an eager push may reuse the old store's memory, so that a sparse push costs
            only its rows. The old store cannot be used afterwards. Arrays given to the store or
            pulled from it always stay valid.
        timeout: The longest wait for another worker or a server, in seconds. Then `WorkerError`
            is raised. It is 300 by default, but a `"dist_sync"` store without one of its own takes
            the last that another was given.
        num_servers: How many servers `"dist_async"` splits each key's rows over; by default one.
        max_staleness: How many pushes a `"dist_async"` worker may be ahead of the slowest one when
            it reads or pushes. By default there is no bound.

    Examples:
        >>> import jax.numpy as jnp
        >>> kv = create("device").init("w", jnp.zeros(2))
        >>> kv.push("w", [jnp.ones(2)] * 4).pull("w").tolist()
        [4.0, 4.0]
    """
    if name not in _NAMES:
        raise KVStoreError(f"Unknown store type {name!r}. Choose from {list(_NAMES)}.")
    try:
        if timeout is not None:
            check_number("timeout", timeout, POSITIVE)
        if num_servers is not None:
            check_count("num_servers", num_servers, least=1)
        if max_staleness is not None:
            check_count("max_staleness", max_staleness, least=0)
    except (TypeError, ValueError) as error:
        raise KVStoreError(str(error)) from None
    settings = StoreSettings(name, bool(donate), timeout=timeout if name == "dist_sync" else None)
    if name == "dist_sync":
        join(timeout)
    elif name == "dist_async":
        servers = AsyncGroup(num_servers or 1, timeout, max_staleness)
        settings = StoreSettings(name, donate=False, servers=servers)
    store = assembled(settings, {})
    return store if optimizer is None else store.set_optimizer(optimizer)
