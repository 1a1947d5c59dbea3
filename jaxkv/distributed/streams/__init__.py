"""Reading and filling an array piece by piece, wherever it is kept.

An `ArrayStream` gives the values of some boxes of its array, and makes a new array in its own place
from another stream. Saving, restoring, exporting and placing are all such copies from one stream to
another, so none of them holds more than a few pieces on the host. `Portable`, `SavedLeaf` and
`HostLeaf` are how a value tells a checkpoint which arrays stand for it.
"""

from . import _boxes as boxes
from ._boxes import Box
from ._devices import Buffer, DeviceStream, Holding, stream_of, to_host
from ._reshaped import Reshaped
from ._saving import HostLeaf, JsonLeaf, Portable, SavedLeaf
from ._stream import ArrayStream, HostStream, RowStream
