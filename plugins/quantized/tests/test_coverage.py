from pathlib import Path

from graphlax.testing import untested_ops
from graphlax_quantized import family


def test_every_op_is_compared_with_tensorflow():
    assert untested_ops(family, Path(__file__).parent) == []
