"""Importing the packages that the extras install, on first use."""

import dataclasses
import importlib
import importlib.metadata
import sys
from types import ModuleType


@dataclasses.dataclass(frozen=True)
class Extra:
    """An extra of pyproject.toml, and the module for which jaxkv wants it."""

    name: str
    module: str
    distribution: str
    need: str  # Opens the message of either failure.

    def load(self) -> ModuleType:
        """Returns the module, or raises an `ImportError` that says if it is absent or broken."""
        try:
            return importlib.import_module(self.module)
        except Exception as error:  # A package made for another JAX can raise anything.
            raise ImportError(f"{self.need}{self._diagnosis(error)}") from error

    def _diagnosis(self, error: Exception) -> str:
        if self._is_absent(error):
            return f". Install the extra `{self.name}`: pip install 'jaxkv[{self.name}]'"
        names = self.distribution, "jax", "jaxlib", "numpy"
        versions = ", ".join(f"{name} {_version(name) or '(version unknown)'}" for name in names)
        return (
            f", which is installed, but `import {self.module}` failed with "
            f"{type(error).__name__}: {error}\nInstalled: {versions}. These may not suit each "
            f"other. The requirements of jaxkv's extra `{self.name}` give versions that do."
        )

    def _is_absent(self, error: Exception) -> bool:
        name = error.name if isinstance(error, ModuleNotFoundError) else None
        if name is None or not f"{self.module}.".startswith(f"{name}."):
            return False  # The package was found, and what it imports was not.
        # None in `sys.modules` hides a package. Otherwise an old release may lack just the module.
        return name in sys.modules or _version(self.distribution) is None


def _version(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


FLAX = Extra("flax", "flax.nnx", "flax", "jaxkv.nnx needs Flax")
KERAS = Extra("keras", "keras", "keras", "jaxkv.keras needs Keras (with KERAS_BACKEND=jax)")
TENSORSTORE = Extra(
    "checkpoint", "tensorstore", "tensorstore", "jaxkv.save and jaxkv.restore need TensorStore"
)
RAY = Extra("ray", "ray", "ray", 'A "dist_async" store needs Ray')
