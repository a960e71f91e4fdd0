import copy
import cProfile
import gc
import logging
import pickle
import sys
import tracemalloc
import weakref

import jax
import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import graphlax
from graphlax.importers import import_tf_function
from graphlax.importers.tf_function import source as source_module
from graphlax.runtime.function import get_source
from graphlax.testing import assert_same, normal

SHAPES = [(3, 4), (5, 4), (7, 4), (2, 4), (1, 4), (6, 4)]


def make_input(*shape):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape) / 8


def make_source(function):
    return get_source(graphlax.convert(function))


def bind_model(source, *shapes):
    return source.bind_arguments(tuple(make_input(*shape) for shape in shapes), {})[0]


def list_traced_shapes(source, shapes=SHAPES):
    return [bind_model(source, shape).inputs[0].shape for shape in shapes]


def assert_matches_tensorflow(converted, reference, shapes=SHAPES):
    for shape in shapes:
        x = make_input(*shape)
        np.testing.assert_allclose(converted(x), reference(x).numpy(), 1e-5, 1e-6, strict=True)


def test_one_model_serves_a_varying_dimension():
    source = make_source(lambda x: x * 2)
    first, *others = (bind_model(source, (size, 4)) for size in (3, 5, 9, 2, 100))
    assert first.inputs[0].shape == (3, 4) and bind_model(source, (3, 4)) is first
    assert others[0].inputs[0].shape == (None, 4) and len(set(others)) == 1


def test_further_dimensions_relax_and_sizes_below_two_stay_static():
    shapes = [(3, 4), (5, 4), (6, 7), (8, 4), (1, 9), (0, 3), (1, 1)]
    expected = [(3, 4), (None, 4), (None, None), (None, None), (1, None), (0, None), (1, 1)]
    assert list_traced_shapes(make_source(tf.tanh), shapes) == expected


def test_call_structures_relax_separately():
    source = make_source(lambda x, scale: x * scale)
    calls = [(3, 1.0), (5, 2.0), (7, 1.0)]
    models = [source.bind_arguments((make_input(size), scale), {})[0] for size, scale in calls]
    assert [model.inputs[0].shape for model in models] == [(3,), (5,), (None,)]


@pytest.mark.parametrize("transform", [jax.jit, jax.grad, lambda f: lambda x: jax.vmap(f)(x[None])])
def test_transformed_calls_keep_exact_traces(transform):
    source, shapes = make_source(tf.reduce_sum), []

    def record_shape(x):
        shapes.append(source.bind_arguments((x,), {})[0].inputs[0].shape)
        return x.sum()

    assert list_traced_shapes(source, [(2,), (3,)]) == [(2,), (None,)]
    for size in 4, 5:
        transform(record_shape)(make_input(size))
    assert shapes == [(4,), (5,)]


def test_composite_arguments_keep_exact_traces():
    converted = graphlax.convert(lambda x: tf.sparse.to_dense(x) * (x.shape[0] or 0))
    for size in 2, 3, 4:
        assert converted(tf.sparse.from_dense(tf.ones(size))).tolist() == [size] * size


def count_rows_in_loop(x):
    total = 0
    for size in x.shape:
        total += size or 0
    return x * total


def unstack_with_fallback(x):
    try:
        return tf.unstack(x)[-1]
    except ValueError:
        return x[0]


@tf.autograph.experimental.do_not_convert
def read_size_with_bare_except(x):
    try:
        return x * int(x.shape[0])
    except:  # noqa: E722
        return x


class SizeInBuild(keras.layers.Layer):
    def build(self, input_shape):
        self.scale = input_shape[0] or 1

    def call(self, x):
        return x * self.scale


class SizeInCall(keras.layers.Layer):
    def call(self, x):
        return x * (x.shape[0] or 1)


def scale_by_static_size(x):
    size = tf.get_static_value(tf.shape(x)[0])
    return x if size is None else x * float(size)


UNKNOWN_READS = {
    "comparison": lambda x: x if x.shape[0] == 7 else -x,
    "or": lambda x: x * (x.shape[0] or 1),
    "len": lambda x: x * isinstance(len(x), int),
    "as_list": lambda x: x * (x.shape.as_list()[0] or 1),
    "equality": lambda x: x * float(x.shape == x[:5].shape),
    "equality-with-static": lambda x: x * float(tf.TensorShape([7, 4]) == x.shape),
    "num_elements": lambda x: x * (x.shape.num_elements() or 1),
    "is_fully_defined": lambda x: x * float(x.shape.is_fully_defined()),
    "is_compatible_with": lambda x: x * float(x.shape.is_compatible_with([7, 4])),
    "dims": lambda x: x * (x.shape.dims[0].value or 1),
    "slice": lambda x: x * (x.shape[:1][0] or 1),
    "tuple": lambda x: x * (tuple(x.shape)[0] or 1),  # noqa: RUF015
    "string": lambda x: x * len(f"{x.shape}"),
    "spec": lambda x: x * float(tf.TensorSpec.from_tensor(x) == tf.TensorSpec([7, 4])),
    "numpy": lambda x: x * (np.array(x.shape)[0] or 1),
    "intermediate": lambda x: x * (tf.concat([x, x], 0).shape[0] or 1),
    "loop-body": lambda x: tf.map_fn(lambda row: row * (x.shape[0] or 1), x),
    "nested-function": lambda x: tf.function(lambda y: y * (y.shape[0] or 1))(x),
    "keras-shape": lambda x: x * isinstance(keras.ops.shape(x)[0], int),
    "keras-int-shape": lambda x: x * (tf_keras.backend.int_shape(x)[0] or 1),
    "keras-build": lambda x: SizeInBuild()(x),
    "keras-call": lambda x: SizeInCall()(x),
    "for": count_rows_in_loop,
    "static-value": scale_by_static_size,
    "except": unstack_with_fallback,
    "bare-except": read_size_with_bare_except,
}


@pytest.mark.parametrize("autograph", [True, False])
@pytest.mark.parametrize("case", UNKNOWN_READS)
def test_reading_an_unknown_dimension_keeps_exact_traces(case, autograph, caplog):
    function = UNKNOWN_READS[case]
    if case == "len" and not autograph:
        function = tf.autograph.to_graph(function)  # Only AutoGraph supports `len` of a tensor.
    function = tf.function(function, autograph=autograph)
    with caplog.at_level(logging.INFO, source_module.logger.name):
        assert list_traced_shapes(make_source(function), SHAPES[:3]) == SHAPES[:3]
    (record,) = (x for x in caplog.records if x.name == source_module.logger.name)
    assert "reads a static dimension" in record.message
    assert function.experimental_get_tracing_count() == 3


def test_function_that_reads_a_size_matches_tensorflow():
    function = UNKNOWN_READS["comparison"]
    assert_matches_tensorflow(graphlax.convert(function), tf.function(function))


def test_one_shape_runs_the_python_code_once():
    calls = []
    source = make_source(lambda x: calls.append(None) or x)
    assert list_traced_shapes(source, [(3, 4)] * 3) == [(3, 4)] * 3 and len(calls) == 1


def accumulate_rows(x):
    total = tf.zeros(x.shape[1:])
    for row in x:
        if row[0] > 1:
            total += row
    return total


def compute_gradient(x):
    with tf.GradientTape() as tape:
        tape.watch(x)
        loss = tf.reduce_mean(tf.nn.softmax(x) ** 2)
    return tape.gradient(loss, x)


def build_keras_model(library):
    layers = library.layers
    x = library.Input([4])
    hidden = layers.LSTM(3, return_sequences=True)(layers.Reshape([2, 2])(x))
    hidden = layers.LayerNormalization()(layers.MultiHeadAttention(2, 2)(hidden, hidden))
    return library.Model(x, layers.Dense(2)(layers.Flatten()(hidden)))


class LazyLinear(tf.Module):
    weights = None

    @tf.function
    def __call__(self, x):
        if self.weights is None:
            self.weights = tf.Variable(make_input(x.shape[-1], 2))
        return x @ self.weights


RELAXABLE_FUNCTIONS = {
    "known-dimension": lambda: lambda x: x / x.shape[-1] + x.shape[1:].num_elements(),
    "rank": lambda: lambda x: x * (x.shape.rank + len(x.shape) + x.ndim),
    "dynamic-shape": lambda: lambda x: tf.reshape(x, [tf.shape(x)[0], 2, 2]),
    "autograph": lambda: accumulate_rows,
    "scan": lambda: lambda x: tf.scan(tf.add, x),
    "gradient": lambda: compute_gradient,
    "keras-layer": lambda: keras.layers.Dense(2),
    "keras": lambda: build_keras_model(keras),
    "tf_keras": lambda: build_keras_model(tf_keras),
    "lazy-variable": LazyLinear,
}


@pytest.mark.parametrize("case", RELAXABLE_FUNCTIONS)
def test_relaxed_trace_matches_tensorflow(case):
    function = RELAXABLE_FUNCTIONS[case]()
    converted = graphlax.convert(function).trace(make_input(3, 4))
    assert list_traced_shapes(get_source(converted), [(5, 4), (7, 4)]) == [(None, 4)] * 2
    assert_matches_tensorflow(converted, tf.function(function), [(7, 4)])


def test_user_code_never_receives_an_unknown_dimension():
    sizes = []
    list_traced_shapes(make_source(lambda x: sizes.append(x.shape[0]) or x))
    assert sizes == [shape[0] for shape in SHAPES]


@pytest.mark.parametrize("scale", [lambda x: 2, lambda x: x.shape[0] or 0])
def test_speculative_traces_do_not_stay_in_tensorflow(scale):
    inner = tf.function(lambda x: x * scale(x))
    outer = tf.function(lambda x: inner(x))
    list_traced_shapes(make_source(outer), SHAPES[:2])
    for function in inner, outer:
        shapes = [x.inputs[0].shape for x in function._list_all_concrete_functions()]
        assert shapes == SHAPES[:2]


def test_nested_function_is_traced_once_for_repeated_calls():
    calls = []
    inner = tf.function(lambda x: calls.append(None) or x * 2)
    source = make_source(lambda x: inner(inner(inner(x))))
    assert list_traced_shapes(source, SHAPES[:3]) == [(3, 4), (None, 4), (None, 4)]
    assert len(calls) == 3


@pytest.mark.parametrize("is_nested", [False, True])
def test_choice_among_existing_traces_is_preserved(is_nested):
    inner = tf.function(lambda x: x * (x.shape[0] or -1))
    for size in 7, None:
        inner.get_concrete_function(tf.TensorSpec([size, 4]))
    function = (lambda x: inner(x)) if is_nested else inner
    assert_matches_tensorflow(graphlax.convert(function), inner)


def test_choice_among_restored_traces_is_preserved(tmp_path):
    module = tf.Module()
    module.scale = tf.function(lambda x: x * (x.shape[0] or -1))
    for size in 7, None:
        module.scale.get_concrete_function(tf.TensorSpec([size, 4]))
    tf.saved_model.save(module, tmp_path)
    assert_matches_tensorflow(graphlax.convert(tf.saved_model.load(tmp_path).scale), module.scale)


def test_function_that_reduces_retracing_is_relaxed():
    source = make_source(tf.function(lambda x: x + 1, reduce_retracing=True))
    assert list_traced_shapes(source, SHAPES[:4])[1:] == [(None, 4)] * 3


def test_function_that_reduces_retracing_and_reads_a_size_is_not_relaxed():
    function = tf.function(lambda x: x * (x.shape[0] or -1), reduce_retracing=True)
    assert list_traced_shapes(make_source(function)) == SHAPES


def test_seeded_op_has_a_counter_for_each_shape():
    def add_noise(x):
        return x + tf.random.uniform([], seed=1)

    assert_matches_tensorflow(graphlax.convert(add_noise), tf.function(add_noise), SHAPES * 2)


def test_squeeze_without_axis_keeps_exact_traces():
    assert list_traced_shapes(make_source(tf.squeeze)) == SHAPES


def test_op_without_a_kernel_keeps_exact_traces():
    # For a static shape, `tf.shape` is a constant.
    source = import_tf_function(lambda x: tf.shape(x), supported_ops=())
    assert list_traced_shapes(source) == SHAPES


def test_rejection_keeps_the_earlier_relaxed_trace():
    source = make_source(lambda x: x / x.shape[1])
    expected = [(3, 4), (None, 4), (5, 6), (None, 4), (7, 6)]
    assert list_traced_shapes(source, [(3, 4), (5, 4), (5, 6), (7, 4), (7, 6)]) == expected


def test_failed_relaxation_is_not_repeated():
    calls = []
    source = make_source(lambda x: calls.append(None) or tf.unstack(x))
    assert list_traced_shapes(source) == SHAPES and len(calls) == len(SHAPES) + 1


def build_fixed_length_model():
    x = keras.Input([3, 2])
    return keras.Model(x, keras.layers.ReLU()(x))


STATIC_ERRORS = {
    "keras-input": (
        build_fixed_length_model(),
        [[(2, 3, 2)], [(4, 3, 2)], [(4, 5, 2)]],
    ),
    "equal-dimensions": (
        lambda x, y: tf.nn.sigmoid_cross_entropy_with_logits(x, y)[:1],
        [[(3,), (3,)], [(4,), (4,)], [(4,), (1,)]],
    ),
}


@pytest.mark.parametrize("case", STATIC_ERRORS)
def test_static_shape_error_is_raised(case):
    function, (*valid_calls, invalid_call) = STATIC_ERRORS[case]
    source = make_source(function)
    models = [bind_model(source, *shapes) for shapes in valid_calls]
    assert None in models[-1].inputs[0].shape
    with pytest.raises(ValueError, match=r"(?i)shape|dimension"):
        bind_model(source, *invalid_call)
    assert bind_model(source, *valid_calls[-1]) is models[-1]


def test_indivisible_size_raises_the_static_error():
    converted = graphlax.convert(lambda x: tf.reshape(x, [-1, 2]))
    assert [len(converted(make_input(size))) for size in (4, 6)] == [2, 3]
    with pytest.raises(ValueError, match="divisible"):
        converted(make_input(7))


def test_empty_list_has_the_static_element_shape():
    def scale_by_large_values(x):
        return tf.map_fn(lambda scale: x * scale, tf.boolean_mask(x, x > 100))

    converted = graphlax.convert(scale_by_large_values)
    assert_matches_tensorflow(converted, tf.function(scale_by_large_values), SHAPES[:3])


def test_variable_updates_match_tensorflow():
    total = tf.Variable(tf.zeros(4))

    def accumulate_mean(x):
        return total.assign_add(tf.reduce_mean(x, 0))

    assert_matches_tensorflow(graphlax.convert(accumulate_mean), tf.function(accumulate_mean))


def test_custom_gradient_that_reads_a_size_keeps_exact_traces():
    @tf.custom_gradient
    def scale_gradient(x):
        return tf.identity(x), lambda dy: dy * (dy.shape[0] or 1)

    assert list_traced_shapes(make_source(lambda x: scale_gradient(x))) == SHAPES


def test_custom_gradient_that_fails_to_trace_keeps_exact_traces():
    @tf.custom_gradient
    def reverse_gradient(x):
        return tf.identity(x), lambda dy: tf.stack(tf.unstack(dy)[::-1])

    assert list_traced_shapes(make_source(lambda x: reverse_gradient(x))) == SHAPES


def test_pickle_contains_the_relaxed_trace():
    function = RELAXABLE_FUNCTIONS["dynamic-shape"]()
    converted = graphlax.convert(function).trace(make_input(3, 4)).trace(make_input(5, 4))
    assert_matches_tensorflow(pickle.loads(pickle.dumps(converted)), tf.function(function))


def test_deep_copy_has_a_relaxed_model_with_its_own_variables():
    source = make_source(LazyLinear())
    original = [bind_model(source, shape) for shape in SHAPES[:2]][-1]
    copied_source = copy.deepcopy(source)
    copied = [bind_model(copied_source, shape) for shape in [(3, 4), (9, 4)]][-1]
    assert copied.graph is original.graph
    assert copied.variables[0].resource is not original.variables[0].resource


def test_existing_hooks_are_restored():
    trace_hook = sys.gettrace()
    with cProfile.Profile():
        profile_hook = sys.getprofile()
        list_traced_shapes(make_source(lambda x: x * (x.shape[0] or 1)), SHAPES[:2])
        assert sys.getprofile() is profile_hook and sys.gettrace() is trace_hook


def test_trace_count_is_bounded(monkeypatch):
    monkeypatch.setattr(source_module, "MAX_TRACES", 3)
    source = make_source(lambda x, scale: x * scale)
    models = weakref.WeakSet(
        source.bind_arguments((make_input(size), scale), {})[0]
        for scale in range(4)
        for size in (2, 3, 4)
    )
    gc.collect()
    assert len(models) == 3


def test_new_shapes_need_no_trace_and_no_memory():
    calls = []
    source = make_source(lambda x: calls.append(None) or x)
    list_traced_shapes(source, [(20_001,), (20_000,)])
    call_count, buffer = len(calls), make_input(20_000)
    tracemalloc.start()
    for size in range(10_001, 1, -1):
        source.bind_arguments((buffer[:size],), {})
    gc.collect()
    allocated_bytes, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert len(calls) == call_count and allocated_bytes < 50_000


@pytest.mark.parametrize("make_layer", [lambda: keras.layers.Dense(2), keras.layers.ReLU])
def test_library_loop_over_a_static_dimension_keeps_exact_traces(make_layer):
    layer = keras.layers.TimeDistributed(make_layer())
    traced = tf.function(lambda x: layer(x))
    converted = graphlax.convert(traced)
    for shape in (3, 5, 4), (2, 3, 4), (2, 4, 4):
        assert_same(converted(normal(*shape)), traced(normal(*shape)))
