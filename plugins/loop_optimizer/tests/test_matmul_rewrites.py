"""Tests of the passes that rewrite matmuls."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from graphlax.testing import normal
from graphlax.testing.loop_cases import read_row

from .cases import RNN_CELL, make_case


def test_input_part_of_concatenated_matmul_moves_to_prologue():
    case = make_case(*RNN_CELL).run_passes(
        "scan_inputs", "matmul_splitting", "licm", "loop_fission"
    )
    (matmul,) = (op for op in case.loops[0].body if op.name == "dot_general")
    assert matmul.operands[1].shape == (16, 16)


def test_matmuls_with_same_lhs_are_merged():
    def run_body(t, state, u, v):
        return [jnp.tanh(state[0] @ u) * jnp.cos(state[0] @ v)]

    case = make_case(run_body, [normal(2, 5)], normal(5, 5) / 3, normal(5, 5).T / 3)
    assert case.run_passes("matmul_merging").body_op_names.count("dot_general") == 1


FOLDING_PASSES = ("matmul_orientation", "matmul_splitting", "weight_folding", "licm")


def get_loop_weight_shapes(case):
    body = case.loops[0].body
    return [op.operands[1].shape for op in body if op.name == "dot_general"]


@pytest.mark.parametrize(
    "matmul",
    [
        lambda x, a, b: x @ a @ b,
        lambda x, a, b: b.T @ (a.T @ x),
        lambda x, a, b: (x[None] @ a)[0] @ b,
    ],
)
def test_matmul_chain_is_not_reassociated(matmul):
    a, b = normal(24, 40) / 6, normal(40, 24) / 6
    case = make_case(lambda t, s, a, b: [jnp.tanh(matmul(s[0], a, b))], [normal(24)], a, b)
    assert get_loop_weight_shapes(case.run_passes(*FOLDING_PASSES)) == [(24, 40), (40, 24)]


@pytest.mark.parametrize("memory_budget", [0, 10**6])
@pytest.mark.parametrize(
    "look_up_row",
    [lambda table, i: read_row(table, i[0])[None], lambda table, i: table.at[i].get(mode="clip")],
    ids=["slice", "gather"],
)
def test_weights_are_folded_into_embedding_within_memory_budget(look_up_row, memory_budget):
    def run_body(t, state, table, w):
        embedded = look_up_row(table, lax.argmax(state[0], 1, np.int32))
        return [jnp.tanh(jnp.concatenate([state[0], embedded], 1) @ w)]

    case = make_case(
        run_body, [normal(1, 24)], normal(24, 30), normal(54, 24) / 7, memory_budget=memory_budget
    )
    assert get_loop_weight_shapes(case.run_passes(*FOLDING_PASSES)) == [
        (24 if memory_budget else 54, 24)
    ]


@pytest.mark.parametrize("subscripts", ["aij,j->ai", "jai,j->ai", "aji,jk->aik"])
def test_stacked_weights_are_flattened_to_one_matrix(subscripts):
    def run_body(t, state, weights):
        return [jnp.tanh(jnp.einsum(subscripts, weights, state[0]).max(0))]

    state = normal(6, 2) if "k" in subscripts else normal(6)
    case = make_case(run_body, [state], normal(6, 6, 6)).run_passes(*FOLDING_PASSES)
    assert get_loop_weight_shapes(case) == [(36, 6)]
