"""Importing the package has no side effects."""

import os
import subprocess
import sys
from pathlib import Path

import jaxkv

SCRIPT = """
import sys
import jax

settings = dict(jax.config.values)
import jaxkv

assert {name: jax.config.values[name] for name in settings} == settings
assert not {"flax", "tensorstore", "pandas", "ray"} & set(sys.modules)
"""


def test_import_starts_no_backend_changes_no_setting_and_loads_no_extra():
    # Starting a backend fails when the only platform allowed does not exist.
    environment = {**os.environ, "JAX_PLATFORMS": "absent"}
    result = subprocess.run(
        [sys.executable, "-c", SCRIPT],
        env=environment,
        cwd=Path(jaxkv.__file__).parents[1],
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
