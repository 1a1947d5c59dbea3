"""The API reference lists exactly the public names."""

import inspect
import re
from pathlib import Path

import jaxkv
import jaxkv.keras
import jaxkv.nnx

REFERENCE = Path(__file__).resolve().parent.parent / "docs" / "api.md"


def public_objects(module):
    found = {}
    for name in module.__all__:
        value = getattr(module, name)
        is_module = inspect.ismodule(value)
        found |= public_objects(value) if is_module else {f"{module.__name__}.{name}": value}
    return found


PUBLIC = public_objects(jaxkv) | public_objects(jaxkv.keras) | public_objects(jaxkv.nnx)


def test_the_reference_lists_each_public_name_once():
    listed = re.findall(r"^::: (\S+)$", REFERENCE.read_text(), re.MULTILINE)

    assert sorted(listed) == sorted(PUBLIC)


def test_every_public_object_has_a_docstring():
    assert [name for name, value in PUBLIC.items() if not value.__doc__] == []
