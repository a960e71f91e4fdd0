"""A logsumexp over pairs becomes a matmul."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from graphlax.testing import LoopCase, normal
from graphlax.testing.loop_cases import TRIP_COUNT, read_row


def compute_logsumexp(x, axis):
    """Compute logsumexp with the same ops as TensorFlow."""
    maximum = x.max(axis, keepdims=True)
    shift = lax.select(lax.is_finite(maximum), maximum, jnp.zeros_like(maximum))
    return jnp.log(jnp.exp(x - shift).sum(axis)) + shift.squeeze(axis)


def run_forward_step(t, state, transitions, emissions):
    return [
        compute_logsumexp(state[0][:, :, None] + transitions + read_row(emissions, t)[:, None], 1)
    ]


BANDED_TRANSITIONS = np.where(np.eye(8) + np.eye(8, k=1), 0, -np.inf).astype(np.float32)


@pytest.mark.parametrize(
    ("initial_state", "transitions"),
    [
        (normal(2, 8), normal(8, 8)),
        (normal(2, 8) * 200, normal(8, 8) * 200),
        (BANDED_TRANSITIONS[:2], BANDED_TRANSITIONS),
        (normal(2, 8) - np.inf, normal(8, 8)),
        (normal(2, 8), -BANDED_TRANSITIONS),
    ],
    ids=["plain", "underflow", "impossible-states", "no-possible-state", "infinite"],
)
def test_a_logsumexp_over_pairs_becomes_an_equivalent_matmul(initial_state, transitions):
    case = LoopCase(run_forward_step, [initial_state], transitions, normal(TRIP_COUNT, 2, 8))
    case.run_passes("logsumexp", "licm")
    assert [op.output.size for op in case.loops[0].body if op.name == "exp"] == [2 * 8]


def test_the_logsumexp_matmul_gradient_is_correct_under_underflow():
    arguments = [normal(2, 8) * 200], normal(8, 8) * 200, normal(TRIP_COUNT, 2, 8)
    case = LoopCase(run_forward_step, *arguments, count=2, is_differentiable=True)
    assert "dot_general" in case.run_passes("logsumexp").body_op_names
    case.check_gradient()
