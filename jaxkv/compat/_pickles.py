"""Reading the pickles of releases 6a60baa and 81e6be5.

A pickle names the class of each object and lists its private fields, and both have changed since.
So it is read in two passes. The first puts an `OldObject` in place of each of jaxkv's objects. The
second finds them inside the user's containers, and replaces each by what `_old_classes` makes of
its fields.
"""

import functools
import importlib
import inspect
import io
import os
import pickle
import types
from pathlib import Path
from typing import Any, BinaryIO, ClassVar, NoReturn, Self

import jax
import numpy as np

from jaxkv.core import PathLike

from ._old_classes import CONVERSIONS, OLD_FUNCTIONS, UNCHANGED

_NOT_COPIED = jax.Array | np.ndarray | type | types.FunctionType | types.ModuleType


def load_pickle(file: PathLike | BinaryIO) -> Any:
    """Reads what release 6a60baa or 81e6be5 pickled, and returns it as today's objects.

    Reading a pickle runs whatever code it names, so open only files that you trust. Use this once,
    and then keep the state with `jaxkv.save`.

    It converts a `TrainState`, a `KVStore`, optimizers and their states, a `Vocabulary`, a
    `RowSparse` and a `DynamicLossScale`, inside any containers of your own. An optimizer keeps the
    defaults of the release that pickled it.

    A pickle keeps no placement, so a `TrainState` comes back whole on the first device, or on the
    host if it was offloaded. For a trainer on other devices, or one that shards or packs, `save`
    the state and `restore` it with that trainer's `template`.

    Args:
        file: A path, or a file that is open for reading bytes.

    Raises:
        ValueError: If the file is no whole pickle, is from another release, or holds an object
            that is no state, such as a `Trainer`.
    """
    if isinstance(file, str | os.PathLike):
        if Path(file).is_dir():
            raise ValueError(f"{file} is a folder. Open a checkpoint with `jaxkv.restore`.")
        with open(file, "rb") as opened:
            return load_pickle(opened)
    if not hasattr(file, "readline") or isinstance(file, io.TextIOBase):
        raise TypeError(
            f'load_pickle takes a path or a file opened with "rb", but got {type(file).__name__}. '
            "Wrap bytes in `io.BytesIO`."
        )
    return _converted(_OldUnpickler(file).load())


def _converted(value: Any) -> Any:
    """A copy of a value with today's objects in place of the old ones. It shares the arrays.

    Pickling is the one way through the user's containers that they are known to allow: they need
    not be pytrees, and `copy.deepcopy` turns a variable of Flax NNX into its array.
    """
    buffer, aside = io.BytesIO(), []

    class SettingAside(pickle.Pickler):
        def persistent_id(self, node: object) -> int | None:
            if not isinstance(node, OldObject | _NOT_COPIED):
                return None
            aside.append(node.present if isinstance(node, OldObject) else node)
            return len(aside) - 1

    class PuttingBack(pickle.Unpickler):
        def persistent_load(self, place: int) -> Any:
            return aside[place]

    SettingAside(buffer).dump(value)
    buffer.seek(0)
    return PuttingBack(buffer).load()


class _OldClass(type):
    def __getattr__(cls, name: str) -> type:
        """A pickle may make an object by calling a class method."""
        if name.startswith("__"):
            raise AttributeError(name)
        return _OldClass(f"{cls.__name__}.{name}", (cls,), {})

    def __instancecheck__(cls, instance: object) -> bool:
        """Stored code must not take one of today's objects for something else."""
        if cls is not OldObject:
            raise RuntimeError(_OLD_CODE)
        return super().__instancecheck__(instance)


class OldObject(metaclass=_OldClass):
    """What a pickle holds of one object. Each old class or function has a subclass of its name.

    Attributes:
        arguments: What the class was called with, such as the items of a named tuple.
        fields: The attributes that were then set.
    """

    unpickler: ClassVar["_OldUnpickler"]
    arguments: tuple[Any, ...]
    fields: dict[str, Any]

    def __new__(cls, *arguments: Any, **fields: Any) -> Self:
        # cloudpickle stores the code of a closure, which goes on to call the old private names.
        if cls.unpickler.has_ended:
            raise RuntimeError(_OLD_CODE)
        self = super().__new__(cls)
        self.arguments, self.fields = arguments, fields
        return self

    def __setstate__(self, state: Any) -> None:
        # A class with slots gives a pair: its `__dict__` or None, and then the slots.
        for part in state if isinstance(state, tuple) else [state]:
            self.fields |= part or {}

    @functools.cached_property
    def present(self) -> Any:
        """Today's object."""
        name = type(self).__name__
        if (convert := CONVERSIONS.get(name)) is None:
            raise ValueError(
                f"This pickle holds jaxkv's {name}, which load_pickle does not convert. {_REMEDY}"
            )
        try:
            inspect.signature(convert).bind(*self.arguments, **self.fields)
        except TypeError:
            raise ValueError(
                f"The {name} in this pickle is not as 6a60baa or 81e6be5 wrote one. {_REMEDY}"
            ) from None
        arguments, fields = _converted((self.arguments, self.fields))
        return convert(*arguments, **fields)


class _OldModule:
    """Stands for a module of jaxkv in the code that cloudpickle stored."""

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(name) if name.startswith("__") else RuntimeError(_OLD_CODE)


class _OldUnpickler(pickle.Unpickler):
    has_ended = False

    def find_class(self, module: str, name: str) -> Any:
        if _is_old(module):
            found = OLD_FUNCTIONS.get((module, name)) or UNCHANGED.get(name)
            found = found or _public_function(name)
            return found or _OldClass(name, (OldObject,), {"unpickler": self})
        found = super().find_class(module, name)
        if name == "subimport" and "cloudpickle" in module:  # How it stores a closure's modules.
            return lambda path: _OldModule() if _is_old(path) else found(path)
        return found

    def load(self) -> Any:
        try:
            return super().load()
        except (pickle.UnpicklingError, EOFError) as error:
            raise ValueError(
                f"This file is not a pickle, or is cut short: {error}. Open an export with "
                "`jaxkv.load`, and MXNet's parameters with `jaxkv.compat.mxnet.load_params`."
            ) from error
        finally:
            self.has_ended = True


def _is_old(module: str) -> bool:
    """Whether a module is one of jaxkv's that may have moved or changed."""
    return module.startswith("jaxkv.") and module.split(".")[1] not in ("compat", "extend", "nnx")


def _public_function(name: str) -> Any:
    """An optimizer is pickled as the call that made it, so it needs only today's function."""
    public = importlib.import_module("jaxkv")
    found = getattr(public, name) if name in public.__all__ else None
    return found if inspect.isfunction(found) else None


_REMEDY = "Open it with the release that wrote it, and keep the state with `jaxkv.save`."
_OLD_CODE = (
    "This optimizer or updater was cloudpickled with the code of an earlier jaxkv, which cannot "
    "run here. The arrays are whole. Make the optimizer again, and step the state with that; move "
    "a store's contents to a new one with `jaxkv.save` and `jaxkv.restore`."
)
