"""Each package imports only from those before it, and only through their faces."""

import ast
import importlib.util
from pathlib import Path

import pytest

import jaxkv

PACKAGE = Path(jaxkv.__file__).parent
# The top-level packages in order, each with the order of its folders. "" is its own files.
PACKAGES = {
    "core": ["", "files", "tracing", "rowwise"],
    "kernels": ["core", "reference", "cpu", "cuda", ""],
    "sparse": [""],
    "batches": [""],
    "autodiff": ["views", ""],
    "optim": ["step", "catch_up", "analysis", "state", "core", "rules", "wrappers", "on_rows", ""],
    "cost": [""],
    "distributed": ["", "streams", "reducers"],
    "tables": ["", "mesh", "cache", "offload"],
    "keys": ["uses", ""],
    "retrieval": [""],
    "store": ["servers", ""],
    "io": ["", "storage", "checkpoint", "model_file", "serving", "exports"],
    "train": ["vocabularies", "state", "step", "fit", ""],
    "compat": ["", "mxnet"],
    "keras": [""],
    "launch": [""],
    "": [""],
}
LAYERS = [f"{name}.{part}".strip(".") for name, parts in PACKAGES.items() for part in parts]
# A face may offer its own sub-packages.
UPWARD = {("compat", "compat.mxnet")}
# The modules that a package's sub-packages share. Each is its own face, and below them all.
SHARED = "jaxkv.optim.settings.", "jaxkv.compat.arguments."
MOST_FILES = 16


def package_of(module):
    """The innermost package of jaxkv that a dotted name is in, without the leading `jaxkv`."""
    parts = module.split(".")[1:]
    while not PACKAGE.joinpath(*parts).is_dir():
        parts.pop()
    return ".".join(parts)


def imported_names(source, package):
    """The dotted names in jaxkv that `source` imports."""
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names += [f"{module}.{alias.name}" for alias in node.names]
    return {name for name in names if name.split(".")[0] == "jaxkv"}


def breaches(source, package):
    found, own = {}, package_of(package)
    for name in imported_names(source, package):
        other = package_of(name)
        if name.startswith(SHARED):
            continue
        if other != own and "._" in name:
            found[name] = "private"
        elif LAYERS.index(other) > LAYERS.index(own) and (own, other) not in UPWARD:
            found[name] = "above"
    return found


def sources():
    for path in PACKAGE.rglob("*.py"):
        yield path, ".".join(path.parent.relative_to(PACKAGE.parent).parts)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("import jax, jaxkv.train", {"jaxkv.train": "above"}),
        ("def late():\n    from jaxkv.store import create", {"jaxkv.store.create": "above"}),
        ("from jaxkv import train, adam", {"jaxkv.train": "above", "jaxkv.adam": "above"}),
        ("from .. import store\nfrom . import _ids", {"jaxkv.store": "above"}),
        ("import jaxkv", {"jaxkv": "above"}),
        ("from jaxkv.core._trees import holds", {"jaxkv.core._trees.holds": "private"}),
        ("from ..core.tracing import _jaxpr", {"jaxkv.core.tracing._jaxpr": "private"}),
        ("from jaxkv.core import holds\nfrom jaxkv.sparse._ids import as_ids", {}),
    ],
)
def test_every_form_of_import_is_seen(source, expected):
    assert breaches(source, "jaxkv.sparse") == expected


def test_every_module_imports_only_the_faces_of_the_layers_below():
    found = {str(path): breaches(path.read_text(), package) for path, package in sources()}

    assert {path: names for path, names in found.items() if names} == {}


def test_every_folder_is_a_layer_of_few_files_with_tests_of_its_own():
    folders = {package_of(package): path.parent for path, package in sources()}
    tests = Path(__file__).parent

    assert sorted(folders) == sorted(LAYERS)
    assert [name for name, path in folders.items() if len([*path.glob("*.py")]) > MOST_FILES] == []
    untested = [
        name for name in folders if not any(tests.joinpath(*name.split(".")).rglob("test_*"))
    ]
    assert untested == []
