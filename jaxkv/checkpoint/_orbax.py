"""A checkpoint's data: one piece of it, as Orbax stores it."""

import errno
import functools
import importlib
import itertools
import os
import re
import sys
import warnings
from pathlib import Path
from types import ModuleType
from typing import Any

import jax
import numpy as np

from jaxkv.common import ORBAX

from ._index import DamagedCheckpointError

_ITEM = "bytes"
# Legal in a name, and yet they would send the data elsewhere or keep it from being read.
_MISREAD = {
    r"\\": "holds a backslash, which TensorStore takes for a separator",
    r"\.__lock\Z": "ends in '.__lock', which TensorStore keeps for its locks",
    r"gs:\Z": "ends in 'gs:', which Orbax takes for the start of a URL",
    r"[\ud800-\udfff]": "is not valid UTF-8, which TensorStore needs",
}


def local_path(path: str | os.PathLike[str]) -> Path:
    """Returns `path` as an absolute path, refusing one that Orbax would take for another place."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"The first argument is the checkpoint's path, not {type(path).__name__}.")
    text = os.fspath(path)
    if not text:
        raise ValueError("The checkpoint's path is empty. Name a directory.")
    load()  # Its absence must be found before anything is written.
    local = Path(text).expanduser().resolve()
    if re.match(r"[a-z][a-z0-9+]+:/", text):  # pathlib turns "gs://b" into "gs:/b".
        raise ValueError(
            f"Checkpoints are local files, and {text} names remote storage. Use a local "
            "directory, and copy it to or from there."
        )
    for name, (pattern, fault) in itertools.product(local.parts[1:], _MISREAD.items()):
        if re.search(pattern, name):
            raise ValueError(
                f"A checkpoint cannot be kept at {str(local)!r}: the name {name!r} {fault}. Use "
                "another name, and move the checkpoint if there is one. A link to it is not enough."
            )
    return local


def write(piece: Path, content: np.ndarray) -> None:
    """Stores a vector of bytes in the new directory `piece`."""
    piece.mkdir()
    try:
        _handler().save(_orbax_path(piece), args=load().args.PyTreeSave({_ITEM: content}))
    except MemoryError:
        raise
    except Exception as error:  # Of any type, if another save deletes the directory meanwhile.
        if code := _error_code(error):
            raise OSError(code, os.strerror(code)) from error
        raise OSError(errno.EIO, f"Orbax failed with {error!r}") from error


def read(path: Path, piece: str) -> np.ndarray:
    """Returns the bytes of a piece of the checkpoint at `path`."""
    try:
        items = _handler().restore(_orbax_path(path / piece), args=load().args.PyTreeRestore())
        return np.asarray(items[_ITEM]).view(np.uint8).reshape(-1)
    except MemoryError:
        raise
    except Exception as error:  # Orbax raises many types for bad files, even plain Exception.
        if (code := _error_code(error)) and code != errno.ENOENT:
            raise OSError(code, f"Could not read {path}: {os.strerror(code)}") from error
        raise DamagedCheckpointError.at(path, f"Orbax cannot read {piece}") from error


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
    if ORBAX.module in sys.modules:  # Changing the filters is not safe among threads.
        return ORBAX.load()
    with warnings.catch_warnings():
        # Orbax's import uses names that JAX has deprecated, which no caller can mend.
        warnings.filterwarnings("ignore", category=DeprecationWarning, module=r"orbax\.")
        return ORBAX.load()


def _orbax_path(path: Path) -> Any:
    load()  # etils comes with Orbax.
    from etils import epath

    # It takes "/gs/b" for "gs://b", but not the same folder by another name.
    is_misread = os.fspath(epath.Path(path)) != str(path)
    return epath.Path(f"/proc/self/root{path}" if is_misread else path)


def _handler() -> Any:
    ocp = load()
    process = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=process, active_processes={process})
    registry = ocp.type_handlers.create_type_handler_registry(
        (np.ndarray, _on_any_process()),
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
def _on_any_process() -> Any:
    """Returns a handler of NumPy arrays that writes where it is called, and before it returns.

    On any process but the first, Orbax's own writes nothing and reports success.
    """
    base: Any = load().type_handlers.NumpyHandler
    tensorstore = importlib.import_module("tensorstore")  # It comes with Orbax.

    class OnAnyProcess(base):
        async def serialize(self, values: Any, infos: Any, args: Any) -> list[Any]:
            for value, info in zip(values, infos, strict=True):
                files: Any = {"driver": "file", "path": f"{info.parent_dir / info.name}/"}
                # Lustre may have no locks, and only one writer knows this directory.
                files["file_io_locking"] = {"mode": "none"}
                chunks = {"name": "regular", "configuration": {"chunk_shape": value.shape}}
                metadata = {"shape": value.shape, "data_type": "uint8", "chunk_grid": chunks}
                # By default it would be cut into equal parts, of one byte if its length is prime.
                metadata["codecs"] = [{"name": "bytes"}]
                spec: Any = {"driver": "zarr3", "kvstore": files, "metadata": metadata}
                spec["store_data_equal_to_fill_value"] = True  # Or zeros would seem a lost file.
                array = tensorstore.open(spec, create=True).result()
                array.write(value, can_reference_source_data_indefinitely=True).result()
            return []

    return OnAnyProcess()
