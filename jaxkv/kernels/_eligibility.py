"""Which programs may have kernels, as far as that is known while they are traced."""

from collections.abc import Collection, Hashable

import jax
from jax.sharding import AbstractMesh, Mesh

from jaxkv.core import PyTree
from jaxkv.core.tracing import is_tracing
from jaxkv.kernels.core import SWITCH, Mode, is_switched_off, mode, note

_SWITCHED_OFF = f"{SWITCH} is 0"
SEVERAL_DEVICES = "the program spans several devices outside `shard_map`"


def may_apply(operands: PyTree, *names: str) -> bool:
    """Whether work on a tree of arrays may yet go to a kernel. Outside `jit`, none does.

    If it may not, the reason is recorded under each of `names` for `explain_kernels`.
    """
    if mode() in (Mode.XLA_ONLY, Mode.WITHOUT_KERNELS) or not is_tracing():
        return False
    meshes = {jax.typeof(x).sharding.mesh for x in jax.tree.leaves(operands)}
    meshes.add(jax.sharding.get_abstract_mesh())
    are_split = any(not mesh.empty and is_split(mesh, mesh.manual_axes) for mesh in meshes)
    obstacle = _SWITCHED_OFF if is_switched_off() else SEVERAL_DEVICES if are_split else None
    for name in names if obstacle else ():
        note(name, obstacle)
    return not obstacle


def is_split(mesh: Mesh | AbstractMesh, manual_axes: Collection[Hashable]) -> bool:
    """Whether XLA may split arrays over a mesh. It would gather them whole for a kernel."""
    return any(size > 1 and axis not in manual_axes for axis, size in mesh.shape.items())
