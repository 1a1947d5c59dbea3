"""An extra that is absent is named, and one that is broken shows its own error."""

import sys
import tomllib
from pathlib import Path

import jax
import pytest

import jaxkv
from jaxkv.core import _extras

EXTRAS = [_extras.FLAX, _extras.RAY, _extras.TENSORSTORE]
FAKE = _extras.Extra("fake", "jaxkv_fake.part", "jaxkv-fake", "This needs Fake")


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Puts version 1.2.3 of an extra's package, with the given source, ahead of any real one."""
    packages = set()

    def modules_of(package):
        return [name for name in sys.modules if name.split(".")[0] == package]

    def install(extra, source):
        package, _, part = extra.module.partition(".")
        packages.add(package)
        for name in modules_of(package):
            monkeypatch.delitem(sys.modules, name)
        (tmp_path / package).mkdir()
        (tmp_path / package / "__init__.py").touch()
        if source is not None:
            (tmp_path / package / f"{part or '__init__'}.py").write_text(source)
        record = tmp_path / f"{extra.distribution.replace('-', '_')}-1.2.3.dist-info"
        record.mkdir()
        (record / "METADATA").write_text(f"Name: {extra.distribution}\nVersion: 1.2.3\n")
        monkeypatch.syspath_prepend(tmp_path)

    yield install
    for package in packages:
        for name in modules_of(package):
            del sys.modules[name]


def test_an_absent_package_names_its_extra():
    with pytest.raises(ImportError, match=r"^This needs Fake\. .*pip install 'jaxkv\[fake\]'$"):
        FAKE.load()


def test_a_working_package_is_returned(install):
    install(FAKE, "answer = 42")

    assert FAKE.load().answer == 42


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("from jax import gone", "ImportError: cannot import name 'gone'"),
        ("import jax; jax.gone", "AttributeError: module 'jax' has no attribute 'gone'"),
        ("raise TypeError('odd base class')", "TypeError: odd base class"),
        ("import jaxkv_fak", "ModuleNotFoundError: No module named 'jaxkv_fak'"),
        ("import jaxkv_fake.other", "ModuleNotFoundError: No module named 'jaxkv_fake.other'"),
        (None, "ModuleNotFoundError: No module named 'jaxkv_fake.part'"),
    ],
)
def test_a_broken_package_shows_its_error_and_the_versions(install, source, cause):
    install(FAKE, source)

    with pytest.raises(ImportError) as caught:
        FAKE.load()

    message = str(caught.value)
    assert cause in message
    assert f"jaxkv-fake 1.2.3, jax {jax.__version__}," in message
    assert "pip install" not in message
    assert str(caught.value.__cause__) in message


@pytest.mark.parametrize("extra", EXTRAS, ids=lambda extra: extra.name)
def test_each_feature_tells_absent_from_broken(extra, install, monkeypatch, tmp_path):
    monkeypatch.setattr("os.environ", {})  # A store reads its job from there, and adds to it.
    use = {
        "flax": lambda: jaxkv.nnx.grad(sum),
        "checkpoint": lambda: jaxkv.save(tmp_path / "checkpoint", 1),
        "ray": lambda: jaxkv.create("dist_async"),
    }[extra.name]

    install(extra, "raise RuntimeError('made for another JAX')")
    with pytest.raises(ImportError, match=f"(?s)another JAX.*{extra.distribution} 1.2.3"):
        use()
    sys.modules[extra.module] = None
    with pytest.raises(ImportError, match=rf"pip install 'jaxkv\[{extra.name}\]'"):
        use()


@pytest.mark.parametrize("extra", EXTRAS, ids=lambda extra: extra.name)
def test_the_extra_that_is_named_installs_the_package(extra):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]

    requirements = project["optional-dependencies"][extra.name]
    assert any(line.startswith(f"{extra.distribution}>=") for line in requirements)
