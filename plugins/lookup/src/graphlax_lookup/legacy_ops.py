"""Upgrades the table ops of TensorFlow 1.1 and earlier, whose handles are refs to strings."""

import attrs

from graphlax import Graph
from graphlax_lookup.registry import family

LEGACY_OPS = (
    *("HashTable", "MutableHashTable", "MutableHashTableOfTensors"),
    *("InitializeTable", "InitializeTableFromTextFile"),
    *("LookupTableFind", "LookupTableSize", "LookupTableExport"),
    *("LookupTableInsert", "LookupTableImport"),
)


@family.graph_pass(*LEGACY_OPS)
def upgrade_legacy_ops(graph: Graph) -> Graph:
    """Use the V2 ops, which have no string operand that would move a lookup to the host."""
    nodes = (attrs.evolve(x, op=f"{x.op}V2") if x.op in LEGACY_OPS else x for x in graph.nodes)
    return attrs.evolve(graph, nodes=tuple(nodes))
