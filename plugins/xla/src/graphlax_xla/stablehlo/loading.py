"""Deserialize a module, and specialize its shapes to the given arguments."""

from collections.abc import Sequence
from typing import Any

import jax
from jax.extend import mlir as artifacts
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func, stablehlo
from jax.interpreters import mlir

from graphlax import InvalidArgumentError, ModelFormatError, UnsupportedOpError
from graphlax_xla.stablehlo.values import convert_tensor_type

INNER_MAIN = "graphlax.main"


def specialize_module(
    serialized: bytes, arguments: Sequence[Any], platform_index: int | None
) -> ir.Module:
    try:
        module = artifacts.deserialize_portable_artifact(serialized, ir.Context.current)
        main: Any = ir.SymbolTable(module.operation)["main"]
    except (jax.errors.JaxRuntimeError, KeyError) as error:
        raise ModelFormatError(
            f"attribute 'module' ({len(serialized):,} bytes) is corrupt, or is a StableHLO version "
            f"that JAX {jax.__version__} cannot deserialize: {error}"
        ) from None
    _check_arguments(main.type.inputs[platform_index is not None :], arguments)
    _wrap_main_function(module, main, arguments, platform_index)
    try:
        refined = artifacts.refine_polymorphic_shapes(
            mlir.module_to_bytecode(module), enable_shardy=True
        )
    except jax.errors.JaxRuntimeError as error:  # Usually a failed shape assertion.
        shapes, reason = [list(x.shape) for x in arguments], str(error).splitlines()[0]
        raise InvalidArgumentError(
            "args must satisfy the shape constraints of module, which rejects the argument "
            f"shapes {shapes}: {reason}"
        ) from None
    return ir.Module.parse(refined)


def _check_arguments(types: Sequence[ir.Type], arguments: Sequence[Any]) -> None:
    expected = [convert_tensor_type(tensor_type) for tensor_type in types]
    if len(expected) != len(arguments):
        raise InvalidArgumentError(
            f"args must have one tensor for each of the {len(types)} arguments of module, "
            f"got {len(arguments)}"
        )
    for index, ((shape, dtype), argument) in enumerate(zip(expected, arguments, strict=True)):
        if any(map(jax.export.is_symbolic_dim, argument.shape)):
            raise UnsupportedOpError(
                f"args[{index}] must have a static shape to export a StableHLO module, "
                f"got symbolic shape {list(argument.shape)}"
            )
        has_matching_shape = len(shape) == argument.ndim and all(
            size in (None, actual) for size, actual in zip(shape, argument.shape, strict=True)
        )
        if not has_matching_shape or dtype != argument.dtype:
            raise InvalidArgumentError(
                f"args[{index}] must be {dtype}{list(shape)}, "
                f"got {argument.dtype}{list(argument.shape)}"
            )


def _wrap_main_function(
    module: ir.Module, main: Any, arguments: Sequence[Any], platform_index: int | None
) -> None:
    """Add a new `main`, with static shapes and no platform argument, that calls the original."""
    ir.SymbolTable.set_symbol_name(main, INNER_MAIN)
    main.attributes["sym_visibility"] = ir.StringAttr.get("private")
    declared = main.type.inputs[platform_index is not None :]
    static = [
        ir.RankedTensorType.get(argument.shape, tensor_type.element_type)
        for argument, tensor_type in zip(arguments, declared, strict=True)
    ]
    wrapper = func.FuncOp("main", (static, main.type.results), ip=ir.InsertionPoint(module.body))
    block = wrapper.body.blocks.append(*static)
    with ir.InsertionPoint(block):
        operands = list(map(stablehlo.convert, declared, block.arguments))
        if platform_index is not None:
            index = ir.Attribute.parse(f"dense<{platform_index}> : {main.type.inputs[0]}")
            operands.insert(0, stablehlo.constant(index))
        func.ReturnOp(func.CallOp(main.type.results, INNER_MAIN, operands).results)
