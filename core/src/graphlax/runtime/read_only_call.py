"""A repeated direct call that only reads its variables, with their values bound in advance."""

from collections.abc import Sequence
from typing import Any

import attrs
import jax
import numpy as np

from graphlax import variable_store
from graphlax.codegen.error_reporting import RecompileRequired
from graphlax.compat.jax_internals.x64 import call_with_x64
from graphlax.errors import InvalidArgumentError
from graphlax.runtime import executable_budget
from graphlax.runtime.device_arrays import wait_for_results
from graphlax.runtime.lazy_executable import LazyExecutable


@attrs.frozen(eq=False)
class ReadOnlyCall:
    """Runs `executable`, whose results are the model's outputs, without locking the variables.

    Attributes:
        arguments: The arguments of `executable`, with None for each input of the model.
        input_indices: For each input, its index in `arguments` and among the model's inputs.
        write_count: The `variable_store.write_count` for which `arguments` are current.
    """

    executable: LazyExecutable
    arguments: list[Any]
    input_indices: Sequence[tuple[int, int]]
    write_count: int

    def try_compute_outputs(self, inputs: Sequence[Any]) -> Sequence[jax.Array] | None:
        """Return the outputs, or None if a variable may have changed or the program fails."""
        if self.write_count != variable_store.write_count:
            return None
        arguments, has_numpy_input = self.arguments.copy(), False
        for argument_index, input_index in self.input_indices:
            arguments[argument_index] = array = inputs[input_index]
            has_numpy_input = has_numpy_input or type(array) is np.ndarray
        if (function := self.executable.unchecked_function) is not None:
            self.executable.last_use = next(executable_budget.clock)
            outputs = call_with_x64(function, arguments)
        else:
            try:
                outputs = self.executable.compute_results(arguments)
            except (InvalidArgumentError, RecompileRequired):  # The general path handles these.
                return None
        if has_numpy_input:
            wait_for_results(outputs)
        return outputs
