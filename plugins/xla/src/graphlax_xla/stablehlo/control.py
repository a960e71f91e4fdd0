"""Rules for calls, branches and loops."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import lax
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from graphlax_xla.stablehlo import values
from graphlax_xla.stablehlo.interpreter import Op, Rule


def translate_call(op: Op, *operands: Any) -> Any:
    return op.interpreter.get_function(op.get_attr("callee"))(*operands)


def translate_case_op(op: Op, index: Any) -> Any:
    """Translate `case`. An out-of-range `index` selects the last branch."""
    branches = op.regions
    # For a constant index, such as the platform index, the other branches are not translated.
    if isinstance(index, np.ndarray):
        return branches[index if 0 <= index < len(branches) else -1]()
    return lax.switch(lax.select(index < 0, np.int32(len(branches)), index), branches)


def translate_if_op(op: Op, predicate: Any) -> Any:
    true_branch, false_branch = op.regions
    return lax.cond(predicate, true_branch, false_branch)


def translate_while_op(op: Op, *initial: Any) -> Any:
    """Translate `while`. A static trip count produces a scan, which is reverse-differentiable."""
    condition, body = op.regions
    block = op.operation.regions[1].blocks[0]
    pairs = enumerate(zip(block.arguments, _get_block_results(block), strict=True))
    carried_indices = [index for index, (argument, result) in pairs if argument != result]

    def merge_carry(carry: dict[int, Any]) -> list[Any]:
        return [carry.get(index, value) for index, value in enumerate(initial)]

    def extract_carry(state: Sequence[Any]) -> dict[int, Any]:
        return {index: state[index] for index in carried_indices}

    def run_body(carry: dict[int, Any]) -> dict[int, Any]:
        return extract_carry(body(*merge_carry(carry)))

    trip_count = _infer_trip_count(op, initial)
    if trip_count is None:
        return merge_carry(
            lax.while_loop(
                lambda c: condition(*merge_carry(c))[0], run_body, extract_carry(initial)
            )
        )
    return merge_carry(
        lax.scan(lambda c, _: (run_body(c), None), extract_carry(initial), length=trip_count)[0]
    )


def _infer_trip_count(op: Op, initial: Sequence[Any]) -> int | None:
    """Return the trip count of JAX's scan pattern, `while i < stop: i += 1`, or else None."""
    condition, body = (region.blocks[0] for region in op.operation.regions)
    comparison = _get_producer(_get_block_results(condition)[0], "compare")
    if comparison is None or comparison.operands[0] not in list(condition.arguments):
        return None
    index = list(condition.arguments).index(comparison.operands[0])
    increment = _get_producer(_get_block_results(body)[index], "add")
    if increment is None or increment.operands[0] != body.arguments[index]:
        return None

    def get_constant_value(value: ir.Value) -> Any:
        constant = _get_producer(value, "constant")
        return op.scope.get(value) if constant is None else values.read_constant(constant)

    start, stop, stride = (
        initial[index],
        get_constant_value(comparison.operands[1]),
        get_constant_value(increment.operands[1]),
    )
    if not all(isinstance(x, np.ndarray) and x.dtype.kind in "iu" for x in (start, stop, stride)):
        return None
    direction = stablehlo.ComparisonDirectionAttr(
        comparison.attributes["comparison_direction"]
    ).value
    return max(int(stop) - int(start), 0) if direction == "LT" and stride == 1 else None


def _get_block_results(block: ir.Block) -> list[ir.Value]:
    return list(block.operations[-1].operands)


def _get_producer(value: ir.Value, name: str) -> ir.Operation | None:
    operation = getattr(value.owner, "operation", None)  # A block owns its arguments.
    return operation if operation is not None and operation.name == f"stablehlo.{name}" else None


RULES: dict[str, Rule] = {
    "case": translate_case_op,
    "func.call": translate_call,
    "if": translate_if_op,
    "while": translate_while_op,
}
