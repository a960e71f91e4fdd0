import pytest
import tensorflow as tf

import graphlax
from graphlax.testing import assert_same, make_strings, op, table

test_read_file_matches_tensorflow = table(
    {"missing": op("ReadFile", filename=make_strings("missing.txt"), raises="must be an asset")}
)


def test_file_that_is_not_an_asset_is_refused(tmp_path):
    (path := tmp_path / "data.txt").write_text("contents")
    read_file = graphlax.convert(tf.function(lambda x: tf.io.read_file(x), autograph=False))
    with pytest.raises(graphlax.InvalidArgumentError, match="must be an asset"):
        read_file(make_strings(str(path)))


def test_asset_is_read_when_the_model_loads(tmp_path):
    (path := tmp_path / "data.bin").write_bytes(b"\0\xffcontents")
    module = tf.Module()
    module.asset = tf.saved_model.Asset(path)
    module.read_asset = tf.function(lambda: tf.io.read_file(module.asset), [], autograph=False)
    tf.saved_model.save(module, tmp_path / "model", signatures=module.read_asset)
    read_asset = graphlax.load(tmp_path / "model")
    (tmp_path / "model" / "assets" / path.name).unlink()
    assert_same(read_asset(), make_strings(module.read_asset().numpy()))
