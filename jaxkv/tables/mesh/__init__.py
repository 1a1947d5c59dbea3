"""The table of a trainer on one device, many devices or synchronous hosts."""

from . import _placement as placement
from ._plan import Layouts, whole
from ._shards import is_shards, table_types
from ._table import MeshTable
