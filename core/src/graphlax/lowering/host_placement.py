"""Decides which nodes run on the host: those with strings, and those without a compiled kernel."""

from collections.abc import Collection, Iterator

from graphlax.control_flow import is_loop
from graphlax.graph import Graph, Node, Tensor
from graphlax.lowering.graph_passes import get_called_functions
from graphlax.op_defs import Opaque
from graphlax.registry import CORE_OPS, Registry

FORWARDING_OPS = frozenset({"Identity", "IdentityN", "_ReadRef"})


def has_strings(node: Node) -> bool:
    """Return whether an input, an output or an element type of `node` is a string."""
    dtypes = (*node.input_dtypes, *node.output_dtypes, *node.attrs.values())
    return any(dtype is Opaque.STRING for dtype in dtypes)


class HostPlacement:
    """A loop, branch or call is a host node if it contains one, or takes a value of the host."""

    def __init__(self, registry: Registry, backend: str) -> None:
        self.registry, self._backend = registry, backend
        self._has_host_nodes: dict[Graph, bool] = {}

    def requires_host(self, node: Node) -> bool:
        """Return whether `node` runs on the host, whatever its neighbors do."""
        if functions := get_called_functions(node):
            return any(map(self.has_host_nodes, functions))
        if node.op == "_ReadRef":
            return has_strings(node)
        if not self.registry.find_host_kernel(node.op):
            return False
        kernel = self.registry.find_kernel(node.op, self._backend)
        return not kernel or (not kernel.handles_text and has_strings(node))

    def has_host_nodes(self, graph: Graph) -> bool:
        if graph not in self._has_host_nodes:
            self._has_host_nodes[graph] = any(map(self.requires_host, graph.nodes))
        return self._has_host_nodes[graph]

    def can_run_on_host(self, node: Node) -> bool:
        is_generic = node.op in FORWARDING_OPS or bool(get_called_functions(node))
        return is_generic or self.registry.find_host_kernel(node.op) is not None

    def find_host_nodes(self, graph: Graph, host_arguments: Collection[str]) -> set[Node]:
        """Return the host nodes of `graph`, if the host holds its results and `host_arguments`.

        They include each node that takes a host value, even if it has no host kernel.
        """
        nodes = [node for node in graph.nodes if node.op not in ("_Arg", "Const")]
        dtypes = {Tensor(x.name, i): t for x in nodes for i, t in enumerate(x.output_dtypes)}
        host_nodes = set(filter(self.requires_host, nodes))
        # The tensors that are host values, and those that the host needs as such.
        produced = set(map(Tensor, host_arguments))
        required = {x for x in graph.results if dtypes.get(x) is Opaque.STRING}
        count = -1
        while count != (count := len(host_nodes) + len(produced) + len(required)):
            for node in (*nodes, *reversed(nodes)):
                outputs = (Tensor(node.name, i) for i in range(len(node.output_dtypes)))
                if not produced.isdisjoint(node.inputs) or (
                    not required.isdisjoint(outputs) and self.can_run_on_host(node)
                ):
                    host_nodes.add(node)
                if node in host_nodes:
                    produced.update(_iterate_host_outputs(node, produced))
                    required.update(_iterate_required_inputs(node, required))
        return host_nodes


def _iterate_host_outputs(node: Node, produced: Collection[Tensor]) -> Iterator[Tensor]:
    is_forwarding = node.op in FORWARDING_OPS or is_loop(node)
    has_host_kernel = node.op not in CORE_OPS and not get_called_functions(node)
    for index, dtype in enumerate(node.output_dtypes):
        is_host_state = node.inputs[index] in produced if is_forwarding else has_host_kernel
        # A branch or a loop body may create a list on the host, whatever the node's inputs are.
        is_host_state |= dtype is Opaque.VARIANT and bool(get_called_functions(node))
        if dtype is Opaque.RESOURCE and not is_forwarding and get_called_functions(node):
            is_host_state = _takes_only_host_resources(node, produced)
        if dtype is Opaque.STRING or (isinstance(dtype, Opaque) and is_host_state):
            yield Tensor(node.name, index)


def _takes_only_host_resources(node: Node, produced: Collection[Tensor]) -> bool:
    pairs = zip(node.inputs, node.input_dtypes, strict=False)
    return {tensor in produced for tensor, dtype in pairs if dtype is Opaque.RESOURCE} == {True}


def _iterate_required_inputs(node: Node, required: Collection[Tensor]) -> Iterator[Tensor]:
    """Yield the strings of `node`, and the lists that a loop on the host or a host kernel uses.

    In a compiled list, each write by such a loop would copy the whole buffer.
    """
    for index, (tensor, dtype) in enumerate(zip(node.inputs, node.input_dtypes, strict=False)):
        if node.op in FORWARDING_OPS:
            needs_state = Tensor(node.name, index) in required
        else:
            needs_state = is_loop(node) or not get_called_functions(node)
        if dtype is Opaque.STRING or (isinstance(dtype, Opaque) and needs_state):
            yield tensor
