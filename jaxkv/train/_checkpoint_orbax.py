"""A checkpoint's data: arrays of bytes, numbered in the index's order and stored by Orbax."""

from __future__ import annotations

import errno
import functools
import importlib
import itertools
import os
import re
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import jax
import numpy as np

from jaxkv.train._checkpoint_index import DamagedCheckpointError, Index, checksum

# Orbax's own chunks must divide an array evenly, so a prime number of rows would get a file each.
_PIECE_BYTES = 64 * 2**20


def local_path(path: str | os.PathLike[str]) -> Path:
    """Returns `path` as an absolute path, refusing one that Orbax would look for on a server."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"The first argument is the checkpoint's path, not {type(path).__name__}.")
    text = os.fspath(path)
    if not text:
        raise ValueError("The checkpoint's path is empty. Name a directory.")
    local = Path(text).expanduser().resolve()
    # pathlib turns "gs://b" into "gs:/b", and Orbax turns "/gs/b" into "gs://b".
    if re.match(r"[a-z][a-z0-9+]+:/", text) or os.fspath(_orbax_path(local)) != str(local):
        raise ValueError(
            f"Checkpoints are local files, and {text} names remote storage. Use a local "
            "directory, and copy it to or from there."
        )
    return local


def write(data: Path, contents: Sequence[np.ndarray]) -> None:
    """Stores arrays of bytes in the empty directory `data`."""
    if jax.process_index() != 0:  # There Orbax would write nothing and report success.
        raise RuntimeError("In a job of several processes, call jaxkv.save on process 0 only.")
    items = {
        _item_name(number, piece): content[start : start + _PIECE_BYTES]
        for number, content in enumerate(contents)
        for piece, start in enumerate(range(0, content.size, _PIECE_BYTES))
    }
    if not items:  # Orbax refuses an empty tree.
        return
    try:
        _handler().save(_orbax_path(data), args=load().args.PyTreeSave(items))
    except ValueError as error:
        if code := _error_code(error):
            raise OSError(code, os.strerror(code)) from error
        raise


def read(path: Path, index: Index) -> dict[str, np.ndarray]:
    """Returns the verified arrays of the checkpoint at `path`."""
    items = {}
    if any(0 not in entry.shape for entry in index.arrays.values()):
        try:
            items = _handler().restore(
                _orbax_path(path / index.data), args=load().args.PyTreeRestore()
            )
        except MemoryError:
            raise
        except Exception as error:  # Orbax raises many types for bad files, even plain Exception.
            if (code := _error_code(error)) and code != errno.ENOENT:
                raise OSError(code, f"Could not read {path}: {os.strerror(code)}") from error
            raise DamagedCheckpointError.at(path, f"Orbax cannot read {index.data}") from error
    arrays = {}
    for number, (name, entry) in enumerate(index.arrays.items()):
        pieces = [np.zeros(0, np.uint8)]
        for piece in itertools.count():
            if _item_name(number, piece) not in items:
                break
            pieces.append(items.pop(_item_name(number, piece)))
        content = np.concatenate(pieces)
        # Orbax reads a lost file as zeros, without a word.
        if checksum(content) != entry.crc32:
            raise DamagedCheckpointError.at(path, f"the array {name} fails its checksum")
        arrays[name] = entry.array(content)
    return arrays


def _item_name(number: int, piece: int) -> str:
    return f"{number}-{piece}"


def _error_code(error: BaseException | None) -> int | None:
    """Returns the errno behind an error. TensorStore only quotes it, in a ValueError."""
    if error is None:
        return None
    if isinstance(error, OSError):
        return error.errno
    if match := re.search(r"os_error_code='(\w+)'", str(error)):
        return int(match[1]) if match[1].isdigit() else getattr(errno, match[1], errno.EIO)
    return _error_code(error.__cause__)


def load() -> ModuleType:
    try:
        if "orbax.checkpoint" not in sys.modules:
            with warnings.catch_warnings():
                # Orbax's import uses names that JAX has deprecated, which no caller can mend.
                warnings.filterwarnings("ignore", category=DeprecationWarning, module=r"orbax\.")
                importlib.import_module("orbax.checkpoint")
        return importlib.import_module("orbax.checkpoint")
    except ImportError as error:
        raise ImportError(
            "jaxkv.save and jaxkv.restore need Orbax. Install the extra `checkpoint`: "
            "pip install 'jaxkv[checkpoint]'"
        ) from error


def _orbax_path(path: Path) -> Any:
    load()  # etils comes with Orbax.
    from etils import epath

    return epath.Path(path)


def _handler() -> Any:
    ocp = load()
    process = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=process, active_processes={process})
    registry = ocp.type_handlers.create_type_handler_registry(
        (np.ndarray, _one_at_a_time()),
        (jax.Array, ocp.type_handlers.ArrayHandler()),  # Unused, but Orbax warns of its absence.
    )
    return ocp.PyTreeCheckpointHandler(
        use_ocdbt=False,
        use_zarr3=True,
        use_compression=False,  # Weights hardly compress, so trying only costs time.
        multiprocessing_options=alone,
        type_handler_registry=registry,
    )


@functools.cache
def _one_at_a_time() -> Any:
    """Returns a handler of NumPy arrays that finishes each array before it starts the next.

    Orbax's own first copies every array, and when one fails it leaves the others running: they
    would write into a directory that was cleaned up, or call back into a closed event loop.
    """
    base: Any = load().type_handlers.NumpyHandler

    class OneAtATime(base):
        async def serialize(self, values: Any, infos: Any, args: Any) -> list[Any]:
            for value, info, arg in zip(values, infos, args, strict=True):
                for write in await super().serialize([value], [info], [arg]):
                    write.result()
            return []

        async def deserialize(self, infos: Any, args: Any) -> list[np.ndarray]:
            arrays = []
            for info, arg in zip(infos, args, strict=True):
                arrays += await super().deserialize([info], [arg])
            return arrays

    return OneAtATime()
