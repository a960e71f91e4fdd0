"""Passes the run-time values of symbolic dimensions to the host functions of checks and effects."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from graphlax.dimensions.dimension import Dimension, bind_symbol_values, iterate_dimensions
from graphlax.ir.builder import Builder
from graphlax.ir.values import Var


def bind_runtime_sizes(
    builder: Builder,
    function: Callable[..., Any],
    values: Sequence[Var],
    dimensions: Sequence[Dimension],
) -> tuple[Callable[..., Any], Sequence[Var]]:
    """Return a function like `function`, and its arguments: `values` followed by sizes.

    It removes the padding of `values`, and a message that it returns shows `dimensions` as numbers.
    """
    shapes = [var.shape for var in values]
    dimensions = [*dimensions, *iterate_dimensions(shapes)]
    symbols = sorted({x for size in dimensions for x in size.symbols}, key=lambda x: x.serial)
    sizes = {x: size for x in symbols if (size := builder.get_symbol_value(x))}
    if not sizes:
        return function, values
    symbols, printed_dimensions = list(sizes), dimensions[0].scope.printed_dimensions

    def format_dimension(match: re.Match[str]) -> str:
        size = printed_dimensions.get(match[0])
        return str(size) if size is not None and size.symbols <= set(symbols) else match[0]

    def call_function(*arrays: Any) -> Any:
        with bind_symbol_values(dict(zip(symbols, map(int, arrays[len(shapes) :]), strict=True))):
            pairs = zip(arrays, shapes, strict=False)
            result = function(*(x[(*map(slice, map(int, shape)), ...)] for x, shape in pairs))
            return re.sub("<[^<>]+>", format_dimension, result) if isinstance(result, str) else None

    return call_function, [*values, *(builder.emit_convert(x, np.int32) for x in sizes.values())]
