"""The host kernels, which run for variables of dtype string."""

import numpy as np

from graphlax import HostKernelContext, InvalidArgumentError, Resource
from graphlax_variables import assignment, lifetime
from graphlax_variables.registry import family
from graphlax_variables.state import (
    get_ref_output,
    get_variable,
    is_initialized,
    read_input_variable,
    read_variable_value,
)

# These kernels use no JAX function, so they serve on the host too.
family.host_kernel("ReadVariableOp")(assignment.lower_read_variable)
family.host_kernel("_ReadVariablesOp")(assignment.lower_read_variables)
family.host_kernel("AssignVariableOp", "Assign", attributes=["use_locking", "validate_shape"])(
    assignment.lower_assign
)
family.host_kernel("DestroyResourceOp", attributes=["ignore_lookup_error"])(
    lifetime.lower_destroy_resource
)
family.host_kernel("DisableCopyOnRead")(lifetime.lower_no_op)


@family.host_kernel("VarIsInitializedOp", "IsVariableInitialized")
def is_variable_initialized(ctx: HostKernelContext) -> np.ndarray:
    return np.array(is_initialized(get_variable(ctx)))


@family.host_kernel("VariableShape")
def get_variable_shape(ctx: HostKernelContext) -> object:
    shape = read_variable_value(ctx.resource("input"), "input").shape
    return ctx.make_shape_output(shape, ctx.attr("out_type"))


@family.host_kernel("ResourceGather", attributes=["validate_indices", "batch_dims"])
def gather_rows(ctx: HostKernelContext) -> np.ndarray:
    params, indices = np.asarray(read_input_variable(ctx)), ctx.input("indices")
    batch_dims = ctx.attr("batch_dims")
    batch_shape = params.shape[:batch_dims]
    if not 0 <= batch_dims < params.ndim or indices.shape[:batch_dims] != batch_shape:
        raise InvalidArgumentError(
            f"the variable must have a rank above batch_dims={batch_dims} and the batch shape of "
            f"indices, got shapes {list(params.shape)} and {list(indices.shape)}"
        )
    _check_indices(indices, params.shape[batch_dims])
    batch_indices = np.indices(indices.shape, sparse=True)[:batch_dims]
    return params[(*batch_indices, indices, ...)]


@family.host_kernel("ResourceGatherNd")
def gather_slices(ctx: HostKernelContext) -> np.ndarray:
    params, indices = np.asarray(read_input_variable(ctx)), ctx.input("indices")
    if not indices.ndim or indices.shape[-1] > params.ndim:
        raise InvalidArgumentError(
            f"indices.shape[-1] must be at most the variable's rank {params.ndim}, got shape "
            f"{list(indices.shape)}"
        )
    _check_indices(indices, params.shape[: indices.shape[-1]])
    slices = params[(*np.moveaxis(indices, -1, 0), ...)]
    return np.broadcast_to(slices, indices.shape[:-1] + params.shape[indices.shape[-1] :])


@family.host_kernel("ResourceScatterUpdate", "ScatterUpdate", attributes=["use_locking"])
def update_rows(ctx: HostKernelContext) -> Resource | None:
    variable, rows = get_variable(ctx), np.array(read_input_variable(ctx))
    indices, updates = ctx.input("indices"), ctx.input("updates")
    if not rows.ndim or updates.shape not in ((), indices.shape + rows.shape[1:]):
        raise InvalidArgumentError(
            "updates must be a scalar or have shape indices.shape + variable.shape[1:], got "
            f"shapes {list(updates.shape)}, {list(indices.shape)} and {list(rows.shape)}"
        )
    _check_indices(indices, len(rows))
    rows[indices, ...] = updates
    variable.value = rows
    return get_ref_output(ctx, variable)


def _check_indices(indices: np.ndarray, limits: int | tuple[int, ...]) -> None:
    if (is_invalid := (indices < 0) | (indices >= np.array(limits, np.int64))).any():
        raise InvalidArgumentError(
            f"indices must be in [0, {limits}), got {indices[is_invalid][0]} at index "
            f"{np.argwhere(is_invalid)[0].tolist()}"
        )
