"""Results recorded from MXNet and MindSpore. README.md in this folder gives their format."""

import json
from pathlib import Path


def load(name):
    """The contents of `name`.json, as a fresh copy that the caller may change."""
    return json.loads((Path(__file__).parent / f"{name}.json").read_text())
