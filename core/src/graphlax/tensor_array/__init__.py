"""TensorArray, TensorList, and the element storage that they share.

Each module imports only those below it:

    array, tensor_list    TensorFlow's two containers, with its run-time checks
    element_store         elements with a declared dtype and shape; indices are not checked
    buffers               the dense, ragged and packed representations of the elements
    constraints           element shapes and maximum lengths that are run-time values
    shapes                partial shapes
"""

from graphlax.tensor_array.array import TensorArray
from graphlax.tensor_array.element_store import ElementStore
from graphlax.tensor_array.tensor_list import TensorList

__all__ = ["ElementStore", "TensorArray", "TensorList"]
