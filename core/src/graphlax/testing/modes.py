"""The execution modes in which a converted function is compared with TensorFlow."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import jax
import numpy as np
import tensorflow as tf

import graphlax
from graphlax.importers.arguments import NARROWED_DTYPES, convert_to_numpy
from graphlax.testing.compare import assert_same
from graphlax.testing.gradients import (
    Gradient,
    apply_output_weights,
    compute_tensorflow_gradients,
    find_inexact_indices,
)

logger = logging.getLogger(__name__)


def run_tensorflow(function: Callable[..., Any], args: Sequence[np.ndarray]) -> Any:
    return jax.tree.map(convert_to_numpy, function(*map(tf.constant, args)))


@attrs.frozen
class Subject:
    """A converted function under test, with its TensorFlow reference and its arguments."""

    reference: Callable[..., Any]
    converted: graphlax.Function
    args: Sequence[np.ndarray]
    compare: Callable[[Any, Any, str], None]
    # With other arguments, a loop might not terminate.
    has_loops: Callable[[], bool]
    is_gradient_required: bool

    def __attrs_post_init__(self) -> None:
        self.converted.trace(*self.args)

    def compute_expected_outputs(self, args: Sequence[np.ndarray]) -> Any:
        """Return TensorFlow's result for `args`, starting from graphlax's variable values."""
        self.reset_tensorflow_variables()
        return run_tensorflow(self.reference, args)

    def reset_tensorflow_variables(self) -> None:
        """Set the `tf.Variable`s to graphlax's values, which undoes TensorFlow's own writes."""
        variables = self.converted.variables
        self.converted.copy_from_tensorflow()
        self.converted.variables = variables
        self.converted.copy_to_tensorflow()

    def make_pure_function(self) -> Callable[..., Any]:
        variables = self.converted.variables
        return lambda *args: self.converted.apply(variables, *args, rng=jax.random.key(0))[0]

    def make_x64_context(self) -> Any:
        """Return a context that enables x64 if JAX would otherwise narrow one of `args`."""
        return jax.enable_x64(any(arg.dtype in NARROWED_DTYPES for arg in self.args))


def check_direct_mode(subject: Subject) -> None:
    expected = subject.compute_expected_outputs(subject.args)
    subject.compare(subject.converted(*subject.args), expected, "direct")
    actual_variables = subject.converted.variables
    subject.converted.copy_from_tensorflow()
    assert_same(actual_variables, subject.converted.variables, tolerance=1e-5, label="variables:")


def check_jit_mode(subject: Subject) -> None:
    with subject.make_x64_context():
        actual = jax.jit(subject.make_pure_function())(*subject.args)
    subject.compare(actual, subject.compute_expected_outputs(subject.args), "jit")


def check_vmap_mode(subject: Subject) -> None:
    """Compare the middle element of a batch of three, to detect a kernel that mixes elements."""
    pairs = zip(subject.args, _make_other_batch_arguments(subject), strict=True)
    batch = [np.stack([other, arg, other]) for arg, other in pairs]
    with subject.make_x64_context():
        actual = jax.jit(jax.vmap(subject.make_pure_function(), axis_size=3))(*batch)
    middle_element = jax.tree.map(lambda batched: np.asarray(batched)[1], actual)
    subject.compare(middle_element, subject.compute_expected_outputs(subject.args), "vmap")


def _make_other_batch_arguments(subject: Subject) -> Sequence[np.ndarray]:
    """Return the arguments for the other batch elements: halved, if TensorFlow accepts that.

    Halving preserves signs, order and symmetry.
    """
    inexact_indices = find_inexact_indices(subject.args)
    if not inexact_indices or subject.has_loops():
        return subject.args
    with np.errstate(invalid="ignore"):
        halved = [
            np.asarray(arg / 2, arg.dtype) if index in inexact_indices else arg
            for index, arg in enumerate(subject.args)
        ]
    try:
        subject.compute_expected_outputs(halved)
    except tf.errors.OpError:
        return subject.args
    return halved


def check_grad_mode(subject: Subject) -> None:
    """Compare every gradient by an argument that TensorFlow defines."""
    argument_indices = find_inexact_indices(subject.args)
    if not argument_indices:
        return _report_missing_gradient(subject, "no argument has a float or complex dtype")
    output_indices = find_inexact_indices(
        jax.tree.leaves(subject.compute_expected_outputs(subject.args))
    )
    if not output_indices:
        return _report_missing_gradient(subject, "no output has a float or complex dtype")
    gradients = compute_tensorflow_gradients(
        subject.reference,
        subject.args,
        subject.reset_tensorflow_variables,
        argument_indices,
        output_indices,
    )
    if not gradients:
        reason = (
            f"TensorFlow defines no gradient of outputs {output_indices} with respect to "
            f"arguments {argument_indices}"
        )
        return _report_missing_gradient(subject, reason)
    for gradient in gradients:
        _compare_gradient(subject, gradient)


def _report_missing_gradient(subject: Subject, reason: str) -> None:
    if subject.is_gradient_required:
        raise AssertionError(
            f"modes includes 'grad', but there is no gradient to compare: {reason}"
        )
    logger.info("mode 'grad' is skipped, since there is no gradient to compare: %s", reason)


def _compare_gradient(subject: Subject, expected: Gradient) -> None:
    pure_function = subject.make_pure_function()

    def compute_loss(*args: Any) -> Any:
        outputs = jax.tree.leaves(pure_function(*args))
        return sum(apply_output_weights(outputs[i], i).sum().real for i in expected.output_indices)

    with subject.make_x64_context():
        actual = jax.jit(jax.grad(compute_loss, list(expected.by_argument_index)))(*subject.args)
    # For a complex argument, JAX's gradient is the conjugate of TensorFlow's.
    actual = tuple(np.conj(x) if np.iscomplexobj(x) else x for x in map(np.asarray, actual))
    subject.compare(actual, tuple(expected.by_argument_index.values()), "grad")


def check_export_mode(subject: Subject) -> None:
    """Lower the function for CUDA and TPU, which requires no such device."""
    for backend, platform in ("gpu", "cuda"), ("tpu", "tpu"):
        converted = subject.converted.with_options(backend=backend, checks=False)
        pure_function = attrs.evolve(subject, converted=converted).make_pure_function()
        with subject.make_x64_context():
            traced = jax.jit(pure_function).trace(*subject.args)
            # A host callback can only be lowered where its accelerator is present.
            if not traced.jaxpr.effects:
                traced.lower(lowering_platforms=(platform,))


MODES = {
    "direct": check_direct_mode,
    "jit": check_jit_mode,
    "vmap": check_vmap_mode,
    "grad": check_grad_mode,
    "export": check_export_mode,
}
