"""Tables in the host's memory or in files, of which only a batch's rows go to the device.

An `OffloadedTable` traces the optimizer once for the whole tree. `_programs` prunes that program
twice: to the dense arrays for the device, and to the rest for the host's CPU. XLA cannot change a
mapped file in place, so `_files` turns a program's reads and writes of rows into callbacks, and
changes the files once the program has ended.

A step is a `Job`, which `_routes` sends the first of these ways that can serve it:

- `_cached_steps`: With a cache, it runs on the slots. Tables in files that have none are stepped in
  a small one on the host, where kernels can reach their rows.
- `_pulled_steps`: The host lists the ids and reads the rows, without Python seeing either.
- As for any `ExternalTable`, which can also fetch rows while the loss runs.
"""

from ._folder import Folder
from ._jobs import Job
from ._placement import Host
from ._programs import host_mesh
from ._table import OffloadedTable
