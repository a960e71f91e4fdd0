import collections
import dataclasses
import functools
import gc
import weakref

import attrs
import jax
import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import graphlax
from graphlax.importers import import_tf_function
from graphlax.importers.tf_function import source as source_module
from graphlax.op_defs import get_standard_op

X = np.float32([1, 2])
Pair = collections.namedtuple("Pair", "first second")


@attrs.frozen
class Record:
    total: object
    rest: object


def get_variable_names(source):
    return [variable.name for variable in source.variables]


def test_standard_op_has_arguments_and_defaults():
    split = get_standard_op("SplitV")
    assert [argument.name for argument in split.inputs] == ["value", "size_splits", "split_dim"]
    assert split.defaults == {"Tlen": np.int64}
    assert get_standard_op("_FusedConv2D").defaults["dilations"] == (1, 1, 1, 1)
    assert get_standard_op("NoSuchOp") is None


def test_output_structure_is_preserved():
    def make_nested_outputs(x):
        return {"pair": Pair(x, None), "record": Record(x + 1, [2])}

    result = jax.jit(graphlax.convert(make_nested_outputs))(X)
    assert result["pair"].second is None
    np.testing.assert_array_equal(result["record"].total, X + 1)
    assert result["record"].rest == [2]


@dataclasses.dataclass
class Scaled:
    value: object
    scale: int

    def __tf_flatten__(self):
        return (self.scale,), (self.value,)

    @classmethod
    def __tf_unflatten__(cls, metadata, components):
        return cls(*components, *metadata)


def test_class_with_tf_flatten_is_treated_as_a_nest():
    converted, argument = graphlax.convert(lambda x: Scaled(x.value * x.scale, 1)), Scaled(X, 2)
    converted(argument)
    argument.value = 10 * X
    np.testing.assert_array_equal(converted(argument).value, 20 * X)


@pytest.mark.parametrize("make_composite", [tf.ragged.constant, tf.sparse.from_dense])
def test_composite_result_is_accepted_as_an_argument(make_composite):
    double = graphlax.convert(lambda x: x * 2)
    assert graphlax.convert(lambda x: x.values)(
        double(double(make_composite([[1.0]])))
    ).tolist() == [4]


def test_prng_key_argument_is_rejected():
    with pytest.raises(graphlax.UnsupportedOpError, match="must be numeric"):
        graphlax.convert(tf.identity)(jax.random.key(0))


@pytest.mark.parametrize("array", [np.asarray, tf.constant])
@pytest.mark.parametrize("mapping_type", [dict, functools.partial(collections.defaultdict, list)])
def test_dict_key_order_is_preserved(mapping_type, array):
    def concatenate_features(features):
        return {"z": tf.concat(list(features[0].values()), 0), "a": {"y": None, "b": 1}}

    result = graphlax.convert(concatenate_features)([mapping_type(z=array(X), a=array(-X))])
    assert [*result, *result["a"]] == ["z", "a", "y", "b"]
    np.testing.assert_array_equal(result["z"], [*X, *-X])


def test_composite_outputs_become_arrays():
    def make_composite_outputs(x):
        slices = tf.IndexedSlices(x, tf.constant([2, 0]), tf.constant([3]))
        sparse = tf.SparseTensor([[0], [3]], x, [4])
        return slices, sparse, tf.RaggedTensor.from_row_splits(x, [0, 0, 2], validate=False)

    dense, sparse, ragged = graphlax.convert(make_composite_outputs)(X)
    np.testing.assert_array_equal(dense, [2, 0, 1])
    np.testing.assert_array_equal(sparse.indices, [[0], [3]])
    np.testing.assert_array_equal(ragged.nested_row_splits, [[0, 0, 2]])


@pytest.mark.parametrize("signature", [None, [tf.RaggedTensorSpec([None, None])]])
def test_ragged_argument_is_accepted(signature):
    fn = tf.function(lambda x: (x.flat_values, x.row_splits), input_signature=signature)
    values, splits = graphlax.convert(fn)(tf.ragged.constant([[1.0], [2.0, 3.0]]))
    np.testing.assert_array_equal(values, [1, 2, 3])
    np.testing.assert_array_equal(splits, [0, 1, 3])


def test_python_values_are_static_and_traces_are_bounded(monkeypatch):
    monkeypatch.setattr(source_module, "MAX_TRACES", 3)
    source = import_tf_function(lambda x, n: x * tf.cast(n, tf.float32))
    first, arrays = source.bind_arguments((X, 1), {})
    assert len(arrays) == 1 and arrays[0] is X
    assert source.bind_arguments((tf.constant(X), 1), {})[0] is first
    assert all(source.bind_arguments((X, n), {})[0] is not first for n in (True, 1.0, 2))
    assert source.bind_arguments((X, 1), {})[0] is not first


def test_symbolic_sizes_trace_as_unknown():
    shape = jax.export.symbolic_shape("b, 2")
    model, _ = import_tf_function(tf.square).bind_arguments(
        (jax.ShapeDtypeStruct(shape, np.float32),), {}
    )
    assert model.inputs[0].shape == (None, 2)


def import_declared_identity(dtype):
    return import_tf_function(
        tf.function(lambda x: x, input_signature=[tf.TensorSpec([None], dtype)])
    )


@pytest.mark.parametrize(
    ("value", "dtype"),
    [([1, 2], "float32"), (np.float64([1.5]), "float32"), (np.int64([7]), "int8"), ([], "int32")],
)
def test_values_are_converted_to_a_declared_dtype(value, dtype):
    _, (array,) = import_declared_identity(dtype).bind_arguments((value,), {})
    np.testing.assert_array_equal(array, np.array(value, dtype), strict=True)


@pytest.mark.parametrize(
    ("value", "dtype", "message"),
    [
        ([1.5], "int32", "must have dtype int32, got float64"),
        ([300], "int8", "range of int8, got 300"),
        ([-1], "uint64", "range of uint64, got -1"),
        ([1e300], "float32", "range of float32"),
        ([1], "bool", "must have dtype bool"),
        ([[1.0]], "float32", r"shape \[\?\], got \[1, 1\]"),
        (["a"], "float32", "must have dtype float32"),
        ([[1], [1, 2]], "float32", "convertible to an array"),
    ],
)
def test_values_incompatible_with_the_spec_are_rejected(value, dtype, message):
    with pytest.raises(graphlax.InvalidArgumentError, match=message):
        import_declared_identity(dtype).bind_arguments((value,), {})


NONSTANDARD_ARRAYS = {
    "big-endian": np.array(2, ">f4"),
    "keras-variable": keras.Variable(2.0),
    "scalar-bfloat16-tensor": tf.constant(2, tf.bfloat16),
}


@pytest.mark.parametrize("array", NONSTANDARD_ARRAYS.values(), ids=NONSTANDARD_ARRAYS)
def test_nonstandard_array_is_accepted_as_an_argument(array):
    assert graphlax.convert(tf.square)(array) == 4


def test_concrete_function_accepts_nests_keywords_and_its_static_values():
    fn = tf.function(lambda parts, scale=2: (parts["a"] - parts["b"][0]) * scale)
    spec = tf.TensorSpec([2])
    converted = graphlax.convert(fn.get_concrete_function({"b": [spec], "a": spec}, 3))
    np.testing.assert_array_equal(converted(parts={"a": X, "b": [[1, 1]]}), [0, 3])
    with pytest.raises(graphlax.InvalidArgumentError, match="static value 3"):
        converted({"a": X, "b": [X]}, 4)


def test_declared_input_uses_its_default_value(tmp_path):
    root = tf.Module()
    root.fn = tf.function(lambda x, y=5.0: x + y, input_signature=[tf.TensorSpec([])] * 2)
    tf.saved_model.save(root, tmp_path)
    assert [graphlax.convert(x.fn)(1.0) for x in (root, tf.saved_model.load(tmp_path))] == [6, 6]


def test_pruned_tf1_function_is_converted():
    wrapped = tf.compat.v1.wrap_function(
        lambda x: tf.add(x, x, "y"), [tf.TensorSpec([2], name="x")]
    )
    np.testing.assert_array_equal(graphlax.convert(wrapped.prune("x:0", "y:0"))(X), 2 * X)


def test_int64_variable_is_shared_and_synchronized_only_on_request():
    v = tf.Variable(np.int64(2**40), name="v")
    add, get = graphlax.convert(lambda: v.assign_add(1)), import_tf_function(lambda: v + 0)
    add()
    (variable,) = get.bind_arguments((), {})[0].variables
    assert (variable.name, int(variable.resource.value), int(v)) == ("v", 2**40 + 1, 2**40)
    get.copy_to_tensorflow()
    v.assign_add(1)
    assert int(variable.resource.value) == 2**40 + 1
    get.copy_from_tensorflow()
    assert int(add()) == 2**40 + 3


def test_new_conversion_reads_the_current_tensorflow_value():
    v = tf.Variable(1.0)
    earlier = graphlax.convert(lambda: v + 0)
    assert earlier() == 1
    v.assign(2.0)
    assert earlier() == 1
    assert graphlax.convert(lambda: v + 0)() == 2


def test_variable_is_accepted_as_an_argument():
    converted = graphlax.convert(lambda v, x: v * x)
    assert [converted(tf.Variable(value), np.float32(2)) for value in (1.0, 3.0)] == [2, 6]


def test_deleted_function_frees_its_variables():
    v = tf.Variable(1.0)
    source = import_tf_function(lambda: v + 0)
    resource = weakref.ref(source.bind_arguments((), {})[0].variables[0].resource)
    del source
    gc.collect()
    assert resource() is None


class Scaler(tf.Module):
    def __init__(self):
        self.a, self.b = tf.Variable(2.0), tf.Variable(3.0, trainable=False)

    def apply_affine_map(self, x):
        return x * self.a + self.b

    @tf.function
    def apply_traced_affine_map(self, x):
        return self.apply_affine_map(x)

    __call__ = apply_affine_map


@pytest.mark.parametrize("method", [None, "apply_affine_map", "apply_traced_affine_map"])
def test_module_variables_are_discovered_before_the_first_call(method):
    module = Scaler()
    source = import_tf_function(getattr(module, method) if method else module)
    assert [(v.name, v.trainable) for v in source.variables] == [
        ("Variable", True),
        ("Variable_1", False),
    ]


def test_traced_function_variables_are_discovered_before_the_first_call():
    v = tf.Variable(1.0, name="v")
    fn = tf.function(lambda x: x * v)
    fn(X)
    assert get_variable_names(import_tf_function(fn)) == ["v"]


@pytest.mark.parametrize("library", [keras, tf_keras], ids=["keras", "tf_keras"])
def test_keras_model_is_converted_with_its_variables(library):
    dense = library.layers.Dense
    model = library.Sequential(
        [library.Input((2,)), dense(2, name="a", trainable=False), dense(1, name="b")], name="net"
    )
    variables = import_tf_function(model).variables
    assert [(v.name.removeprefix("net/"), v.trainable) for v in variables] == [
        ("a/kernel", False),
        ("a/bias", False),
        ("b/kernel", True),
        ("b/bias", True),
    ]
    np.testing.assert_allclose(graphlax.convert(model)(X[None]), model(X[None]), rtol=1e-6)


@pytest.mark.parametrize("library", [keras, tf_keras], ids=["keras", "tf_keras"])
def test_unbuilt_keras_model_creates_variables_on_the_first_call(library):
    model = library.Sequential([library.layers.Dense(1)])
    converted = graphlax.convert(model)
    assert converted.variables == graphlax.convert(lambda x: model(x)).variables == {}
    np.testing.assert_allclose(converted(X[None]), model(X[None]), rtol=1e-6)
    assert len(converted.variables) == 2


def test_captured_iterator_is_rejected():
    iterator = iter(tf.data.Dataset.range(3))
    with pytest.raises(
        graphlax.UnsupportedOpError, match="iterators, queues and summary writers are not supported"
    ):
        graphlax.convert(lambda x: x + iterator.get_next())(np.int64(1))


def test_variables_created_by_the_first_call_persist():
    v, optimizer = keras.Variable(1.0, name="v"), keras.optimizers.SGD(0.25, momentum=0.5)

    @tf.function
    def apply_gradient(gradient):
        optimizer.apply([gradient], [v])
        return v + 0

    converted = graphlax.convert(apply_gradient)
    assert [converted(np.float32(1)) for _ in range(2)] == [0.75, 0.375]


def test_saved_model_loaded_by_tensorflow_is_converted(affine_directory):
    loaded = tf.saved_model.load(affine_directory)
    for function in (loaded, loaded.signatures["serving_default"]):
        converted = graphlax.convert(function)
        assert converted.variables.keys() == {"w", "b"}
        np.testing.assert_array_equal(converted(x=X[None])["y"], [[17, 30]])


def test_ref_variable_error_suggests_graphlax_load(tmp_path):
    v1 = tf.compat.v1
    with tf.Graph().as_default(), v1.Session() as session:
        v = v1.get_variable("v", initializer=2.0, use_resource=False)
        session.run(v.initializer)
        x = v1.placeholder(tf.float32)
        v1.saved_model.simple_save(session, str(tmp_path / "model"), {"x": x}, {"y": x * v})
    with pytest.raises(graphlax.UnsupportedOpError, match=r"graphlax\.load"):
        graphlax.convert(tf.saved_model.load(tmp_path / "model").signatures["serving_default"])


def test_critical_section_is_executed():
    section = tf.CriticalSection()
    assert graphlax.convert(lambda x: section.execute(lambda: x + 1))(np.float32(1)) == 2
