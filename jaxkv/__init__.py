"""Sparse gradients and optimizers for large embedding tables in JAX."""

import importlib
from types import ModuleType

from jaxkv import compat, extend
from jaxkv import nnx as nnx  # Not in `__all__`, where `import *` would hide Flax's `nnx`.
from jaxkv.autodiff import explain, grad, value_and_grad
from jaxkv.batches import Keys
from jaxkv.core import KVStoreError, WorkerError
from jaxkv.cost import audit, jit
from jaxkv.distributed.reducers import allreduce
from jaxkv.io.checkpoint import restore, save
from jaxkv.io.exports import export
from jaxkv.io.serving import ExportedModel, load
from jaxkv.kernels import explain_kernels
from jaxkv.keys import Vocabulary, hash_ids, to_keys
from jaxkv.optim.catch_up import current, settle
from jaxkv.optim.rules import (
    adabelief,
    adadelta,
    adagrad,
    adam,
    adamax,
    adamw,
    dcasgd,
    ftml,
    ftrl,
    lamb,
    lars,
    lazy_adam,
    lion,
    nadam,
    proximal_adagrad,
    rmsprop,
    rowwise_adagrad,
    rowwise_adam,
    sgd,
    sgld,
    signum,
)
from jaxkv.optim.step import apply_updates
from jaxkv.optim.wrappers import (
    DynamicLossScale,
    accumulate,
    all_finite,
    apply_if_finite,
    clip_by_global_norm,
    ema,
    global_norm,
    lazy,
    partition,
    stacked,
)
from jaxkv.sparse import RowSparse, embedding_bag, lookup
from jaxkv.store import KVStore, KVStoreBase, create
from jaxkv.tables import averaged
from jaxkv.train import Callback, EarlyStopping, Trainer, TrainState

__all__ = [
    "Callback",
    "DynamicLossScale",
    "EarlyStopping",
    "ExportedModel",
    "KVStore",
    "KVStoreBase",
    "KVStoreError",
    "Keys",
    "RowSparse",
    "TrainState",
    "Trainer",
    "Vocabulary",
    "WorkerError",
    "accumulate",
    "adabelief",
    "adadelta",
    "adagrad",
    "adam",
    "adamax",
    "adamw",
    "all_finite",
    "allreduce",
    "apply_if_finite",
    "apply_updates",
    "audit",
    "averaged",
    "clip_by_global_norm",
    "compat",
    "create",
    "current",
    "dcasgd",
    "ema",
    "embedding_bag",
    "explain",
    "explain_kernels",
    "export",
    "extend",
    "ftml",
    "ftrl",
    "global_norm",
    "grad",
    "hash_ids",
    "jit",
    "lamb",
    "lars",
    "lazy",
    "lazy_adam",
    "lion",
    "load",
    "lookup",
    "nadam",
    "partition",
    "proximal_adagrad",
    "restore",
    "rmsprop",
    "rowwise_adagrad",
    "rowwise_adam",
    "save",
    "settle",
    "sgd",
    "sgld",
    "signum",
    "stacked",
    "to_keys",
    "value_and_grad",
]


def __getattr__(name: str) -> ModuleType:
    if name != "keras":  # Importing Keras takes long, and fixes its backend.
        raise AttributeError(f"module 'jaxkv' has no attribute {name!r}")
    return importlib.import_module("jaxkv.keras")
