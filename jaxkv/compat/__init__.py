"""The names, defaults and arithmetic of MXNet and MindSpore, on jaxkv's own update rules."""

from jaxkv.compat import mindspore, mxnet

__all__ = ["mindspore", "mxnet"]
