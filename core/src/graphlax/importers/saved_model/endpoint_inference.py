"""Infers the input and output tensors of a graph that has no signature."""

from collections.abc import Collection, Container, Iterable, Sequence

import numpy as np

from graphlax.errors import Error, ModelFormatError
from graphlax.first_party_families import get_family_by_op, get_host_family_by_op
from graphlax.graph import Graph, Node, PartialShape, Tensor
from graphlax.importers.feed_suggestions import FeedAnalysis
from graphlax.importers.graph_def.bodies import REQUIRED_FEED_OPS, Body, parse_tensor_name
from graphlax.importers.graph_def.schemas import Proto
from graphlax.importers.graph_def.tensors import MAX_RANK, read_shape
from graphlax.importers.graph_def.toposort import compute_closure
from graphlax.importers.graph_def.variables import VARIABLE_OPS
from graphlax.importers.saved_model.endpoints import read_endpoint, resolve_node_name
from graphlax.importers.saved_model.model_file import ModelFile
from graphlax.op_defs import Opaque
from graphlax.registry import supported_ops

# The ops that train, save or initialize are never part of a prediction.
TRAINING_OP_PREFIXES = (
    *("Assign", "Apply", "ResourceApply", "Scatter", "ResourceScatter"),
    *("Save", "Restore"),
)
SOURCE_OP_PREFIXES = ("Placeholder", "Iterator")
SHAPE_OPS = ("Shape", "ShapeN", "Size", "Rank")
NON_OUTPUT_OPS = ("Const", "Switch", *SHAPE_OPS, *VARIABLE_OPS, *REQUIRED_FEED_OPS)
# These are outputs even if a loss consumes them, as in a training graph.
PREDICTION_OPS = ("Softmax", "LogSoftmax")
MAX_OUTPUT_COUNT = 20


def infer_outputs(file: ModelFile) -> list[Tensor]:
    """Return the last tensors that depend on an input and not on training or saving."""
    body = file.top_level_body
    protos = body.protos
    consumers: dict[str, list[str]] = {name: [] for name in protos}
    for name, proto in protos.items():
        for reference in proto.input:
            if (producer := parse_tensor_name(reference).node) in consumers:
                consumers[producer].append(name)

    def find_descendants(names: Iterable[str], stop_ops: Container[str] = ()) -> set[str]:
        def list_consumers(name: str) -> list[str]:
            return [consumer for consumer in consumers[name] if protos[consumer].op not in stop_ops]

        return set(compute_closure(names, list_consumers))

    training_nodes = find_descendants(name for name in protos if _is_training_node(protos[name]))
    sources = (name for name, proto in protos.items() if proto.op.startswith(SOURCE_OP_PREFIXES))
    candidates = (find_descendants(sources, SHAPE_OPS) or set(protos)) - training_nodes

    savers = (x for x in protos.values() if x.op.startswith(("Save", "Restore")) and x.input)
    prefixes = {parse_tensor_name(saver.input[0]).node for saver in savers}
    filenames = find_descendants(prefixes & protos.keys())

    def is_output(name: str) -> bool:
        op, is_sink = protos[name].op, candidates.isdisjoint(consumers[name])
        is_pivot = name.endswith(("/switch_t", "/switch_f"))
        is_prediction = op in PREDICTION_OPS and not _is_in_scope(name, "while", "cond")
        return is_prediction or (is_sink and op not in NON_OUTPUT_OPS and not is_pivot)

    def has_output_dtype(name: str) -> bool:
        try:
            dtype = body.get_dtype(Tensor(name))
        except Error:
            return False
        return not isinstance(dtype, Opaque) or (dtype is Opaque.STRING and name not in filenames)

    names = [x for x in protos if x in candidates and is_output(x) and has_output_dtype(x)]
    # An Identity that renames a prediction replaces it.
    renamed = {parse_tensor_name(protos[x].input[0]).node for x in names if _is_identity(protos[x])}
    names = [name for name in names if name not in renamed]
    # An unused loop result, such as the counter, is an output only if there is no other.
    names = [name for name in names if protos[name].op != "Exit"] or names
    return [Tensor(name) for name in names[:MAX_OUTPUT_COUNT]]


def _is_training_node(proto: Proto) -> bool:
    is_gradient = _is_in_scope(proto.name, "gradients")
    return proto.op.startswith(TRAINING_OP_PREFIXES) or "Summary" in proto.op or is_gradient


def _is_identity(proto: Proto) -> bool:
    return proto.op == "Identity" and len(proto.input) > 0


def _is_in_scope(name: str, *prefixes: str) -> bool:
    return any(scope.startswith(prefixes) for scope in name.split("/")[:-1])


def infer_inputs(
    file: ModelFile, fetches: Sequence[str], feeds: Sequence[Tensor] = ()
) -> list[Tensor]:
    """Return the tensors that the nodes `fetches` need besides `feeds`.

    They are downstream of the ops that no family implements, and of the host ops of families that
    are not installed. A model that starts with such preprocessing is also useful without it.
    """
    host_families = get_host_family_by_op()
    compiled_ops = (
        op for op, family in get_family_by_op().items() if host_families.get(op) != family
    )
    known_ops = {*supported_ops(), *compiled_ops}

    def has_missing_op(node: Node) -> bool:
        return node.op not in known_ops

    def read_subgraph(extra_feeds: list[Tensor]) -> Graph:
        body = Body(file.node_defs)
        for tensor in dict.fromkeys([*feeds, *extra_feeds]):
            body.feed_tensor(tensor, body.get_dtype(tensor))
        return body.build_graph([], fetches)

    intermediates = FeedAnalysis(read_subgraph([]), has_missing_op).list_intermediate_feeds()
    return intermediates + _list_placeholders(read_subgraph(intermediates))


def infer_shape(file: ModelFile, graph: Graph, argument: str) -> PartialShape:
    """Return the shape of the Reshape that consumes `argument`, or else its recorded shape."""
    constants = {node.name: node.attrs["value"] for node in graph.nodes if node.op == "Const"}
    for node in graph.nodes:
        if node.op == "Reshape" and node.inputs[0].node == argument:
            sizes = constants.get(node.inputs[1].node)
            if isinstance(sizes, np.ndarray):
                return tuple(None if x < 0 else x for x in sizes.ravel()[:MAX_RANK].tolist())
    tensor = parse_tensor_name(argument)
    proto = file.top_level_body.protos.get(tensor.node)
    if proto is None or "_output_shapes" not in proto.attr:
        return None
    recorded = proto.attr["_output_shapes"].list.shape
    return read_shape(recorded[tensor.output]) if tensor.output < len(recorded) else None


def select_outputs(file: ModelFile, inputs: Sequence[str], candidates: Sequence[str]) -> list[str]:
    """Return the `candidates` that depend only on `inputs`.

    If there are none, the inputs of the candidate that uses most of `inputs` are added first.
    """
    named_feeds = _resolve_tensors(file, inputs)
    feeds = _add_inferred_feeds(file, named_feeds, candidates)
    required_by_output = {}
    failure = ModelFormatError(
        "`outputs` is required, because no output tensor can be inferred from `inputs` "
        f"{list(inputs)}"
    )
    for output in candidates:
        try:
            required_by_output[output] = set(_find_required_feeds(file, feeds, [output]))
        except ModelFormatError as error:  # A training graph may have unsaved variables.
            failure = error
    if not required_by_output:
        raise failure
    fed = set(named_feeds)
    if not any(required <= fed for required in required_by_output.values()):
        fed |= max(required_by_output.values(), key=lambda required: len(required & fed))
    return [name for name, required in required_by_output.items() if required <= fed]


def complete_inputs(file: ModelFile, inputs: Sequence[str], outputs: Sequence[str]) -> list[str]:
    """Return `inputs`, followed by the other tensors that `outputs` need."""
    named_feeds = _resolve_tensors(file, inputs)
    required = _find_required_feeds(file, _add_inferred_feeds(file, named_feeds, outputs), outputs)
    return [*inputs, *(str(tensor) for tensor in required if tensor not in named_feeds)]


def _resolve_tensors(file: ModelFile, names: Sequence[str]) -> list[Tensor]:
    return [read_endpoint(file, name, name).tensor for name in names]


def _add_inferred_feeds(
    file: ModelFile, feeds: Sequence[Tensor], outputs: Sequence[str]
) -> Collection[Tensor]:
    # A string feed selects the preprocessing, even if its family is not installed.
    if any(file.top_level_body.get_dtype(tensor) is Opaque.STRING for tensor in feeds):
        return dict.fromkeys(feeds)
    fetches = [resolve_node_name(file, name) for name in outputs]
    return dict.fromkeys([*feeds, *infer_inputs(file, fetches, feeds)])


def _find_required_feeds(
    file: ModelFile, feeds: Collection[Tensor], outputs: Sequence[str]
) -> list[Tensor]:
    """Return the `feeds` that `outputs` depend on, followed by their other placeholders."""
    body = file.make_body()
    for tensor in feeds:
        body.feed_tensor(tensor, body.get_dtype(tensor))
    graph = body.build_graph([], [resolve_node_name(file, name) for name in outputs])
    used = {*graph.targets, *(tensor.node for node in graph.nodes for tensor in node.inputs)}
    fed = [x for x, argument in zip(feeds, graph.arguments, strict=False) if argument in used]
    return fed + _list_placeholders(graph)


def _list_placeholders(graph: Graph) -> list[Tensor]:
    return [Tensor(node.name) for node in graph.nodes if node.op in REQUIRED_FEED_OPS]
