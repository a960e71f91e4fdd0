"""ReadFile, for the model's own assets."""

from graphlax import HostKernelContext, read_asset
from graphlax_media.registry import family


@family.host_kernel("ReadFile")
def read_file(ctx: HostKernelContext) -> bytes:
    return read_asset(ctx.input("filename", rank=0).item())
