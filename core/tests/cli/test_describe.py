import pickle

import numpy as np

import graphlax
from graphlax.testing import assert_same, normal


def test_description_infers_endpoints_and_loads_them(model_directory):
    model = graphlax.describe(model_directory / "model.ckpt", inputs=["x"])
    assert (model.selection.inputs, model.selection.outputs) == (["x"], ["prediction:0"])
    assert model.variables["scale"].type == "float32[2]"
    assert_same(model.load()(x=[[1, 2]]), {"prediction:0": np.float32([[2, 6]])})


def test_each_loaded_function_has_its_own_variables(model_directory):
    model = graphlax.describe(model_directory / "rnn", signature="look_up_rows")
    assert [int(model.load()([0])["calls"]) for _ in range(2)] == [1, 1]


def test_loaded_loop_can_be_pickled(model_directory, recurrent_model):
    function, steps = graphlax.describe(model_directory / "rnn").load(), normal(3, 4, 2)
    assert_same(pickle.loads(pickle.dumps(function))(steps), recurrent_model(steps))
