"""Rules for the operations that create, move, reduce and contract arrays."""

from typing import Any

import numpy as np
from jax import lax
from jax.extend.mlir.dialects import stablehlo

from graphlax import UnsupportedOpError
from graphlax_xla import hlo
from graphlax_xla.stablehlo import values
from graphlax_xla.stablehlo.interpreter import Op, Rule


def translate_constant(op: Op) -> Any:
    array = values.read_constant(op.operation)
    is_splat = array.size > 1 and not any(array.strides)
    return lax.full(array.shape, array.flat[0], array.dtype) if is_splat else array


def translate_broadcast_in_dim(op: Op, x: Any) -> Any:
    if not op.shape:
        return x
    axes = op.get_attr("broadcast_dimensions")
    ordered = lax.transpose(x, np.argsort(axes).tolist())  # `lax` takes increasing axes only.
    return lax.broadcast_in_dim(ordered, op.shape, sorted(axes))


def translate_pad_op(op: Op, x: Any, padding_value: Any) -> Any:
    paddings = map(op.get_attr, ("edge_padding_low", "edge_padding_high", "interior_padding"))
    return lax.pad(x, padding_value, list(zip(*paddings, strict=True)))


def translate_slice(op: Op, x: Any) -> Any:
    return lax.slice(
        x, op.get_attr("start_indices"), op.get_attr("limit_indices"), op.get_attr("strides")
    )


def translate_gather(op: Op, x: Any, indices: Any) -> Any:
    dimension_numbers = stablehlo.GatherDimensionNumbers(op.get_attr("dimension_numbers"))
    return hlo.gather_slices(x, indices, dimension_numbers, op.get_attr("slice_sizes"))


def translate_scatter(op: Op, *operands: Any) -> Any:
    if len(operands) != 3:
        raise UnsupportedOpError(
            "stablehlo.scatter must have 3 operands (variadic scatter is not supported), "
            f"got {len(operands)}"
        )
    x, indices, updates = operands
    dimension_numbers = stablehlo.ScatterDimensionNumbers(op.get_attr("scatter_dimension_numbers"))
    has_unique_indices = op.get_attr("unique_indices", False)
    return hlo.scatter_updates(
        x, indices, updates, dimension_numbers, op.regions[0], has_unique_indices
    )


def translate_dot_general(op: Op, lhs: Any, rhs: Any) -> Any:
    dimension_numbers = stablehlo.DotDimensionNumbers(op.get_attr("dot_dimension_numbers"))
    return hlo.compute_dot(lhs, rhs, dimension_numbers, op.dtype)


def translate_convolution(op: Op, lhs: Any, rhs: Any) -> Any:
    dimension_numbers = stablehlo.ConvDimensionNumbers(op.get_attr("dimension_numbers"))
    spatial = dimension_numbers.kernel_spatial_dimensions
    reversal = op.get_attr("window_reversal", ())
    return hlo.compute_convolution(
        lhs,
        lax.rev(rhs, [spatial[i] for i, is_reversed in enumerate(reversal) if is_reversed]),
        dimension_numbers,
        op.dtype,
        window_strides=op.get_attr("window_strides", (1,) * len(spatial)),
        padding=_read_padding(op, len(spatial)),
        lhs_dilation=op.get_attr("lhs_dilation"),
        rhs_dilation=op.get_attr("rhs_dilation"),
        feature_group_count=op.get_attr("feature_group_count"),
        batch_group_count=op.get_attr("batch_group_count"),
    )


def translate_reduction(op: Op, *operands: Any) -> Any:
    operand_count = len(operands) // 2
    return hlo.reduce_axes(
        operands[:operand_count], operands[operand_count:], op.regions[0], op.get_attr("dimensions")
    )


def translate_reduce_window(op: Op, *operands: Any) -> Any:
    operand_count = len(operands) // 2
    return hlo.reduce_window(
        operands[:operand_count], operands[operand_count:], op.regions[0], _read_window(op)
    )


def translate_select_and_scatter(op: Op, x: Any, source: Any, initial: Any) -> Any:
    select, combine = op.regions
    return hlo.apply_select_and_scatter(x, source, initial, select, combine, _read_window(op))


def translate_fft(op: Op, x: Any) -> Any:
    fft_type = lax.FftType[stablehlo.FftTypeAttr(op.get_attr("fft_type")).value]
    return lax.fft(x, fft_type, op.get_attr("fft_length"))


def translate_triangular_solve(op: Op, a: Any, b: Any) -> Any:
    transpose = stablehlo.TransposeAttr(op.get_attr("transpose_a")).value
    return lax.linalg.triangular_solve(
        a,
        b,
        left_side=op.get_attr("left_side"),
        lower=op.get_attr("lower"),
        transpose_a=transpose != "NO_TRANSPOSE",
        conjugate_a=transpose == "ADJOINT",
        unit_diagonal=op.get_attr("unit_diagonal"),
    )


def translate_rng_bit_generator(op: Op, state: Any) -> Any:
    algorithm = stablehlo.RngAlgorithmAttr(op.get_attr("rng_algorithm")).value
    return hlo.generate_random_bits(algorithm, state, op.shape, op.dtype)


def _read_padding(op: Op, rank: int) -> list[tuple[int, int]]:
    return [(low, high) for low, high in op.get_attr("padding", [(0, 0)] * rank)]


def _read_window(op: Op) -> hlo.Window:
    sizes = op.get_attr("window_dimensions")
    dilations = op.get_attr("base_dilations"), op.get_attr("window_dilations")
    return hlo.Window(
        sizes, op.get_attr("window_strides"), _read_padding(op, len(sizes)), *dilations
    )


RULES: dict[str, Rule] = {
    "broadcast_in_dim": translate_broadcast_in_dim,
    "cholesky": lambda op, a: hlo.compute_cholesky(a, op.get_attr("lower", False)),
    "concatenate": lambda op, *parts: lax.concatenate(parts, op.get_attr("dimension")),
    "constant": translate_constant,
    "convolution": translate_convolution,
    "dot_general": translate_dot_general,
    "dynamic_slice": lambda op, x, *starts: hlo.read_dynamic_slice(x, starts, op.shape),
    "dynamic_update_slice": lambda op, x, update, *starts: hlo.update_dynamic_slice(
        x, update, starts
    ),
    "fft": translate_fft,
    "gather": translate_gather,
    "get_dimension_size": lambda op, x: np.array(x.shape[op.get_attr("dimension")], op.dtype),
    "iota": lambda op: lax.broadcasted_iota(op.dtype, op.shape, op.get_attr("iota_dimension")),
    "optimization_barrier": lambda op, *operands: lax.optimization_barrier(operands),
    "pad": translate_pad_op,
    "reduce": translate_reduction,
    "reduce_window": translate_reduce_window,
    "reshape": lambda op, x: lax.reshape(x, op.shape),
    "reverse": lambda op, x: lax.rev(x, op.get_attr("dimensions")),
    "rng_bit_generator": translate_rng_bit_generator,
    "scatter": translate_scatter,
    "sdy.sharding_constraint": lambda op, x: x,
    "select_and_scatter": translate_select_and_scatter,
    "slice": translate_slice,
    "sort": lambda op, *operands: hlo.sort_operands(
        operands, op.regions[0], op.get_attr("dimension", -1)
    ),
    "transpose": lambda op, x: lax.transpose(x, op.get_attr("permutation")),
    "triangular_solve": translate_triangular_solve,
}
