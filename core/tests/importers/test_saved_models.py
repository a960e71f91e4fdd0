import collections
import shutil

import keras
import numpy as np
import pytest
import tensorflow as tf

import graphlax
from graphlax.importers import import_file

tf1 = tf.compat.v1
X = np.float32([[1, 1]])
State = collections.namedtuple("State", "h c")


def get_variable_values(source):
    return {variable.name: np.asarray(variable.resource.value) for variable in source.variables}


def test_signature_accepts_keyword_and_positional_arguments(affine_directory):
    loaded = graphlax.load(affine_directory)
    np.testing.assert_array_equal(loaded(x=X)["y"], [[14, 26]])
    np.testing.assert_array_equal(loaded([[0, 1]])["y"], [[13, 24]])
    with pytest.raises(graphlax.InvalidArgumentError, match="did you mean 'x'"):
        loaded(xx=X)
    trainable = {v.name: v.trainable for v in import_file(affine_directory).variables}
    assert trainable == {"w": True, "b": False}


@pytest.mark.parametrize(
    "relative_path", ["saved_model.pb", "..", "variables", "variables/variables"]
)
def test_parent_and_child_paths_resolve_to_the_model(affine_directory, relative_path):
    assert get_variable_values(import_file(affine_directory / relative_path)).keys() == {"w", "b"}


@pytest.mark.parametrize(
    ("name", "message"),
    [("m.keras", "convert"), ("m.h5", "convert"), ("m.tflite", "Lite"), ("m.index", "no graph")],
)
def test_error_names_the_unsupported_format(tmp_path, name, message):
    (tmp_path / name).write_bytes(b"data")
    with pytest.raises(graphlax.ModelFormatError, match=f"{name}.*{message}"):
        import_file(tmp_path / name)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"signature": "serving"}, "one of \\['serving_default'\\]"),
        ({"function": "call"}, "__call__"),
        ({"tags": "train"}, "\\['serve'\\]"),
        ({"outputs": ["why"]}, "node of the graph, got 'why'"),
    ],
)
def test_invalid_option_error_lists_the_valid_values(affine_directory, options, message):
    with pytest.raises(graphlax.ModelFormatError, match=message):
        import_file(affine_directory, **options)


class Cell(tf.Module):
    def __init__(self):
        self.calls = tf.Variable(np.int64(0), name="calls")
        self.offset = tf.constant([100, 200])

    @tf.function
    def run_step(self, inputs, state, double=False, *, z=None, a=None):
        self.calls.assign_add(1)
        h = inputs["x"] + state.h + tf.cast(self.offset, state.h.dtype)
        return State(h * 2 if double else h, None if z is None else z - a)


def test_saved_function_selects_the_matching_trace(tmp_path):
    root = tf.Module()
    root.cell = Cell()
    floats, ints = np.float32([1, 2]), np.int32([1, 2])
    calls = [
        (({"x": floats}, State(floats, floats)), {"double": True}),
        (({"x": floats}, State(floats, floats)), {}),
        (({"x": ints}, State(ints, ints)), {}),
        (({"x": ints},), {"state": State(ints, ints), "z": 5 * ints, "a": ints}),
    ]
    expected = [root.cell.run_step(*args, **kwargs) for args, kwargs in calls]
    tf.saved_model.save(root, tmp_path)
    loaded = graphlax.load(tmp_path, function="cell.run_step")
    for (args, kwargs), state in zip(calls, expected, strict=True):
        result = loaded(*args, **kwargs)
        np.testing.assert_array_equal(result.h, state.h.numpy(), strict=True)
        np.testing.assert_array_equal(result.c, state.c)
    assert loaded.variables == {"calls": 8}
    with pytest.raises(graphlax.InvalidArgumentError, match="no saved trace"):
        loaded({"y": floats}, State(floats, floats))


def test_array_argument_selects_the_trace_on_every_call(tmp_path):
    root = tf.Module()
    root.f = tf.function(lambda x, double: State(2 * x if double else x, x))
    root.f(X, True), root.f(X, False)
    tf.saved_model.save(root, tmp_path)
    loaded = graphlax.load(tmp_path, function="f")
    states = [loaded(X, np.array(double)) for double in (True, False)]
    assert [state.h[0, 0] for state in states] == [2, 1]
    assert type(states[0]) is type(states[1])


def test_function_name_may_contain_a_dot(tmp_path):
    root = tf.Module()
    root.steps = {"v1.5": tf.function(lambda x: -x, input_signature=[tf.TensorSpec([])])}
    tf.saved_model.save(root, tmp_path, signatures={})
    assert graphlax.load(tmp_path, function="steps.v1.5")(2) == -2


def test_sliced_tf2_checkpoint_restores_variables_and_slots(tmp_path):
    root = tf.Module()
    root.v = tf.Variable(np.arange(600.0).reshape(200, 3), name="v")
    root.optimizer = tf1.train.MomentumOptimizer(0.5, 0.9)
    root.step = tf.function(lambda: root.optimizer.apply_gradients([(root.v + 0, root.v)]) and None)
    root.step()
    policy = tf.train.experimental.MaxShardSizePolicy(2000)
    options = tf.saved_model.SaveOptions(experimental_sharding_callback=policy)
    tf.saved_model.save(root, tmp_path, options=options)
    actual = get_variable_values(import_file(tmp_path, function="step"))
    np.testing.assert_array_equal(actual.pop("v"), root.v.numpy(), strict=True)
    np.testing.assert_array_equal(*actual.values(), root.optimizer.get_slot(root.v, "momentum"))


def test_checkpoint_option_overrides_the_saved_weights(affine_directory, tmp_path):
    other = tf.train.Checkpoint(b=tf.Variable([0.0, 1.0]), w=tf.Variable(tf.eye(2)))
    other.save(tmp_path / "other")
    np.testing.assert_array_equal(
        graphlax.load(affine_directory, checkpoint=tmp_path)(X)["y"], [[1, 2]]
    )


def save_checkpoint(prefix, **options):
    with tf1.Session() as session:
        session.run(tf1.global_variables_initializer())
        return tf1.train.Saver(**options).save(session, str(prefix))


@pytest.mark.parametrize("use_resource", [False, True])
def test_partitioned_variable_is_restored_with_any_shard_count(tmp_path, tf1_graph, use_resource):
    table = np.arange(600, dtype=np.float32).reshape(300, 2)

    def build_graph(shard_count):
        partitioner = tf1.fixed_size_partitioner(shard_count)
        options = {"partitioner": partitioner, "use_resource": use_resource}
        tf.identity(tf1.get_variable("table", initializer=tf.constant(table), **options), "y")

    build_graph(3)
    prefix = save_checkpoint(tmp_path / "model", sharded=True)
    np.testing.assert_array_equal(graphlax.load(prefix, outputs="y")()[0], table)
    with tf.Graph().as_default():
        build_graph(2)
        tf1.train.Saver().export_meta_graph(str(tmp_path / "two.meta"))
    loaded = graphlax.load(tmp_path / "two.meta", outputs="y", checkpoint=f"{prefix}.index")
    np.testing.assert_array_equal(loaded()[0], table)


@pytest.mark.parametrize("name", ["", "."])
def test_checkpoint_prefix_may_be_empty(tmp_path, tf1_graph, name):
    tf1.get_variable("v", initializer=2.0)
    prefix = save_checkpoint(f"{tmp_path}/{name}")
    for path in (tmp_path, prefix, f"{prefix}.meta"):
        assert get_variable_values(import_file(path, outputs="v")) == {"v": 2}
    assert get_variable_values(import_file(f"{prefix}.meta", outputs="v", checkpoint=prefix)) == {
        "v": 2
    }


def test_two_signature_keys_may_alias_one_tensor(tmp_path, tf1_graph):
    x = tf1.placeholder(tf.float32, [], "x")
    with tf1.Session() as session:
        tf1.saved_model.simple_save(session, str(tmp_path / "model"), {"a": x, "b": x}, {"y": -x})
    loaded = graphlax.load(tmp_path / "model")
    assert loaded(a=2, b=2) == loaded(a=2) == loaded(b=2) == {"y": -2}
    with pytest.raises(graphlax.InvalidArgumentError, match="are aliases of input"):
        loaded(a=2, b=3)


def test_signature_without_outputs_updates_variables(tmp_path):
    root = tf.Module()
    root.total = tf.Variable(1.0, name="total")

    @tf.function(input_signature=[tf.TensorSpec([], name="x")])
    def increment_total(x):
        root.total.assign_add(x)
        return {}

    tf.saved_model.save(root, tmp_path, {"first": increment_total, "second": increment_total})
    loaded = graphlax.load(tmp_path, signature="second")
    assert (loaded(x=2), loaded.variables) == ({}, {"total": 3})


def test_chunked_saved_model_is_rejected(tmp_path):
    for name in ("saved_model.cpb", "fingerprint.pb"):
        (tmp_path / name).write_bytes(b"data")
    with pytest.raises(graphlax.ModelFormatError, match="cpb is a chunked SavedModel"):
        import_file(tmp_path)


def test_saver_var_list_may_rename_and_omit_variables(tmp_path, tf1_graph):
    kept = tf1.get_variable("kept", initializer=2.0, trainable=False)
    tf1.get_variable("omitted", initializer=3.0)
    save_checkpoint(tmp_path / "old" / "model", var_list={"renamed": kept})
    directory = shutil.move(tmp_path / "old", tmp_path / "new")
    (variable,) = import_file(directory, outputs=["kept"]).variables
    assert (variable.name, variable.resource.value, variable.trainable) == ("kept", 2, False)
    with pytest.raises(graphlax.ModelFormatError, match="value for variable 'omitted'"):
        import_file(directory, outputs=["omitted"])


def test_tf1_saved_model_runs_init_op_and_initializes_local_variables(tmp_path, tf1_graph):
    x, y = (tf1.placeholder(tf.float32, [], name) for name in "xy")
    saved, computed = (tf1.get_variable(name, initializer=1.0) for name in ("saved", "computed"))
    local = tf1.get_local_variable("local", [2000], initializer=tf1.ones_initializer())
    inner = tf.multiply(x, saved, "inner")
    outputs = {"sum": inner + y + tf.reduce_sum(local), "x": inner, "computed": computed + 0}
    signature = tf1.saved_model.predict_signature_def({"a": x, "b": y}, outputs)
    builder = tf1.saved_model.Builder(str(tmp_path / "model"))
    with tf1.Session() as session:
        session.run(tf1.global_variables_initializer())
        init = tf.group(saved.assign(5.0), computed.assign(tf.strings.to_number("1")))
        builder.add_meta_graph_and_variables(session, ["serve"], {"only": signature}, main_op=init)
    builder.add_meta_graph(["train"])
    directory = builder.save(as_text=True).decode()

    assert graphlax.load(directory, outputs=["sum"])(a=2, b=3) == {"sum": 2013}
    assert graphlax.load(directory, outputs=["x"])(2) == {"x": 10}
    assert graphlax.load(directory, outputs=["x"])(a=2, b=3) == {"x": 10}
    assert graphlax.load(directory, outputs=["inner:0"], tags=["train"])(2) == [10]
    with pytest.raises(graphlax.InvalidArgumentError, match="at most 0 positional arguments"):
        graphlax.load(directory, outputs=["sum"])(2, 3)
    with pytest.raises(graphlax.UnsupportedOpError, match=r"(?s)init op.*StringToNumber"):
        graphlax.load(directory)


def test_keras_export_matches_the_model(tmp_path):
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(3, "silu", name="layer")])
    model.export(tmp_path, verbose=False)
    loaded = graphlax.load(tmp_path)
    assert sorted(name.partition("layer/")[2] for name in loaded.variables) == ["bias", "kernel"]
    np.testing.assert_allclose(*loaded(X).values(), model(X), rtol=1e-5)
