"""The kernels for NVIDIA's GPUs: CUDA, compiled by NVRTC for each width, type and rule.

A group of up to 32 lanes holds one row. A lookup is one launch for all tables of a width. For a
step, XLA sorts the ids of all tables at once, a few launches sum the long runs of hot ids in tiles,
and one launch for each width steps the rows. There are no barriers or shared memory. Only a
vocabulary's kernels use atomics, on integers and where their order changes no result, so every run
gives the same bits. Shapes are passed at the launch, so a new one builds nothing.

- `_lookups`, `_visits`, `_runs`: Put the source, the operands and the numbers of a launch together.
- `_directories`: The launches that give keys their rows, each for all vocabularies.
- `_visitor`: Prints a rule's graph.
- `_launches`: A module's source, and the call of `native/launcher.cc` that launches a kernel of it.
- `_targets`, `_nvrtc`: Build and load a module, for a GPU or for `native/on_host.h`.
"""

import dataclasses
from collections.abc import Sequence

import jax

from jaxkv.kernels.core import Backend, Declined, KeyWork, Lookup, Visit

from . import _directories, _lookups, _runs, _visits
from ._targets import Emulator, Gpus, Target, warn_once


@dataclasses.dataclass(frozen=True)
class Cuda(Backend):
    target: Target
    waits_for_loops = True
    reads_late = True

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.target.name

    def look_up(self, lookups: Sequence[Lookup]) -> list[jax.Array | Declined]:
        return _lookups.look_up(self.target, lookups)

    def merge(self, lists: Sequence[tuple[jax.Array, int]]) -> list[list[jax.Array] | Declined]:
        return _runs.merge(self.target, lists)

    def visit(self, visits: Sequence[Visit]) -> list[list[jax.Array] | Declined]:
        return _visits.visit(self.target, visits)

    def find_keys(self, work: Sequence[KeyWork]) -> list[list[jax.Array] | Declined]:
        return _directories.find_keys(self.target, work)

    def plan_keys(self, work: Sequence[KeyWork]) -> list[list[jax.Array] | Declined]:
        return _directories.plan_keys(self.target, work)

    def commit_keys(self, work: Sequence[KeyWork]) -> list[list[jax.Array] | Declined]:
        return _directories.commit_keys(self.target, work)
