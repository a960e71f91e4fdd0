"""Compare ops and functions with TensorFlow. Requires the `tensorflow` extra.

For example, in a file that pytest collects:

    CASES = {
        "div-rounds-toward-zero": op("Div", x=np.int32([-7, 7]), y=np.int32(2), dtypes=SIGNED),
        "one-hot": Case(lambda i: tf.one_hot(i, 3), np.int32([-1, 2, 3]), shapes=[(), (2, 0)]),
    }
    test_matches_tensorflow = table(CASES)
"""

from graphlax.testing.calls import Calls, GraphCalls, load_session, tf1_graph
from graphlax.testing.cases import Case, assert_matches_tensorflow, const, op
from graphlax.testing.compare import assert_same
from graphlax.testing.custom_ops import raw_op
from graphlax.testing.dtypes import (
    ALL,
    COMPLEX,
    FLOATS,
    INEXACT,
    INTEGERS,
    NUMBERS,
    REALS,
    SIGNED,
    UNSIGNED,
    integers,
    make_strings,
    normal,
    uniform,
)
from graphlax.testing.loop_cases import LoopCase
from graphlax.testing.tables import table, untested_ops

__all__ = [
    "ALL",
    "COMPLEX",
    "FLOATS",
    "INEXACT",
    "INTEGERS",
    "NUMBERS",
    "REALS",
    "SIGNED",
    "UNSIGNED",
    "Calls",
    "Case",
    "GraphCalls",
    "LoopCase",
    "assert_matches_tensorflow",
    "assert_same",
    "const",
    "integers",
    "load_session",
    "make_strings",
    "normal",
    "op",
    "raw_op",
    "table",
    "tf1_graph",
    "uniform",
    "untested_ops",
]
