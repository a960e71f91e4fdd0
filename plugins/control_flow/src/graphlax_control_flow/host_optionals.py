"""The host kernels of the Optional ops, for optionals that contain strings or other host values."""

from typing import Any

import attrs
import numpy as np

from graphlax import HostKernelContext, HostValue, InvalidArgumentError, Opaque, partial_shapes
from graphlax_control_flow.optionals import EMPTY_MESSAGE, Components, Optional
from graphlax_control_flow.registry import family


@attrs.frozen(eq=False)
class HostOptional(HostValue):
    components: Components | None


def _get_components(ctx: HostKernelContext) -> Components | None:
    optional = ctx.input("optional")
    if isinstance(optional, Optional):  # From a branch without host ops.
        return optional.alternatives.get(int(optional.tag))
    if not isinstance(optional, HostOptional):
        raise InvalidArgumentError(
            f"input 'optional' must be an Optional variant, got {type(optional).__name__}"
        )
    return optional.components


@family.host_kernel("OptionalNone", "OptionalFromValue")
def create_optional(ctx: HostKernelContext) -> HostOptional:
    return HostOptional(None if ctx.op == "OptionalNone" else tuple(ctx.inputs()))


@family.host_kernel("OptionalHasValue")
def has_optional_value(ctx: HostKernelContext) -> bool:
    return _get_components(ctx) is not None


@family.host_kernel("OptionalGetValue", attributes=["output_shapes"])
def get_optional_value(ctx: HostKernelContext) -> Components:
    if (components := _get_components(ctx)) is None:
        raise InvalidArgumentError(EMPTY_MESSAGE)
    dtypes, shapes = ctx.attr("output_types"), ctx.attr("output_shapes")
    if len(components) != len(dtypes) or not all(map(_is_compatible, components, dtypes, shapes)):
        actual = [(x.shape, x.dtype) if isinstance(x, np.ndarray) else type(x) for x in components]
        raise InvalidArgumentError(
            f"input 'optional' must have the expected types output_types={dtypes} and "
            f"output_shapes={shapes}, got components of (shape, dtype) {actual}"
        )
    return components


def _is_compatible(value: Any, dtype: Any, shape: Any) -> bool:
    if not isinstance(value, np.ndarray):
        return dtype is Opaque.VARIANT or dtype is Opaque.RESOURCE
    has_dtype = value.dtype == (object if isinstance(dtype, Opaque) else dtype)
    return has_dtype and partial_shapes.are_shapes_compatible(value.shape, shape)
