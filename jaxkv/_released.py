"""The paths under which earlier releases had modules that have since moved.

A pickle names the module that defined each class or function in it, and the first manual had rules
import from four private modules.
"""

import importlib
import sys
import types
from typing import Any

# For each old package and new one, the modules that moved. One that was renamed is `old=new`.
_MOVED = {
    ("keys", "kernels.reference"): "_slots",
    ("optim", "optim"): "_settings=settings",
    ("optim", "optim.step"): "_apply _pending _rounds _rule",
    ("optim", "optim.catch_up"): "_catch_up=_backlog _current _history _lagging _span",
    ("optim", "optim.core"): "_core=_build _factory",
    ("optim", "optim.rules"): "_adagrad _adam _adam_relatives _leader _rmsprop _sgd _sign",
    ("optim", "optim.wrappers"): "_accumulate _finite _lazy _loss_scale _norms _partition",
    ("sparse", "autodiff"): "_explain _grad _verdicts=_decisions",
    ("sparse", "kernels"): "_merge=_merging _rows",
    ("sparse", "keys"): "_hashing",
    ("store", "reducers"): "_compression _reduce=_sums",
    ("store", "store"): "_update=_backend",
    ("store", "tables"): "_layout",
    ("train", "checkpoint"): "_checkpoint=_save_restore",
    ("train.vocabularies", "keys"): "_columns",
    ("tables", "tables.mesh"): "_shards",
    ("train", "tables.mesh"): "_shards",
}
# The modules of `optim` that only an earlier release's own code refers to.
_GONE = "_absent_rows _chains _conditional _exactness _final _modes _noise _shared_step _trees"
# Names that have left a module, or have changed.
_NAMES = {
    "sparse._row_sparse._FinalShape": "sparse._row_sparse._NotedShape",
    "sparse._rows.sum_dtype": "common.sum_dtype",
    "sparse._rows.widen": "common.widen",
    "sparse._verdicts.Verdict": "autodiff._decisions.Decision",
    "store._base.WorkerError": "common.WorkerError",
    "store._kvstore._Settings": "store._backend.Settings",
}


class _Gone:
    """Stands for a private name in the code that cloudpickle stores for an `optax.chain`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise RuntimeError(
            "This optimizer was cloudpickled with the code of an earlier jaxkv, which cannot run "
            "here. The arrays are whole. Make the optimizer again, and step the state with that; "
            "move a store's contents to a new one with `jaxkv.save` and `jaxkv.restore`."
        )


def _add_module(package: str, name: str, successor: Any) -> None:
    def find(attribute: str) -> Any:
        if attribute.startswith("__"):
            raise AttributeError(attribute)
        return getattr(successor, attribute, _Gone)

    module = sys.modules[f"{package}.{name}"] = types.ModuleType(f"{package}.{name}")
    vars(module)["__getattr__"] = find
    setattr(sys.modules[package], name, module)


def keep_old_paths() -> None:
    """Makes all of these importable as they were."""
    for (before, now), modules in _MOVED.items():
        for old, _, new in (entry.partition("=") for entry in modules.split()):
            successor = importlib.import_module(f"jaxkv.{now}.{new or old}")
            _add_module(f"jaxkv.{before}", old, successor)
    for old in _GONE.split():
        _add_module("jaxkv.optim", old, None)
    for paths in _NAMES.items():
        (home, old), (source, new) = (f"jaxkv.{path}".rsplit(".", 1) for path in paths)
        setattr(sys.modules[home], old, getattr(sys.modules[source], new))
