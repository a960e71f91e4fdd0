"""XlaCallModule, which contains a JAX function that jax2tf has serialized as StableHLO."""

from typing import Any

from graphlax import XlaOpKernelContext
from graphlax_xla.binary_attrs import read_binary_attr
from graphlax_xla.registry import family


@family.kernel(
    "XlaCallModule",
    ignore=["Sout", "disabled_checks", "use_shardy_partitioner", "version"],
    static_shape_reason="the StableHLO module is refined for the exact shapes of its arguments",
)
def lower_call_module(ctx: XlaOpKernelContext) -> list[Any]:
    from graphlax_xla import stablehlo  # MLIR's dialects are slow to import, and rarely needed.

    # The translated module runs on any backend. Its CPU branch is the reference, so select that.
    platforms = ctx.attr("platforms")
    platform_index = platforms.index("CPU") if "CPU" in platforms else 0
    return stablehlo.call_module(
        read_binary_attr(ctx, "module"),
        ctx.inputs("args"),
        platform_index if len(platforms) > 1 else None,
    )
