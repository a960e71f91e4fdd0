"""Loops for the tests of this plugin, on the generic target."""

import functools

import jax.numpy as jnp

from graphlax.extend import Target
from graphlax.testing import LoopCase, normal
from graphlax.testing.loop_cases import TRIP_COUNT, read_row

make_case = functools.partial(LoopCase, target=Target())


def run_rnn_cell(t, state, x, w):
    return [jnp.tanh(jnp.concatenate([read_row(x, t), state[0]], 1) @ w)]


RNN_CELL = run_rnn_cell, [normal(2, 16)], normal(TRIP_COUNT, 2, 24), normal(40, 16) / 6
