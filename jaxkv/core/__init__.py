"""What every layer needs: errors, warnings, checks of arguments, dtypes and pytrees."""

from ._bits import as_bytes, json_checksum, mix32
from ._checks import (
    NON_NEGATIVE,
    POSITIVE,
    Range,
    check_choice,
    check_count,
    check_number,
    is_off,
    is_url,
)
from ._dealing import Deal
from ._dtypes import as_typed_array, is_float, is_key, is_narrow, plain_data, sum_dtype, widen
from ._errors import LARGE_TABLE, KVStoreError, WorkerError, is_table_like, warn
from ._extras import FLAX, KERAS, RAY, TENSORSTORE
from ._forks import unless_forked
from ._interrupts import Handler, HeldInterrupt
from ._private import checkify_rules, job_runtime, plain_signals
from ._signals import keeping_sigterm
from ._trees import (
    by_name,
    flatten,
    flatten_with_path,
    holds,
    is_function,
    is_trainable,
    labels_of,
    map_nodes,
    map_with_name,
    picked,
    shapes_by_name,
    types_of,
)
from ._types import AnyArray, PathLike, PyTree, Shape, Shaped
