"""The tensor_array op family: TensorArrays, TensorLists and stacks."""

from graphlax_tensor_array import arrays, host_arrays, host_lists, lists, stacks  # noqa: F401
from graphlax_tensor_array.registry import family

__all__ = ["family"]
