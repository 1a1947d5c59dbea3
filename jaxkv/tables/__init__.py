"""Parameters with their optimizer state, and the places where they can be kept."""

from . import _placement as placement
from ._external import ExternalTable
from ._layout import RowLayout
from ._mesh import MeshTable
from ._policy import Policy, Updater
from ._pulled_rows import WHOLE, Wanted
from ._shards import is_shards, table_types
from ._table import DeviceTable, Listen, LocalTable, Table
