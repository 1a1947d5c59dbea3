"""The least that a step must do: read the rows that its rule needs, and write them back."""

import ctypes
import os
import shlex
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.contenders.base import Contender, Step
from benchmarks.workloads import Problem

# How many arrays a rule has of the table's shape, and how many with one number a row.
_ARRAYS = {"adam": (3, 0), "adagrad": (2, 0), "rowwise_adagrad": (1, 1), "sgd": (1, 0)}
_MOST_ARRAYS = 3
_LINE = 16  # Floats in a cache line.
_FLOATS_AHEAD = 1024
_FLAGS = "-O3 -march=native -fopenmp -shared -fPIC -Wall -Wextra -Werror"


def _ones(rows: int, width: int) -> np.ndarray:
    """Starts at a cache line, as JAX's and PyTorch's arrays do."""
    memory = np.ones(rows * width + _LINE, np.float32)
    start = -(memory.ctypes.data // 4) % _LINE
    return memory[start : start + rows * width].reshape(rows, width)


class _FloorStep(Step):
    def __init__(self, library: ctypes.CDLL, problem: Problem, rule: str, threads: int) -> None:
        wide, narrow = _ARRAYS[rule]
        widths = [problem.initial_rows.shape[1]] * wide + [1] * narrow
        self._arrays = [[_ones(rows, width) for width in widths] for rows in problem.rows]
        unused = [0] * (_MOST_ARRAYS - len(widths))
        self._tables = np.array(
            [
                [len(own), *(array.ctypes.data for array in own), *unused, *widths, *unused]
                for own in self._arrays
            ],
            np.int64,
        )
        self._ids, self._counts = problem.ids.copy(), np.zeros(problem.ids.shape[:2], np.int64)
        for index in np.ndindex(self._counts.shape):
            first = np.sort(np.unique(problem.ids[index], return_index=True)[1])
            self._ids[index][: len(first)] = problem.ids[index][first]  # As they come.
            self._counts[index] = len(first)
        ahead = max(3, _FLOATS_AHEAD // (sum(widths) + _LINE))
        tables = self._tables.ctypes.data, len(self._tables)
        self._step = library.step
        self._step.argtypes = [ctypes.c_int64] * 7
        self._calls = [
            (*tables, ids.ctypes.data, ids.shape[1], counts.ctypes.data, threads, ahead)
            for ids, counts in zip(self._ids, self._counts, strict=True)
        ]

    def __call__(self, batch: int) -> None:
        self._step(*self._calls[batch])

    def tables(self) -> list[np.ndarray]:
        return [own[0] for own in self._arrays]


class Floor(Contender):
    """Adds one to each distinct row in C++, with no lookup, no loss, no merging and no rule."""

    def __init__(self) -> None:
        self._compiler = shlex.split(os.environ.get("CXX") or "c++")
        with tempfile.TemporaryDirectory() as folder:
            source, library = Path(__file__).with_suffix(".cc"), Path(folder, "floor.so")
            subprocess.run([*self._compiler, *_FLAGS.split(), source, "-o", library], check=True)
            self._library = ctypes.CDLL(str(library))

    def versions(self) -> str:
        return subprocess.check_output([*self._compiler, "--version"], text=True).splitlines()[0]

    def build(self, problem: Problem, rule: str, threads: int) -> Step:
        return _FloorStep(self._library, problem, rule, threads)
