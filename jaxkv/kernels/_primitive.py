"""One JAX primitive for work that has both a kernel and a reference in plain JAX.

Which of the two runs is decided when the program is lowered, where the platform, the devices and
an export are known. Derivatives and `vmap` transform the reference.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import ad, batching, mlir, partial_eval

from jaxkv.common import flatten, is_float
from jaxkv.tracing import NO_TAGS, Equation, is_tracing, propagate

from ._surroundings import PRIMITIVE_NAME, obstacle_for
from ._switch import SWITCH, Declined, is_switched_off, is_xla_only, note, xla_only

_SWITCHED_OFF = f"{SWITCH} is 0"
_SEVERAL_DEVICES = "the program spans several devices outside `shard_map`"

_primitive = core.Primitive(PRIMITIVE_NAME)
_primitive.multiple_results = True


@dataclasses.dataclass(frozen=True, eq=False)
class _Work:
    """Functions of flat operands, which hold no tracers. `native` is first told what is wanted."""

    name: str
    reference: Callable[..., Sequence[Any]]
    native: Callable[..., Sequence[Any]]
    types: Sequence[Any]
    read_tables: Sequence[int]
    is_lookup: bool

    def __repr__(self) -> str:
        return repr(self.name)


def may_apply(name: str | None, *operands: Any) -> bool:
    """Whether work on these arrays may yet go to a kernel. Outside `jit`, none does."""
    if is_xla_only() or not is_tracing():
        return False
    meshes = [jax.sharding.get_abstract_mesh(), *(_mesh_of(x) for x in jax.tree.leaves(operands))]
    are_split = any(not mesh.empty and _is_split(mesh, mesh.manual_axes) for mesh in meshes)
    obstacle = _SWITCHED_OFF if is_switched_off() else _SEVERAL_DEVICES if are_split else None
    if obstacle and name:
        note(name, obstacle)
    return not obstacle


def run(
    name: str,
    reference: Callable[..., Any],
    native: Callable[..., Any],
    *operands: Any,
    like: Any = None,
    is_lookup: bool = False,
    is_write: bool = False,
) -> Any:
    """`reference(*operands)`, or the same from `native`, which may raise `Declined`.

    Args:
        name: What `explain_kernels` calls the work.
        reference: A function that returns an array or a tuple of them, and closes over no tracer.
        native: The same function, made of calls to kernels.
        *operands: Pytrees of arrays.
        like: The shapes and types of the result, which spare tracing `reference`.
        is_lookup: Whether the first operand is a table of which only some rows are read.
        is_write: Whether it is one that changes in place. XLA would copy a reshaped one for that.
    """
    if not may_apply(name, operands):
        return reference(*operands)
    if like is None:
        with xla_only():
            like = jax.eval_shape(lambda *given: reference(*given), *operands)
    types, structure = flatten(like)
    results = run_with_options(
        name,
        lambda *given: jax.tree.leaves(reference(*given)),
        lambda _, *given: jax.tree.leaves(native(*given)),
        operands,
        types,
        read_tables=operands[: is_lookup or is_write],
        is_lookup=is_lookup,
    )
    return structure.unflatten(results)


def run_with_options(
    name: str,
    reference: Callable[..., Sequence[Any]],
    native: Callable[..., Sequence[Any]],
    operands: Sequence[Any],
    types: Sequence[Any],
    read_tables: Sequence[Any] = (),
    is_lookup: bool = False,
) -> list[jax.Array]:
    """As `run` once `may_apply`, for a list of results that the program may use only some of.

    `native` gets a flag for each result before the operands, and may give None for the unused.
    `read_tables` are the operands of which only some rows are read.
    """
    leaves, structure = flatten(tuple(operands))
    work = _Work(
        name,
        lambda *flat: reference(*structure.unflatten(flat)),
        lambda wanted, *flat: native(wanted, *structure.unflatten(flat)),
        types,
        [i for i, leaf in enumerate(leaves) if any(leaf is table for table in read_tables)],
        is_lookup,
    )
    return _primitive.bind(*map(jnp.asarray, leaves), work=work, wanted=(True,) * len(types))


def _mesh_of(value: Any) -> Any:
    return jax.typeof(value).sharding.mesh


def _is_split(mesh: Any, manual_axes: Any) -> bool:
    """Whether XLA may split arrays over a mesh. It would gather them whole for a kernel."""
    return any(size > 1 and axis not in manual_axes for axis, size in mesh.shape.items())


def _chosen(results: Sequence[Any], wanted: Sequence[bool]) -> list[Any]:
    return [result for result, is_wanted in zip(results, wanted, strict=True) if is_wanted]


def _reference(*operands: Any, work: _Work, wanted: tuple[bool, ...]) -> list[Any]:
    return _chosen(work.reference(*operands), wanted)


def _plain(*operands: Any, **params: Any) -> list[Any]:
    with xla_only():
        return _reference(*operands, **params)


def _traced(operands: Sequence[Any], params: dict[str, Any]) -> Any:
    return jax.make_jaxpr(lambda *given: _plain(*given, **params))(*operands)


def _result_types(*operands: Any, **params: Any) -> list[Any]:
    meshes = [x.sharding.mesh for x in operands if not x.sharding.mesh.empty]
    if any(mesh.manual_axes or mesh.explicit_axes for mesh in meshes):  # Their types say more.
        return _traced(operands, params).out_avals
    sharding = jax.sharding.NamedSharding(meshes[0], jax.P()) if meshes else None
    return [
        jax.core.ShapedArray(x.shape, x.dtype, getattr(x, "weak_type", False), sharding=sharding)
        for x in _chosen(params["work"].types, params["wanted"])
    ]


def _reached(types: Sequence[Any], marked: Sequence[bool], params: dict[str, Any]) -> list[bool]:
    """Which results depend on the marked operands."""
    tags = [frozenset([0]) if flag else NO_TAGS for flag in marked]
    return list(map(bool, propagate(_traced(types, params), tags, opaque=("cond", "while"))))


def _of_some(operands: Sequence[Any], marked: Sequence[bool], params: dict[str, Any]) -> Any:
    """The reference as a function of the marked operands alone."""

    def function(*given: Any) -> list[Any]:
        rest = iter(given)
        filled = (next(rest) if flag else x for x, flag in zip(operands, marked, strict=True))
        return _plain(*filled, **params)

    return function


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> tuple[Any, Any]:
    """Zero tangents stay symbolic, or each would be a table of zeros."""
    note(params["work"].name, "it is differentiated")
    given = [not isinstance(tangent, ad.Zero) for tangent in tangents]
    function = _of_some(primals, given, params)
    values, changes = jax.jvp(function, _chosen(primals, given), _chosen(tangents, given))
    return values, [
        change if is_reached and is_float(value) else ad.Zero(jax.typeof(value).to_tangent_aval())
        for value, change, is_reached in zip(
            values, changes, _reached(primals, given, params), strict=True
        )
    ]


def _transpose(cotangents: Sequence[Any], *operands: Any, **params: Any) -> list[Any]:
    is_linear = [ad.is_undefined_primal(x) for x in operands]
    zeros = [ad.zeros_like_aval(x.aval) for x in _chosen(operands, is_linear)]
    _, pull_back = jax.vjp(_of_some(operands, is_linear, params), *zeros)
    rest = iter(pull_back([ad.instantiate_zeros(x) for x in cotangents]))
    return [next(rest) if flag else None for flag in is_linear]


def _batch(axis: Any, operands: Sequence[Any], dims: Sequence[Any], **params: Any) -> Any:
    """A result that depends on no batched operand stays unbatched, as a shared table must."""
    is_batched = [dim is not None for dim in dims]
    if not any(is_batched):
        return _primitive.bind(*operands, **params), [None] * sum(params["wanted"])
    note(params["work"].name, "it is under `vmap`")
    types = [
        jax.typeof(x) if dim is None else core.mapped_aval(axis.size, dim, jax.typeof(x))
        for x, dim in zip(operands, dims, strict=True)
    ]
    out_dims = [0 if flag else None for flag in _reached(types, is_batched, params)]
    mapped = jax.vmap(_of_some(operands, is_batched, params), _chosen(dims, is_batched), out_dims)
    return mapped(*_chosen(operands, is_batched)), out_dims


def _prune(used: Sequence[bool], *others: Any) -> tuple[list[bool], Equation | None]:
    """Tells the kernel which results it need not write."""
    equation = others[-1]  # JAX 0.12 passes one more argument before it.
    if not any(used):
        return [False] * len(equation.invars), None
    rest = iter(used)
    wanted = tuple(was_wanted and next(rest) for was_wanted in equation.params["wanted"])
    params = equation.params | {"wanted": wanted}
    pruned = equation.replace(outvars=_chosen(equation.outvars, used), params=params)
    return [True] * len(equation.invars), pruned


def _obstacle(module: Any, work: _Work) -> str | None:
    if tuple(module.platforms) != ("cpu",):
        return f"the program is for {' and '.join(module.platforms)}"
    if module.lowering_parameters.for_export:
        return "the program is exported"
    axes = module.axis_context
    is_mapped = isinstance(axes, mlir.SPMDAxisContext)
    if _is_split(axes.mesh, axes.manual_axes) if is_mapped else axes.num_devices > 1:
        return _SEVERAL_DEVICES
    return next(filter(None, (obstacle_for(i, work.is_lookup) for i in work.read_tables)), None)


def _lower(context: Any, *operands: Any, work: _Work, wanted: tuple[bool, ...]) -> Any:
    obstacle = _obstacle(context.module_context, work)

    def lowered(*operands: Any) -> list[Any]:
        if obstacle:
            note(work.name, obstacle)
            return _plain(*operands, work=work, wanted=wanted)
        try:
            results = work.native(wanted, *operands)
        except Declined as reason:
            note(work.name, str(reason))
            return _reference(*operands, work=work, wanted=wanted)
        note(work.name, None)
        return _chosen(results, wanted)

    return mlir.lower_fun(lowered, multiple_results=True)(context, *operands)


_primitive.def_impl(_plain)
_primitive.def_abstract_eval(_result_types)
ad.primitive_jvps[_primitive] = _jvp
ad.primitive_transposes[_primitive] = _transpose
batching.fancy_primitive_batchers[_primitive] = _batch
partial_eval.dce_rules[_primitive] = _prune
mlir.register_lowering(_primitive, _lower, cacheable=False)
