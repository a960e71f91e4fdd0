"""Op families as plugins: loading, conflicts, op definitions, resources and effects."""

import importlib.metadata
import runpy
from pathlib import Path

import attrs
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf

import graphlax
from graphlax import OpFamily, plugin_loading, registry
from graphlax.first_party_families import make_install_command_for_origin
from graphlax.testing import raw_op

X = np.float32([1, -2, 3])


def make_constant_relu_family(constant, name="mine", **options):
    family = OpFamily(name)
    family.kernel("Relu", **options)(lambda ctx: jnp.full_like(ctx.input("features"), constant))
    return family


def run_relu(*families, **options):
    return graphlax.convert(tf.nn.relu, families=families, **options)(X).tolist()


def write_entry_point(directory, name, source):
    (directory / f"{name}.py").write_text(source)
    (info := directory / f"{name}-1.2.dist-info").mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.2\n")
    (info / "entry_points.txt").write_text(f"[graphlax]\n{name} = {name}:family\n")
    return importlib.metadata.Distribution.at(info).entry_points[name]


@pytest.mark.parametrize(
    ("name", "source", "reason"),
    [
        ("cannot_import", "import no_such_module", "No module named 'no_such_module'"),
        ("has_no_family", "", "has no attribute 'family'"),
        ("is_not_a_family", "family = 'text'", "must be an OpFamily"),
    ],
)
def test_plugin_load_failure_warns_and_other_plugins_load(
    tmp_path, monkeypatch, name, source, reason
):
    monkeypatch.syspath_prepend(tmp_path)
    valid = write_entry_point(
        tmp_path, "valid", "import graphlax\nfamily = graphlax.OpFamily('valid')"
    )
    with pytest.warns(UserWarning, match=f"plugin '{name}' failed to load"):
        broken, loaded = plugin_loading.load_plugins(
            [valid, write_entry_point(tmp_path, name, source)],
            lambda family: registry.Registry.from_plugins([family]),
        )
    assert reason in broken.error
    assert (loaded.value.name, loaded.version, loaded.error) == ("valid", "1.2", None)


def test_conflicting_kernels_for_one_op_raise():
    with pytest.raises(graphlax.PluginError, match=r"'nn' and 'mine' both register .* Relu"):
        run_relu(make_constant_relu_family(7))
    with pytest.raises(graphlax.PluginError, match=r"'a' and 'b' both register .* Relu"):
        run_relu(
            make_constant_relu_family(7, "a", override=True),
            make_constant_relu_family(8, "b", override=True),
        )


def test_override_applies_only_to_the_conversion_that_passes_it():
    assert run_relu(make_constant_relu_family(7, override=True)) == [7, 7, 7]
    assert run_relu() == [1, 0, 3]
    assert graphlax.supported_ops()["Relu"] == "nn"


def test_backend_kernel_takes_precedence_only_on_its_backend():
    assert run_relu(make_constant_relu_family(7, backend="tpu"), backend="cpu") == [1, 0, 3]
    assert run_relu(make_constant_relu_family(7, backend="tpu"), backend="tpu") == [7, 7, 7]


def test_graph_pass_rewrites_loop_bodies():
    family = OpFamily("passes")
    family.define_op("Flipped", inputs=["x: T"], outputs=["y: T"])

    @family.graph_pass("Flipped")
    def rewrite_flipped_nodes(graph):
        nodes = (attrs.evolve(x, op="Neg") if x.op == "Flipped" else x for x in graph.nodes)
        return attrs.evolve(graph, nodes=tuple(nodes))

    def negate_input_in_loop(x):
        for _ in tf.range(3):
            x = tf.ensure_shape(raw_op("Flipped", [family])(x=x), x.shape)
        return x

    assert graphlax.convert(negate_input_in_loop, families=[family])(X).tolist() == [-1, 2, -3]


GRAPH = """
node { name: "x" op: "Placeholder" attr { key: "dtype" value { type: DT_FLOAT } } }
node { name: "y" op: "Blend" input: ["x", "x"] %s
       attr { key: "N" value { i: 2 } } attr { key: "T" value { type: DT_FLOAT } } }
"""


def run_blend(tmp_path, attributes="", is_defined=True, **options):
    family = OpFamily("blend")
    if is_defined:
        family.define_op(
            "Blend",
            inputs=["parts: N * T"],
            outputs=["sum: T", "count: int32"],
            defaults={"gain": 0.5, "bias": 0.1},
        )

    @family.kernel("Blend", **options)
    def lower_blend(ctx):
        return ctx.attr("gain") * sum(ctx.inputs("parts")), np.int32(len(ctx.inputs("parts")))

    (path := tmp_path / "graph.pbtxt").write_text(GRAPH % attributes)
    outputs = graphlax.load(path, inputs=["x"], outputs=["y:0", "y:1"], families=[family])(X)
    return [output.tolist() for output in outputs]


def test_op_definition_supplies_arguments_and_defaults_of_loaded_node(tmp_path):
    assert run_blend(tmp_path) == [[1, -2, 3], 2]
    assert run_blend(tmp_path, 'attr { key: "gain" value { f: 2 } }') == [[4, -8, 12], 2]
    with pytest.raises(graphlax.UnsupportedOpError, match=r"'blend' has it, but must .* define_op"):
        run_blend(tmp_path, is_defined=False)


def test_unread_attribute_is_rejected_unless_default_or_ignored(tmp_path):
    bias = 'attr { key: "bias" value { f: %s } }'
    with pytest.raises(graphlax.UnsupportedOpError, match=r"(?s)bias=3.0 is not .* node 'y'"):
        run_blend(tmp_path, bias % 3)
    assert run_blend(tmp_path, bias % 0.1) == run_blend(tmp_path, bias % 3, ignore=["bias"])


@graphlax.pytree
@attrs.frozen
class Mean:
    total: jax.Array
    count: jax.Array


MEAN_FAMILY = OpFamily("means")
MEAN_FAMILY.define_op("NewMean", outputs=["handle: resource"], stateful=True)
MEAN_FAMILY.define_op("AddToMean", inputs=["handle: resource", "x: float"], stateful=True)
MEAN_FAMILY.define_op(
    "ReadMean", inputs=["handle: resource"], outputs=["mean: float"], stateful=True
)


@MEAN_FAMILY.kernel("NewMean")
def lower_new_mean(ctx):
    return graphlax.Resource(Mean(np.float32(0), np.int32(0)))


@MEAN_FAMILY.kernel("AddToMean")
def lower_add_to_mean(ctx):
    mean = ctx.resource("handle")
    mean.value = Mean(mean.value.total + ctx.input("x"), mean.value.count + 1)


@MEAN_FAMILY.kernel("ReadMean")
def lower_read_mean(ctx):
    mean = ctx.resource("handle").value
    ctx.check(mean.count > 0, "count must be positive, got {}", mean.count)
    return mean.total / mean.count.astype(np.float32)


def test_plugin_resource_is_threaded_through_loops_and_branches():
    def average_positive_values(values):
        handle = raw_op("NewMean", [MEAN_FAMILY])()
        for value in values:
            if value > 0:
                raw_op("AddToMean", [MEAN_FAMILY])(handle=handle, x=value)
        return raw_op("ReadMean", [MEAN_FAMILY])(handle=handle)

    function = graphlax.convert(average_positive_values, families=[MEAN_FAMILY])
    assert function(X) == 2
    assert jax.jit(jax.grad(function))(X).tolist() == [0.5, 0, 0.5]
    with pytest.raises(graphlax.InvalidArgumentError, match="count must be positive, got 0"):
        function(-abs(X))


def test_function_called_by_kernel_updates_variables():
    family = OpFamily("calls")
    family.define_op(
        "CallTwice", inputs=["x: T", "handle: resource"], outputs=["y: T"], stateful=True
    )

    @family.kernel("CallTwice")
    def lower_call_twice(ctx):
        (once,) = ctx.call(ctx.attr("f"), *ctx.inputs())
        return ctx.call(ctx.attr("f"), once, ctx.resource("handle"))

    calls = tf.Variable(0, name="calls")

    @tf.function
    def double_input(x):
        calls.assign_add(1)
        return 2 * x

    def quadruple_input(x):
        f = double_input.get_concrete_function(x)
        f.add_to_graph()
        return raw_op("CallTwice", [family])(x=x, handle=calls.handle, f=f)

    function = graphlax.convert(quadruple_input, families=[family])
    assert function(X).tolist() == [4, -8, 12]
    assert function.variables == {"calls": 2}


def test_effects_run_once_per_iteration_in_order():
    family, recorded = OpFamily("effects"), []
    family.define_op("Record", inputs=["values: list(T)"], stateful=True)

    @family.kernel("Record")
    def lower_record(ctx):
        ctx.effect(lambda *values: recorded.append([x.item() for x in values]), *ctx.inputs())

    def record_elements(x):
        for i in tf.range(3):
            raw_op("Record", [family])(values=[i, x[i]])
        return x

    graphlax.convert(record_elements, families=[family])(X)
    assert recorded == [[0, 1], [1, -2], [2, 3]]


@pytest.mark.parametrize(
    ("misuse_api", "message"),
    [
        (lambda family: family.kernel(print), "pass the op name"),
        (lambda family: family.graph_pass(print), "requires parentheses"),
        (lambda family: family.kernel("A", backend="cuda"), "backend must be one of"),
        (lambda family: family.kernel("A", "A")(print), "two kernels for A"),
        (lambda family: family.define_op("New", inputs=["x"]), "must have the format .* got 'x'"),
        (lambda family: family.define_op("Relu"), "register only a kernel"),
        (lambda family: family.kernel("Const")(print), "the core implements that op"),
        (lambda family: family.define_op("NewMean"), "NewMean is defined twice"),
        (lambda family: family.graph_pass()(lambda graph: None), "not a Graph"),
        (lambda family: family.kernel("Relu", override=True)(lambda ctx: None), "0 outputs"),
    ],
)
def test_plugin_api_misuse_raises_plugin_error(misuse_api, message):
    family = OpFamily("invalid")
    with pytest.raises(graphlax.PluginError, match=message):
        misuse_api(family)
        run_relu(family, MEAN_FAMILY)


@pytest.mark.parametrize(
    ("origin", "command"),
    [
        (
            {"url": "file:///a%20b/dist/core.whl", "archive_info": {}},
            "pip install --find-links '/a b/dist' graphlax-tensor-array",
        ),
        (
            {"url": "https://example.org/g.git", "vcs_info": {"commit_id": "abc"}},
            "pip install 'git+https://example.org/g.git@abc#subdirectory=plugins/tensor_array'",
        ),
        ({}, "pip install ./plugins/tensor_array  # in a clone of graphlax"),
    ],
)
def test_install_command_uses_the_origin_of_the_core(origin, command):
    assert make_install_command_for_origin(origin, ["tensor_array"]) == command


def test_install_command_for_a_clone_uses_its_plugin_directories(tmp_path):
    (tmp_path / "plugins").mkdir()
    origin = {"url": (tmp_path / "core").as_uri(), "dir_info": {}}
    assert make_install_command_for_origin(origin, ["nn"]) == f"pip install {tmp_path}/plugins/nn"


def test_the_example_plugin_passes_its_cases(monkeypatch):
    directory = Path(__file__).parents[2] / "examples" / "plugin-resampler"
    monkeypatch.syspath_prepend(directory / "src")
    tests = runpy.run_path(str(directory / "tests" / "test_resampler.py"))
    tests["test_resampler"].cases["in-a-loop"].check()
    tests["test_mismatched_data_and_warp_shapes_raise"]()
