"""Who takes part, with which rules and settings, and the workers that run them."""

import contextlib
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchmarks import environments
from benchmarks.report import usable_cores
from benchmarks.workers import Worker
from benchmarks.workloads import Problem

RULES = {
    "adam": "Adam",
    "adagrad": "Adagrad",
    "rowwise_adagrad": "Row-wise Adagrad",
    "sgd": "SGD",
}


@dataclass(frozen=True)
class Setting:
    """One way to run a library: options for its `load`, and variables for its process."""

    label: str = "default"
    options: Mapping[str, Any] = field(default_factory=dict)
    env: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Library:
    """A contender's class, the rules it has, and the settings of which it gets the fastest."""

    title: str
    target: str
    rules: Sequence[str]
    settings: Sequence[Setting] = (Setting(),)
    environment: str | None = None
    pools: bool = True

    def settings_for(self, problem: Problem) -> list[Setting]:
        """Returns the settings that differ on this problem."""
        several_tables = len(problem.rows) > 1
        return [s for s in self.settings if several_tables or "concatenate" not in s.options]


_THREADS = {n: f"{n} thread{'s' * (n > 1)}" for n in sorted({1, usable_cores()})}
_BY_THREADS = [Setting(label, {"threads": n}) for n, label in _THREADS.items()]
_AS_ONE_TABLE = [
    Setting(f"{s.label}, one table", {**s.options, "concatenate": True}) for s in _BY_THREADS
]
# MXNet's default engine overlaps Python with its kernels; the naive one saves the hand-over.
_MXNET_SETTINGS = [
    Setting(),
    *(
        Setting(
            f"{label}, naive engine",
            env={"OMP_NUM_THREADS": str(n), "MXNET_ENGINE_TYPE": "NaiveEngine"},
        )
        for n, label in _THREADS.items()
    ),
]

LIBRARIES = {
    "jaxkv": Library("jaxkv", "with_jax:Jaxkv", list(RULES)),
    "torch": Library(
        "PyTorch",
        "with_torch:Torch",
        ["adam", "adagrad", "sgd"],
        _BY_THREADS + _AS_ONE_TABLE,
        "torch",
    ),
    "fbgemm": Library(
        "FBGEMM", "with_fbgemm:Fbgemm", ["adagrad", "rowwise_adagrad", "sgd"], _BY_THREADS, "torch"
    ),
    "mxnet": Library(
        "MXNet", "with_mxnet:Mxnet", list(RULES), _MXNET_SETTINGS, "mxnet", pools=False
    ),
    "optax": Library("Dense optax", "with_jax:Optax", ["adam", "adagrad", "sgd"]),
    "floor": Library("Floor", "floor:Floor", list(RULES), _BY_THREADS),
}


class Lineup(contextlib.ExitStack):
    """Starts a worker for each library and setting on first use, and ends them all on exit."""

    def __init__(self, pythons: Mapping[str, str]) -> None:
        """Takes interpreters by the name of their environment; the others are set up as needed."""
        super().__init__()
        self._pythons = pythons
        self._workers: dict[tuple[str, str], Worker] = {}

    def worker(self, name: str, setting: Setting) -> Worker:
        """Returns the worker that runs one of `LIBRARIES` with this setting."""
        key, library = (name, setting.label), LIBRARIES[name]
        if key not in self._workers:
            # The peers' builds are for CPU, so JAX must not take an accelerator.
            env = {"JAX_PLATFORMS": "cpu", "JAX_ENABLE_COMPILATION_CACHE": "false", **setting.env}
            worker = Worker(f"benchmarks.contenders.{library.target}", self._python(library), env)
            self._workers[key] = self.enter_context(worker)
        return self._workers[key]

    @contextlib.contextmanager
    def loaded(self, name: str, setting: Setting, problem: Problem, rule: str) -> Iterator["Entry"]:
        """Sets a problem up in a worker, and frees it afterwards."""
        worker = self.worker(name, setting)
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "problem.npz")
            problem.save(path)
            facts = worker.call("load", path=str(path), rule=rule, **setting.options)
        yield Entry(worker, facts)
        worker.call("unload")

    def _python(self, library: Library) -> str:
        if library.environment is None:
            return sys.executable
        return self._pythons.get(library.environment) or environments.prepare(library.environment)


@dataclass(frozen=True)
class Entry:
    """A worker with a problem loaded."""

    worker: Worker
    facts: Mapping[str, float]

    def run(self, steps: int) -> float:
        """Takes steps, and returns the seconds they took."""
        return self.worker.call("run", steps=steps)

    def read(self, rows: list[int]) -> list[list[float]]:
        """Returns the weights of rows, counted through the tables laid end to end."""
        return self.worker.call("read", rows=rows)
