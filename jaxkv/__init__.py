"""Sparse gradients and optimizers for large embedding tables in JAX."""

# ruff: noqa: F403, F405  # `optim` lists its names, and `__all__` picks those offered here.
from jaxkv import compat, extend
from jaxkv import nnx as nnx  # Not in `__all__`, where `import *` would hide Flax's `nnx`.
from jaxkv.autodiff import explain, grad, value_and_grad
from jaxkv.cost import audit, jit
from jaxkv.io.exports import ExportedModel, export, load
from jaxkv.kernels import explain_kernels
from jaxkv.keys import Keys, Vocabulary, hash_ids, to_keys
from jaxkv.optim import *
from jaxkv.sparse import RowSparse, embedding_bag, lookup
from jaxkv.store import KVStore, KVStoreBase, KVStoreError, WorkerError, allreduce, create
from jaxkv.tables import averaged
from jaxkv.train import Callback, EarlyStopping, Trainer, TrainState, restore, save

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
    "to_keys",
    "value_and_grad",
]
