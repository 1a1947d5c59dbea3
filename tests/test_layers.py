"""Each layer imports only from those before it."""

import ast
import importlib.util
from pathlib import Path

import pytest

import jaxkv

PACKAGE = Path(jaxkv.__file__).parent
LAYERS = ["_extras", "sparse", "optim", "store", "train", "compat"]
ALLOWED = {layer: set(LAYERS[: i + 1]) for i, layer in enumerate(LAYERS)}
# These stand beside the layers, and no layer imports them.
ALLOWED |= {"launch": {"launch", *ALLOWED["store"]}, "nnx": {"nnx", *ALLOWED["sparse"]}}


def imported_parts(source, package):
    """The names directly under `jaxkv` that `source` imports, with "" for `jaxkv` itself."""
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names += [f"{module}.{alias.name}" for alias in node.names]
    return {f"{name}.".split(".")[1] for name in names if name.split(".")[0] == "jaxkv"}


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("import jax, jaxkv.train._fit", {"train"}),
        ("def late():\n    from jaxkv.store import create", {"store"}),
        ("from jaxkv import train, adam", {"train", "adam"}),
        ("from .. import store\nfrom . import _ids", {"store", "sparse"}),
        ("import jaxkv", {""}),
    ],
)
def test_every_form_of_import_is_seen(source, expected):
    assert imported_parts(source, "jaxkv.sparse") == expected


def test_every_module_imports_only_what_its_layer_may():
    breaches, seen = {}, set()
    for path in set(PACKAGE.rglob("*.py")) - {PACKAGE / "__init__.py"}:
        parts = path.relative_to(PACKAGE.parent).with_suffix("").parts
        imported = imported_parts(path.read_text(), ".".join(parts[:-1]))
        seen |= imported
        if forbidden := imported - ALLOWED[parts[1]]:
            breaches[".".join(parts)] = forbidden

    assert seen >= set(LAYERS)
    assert breaches == {}
