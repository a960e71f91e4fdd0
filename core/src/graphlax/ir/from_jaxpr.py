"""Traces JAX functions once, into straight-line code that a builder can append many times."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import jax
import numpy as np
from jax.extend import core

from graphlax.compat.jax_internals.jaxprs import (
    is_in_named_scope,
    is_inlinable_checkpoint,
    try_expand_high_level_primitive,
)
from graphlax.ir import primitives
from graphlax.ir.ops import RELAXED_SCOPE, Instruction
from graphlax.ir.values import Shape, Var, make_constant

Type = tuple[Shape, Any]
# The index of an earlier value of a `TracedFunction`, or a constant.
Reference = int | Var


@attrs.frozen
class TracedFunction:
    """A function as a list of `(instruction, operands, output types)` equations.

    Values are indexed in order: the arguments, then the outputs of each equation.
    """

    equations: Sequence[tuple[Instruction, Sequence[Reference], Sequence[Type]]]
    results: Sequence[Reference]


def trace_function(function: Callable[..., Sequence[Any]], types: Sequence[Type]) -> TracedFunction:
    """Trace `function`, which takes arrays of `types` and returns a flat sequence of arrays."""
    # The trace is reused under any mesh, so it must not record the caller's.
    with jax.enable_x64(True), jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        closed_jaxpr = jax.make_jaxpr(function)(*(jax.ShapeDtypeStruct(*type_) for type_ in types))
    return convert_jaxpr(closed_jaxpr)


def convert_jaxpr(closed_jaxpr: Any) -> TracedFunction:
    """Convert a closed jaxpr to the straight-line form that `Builder.splice_trace` appends.

    Nested `jit` calls are inlined. JAX's loops and branches remain single primitives, and do not
    become `Loop` or `Cond` ops.
    """
    equations: list[tuple[Instruction, Sequence[Reference], Sequence[Type]]] = []
    value_count = len(closed_jaxpr.in_avals)

    def inline_jaxpr(
        closed_jaxpr: Any, arguments: Sequence[Reference], is_relaxed: bool
    ) -> list[Reference]:
        nonlocal value_count
        jaxpr, consts = (
            getattr(closed_jaxpr, "jaxpr", closed_jaxpr),
            getattr(closed_jaxpr, "consts", ()),
        )
        env: dict[Any, Reference] = dict(zip(jaxpr.invars, arguments, strict=True))
        for var, value in zip(jaxpr.constvars, consts, strict=True):
            env[var] = make_constant(_cast_value_to_aval(value, var.aval))

        def read_atom(atom: Any) -> Reference:
            return (
                make_constant(get_literal_value(atom))
                if isinstance(atom, core.Literal)
                else env[atom]
            )

        for equation in jaxpr.eqns:
            operands = list(map(read_atom, equation.invars))
            instruction = make_instruction(equation, is_relaxed)
            if equation.primitive.name == primitives.GUARDED:  # The emitter will add it again.
                instruction = equation.params["instruction"]
            if equation.primitive.name == "jit" or is_inlinable_checkpoint(equation):
                outputs = inline_jaxpr(equation.params["jaxpr"], operands, instruction.is_relaxed)
            elif expansion := try_expand_high_level_primitive(equation):
                outputs = inline_jaxpr(expansion, operands, instruction.is_relaxed)
            else:
                types = [(var.aval.shape, var.aval.dtype) for var in equation.outvars]
                equations.append((instruction, operands, types))
                outputs = list(range(value_count, value_count := value_count + len(types)))
            env.update(zip(equation.outvars, outputs, strict=True))
        return list(map(read_atom, jaxpr.outvars))

    return TracedFunction(
        equations, inline_jaxpr(closed_jaxpr, range(value_count), is_relaxed=False)
    )


def _cast_value_to_aval(value: Any, aval: Any) -> np.ndarray:
    return np.asarray(value).astype(aval.dtype, copy=False)


def get_literal_value(literal: Any) -> np.ndarray:
    return _cast_value_to_aval(literal.val, literal.aval)


def make_instruction(equation: Any, is_relaxed: bool = False) -> Instruction:
    params = dict(equation.params)
    if params.get("weak_type"):  # TensorFlow's dtypes are exact.
        params["weak_type"] = False
    is_relaxed = is_relaxed or is_in_named_scope(equation, RELAXED_SCOPE)
    parameters = tuple(sorted(params.items()))
    return Instruction(equation.primitive, parameters, bool(equation.effects), is_relaxed)


@attrs.frozen
class _Operand:
    type: Type


def trace_call(
    function: Callable[..., Any], args: Sequence[Any]
) -> tuple[TracedFunction, list[Var], jax.tree_util.PyTreeDef]:
    """Trace `function(*args)`. `Var` leaves become arrays, and the others must be hashable.

    Return the trace, the `Var` leaves of `args`, and the structure of the result.
    """
    leaves, structure = jax.tree.flatten(args)
    key = tuple(_Operand((x.shape, x.dtype)) if isinstance(x, Var) else x for x in leaves)
    is_closure = getattr(function, "__closure__", None) and "<locals>" in function.__qualname__
    trace = _trace_call.__wrapped__ if is_closure else _trace_call
    traced, result_structure = trace(function, structure, *key)
    return traced, [leaf for leaf in leaves if isinstance(leaf, Var)], result_structure


@functools.lru_cache(maxsize=2048, typed=True)
def _trace_call(
    function: Callable[..., Any], structure: jax.tree_util.PyTreeDef, *leaves: Any
) -> tuple[TracedFunction, jax.tree_util.PyTreeDef]:
    structures = []

    def call_flattened_function(*arrays: Any) -> list[Any]:
        remaining = iter(arrays)
        args = structure.unflatten(
            next(remaining) if isinstance(x, _Operand) else x for x in leaves
        )
        results, result_structure = jax.tree.flatten(function(*args))
        structures.append(result_structure)
        return results

    return trace_function(
        call_flattened_function, [x.type for x in leaves if isinstance(x, _Operand)]
    ), structures[0]


def map_jaxpr_parameters(
    instruction: Instruction, transform: Callable[[core.ClosedJaxpr], core.ClosedJaxpr]
) -> Instruction:
    """Return `instruction` with `transform` applied to each jaxpr among its parameters.

    These are the bodies of a JAX loop, branch or call. `transform` must preserve their semantics.
    """

    def transform_parameter(value: Any) -> Any:
        if type(value) is tuple:
            return tuple(map(transform_parameter, value))
        return transform(value) if isinstance(value, core.ClosedJaxpr) else value

    parameters = tuple((name, transform_parameter(value)) for name, value in instruction.parameters)
    return attrs.evolve(instruction, parameters=parameters)
