"""Tables in the host's memory or in files, of which only a batch's rows go to the device.

An `OffloadedTable` traces the optimizer once for the whole tree. `_programs` prunes that program
twice: to the dense arrays for the device, and to the rest for the host's CPU. XLA cannot change a
mapped file in place, so `_files` turns a program's reads and writes of rows into callbacks, and
changes the files once the program has ended.
"""

from ._folder import Folder
from ._placement import Host, host_mesh
from ._table import OffloadedTable
