"""Coming from elsewhere: MXNet's and MindSpore's optimizers, and earlier releases' pickles."""

from jaxkv.compat import mindspore, mxnet

from ._pickles import load_pickle

__all__ = ["load_pickle", "mindspore", "mxnet"]
