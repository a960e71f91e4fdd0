"""Padding rules for the JAX loops and branches within a kernel."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from graphlax.dimensions.dimension import has_dimensions
from graphlax.ir.ops import Apply
from graphlax.ir.traversal import count_scan_operands
from graphlax.padding.bucket import resize_buffer
from graphlax.padding.function_padder import FunctionPadder
from graphlax.padding.rules.rule_table import register_function_rule

# Takes the carries and the elements of the scan inputs. Returns the next carries and the elements
# of the scan outputs.
ScanBody = Callable[[list[Any], list[Any]], tuple[list[Any], list[Any]]]


@register_function_rule("cond")
def lower_cond(padder: FunctionPadder, op: Apply, index: Any, *operands: Any) -> Any:
    branches = [functools.partial(padder.call_jaxpr, jaxpr) for jaxpr in op.params["branches"]]
    if (platforms := op.params.get("branches_platforms")) is None:
        return lax.switch(index, branches, operands)
    branch_by_platform = {
        name: branch
        for names, branch in zip(platforms, branches, strict=True)
        for name in names or ["default"]
    }
    return lax.platform_dependent(operands, **branch_by_platform)


@register_function_rule("while")
def lower_while(padder: FunctionPadder, op: Apply, *operands: Any) -> Any:
    """Under a kernel's own `vmap` there is a predicate for each batch element, padding included."""
    params, body_start = op.params, op.params["cond_nconsts"]
    carry_start = body_start + params["body_nconsts"]
    predicate_shape = params["cond_jaxpr"].out_avals[0].shape
    axes = range(len(predicate_shape))
    is_valid = padder.bucket.make_validity_mask(predicate_shape, axes)

    def compute_predicate(carries: list[Any]) -> Any:
        [predicate] = padder.call_jaxpr(params["cond_jaxpr"], [*operands[:body_start], *carries])
        return predicate & is_valid if axes else predicate

    def run_body(carries: list[Any]) -> list[Any]:
        arguments = [*operands[body_start:carry_start], *carries]
        results = padder.call_jaxpr(params["body_jaxpr"], arguments)
        if not axes:
            return results
        is_active = compute_predicate(carries)
        return [
            lax.select(lax.broadcast_in_dim(is_active, old.shape, axes), new, old)
            for new, old in zip(results, carries, strict=True)
        ]

    initials = _resize_carries(padder, operands[carry_start:], params["body_jaxpr"])
    return lax.while_loop(lambda x: jnp.any(compute_predicate(x)), run_body, initials)


@register_function_rule("scan")
def lower_scan(padder: FunctionPadder, op: Apply, *operands: Any) -> Any:
    params, bucket = op.params, padder.bucket
    carry_start, carry_count = count_scan_operands(op)
    input_start = carry_start + carry_count

    def run_body(carries: list[Any], rows: list[Any]) -> tuple[list[Any], list[Any]]:
        results = padder.call_jaxpr(params["jaxpr"], [*operands[:carry_start], *carries, *rows])
        return results[:carry_count], results[carry_count:]

    initials = _resize_carries(padder, operands[carry_start:input_start], params["jaxpr"])
    capacity = bucket.compute_capacity(params["length"])
    arrays = [resize_buffer(x, (capacity, *x.shape[1:])) for x in operands[input_start:]]
    if not has_dimensions(bucket.specialize_sizes(params["length"])):
        return lax.scan(run_body, initials, arrays, capacity, params["reverse"], params["unroll"])
    zero_rows = [
        lax.full(bucket.compute_capacity(aval.shape), 0, aval.dtype)
        for aval in params["jaxpr"].out_avals[carry_count:]
    ]
    scan = _scan_with_skipped_steps if padder.is_differentiable else _scan_with_dynamic_trip_count
    length = bucket.compute_size(params["length"])
    return scan(run_body, initials, arrays, zero_rows, length, capacity, params["reverse"])


def _resize_carries(padder: FunctionPadder, initials: Sequence[Any], body: Any) -> list[Any]:
    pairs = zip(initials, body.out_avals, strict=False)
    return [resize_buffer(x, padder.bucket.compute_capacity(aval.shape)) for x, aval in pairs]


def _scan_with_dynamic_trip_count(
    body: ScanBody,
    initials: list[Any],
    arrays: list[Any],
    zero_rows: list[Any],
    length: Any,
    capacity: int,
    reverse: bool,
) -> Any:
    def run_step(step: Any, state: Any) -> Any:
        index = length - 1 - step if reverse else step
        rows = [
            lax.dynamic_index_in_dim(x, index, keepdims=False, allow_negative_indices=False)
            for x in arrays
        ]
        carries, output_rows = body(state[0], rows)
        return carries, [
            lax.dynamic_update_index_in_dim(output, row, index, 0, allow_negative_indices=False)
            for output, row in zip(state[1], output_rows, strict=True)
        ]

    outputs = [lax.broadcast(row, (capacity,)) for row in zero_rows]
    return lax.fori_loop(np.int32(0), length, run_step, (initials, outputs))


def _scan_with_skipped_steps(
    body: ScanBody,
    initials: list[Any],
    arrays: list[Any],
    zero_rows: list[Any],
    length: Any,
    capacity: int,
    reverse: bool,
) -> Any:
    """Scan all `capacity` rows, since reverse-mode differentiation needs a static trip count."""

    def run_step(carries: list[Any], inputs: Any) -> Any:
        is_valid, rows = inputs
        return lax.cond(is_valid, body, lambda carries, _: (carries, zero_rows), carries, rows)

    is_valid = lax.iota(np.int32, capacity) < length
    return lax.scan(run_step, initials, (is_valid, arrays), reverse=reverse)
