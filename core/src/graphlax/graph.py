"""The immutable graph that importers produce, passes rewrite and the lowering consumes."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import attrs

from graphlax.op_defs import DType, OpDef, get_standard_op

# None represents an unknown rank, or an unknown dimension.
PartialShape = tuple[int | None, ...] | None


class Tensor(NamedTuple):
    """One output of a node. `output` indexes the flattened outputs, as in a GraphDef."""

    node: str
    output: int = 0

    def __str__(self) -> str:
        return f"{self.node}:{self.output}"


@attrs.frozen(eq=False)
class Node:
    """One application of an op.

    Attributes are plain values, with defaults filled in: `int`, `float`, `bool`, `str`, `DType`,
    `PartialShape`, a NumPy array or `Text` for a tensor, `Graph` for a function, and tuples of
    these for lists.
    """

    name: str
    op: str
    inputs: tuple[Tensor, ...] = ()
    attrs: Mapping[str, Any] = {}
    control_inputs: tuple[str, ...] = ()
    # Set only for a custom op that the model file or a plugin defines.
    custom_definition: OpDef | None = None
    # For a node that was inlined from a function: its description there, for error messages.
    location: str | None = None

    @property
    def definition(self) -> OpDef | None:
        return self.custom_definition or get_standard_op(self.op)

    @property
    def output_dtypes(self) -> tuple[DType | None, ...]:
        outputs = self.definition.outputs if self.definition else ()
        return tuple(dtype for output in outputs for dtype in output.get_dtypes(self.attrs))

    @property
    def input_dtypes(self) -> tuple[DType | None, ...]:
        inputs = self.definition.inputs if self.definition else ()
        return tuple(dtype for argument in inputs for dtype in argument.get_dtypes(self.attrs))

    @property
    def predecessors(self) -> list[str]:
        """The names of the nodes that must run before this one."""
        return [*(tensor.node for tensor in self.inputs), *self.control_inputs]


@attrs.frozen(eq=False)
class Graph:
    """A function: a whole model, a loop body or a branch.

    `arguments` name nodes of op `_Arg`, whose attribute `T` is the dtype. A variable is an
    argument like any other. `nodes` run in order, so each follows its data and control inputs;
    only a TF1 `Merge` may refer to a later node. Every node is needed by `results` or by `targets`,
    which are the nodes that run only for their effects; only arguments may be unused.
    Effects must also be ordered by edges, since a graph break reorders nodes.
    """

    name: str
    arguments: tuple[str, ...]
    nodes: tuple[Node, ...]
    results: tuple[Tensor, ...]
    targets: tuple[str, ...] = ()

    def __repr__(self) -> str:
        return f"<Graph {self.name!r} of {len(self.nodes)} nodes>"


def get_function_attrs(node: Node) -> dict[str, list[Graph]]:
    """Return the functions in each attribute of `node` that is a function or a list of them."""
    functions = {}
    for name, value in node.attrs.items():
        items = value if isinstance(value, tuple) else (value,)
        if graphs := [item for item in items if isinstance(item, Graph)]:
            functions[name] = graphs
    return functions


def list_functions(node: Node) -> list[Graph]:
    """Return the functions in all attributes of `node`."""
    return [function for graphs in get_function_attrs(node).values() for function in graphs]


def map_functions(node: Node, transform: Callable[[Graph], Graph]) -> Node:
    """Return `node` with each function in its attributes replaced by `transform(function)`."""

    def map_value(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(map_value, value))
        return transform(value) if isinstance(value, Graph) else value

    return attrs.evolve(node, attrs={name: map_value(x) for name, x in node.attrs.items()})


def describe_node(node: str, op: str, function: str) -> str:
    """Return the description of a node that error messages use."""
    return f"node {node!r} ({op}) in function {function!r}"


def get_node_location(node: Node, graph: Graph) -> str:
    return node.location or describe_node(node.name, node.op, graph.name)
