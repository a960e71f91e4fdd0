"""Edges between the NodeDefs of a top-level graph, for traversals that read no attribute."""

from collections.abc import Iterable, Mapping

from graphlax.graph import Tensor
from graphlax.importers.graph_def.bodies import parse_tensor_name
from graphlax.importers.graph_def.schemas import Proto
from graphlax.importers.graph_def.toposort import compute_closure


class NodeIndex:
    """Edges to nodes that do not exist are omitted. Reading the consumer reports them."""

    def __init__(self, protos: Mapping[str, Proto]) -> None:
        self.protos = protos

    def list_predecessors(self, name: str) -> list[str]:
        return self._resolve_names(self.protos[name].input)

    def list_data_inputs(self, name: str) -> list[str]:
        return self._resolve_names(x for x in self.protos[name].input if x[:1] != "^")

    def find_ancestors(self, references: Iterable[str]) -> set[str]:
        """Return the nodes that `references` name, and all that they depend on."""
        return set(compute_closure(self._resolve_names(references), self.list_predecessors))

    def resolve_identity_chain(self, reference: str) -> Tensor:
        """Return the tensor that `reference` forwards through a chain of Identity nodes."""
        tensor, seen = parse_tensor_name(reference), set()
        while (node := self.protos.get(tensor.node)) and node.op == "Identity":
            if not node.input or tensor in seen:
                break
            seen.add(tensor)
            tensor = parse_tensor_name(node.input[0])
        return tensor

    def _resolve_names(self, references: Iterable[str]) -> list[str]:
        names = (parse_tensor_name(reference.removeprefix("^")).node for reference in references)
        return [name for name in names if name in self.protos]
