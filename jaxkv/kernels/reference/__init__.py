"""Each operation in plain JAX, for any platform. The kernels must agree with these."""

from . import _directory as directory
from ._cpu_loops import vectorized_gather
from ._merge import merged_ids, summed
from ._rows import as_table, look_up, per_row, put_rows
from ._scatter import PRIMITIVE_NAME as SCATTER_ADD
from ._scatter import scatter_add, segments_of
from ._slots import (
    COUNT,
    FIELDS,
    FORGET,
    HIGH,
    LOW,
    MOST,
    MOST_ROWS,
    PADDING_KEY,
    SEEN,
    Plan,
    Slots,
)
from ._texts import GOLDEN_RATIO, Texts, digest_texts, mix64
