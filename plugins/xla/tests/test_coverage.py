from pathlib import Path

from graphlax.testing import untested_ops
from graphlax_xla import family


def test_every_op_is_compared_with_tensorflow():
    # TensorFlow crashes when it compiles XlaReplicaId for a CPU, so that has a test of its own.
    assert untested_ops(family, Path(__file__).parent) == ["XlaReplicaId"]
