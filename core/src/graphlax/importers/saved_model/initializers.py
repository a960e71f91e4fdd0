"""The model that TensorFlow runs after it restores a checkpoint.

It is a TF1 model's init op, or the initializers of a TF2 model's resources. Only the part that can
affect the variables in use is read, so unused lookup tables and assets cost nothing.
"""

import contextlib
from collections.abc import Collection, Hashable, Iterator

import attrs
import jax

from graphlax.errors import Error
from graphlax.graph import Graph
from graphlax.importers.graph_def.variable_writes import may_write_handle
from graphlax.importers.graph_def.variables import ModelBody
from graphlax.importers.saved_model.init_ops import read_init_op
from graphlax.importers.saved_model.model_file import ModelFile
from graphlax.model import Model, Variable


@contextlib.contextmanager
def annotate_init_errors() -> Iterator[None]:
    try:
        yield
    except Error as error:
        message = f"the init op sets state that the outputs use, and cannot run: {error.message}"
        raise type(error)(message, where=error.where) from None


def read_initializer(file: ModelFile, variables: Collection[Variable]) -> Model | None:
    """Return a model without inputs or outputs, or None if `variables` need no initialization."""
    keys = file.get_state_keys(variables)
    read_graph = _read_resource_initializers if file.objects.nodes else read_init_op

    def read_model() -> Model | None:
        body = file.make_body()
        if (graph := read_graph(file, body, keys)) is None:
            return None
        return Model(graph, (), body.variables, (), jax.tree.structure(None))

    with annotate_init_errors(), file.assets.discard_new_files():
        return file.library.read_model(read_model) if keys else None


def _read_resource_initializers(
    file: ModelFile, body: ModelBody, keys: Collection[Hashable]
) -> Graph | None:
    """Return a graph that calls the required initializers in the order of their objects."""
    required_keys, required_traces = set(keys), []
    for name in reversed(file.objects.list_initializers()):
        if _may_write_keys(file, name, required_keys):
            required_traces.append(name)
            required_keys.update(_get_handle_keys(file, name).values())
    targets: list[str] = []
    for index, name in enumerate(reversed(required_traces)):
        call = file.make_trace_call(body, f":initializer_{index}", name, [])
        targets = [body.add_node(attrs.evolve(call, control_inputs=tuple(targets))).node]
    return body.build_graph([], targets) if targets else None


def _may_write_keys(file: ModelFile, trace: str, keys: Collection[Hashable]) -> bool:
    return any(
        key in keys and may_write_handle(file.library.get_function(trace), handle)
        for handle, key in _get_handle_keys(file, trace).items()
    )


def _get_handle_keys(file: ModelFile, trace: str) -> dict[str, Hashable]:
    """Return the key of each object and shared table that `trace` uses, by its argument node."""
    function = file.library.get_function(trace)
    bound_keys = map(file.get_object_key, reversed(file.objects.get_trace(trace).bound_inputs))
    captures = file.library.captures.get(function, {})
    tables = {name: x.variable.name for name, x in captures.items() if x.variable}
    return {**dict(zip(reversed(function.arguments), bound_keys, strict=False)), **tables}
