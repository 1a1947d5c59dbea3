"""The file of an export or a delta: its tensors, its checksums, and where it is kept."""

from ._layout import Layout
from ._places import Place, discard, opened, place_of, places_of, relative, resolved, written
from ._quantize import KINDS, Decoder, encoded, is_smaller
from ._safetensors import MappedFile, dtype_name, is_reserved, write_file
from ._structure import ROOTS, filler, is_array, structure_of
