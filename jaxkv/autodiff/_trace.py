"""Tracing one call of a function with respect to the arguments to differentiate."""

import dataclasses
import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np

from jaxkv.core import PyTree
from jaxkv.core.tracing import ClosedProgram
from jaxkv.kernels import xla_only
from jaxkv.sparse import TableView, as_own, refuse_wide_host_arrays

Leaf: TypeAlias = jax.typing.ArrayLike | TableView
"""A leaf of the arguments to differentiate."""


@dataclasses.dataclass(frozen=True)
class Partition:
    """A pytree with some of its leaves taken out."""

    structure: Any
    leaves: list[Any]
    taken: list[bool]

    @classmethod
    def of(cls, tree: PyTree, taken: Sequence[bool]) -> "Partition":
        leaves, structure = jax.tree.flatten(tree)
        kept = [None if flag else leaf for leaf, flag in zip(leaves, taken, strict=True)]
        return cls(structure, kept, list(taken))

    def take(self, leaves: Sequence[Any]) -> list[Any]:
        """Picks from a list with an item for every leaf those of the leaves taken out."""
        return [leaf for leaf, flag in zip(leaves, self.taken, strict=True) if flag]

    def fill(self, values: Sequence[Any], keep_others: bool = True) -> PyTree:
        """Rebuilds the tree with `values` in the gaps, and with None or its own leaves around."""
        remaining = iter(values)
        return self.structure.unflatten(
            next(remaining) if flag else leaf if keep_others else None
            for leaf, flag in zip(self.leaves, self.taken, strict=True)
        )


@dataclasses.dataclass(frozen=True)
class Trace:
    """A program from the differentiated leaves to the arrays in the function's result.

    Attributes:
        program: The closed jaxpr. Its first `num_loss_outputs` outputs are the loss.
        given: The differentiated leaves.
        inputs: The same, as each device's own inside `shard_map`.
        names: How messages refer to each input.
        arguments: The tree that the inputs came from, which the gradient mirrors.
        result: The tree that the outputs go to.
    """

    program: ClosedProgram
    given: list[Leaf]
    inputs: list[Leaf]
    names: list[str]
    arguments: Partition
    result: Partition
    num_loss_outputs: int

    @property
    def live_outputs(self) -> list[bool]:
        """For each output, whether a gradient starts there."""
        return [i < self.num_loss_outputs for i in range(len(self.program.out_avals))]


def trace_call(
    fun: Callable[..., Any],
    argnums: int | Sequence[int],
    has_aux: bool,
    args: Sequence[Any],
    kwargs: dict[str, Any],
) -> Trace:
    """Traces `fun(*args, **kwargs)`. Arguments that are not differentiated stay as they are."""
    refuse_wide_host_arrays(args, "args")
    refuse_wide_host_arrays(list(kwargs.values()), "kwargs")
    single = not isinstance(argnums, Sequence)
    numbers = argnums if isinstance(argnums, Sequence) else [argnums]
    positions = checked_positions(numbers, len(args))
    chosen = tuple(args[position] for position in positions)
    taken = [flag for arg in chosen for flag in differentiable(arg)]
    arguments = Partition.of(chosen[0] if single else chosen, taken)
    names = [
        f"args[{position}]{jax.tree_util.keystr(path)}"
        for position in positions
        for path, _ in jax.tree.leaves_with_path(args[position])
    ]
    results: list[tuple[Partition, int]] = []

    def flat_fun(*inputs: Any) -> list[jax.Array]:
        filled = arguments.fill(inputs)
        replaced = dict(zip(positions, [filled] if single else filled, strict=True))
        result = fun(*(replaced.get(i, arg) for i, arg in enumerate(args)), **kwargs)
        loss, aux = loss_and_aux(result, has_aux)
        leaves, num_loss = jax.tree.leaves((loss, aux)), len(jax.tree.leaves(loss))
        is_output = [i < num_loss or isinstance(leaf, jax.Array) for i, leaf in enumerate(leaves)]
        partition = Partition.of((loss, aux), is_output)
        results.append((partition, num_loss))
        return partition.take(leaves)

    given = arguments.take(jax.tree.leaves(chosen))
    inputs = [as_own(leaf) for leaf in given]
    types = [x.type if isinstance(x, TableView) else x for x in inputs]
    with xla_only():  # The plan must see the lookups of any `jaxkv.grad` inside.
        program = jax.make_jaxpr(flat_fun)(*types)
    return Trace(program, given, inputs, arguments.take(names), arguments, *results[-1])


def loss_and_aux(result: PyTree, has_aux: bool) -> tuple[PyTree, PyTree]:
    """Takes apart the result of a function to differentiate."""
    if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
        raise TypeError(
            f"With has_aux=True the function must return a pair (loss, aux), but it returned "
            f"{type(result).__name__}. Return the pair, or leave has_aux out."
        )
    return tuple(result) if has_aux else (result, None)


def checked_positions(argnums: Sequence[int], num_args: int) -> list[int]:
    """The distinct, non-negative positions that `argnums` stand for."""
    numbers = [operator.index(number) for number in argnums]
    if not all(-num_args <= number < num_args for number in numbers):
        raise TypeError(
            f"argnums={numbers} is out of range for {num_args} positional arguments. "
            "Pass the arguments to differentiate by position."
        )
    positions = [number % num_args for number in numbers]
    if len(set(positions)) < len(positions):
        raise ValueError(f"argnums={numbers} names an argument twice. List each once.")
    return positions


def differentiable(argument: PyTree) -> list[bool]:
    """Picks an argument's arrays, and its Python numbers unless they are a model's settings."""
    leaves = jax.tree.leaves(argument)
    is_array = [
        isinstance(leaf, jax.Array | np.ndarray | np.generic | TableView) for leaf in leaves
    ]
    if _holds_equinox_module(argument):  # Equinox trains only arrays.
        return is_array
    others = [leaf for leaf, flag in zip(leaves, is_array, strict=True) if not flag]
    all_floats = all(isinstance(leaf, float | complex) for leaf in others)
    # Integers alone are ids passed by mistake, and JAX should get to refuse them.
    only_numbers = not any(is_array) and all(isinstance(leaf, int | float) for leaf in others)
    return [True] * len(leaves) if all_floats or only_numbers else is_array


def _holds_equinox_module(tree: PyTree) -> bool:
    module = getattr(sys.modules.get("equinox"), "Module", ())  # None exists before its import.
    nodes = jax.tree.leaves(tree, lambda node: isinstance(node, module))
    return any(isinstance(node, module) for node in nodes)
