"""What every layer needs: errors, warnings, checks of arguments, dtypes and pytrees."""

from jaxkv.common._checks import (
    BOUND,
    FINITE,
    FRACTION,
    NON_NEGATIVE,
    NON_POSITIVE,
    POSITIVE,
    Range,
    check_choice,
    check_count,
    check_keywords,
    check_number,
    check_transformation,
)
from jaxkv.common._dtypes import (
    as_typed_array,
    is_float,
    is_key,
    is_narrow,
    plain_data,
    sum_dtype,
    widen,
)
from jaxkv.common._errors import KVStoreError, WorkerError
from jaxkv.common._extras import FLAX, ORBAX, RAY
from jaxkv.common._trees import (
    by_name,
    holds,
    is_function,
    is_trainable,
    map_nodes,
    map_with_name,
    shapes_by_name,
    types_of,
)
from jaxkv.common._warnings import LARGE_TABLE, warn
