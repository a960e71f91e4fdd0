"""Runs a model file, or a single node, in TensorFlow."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import attrs
import jax
import numpy as np
import tensorflow as tf

from graphlax import variable_store
from graphlax.errors import Error
from graphlax.graph import Node
from graphlax.host_values import is_string_array
from graphlax.importers.arguments import convert_to_numpy
from graphlax.importers.interface import ModelSelection
from graphlax.importers.saved_model.model_file import ModelFile
from graphlax.importers.signatures import Signature
from graphlax.model import Model, TensorSpec
from graphlax.op_defs import Opaque

tf1 = tf.compat.v1

MAX_MESSAGE_CHARACTERS = 600

# Takes the inputs by name, and returns the outputs in the model's order.
Runner = Callable[[Mapping[str, np.ndarray]], list[np.ndarray]]


@contextlib.contextmanager
def convert_tensorflow_errors() -> Iterator[None]:
    try:
        yield
    except (tf.errors.OpError, ValueError, KeyError, RuntimeError, TypeError) as error:
        reason = getattr(error, "message", str(error))[-MAX_MESSAGE_CHARACTERS:].strip()
        raise Error(
            f"TensorFlow raised {type(error).__name__} while running the model: {reason}"
        ) from error


@attrs.frozen
class Oracle:
    """The `model` that graphlax read from `file` for `selection`, as TensorFlow runs it."""

    file: ModelFile
    selection: ModelSelection
    model: Model
    signature: Signature

    def load_runner(self) -> Runner:
        if self.selection.function:
            return self._load_saved_function(self.selection.function)
        return self._load_session()

    @property
    def _tags(self) -> list[str]:
        return list(self.file.meta.meta_info_def.tags)

    def _load_saved_function(self, function_path: str) -> Runner:
        root = tf.saved_model.load(str(self.file.path.parent), self._tags)

        def run_function(inputs: Mapping[str, np.ndarray]) -> list[np.ndarray]:
            arguments = jax.tree.map(
                lambda x: tf.constant(inputs[x.name]) if isinstance(x, TensorSpec) else x,
                dict(self.signature.parameters),
            )
            positional = [arguments.pop(name) for name in self.signature.positional]
            # The reference to `root` keeps the variables alive.
            function = functools.reduce(_get_child, function_path.split("."), root)
            return list(map(convert_to_numpy, jax.tree.leaves(function(*positional, **arguments))))

        return run_function

    def _load_session(self) -> Runner:
        file, graph, specs = self.file, self.model.graph, self.model.inputs
        feed_names = [
            name if ":" in name else f"{name}:0" for name in graph.arguments[: len(specs)]
        ]
        session = tf1.Session(graph=tf.Graph(), config=tf1.ConfigProto(device_count={"GPU": 0}))
        with session.graph.as_default():
            if file.format == "SavedModel" and not self.selection.checkpoint:
                tf1.saved_model.load(session, self._tags, str(file.path.parent), clear_devices=True)
                feeds = {name: session.graph.get_tensor_by_name(name) for name in feed_names}
            else:
                feeds = self._import_graph(feed_names)
                self._assign_variables(session)
        results = [_get_original_tensor_name(str(tensor)) for tensor in graph.results]
        fetches = [feeds.get(name, session.graph.get_tensor_by_name(name)) for name in results]
        targets = [name for name in graph.targets if name in file.top_level_body]
        run = session.make_callable([fetches, targets], list(feeds.values()))
        return lambda inputs: list(map(convert_to_numpy, run(*(inputs[x.name] for x in specs))[0]))

    def _import_graph(self, feed_names: Sequence[str]) -> dict[str, Any]:
        """Import the graph, and return placeholders of any shape that replace `feed_names`."""
        graph_def = tf1.GraphDef.FromString(self.file.graph_def.SerializeToString())
        for node in graph_def.node:
            node.ClearField("device")
        pairs = zip(feed_names, self.model.inputs, strict=True)
        feeds = {
            name: tf1.placeholder(_get_tf_dtype(spec), name="graphlax_input")
            for name, spec in pairs
        }
        tf1.import_graph_def(graph_def, feeds, name="")
        return feeds

    def _assign_variables(self, session: Any) -> None:
        """Assign the values that graphlax read.

        The graph's own Saver requires all variables, and a checkpoint may contain only some.
        """
        names = self.model.graph.arguments[len(self.model.inputs) :]
        for name, variable in zip(names, self.model.variables, strict=True):
            stored = variable.resource.value
            if isinstance(stored, jax.Array) or is_string_array(stored):
                handle = session.graph.get_tensor_by_name(f"{name}:0")
                value = np.asarray(variable_store.read_value(variable.resource))
                if handle.dtype == tf.resource:
                    session.run(tf.raw_ops.AssignVariableOp(resource=handle, value=value))
                else:
                    session.run(tf.raw_ops.Assign(ref=handle, value=value, validate_shape=False).op)


def _get_tf_dtype(spec: TensorSpec) -> Any:
    return tf.string if spec.dtype is Opaque.STRING else spec.dtype


def _get_child(parent: Any, name: str) -> Any:
    if isinstance(parent, Mapping):
        return parent[name]
    return parent[int(name)] if isinstance(parent, Sequence) else getattr(parent, name)


def _get_original_tensor_name(name: str) -> str:
    """The importer names a node that it inserts after the tensor that the node forwards."""
    node, output, *_ = name.split(":")
    return f"{node}:{output if output.isdigit() else 0}"


def run_node(node: Node, inputs: Sequence[np.ndarray]) -> list[np.ndarray] | None:
    """Return the outputs of `node` for `inputs`, or None if TensorFlow cannot run it eagerly."""
    try:
        outputs = getattr(tf.raw_ops, node.op)(**dict(_list_raw_op_keywords(node, inputs)))
    except (tf.errors.OpError, AttributeError, TypeError, ValueError):
        return None
    return list(map(convert_to_numpy, tf.nest.flatten(outputs)))


def _list_raw_op_keywords(node: Node, inputs: Sequence[np.ndarray]) -> Iterator[tuple[str, Any]]:
    assert node.definition is not None
    tensors, inferred_attrs = map(tf.constant, inputs), set()
    for argument in node.definition.inputs:
        values = [next(tensors) for _ in argument.get_dtypes(node.attrs)]
        yield argument.name, values if argument.is_list else values[0]
        inferred_attrs |= {argument.type_attr, argument.number_attr, argument.type_list_attr}
    yield from ((name, value) for name, value in node.attrs.items() if name not in inferred_attrs)
