from pathlib import Path

from graphlax.testing import untested_ops
from graphlax_strings import family


def test_every_op_is_compared_with_tensorflow():
    assert untested_ops(family, Path(__file__).parent) == ["_InternStrings"]
