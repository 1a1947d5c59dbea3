"""Tables in the host's memory or in files, of which only a batch's rows go to the device."""

from ._folder import Folder
from ._placement import Host, host_mesh
from ._table import OffloadedTable, Shared
