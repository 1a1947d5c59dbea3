"""The paths under which earlier releases had modules that have since moved.

A pickle names the module that defined each class or function in it, and the first manual had rules
import from four private modules.
"""

import importlib
import sys

# For each old package and new one, the modules that moved. One that was renamed is `old=new`.
_MOVED = {
    ("optim", "optim"): "_settings=settings",
    ("optim", "optim.step"): "_apply _pending _rounds _rule",
    ("optim", "optim.catch_up"): "_catch_up=_backlog _current _history _lagging _span",
    ("optim", "optim.core"): "_core=_build _factory",
    ("optim", "optim.rules"): "_adagrad _adam _adam_relatives _leader _rmsprop _sgd _sign",
    ("optim", "optim.wrappers"): "_accumulate _finite _lazy _loss_scale _norms _partition",
    ("sparse", "autodiff"): "_explain _grad _verdicts=_decisions",
    ("store", "reducers"): "_compression _reduce=_sums",
    ("store", "store"): "_update=_backend",
    ("store", "tables"): "_layout",
    ("train", "checkpoint"): "_checkpoint=_save_restore",
    ("train", "tables"): "_shards",
}
# Names that have left a module, or have changed.
_NAMES = {
    "sparse._verdicts.Verdict": "autodiff._decisions.Decision",
    "store._base.WorkerError": "common.WorkerError",
    "store._kvstore._Settings": "store._backend.Settings",
}


def keep_old_paths() -> None:
    """Makes all of these importable as they were."""
    for (before, now), modules in _MOVED.items():
        for old, _, new in (entry.partition("=") for entry in modules.split()):
            module = importlib.import_module(f"jaxkv.{now}.{new or old}")
            sys.modules[f"jaxkv.{before}.{old}"] = module
            setattr(sys.modules[f"jaxkv.{before}"], old, module)
    for paths in _NAMES.items():
        (home, old), (source, new) = (f"jaxkv.{path}".rsplit(".", 1) for path in paths)
        setattr(sys.modules[home], old, getattr(sys.modules[source], new))
