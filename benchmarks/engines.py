"""The engines to compare.

Each `prepare_` function converts `args` to the engine's array type, and returns a callable that
runs `function` on them.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import tensorflow as tf

import graphlax
from benchmarks.timing import make_blocking_call


def prepare_tensorflow(
    function: Callable[..., Any], args: Sequence[Any], **options: Any
) -> Callable[[], list[np.ndarray]]:
    return make_blocking_call(tf.function(function, **options), [tf.constant(arg) for arg in args])


def prepare_tensorflow_xla(
    function: Callable[..., Any], args: Sequence[Any]
) -> Callable[[], list[np.ndarray]]:
    return prepare_tensorflow(function, args, jit_compile=True)


def prepare_tf2jax(
    function: Callable[..., Any], args: Sequence[Any]
) -> Callable[[], list[np.ndarray]]:
    import tf2jax

    converted, variables = tf2jax.convert(tf.function(function), *args)
    jitted = jax.jit(lambda *args: converted(*args)[0])
    return make_blocking_call(jitted, jax.device_put([variables, *args]))


def prepare_onnxruntime(
    function: Callable[..., Any], args: Sequence[Any]
) -> Callable[[], list[np.ndarray]]:
    import onnxruntime
    import tf2onnx

    specs = [tf.TensorSpec(arg.shape, arg.dtype) for arg in args]
    model, _ = tf2onnx.convert.from_function(tf.function(function), specs, opset=17)
    options = onnxruntime.SessionOptions()
    # Spinning threads would occupy the cores while the next engine is timed.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    feeds = {node.name: arg for node, arg in zip(session.get_inputs(), args, strict=True)}
    return make_blocking_call(session.run, [None, feeds])


def prepare_graphlax(
    function: Callable[..., Any], args: Sequence[Any], **options: Any
) -> Callable[[], list[np.ndarray]]:
    with jax.enable_x64(True):
        args = jax.device_put(list(args))
    return make_blocking_call(graphlax.convert(tf.function(function), **options), args)


BASELINES = {
    "TensorFlow": prepare_tensorflow,
    "TF-XLA": prepare_tensorflow_xla,
    "tf2jax": prepare_tf2jax,
}
