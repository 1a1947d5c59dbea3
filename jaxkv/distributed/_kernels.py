"""How synchronous workers choose between kernels and XLA.

Each worker steps its own copy of the weights. Kernels round otherwise than XLA, and otherwise on
some processors than on others, so the copies stay equal only if all workers take the same path.
"""

import contextlib

from jaxkv.core import warn
from jaxkv.kernels import kernels_identity, without_kernels

from ._group import ProcessGroup

_UNLIKE = "the workers are not known to have the same kernels"


class KernelChoice:
    """A job uses kernels until its workers find that theirs differ. All find that at one call.

    They compare at the start, and again after lowering a new program, whose kernels one of them may
    have failed to build.
    """

    def __init__(self) -> None:
        self.uses_kernels = True

    def compare(self, group: ProcessGroup, call: str) -> None:
        """Gives kernels up, after a rendezvous, unless all workers have the same ones."""
        first, *others = group.rendezvous(call, {}, kernels_identity().encode()).values()
        for rank, other in enumerate(others, 1):
            if other != first:
                self.uses_kernels = False
                warn(
                    "XLA does the workers' work on rows, which is slower, because their kernels "
                    f"differ: rank 0 has {first.decode()}, and rank {rank} has {other.decode()}. "
                    "Give all the same compiler, and on unlike processors the same target, as with "
                    '`CXX="c++ -march=x86-64-v2"`. JAXKV_KERNELS=0 on all stops this warning.'
                )
                return


def kernel_path(uses_kernels: bool) -> contextlib.AbstractContextManager[None]:
    """The context in which to trace a program that changes every worker's copy of the weights."""
    return contextlib.nullcontext() if uses_kernels else without_kernels(_UNLIKE)
