"""Converts variable nodes to the trailing arguments of a model's graph."""

import collections
from collections.abc import Callable, Iterable
from typing import Any

import attrs

from graphlax.graph import Graph, Node, Tensor
from graphlax.importers.graph_def.bodies import REF_VARIABLE_OPS, Body
from graphlax.importers.graph_def.captures import Capture
from graphlax.importers.graph_def.node_defs import NodeDefs
from graphlax.importers.graph_def.nodes import make_argument_node
from graphlax.importers.graph_def.refs import insert_ref_reads
from graphlax.importers.graph_def.schemas import Proto
from graphlax.model import Variable
from graphlax.op_defs import DType, Opaque

VARIABLE_OPS = (*REF_VARIABLE_OPS, "VarHandleOp")


class UniqueNameGenerator:
    """Generates unique variable names."""

    def __init__(self) -> None:
        self._used_names: set[str] = set()
        self._suffix_counts: collections.Counter[str] = collections.Counter()

    def allocate_name(self, requested_name: str) -> str:
        name = base = requested_name.removesuffix(":0") or "Variable"
        while name in self._used_names:
            self._suffix_counts[base] += 1
            name = f"{base}_{self._suffix_counts[base]}"
        self._used_names.add(name)
        return name


class ModelBody(Body):
    """A model's outermost graph. `get_variable` is called for each reachable variable node.

    `find_replacement` may return the variable or the constant that replaces the node of a name.
    """

    def __init__(
        self,
        defs: NodeDefs,
        get_variable: Callable[[Node], Variable] | None = None,
        find_replacement: Callable[[str], Variable | Node | None] = lambda _: None,
    ) -> None:
        super().__init__(defs)
        self._get_variable, self._find_replacement = get_variable, find_replacement
        self._handles: dict[Variable, Tensor] = {}
        self._ref_dtypes: dict[str, DType] = {}

    @property
    def variables(self) -> tuple[Variable, ...]:
        """The variables, in the order of their nodes in the file."""
        return tuple(sorted(self._handles, key=lambda v: self.get_position(self._handles[v].node)))

    def get_node(self, name: str) -> Node:
        replacement = None if name in self._nodes else self._find_replacement(name)
        if isinstance(replacement, Variable):
            self.add_variable(replacement, name)
        elif replacement:
            self.add_node(replacement)
        return super().get_node(name)

    def add_variable(self, variable: Variable, name: str) -> Tensor:
        """Make the node `name` output the handle of `variable`."""
        if variable not in self._handles:
            self._handles[variable] = self.add_node(make_argument_node(name, Opaque.RESOURCE))
        elif name != self._handles[variable].node:
            self.add_node(
                Node(name, "Identity", (self._handles[variable],), {"T": Opaque.RESOURCE})
            )
        return Tensor(name)

    def add_temporary_variable(self, name: str, value: Tensor) -> Tensor:
        """Make the node `name` output the handle of a new variable that contains `value`."""
        dtype = self.get_dtype(value)
        attributes: dict[str, Any] = {
            "dtype": dtype,
            "shape": None,
            "container": "",
            "shared_name": "",
        }
        handle = self.add_node(Node(f"{name}/handle", "VarHandleOp", attrs=attributes))
        attributes = {"dtype": dtype, "validate_shape": False}
        assign = self.add_node(
            Node(f"{name}/assign", "AssignVariableOp", (handle, value), attributes)
        )
        return self.add_node(
            Node(name, "Identity", (handle,), {"T": Opaque.RESOURCE}, (assign.node,))
        )

    def build_graph(self, results: Iterable[Tensor], targets: Iterable[str] = ()) -> Graph:
        graph = super().build_graph(results, targets)
        reachable = {node.name for node in graph.nodes}
        self._handles = {
            v: handle for v, handle in self._handles.items() if handle.node in reachable
        }
        handles = tuple(self._handles[variable].node for variable in self.variables)
        return insert_ref_reads(
            attrs.evolve(graph, arguments=graph.arguments + handles), self._ref_dtypes
        )

    def _connect_inputs(self, node: Node, proto: Proto) -> Node:
        if node.op not in VARIABLE_OPS or self._get_variable is None:
            return self._capture_table(super()._connect_inputs(node, proto))
        if node.op in REF_VARIABLE_OPS:
            self._ref_dtypes[node.name] = node.attrs["dtype"]
        return self.get_node(self.add_variable(self._get_variable(node), node.name).node)

    def _add_external_capture(self, capture: Capture) -> Tensor:
        if capture.variable is None:
            return super()._add_external_capture(capture)
        return self.add_variable(capture.variable, capture.name)
