"""The error that makes the runtime fall back from padding to a graph break."""

from collections.abc import Collection

from graphlax.dimensions.polynomial import Symbol
from graphlax.errors import DynamicShapeError
from graphlax.graph import Node
from graphlax.ir.ops import Op


class PaddingUnsupported(DynamicShapeError):
    """An op needs static dimensions.

    `symbols` are the data-dependent symbols that it has. If there are none, then the cause is a
    dimension of the inputs. `op` is set if the op is already part of a program. `node` is the
    outermost node that contains it.
    """

    def __init__(self, message: str, symbols: Collection[Symbol], op: Op | None = None) -> None:
        super().__init__(message)
        self.symbols, self.op = symbols, op
        self.node: Node | None = None
