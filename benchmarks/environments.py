"""Virtual environments for the peers, whose requirements conflict with JAX's and each other's."""

import subprocess
import sys

from benchmarks.report import progress
from benchmarks.workers import ROOT

PEER_PYTHON = (3, 11)  # The last for which MXNet's NumPy has wheels.

# For each environment, the arguments of successive `pip install` calls.
INSTALLS = {
    "torch": [["torch==2.13.0", "numpy"], ["--no-deps", "fbgemm-gpu-cpu==1.8.0"]],
    "torchrec": [
        ["torch==2.13.0", "numpy", "cloudpickle", "importlib_metadata", "orjson", "pyvers", "tqdm"],
        ["lightning-utilities", "pyre-extensions", "tensordict", "torchmetrics==1.0.3"],
        ["--no-deps", "fbgemm-gpu-cpu==1.8.0", "torchrec==1.8.0"],
    ],
    "mxnet": [["mxnet==1.9.1", "numpy==1.23.5"]],
}


def prepare(name: str) -> str:
    """Returns the interpreter of one of `INSTALLS`, which is set up on first use."""
    folder = ROOT / f".venv-peer-{name}"
    python, stamp = str(folder / "bin" / "python"), folder / "installed"
    wanted = repr(INSTALLS[name])
    if stamp.exists() and stamp.read_text() == wanted:
        return python
    if sys.version_info[:2] != PEER_PYTHON:
        raise SystemExit(
            f"The peers are installed for Python 3.11, but this is {sys.version.split()[0]}. Run "
            f"`make benchmark PYTHON=python3.11` once, or name an interpreter with --{name}-python."
        )
    progress(f"installing {name} in {folder.name}")
    subprocess.run([sys.executable, "-m", "venv", "--clear", folder], check=True)
    for arguments in INSTALLS[name]:
        command = [python, "-m", "pip", "install", "--quiet", *arguments]
        subprocess.run(command, check=True, stdout=sys.stderr)
    stamp.write_text(wanted)
    return python
