"""What a trainer lends to the tables that it steps."""

import dataclasses
import threading
from collections.abc import Callable
from typing import Any

from jax.sharding import Mesh

from jaxkv.core.tracing import ProgramCache

from ._policy import Policy

Run = Callable[..., Any]
"""Calls a jitted function that may hold collectives, on the arguments after it."""


@dataclasses.dataclass(frozen=True, eq=False)
class Runtime:
    """What all tables of one trainer share. None of it is saved with them.

    Attributes:
        policy: The trainer's optimizer.
        mesh: The devices that its steps run on.
        cache: The number or the share of an offloaded table's rows to keep there, or None.
        programs: The programs that tables compile for their own work.
        per_thread: What a table keeps between steps. Each thread may train another state.
    """

    policy: Policy
    mesh: Mesh
    cache: float | None = None
    programs: ProgramCache = dataclasses.field(default_factory=ProgramCache)
    per_thread: threading.local = dataclasses.field(default_factory=threading.local)
