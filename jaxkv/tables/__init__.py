"""Parameters with their optimizer state, and the places where they can be kept."""

from jaxkv.tables._external import ExternalTable
from jaxkv.tables._layout import RowLayout
from jaxkv.tables._local import LocalTable
from jaxkv.tables._mesh import MeshTable
from jaxkv.tables._placement import (
    Run,
    make_opt_state,
    make_params,
    place_params,
    plan_params,
    unshard,
)
from jaxkv.tables._policy import Policy, Updater
from jaxkv.tables._pulled_rows import WHOLE, Wanted
from jaxkv.tables._shards import is_shards, table_types
from jaxkv.tables._table import Reads, Table
