"""Parameters with their optimizer state, and the places where they can be kept."""

from ._averages import averaged
from ._external import ExternalTable, Feeding
from ._layout import RowLayout
from ._lookup_target import LookupTarget
from ._policy import Policy, Updater
from ._pulled_rows import WHOLE, Wanted
from ._requests import RequestingView, Site, Split, Unforeseeable, request, requested
from ._runtime import Run, Runtime
from ._stacks import Transfer, flat_arrays, streamed_as_stacks
from ._stored import WritableView, call_on_stored
from ._table import BatchStream, Change, DeviceTable, Listen, LocalTable, Replan, Table
