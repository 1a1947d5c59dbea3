"""The paths under which earlier releases had things that have since moved.

A pickle names the module that defined each class or function in it, and the first manual had rules
import from four private modules.
"""

import importlib
import sys
import types

# For each old module, where its names are now. A name that changed is written `old=new`.
_MOVED = {
    "optim._accumulate": {"optim.wrappers": "accumulate", "optim.step": "AccumulateState Pending"},
    "optim._adagrad": {"optim": "adagrad proximal_adagrad rowwise_adagrad"},
    "optim._adam": {"optim": "adam adamw nadam rowwise_adam"},
    "optim._adam_relatives": {"optim": "adabelief adamax lamb"},
    "optim._apply": {"optim": "apply_updates"},
    "optim._catch_up": {"optim.catch_up._backlog": "Backlog CatchUpState lags"},
    "optim._core": {"optim.core._build": "OptimizerState build"},
    "optim._current": {"optim": "current settle"},
    "optim._factory": {"optim.core._factory": "Transformation optimizer"},
    "optim._finite": {"optim": "all_finite apply_if_finite"},
    "optim._history": {"optim.catch_up._history": "History"},
    "optim._lagging": {"optim.catch_up._lagging": "Lag"},
    "optim._lazy": {"optim": "lazy"},
    "optim._leader": {"optim": "ftml ftrl"},
    "optim._loss_scale": {"optim": "DynamicLossScale"},
    "optim._norms": {"optim": "clip_by_global_norm global_norm"},
    "optim._partition": {"optim": "partition"},
    "optim._pending": {"optim.step": "Pending"},
    "optim._rmsprop": {"optim": "adadelta rmsprop"},
    "optim._rounds": {"optim.step._rounds": "PendingRows _Form"},
    "optim._rule": {"optim.step._rule": "Rule Step filled"},
    "optim._settings": {"optim.step._settings": "Options"},
    "optim._sgd": {"optim": "dcasgd lars sgd sgld"},
    "optim._sign": {"optim": "lion signum"},
    "optim._span": {"optim.catch_up._span": "Span"},
    "sparse._explain": {"autodiff._explain": "Explanation explain"},
    "sparse._grad": {"autodiff": "grad value_and_grad"},
    "sparse._verdicts": {"autodiff._decisions": "Verdict=Decision"},
    "store._base": {"common": "KVStoreError WorkerError"},
    "store._compression": {"reducers": "Compression"},
    "store._kvstore": {"store._backend": "_Settings=Settings"},
    "store._layout": {"tables": "RowLayout"},
    "store._reduce": {"reducers": "allreduce"},
    "store._update": {"tables": "Policy", "store._backend": "Record"},
    "train._checkpoint": {"checkpoint": "restore save"},
    "train._shards": {"tables._shards": "Shards"},
}


def keep_old_paths() -> None:
    """Makes each old module importable, with the names that it had."""
    for old, places in _MOVED.items():
        module = sys.modules.setdefault(f"jaxkv.{old}", types.ModuleType(f"jaxkv.{old}"))
        package, _, name = module.__name__.rpartition(".")
        setattr(sys.modules[package], name, module)
        for place, entries in places.items():
            source = importlib.import_module(f"jaxkv.{place}")
            for entry in entries.split():
                before, _, now = entry.partition("=")
                setattr(module, before, getattr(source, now or before))
