"""Traces a kernel whose operands have symbolic dimensions."""

from collections.abc import Callable, Sequence

from graphlax import errors
from graphlax.dimensions.dimension import Dimension, find_data_dependent_symbols
from graphlax.dimensions.scope import Guard, KernelTraceLog
from graphlax.family import Kernel
from graphlax.lowering.kernel_tracing import KernelTrace
from graphlax.padding.errors import PaddingUnsupported

# The limit on the comparisons whose outcome is changed to make one trace succeed, beyond one for
# each dimension of the operands.
MAX_OVERRIDE_COUNT = 6


def trace_symbolic_kernel(
    kernel: Kernel,
    trace: Callable[[KernelTraceLog], KernelTrace],
    dimensions: Sequence[Dimension],
) -> KernelTrace:
    """Return the result of `trace`. If it fails, retry with other outcomes of its comparisons.

    For example, adding arrays of shapes `[m]` and `[n]` succeeds under the guard `m == n`.
    """
    overrides: tuple[Guard, ...] | None = ()
    failures: list[Exception] = []
    while overrides is not None and len(overrides) <= MAX_OVERRIDE_COUNT + len(dimensions):
        log = KernelTraceLog(overrides=overrides)
        try:
            return trace(log)
        except Exception as error:  # A lowering for static shapes reports any real error.
            failures.append(error)
            log.retract_scope_guards()
            is_curable = isinstance(error, errors.InvalidArgumentError)
            overrides = log.find_next_overrides() if is_curable else None
    failure, symbols = failures[0], find_data_dependent_symbols(dimensions)
    if isinstance(failure, errors.InvalidArgumentError) and not (
        symbols or kernel.static_shape_reason
    ):
        raise failure
    cause = (
        failure.message
        if isinstance(failure, errors.Error)
        else f"{type(failure).__name__}: {failure}"
    )
    reason = kernel.static_shape_reason or cause.partition("\n")[0]
    raise PaddingUnsupported(f"{kernel.op} requires static shapes: {reason}", symbols) from failure
