"""The loss that mode "grad" differentiates, and TensorFlow's gradients of it."""

import functools
import logging
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import jax
import jax.numpy as jnp
import numpy as np
import tensorflow as tf

from graphlax.importers.arguments import convert_to_numpy
from graphlax.testing.dtypes import cast_sample, normal

logger = logging.getLogger(__name__)


@attrs.frozen
class Gradient:
    """TensorFlow's gradient of the loss over the outputs at `output_indices`."""

    output_indices: Sequence[int]
    by_argument_index: dict[int, np.ndarray]


def find_inexact_indices(arrays: Sequence[np.ndarray]) -> list[int]:
    return [index for index, x in enumerate(arrays) if jnp.issubdtype(x.dtype, jnp.inexact)]


def apply_output_weights(output: Any, output_index: int) -> Any:
    """Return `output` times seeded random weights. The loss is the real part of the sum."""
    weights = normal(*output.shape, seed=output_index)
    return output * cast_sample(weights, np.dtype(output.dtype.name))


def compute_tensorflow_gradients(
    function: Callable[..., Any],
    args: Sequence[np.ndarray],
    reset_variables: Callable[[], None],
    argument_indices: Sequence[int],
    output_indices: Sequence[int],
) -> list[Gradient]:
    """Return the gradients that TensorFlow defines between the given arguments and outputs.

    `function(*args)` itself must succeed. One op without a gradient makes TensorFlow raise for the
    whole function. Each argument is then differentiated separately, over the outputs that allow it.
    """
    differentiate = functools.partial(_compute_tape_gradient, function, args, reset_variables)
    gradients = [differentiate(argument_indices, output_indices)]
    if gradients[0] is None and len(argument_indices) * len(output_indices) > 1:
        for index in argument_indices:
            differentiate_subset = functools.partial(differentiate, [index], is_subset=True)
            if defined_indices := [i for i in output_indices if differentiate_subset([i])]:
                gradients.append(differentiate_subset(defined_indices))
    return [gradient for gradient in gradients if gradient and gradient.by_argument_index]


def _compute_tape_gradient(
    function: Callable[..., Any],
    args: Sequence[np.ndarray],
    reset_variables: Callable[[], None],
    argument_indices: Sequence[int],
    output_indices: Sequence[int],
    is_subset: bool = False,
) -> Gradient | None:
    """Return the gradient, or None if an op's gradient function is missing or fails to run."""
    # A tape differentiates all outputs of a `tf.function` by all inputs, so a subset is retraced.
    is_retraced = is_subset and hasattr(function, "python_function")
    callee = function.python_function if is_retraced else function  # type: ignore[attr-defined]

    def compute_selected_outputs(sources: dict[int, Any]) -> list[Any]:
        tensors = [sources[i] if i in sources else tf.constant(x) for i, x in enumerate(args)]
        leaves = jax.tree.leaves(callee(*tensors))
        return [leaves[index] for index in output_indices]

    reset_variables()
    sources = {index: tf.constant(args[index]) for index in argument_indices}
    try:
        with tf.GradientTape() as tape:
            tape.watch(sources)
            outputs = (
                tf.function(compute_selected_outputs) if is_retraced else compute_selected_outputs
            )(sources)
            products = map(apply_output_weights, outputs, output_indices)
            losses = [tf.math.real(tf.reduce_sum(product)) for product in products]
        gradients = tape.gradient(losses, sources)
    except (KeyError, IndexError):  # These subclasses of LookupError indicate a bug.
        raise
    except (LookupError, NotImplementedError, tf.errors.OpError) as error:
        message = "TensorFlow cannot differentiate outputs %s by arguments %s: %s"
        logger.info(message, output_indices, argument_indices, error)
        return None
    arrays = {
        i: convert_to_numpy(tf.convert_to_tensor(x)) for i, x in gradients.items() if x is not None
    }
    return Gradient(output_indices, arrays)
