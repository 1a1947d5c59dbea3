"""The names, defaults and arithmetic of MXNet and MindSpore, on jaxkv's own update rules."""

from ._arguments import (
    FLAG,
    Check,
    checked,
    count,
    find,
    is_concrete,
    keywords_of,
    number,
    one_of,
    optional,
)

# isort: split
from jaxkv.compat import mindspore, mxnet  # These use the names above.

__all__ = ["mindspore", "mxnet"]
