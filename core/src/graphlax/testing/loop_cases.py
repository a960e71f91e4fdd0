"""Tests a program pass on a loop that is written in JAX."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import attrs
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from graphlax.ir.builder import Builder
from graphlax.ir.dead_code import eliminate_dead_code
from graphlax.ir.ops import Loop, Program, Remarks
from graphlax.ir.traversal import walk_ops
from graphlax.ir.values import Var, make_constant
from graphlax.options import Options
from graphlax.passes.config import CallMode
from graphlax.passes.manager import emit_program, run_pass
from graphlax.passes.pipeline import create_config
from graphlax.passes.target import Target

TRIP_COUNT = 12


def read_row(array: Any, index: Any) -> Any:
    return lax.dynamic_index_in_dim(array, index, 0, False, allow_negative_indices=False)


def write_row(array: Any, index: Any, row: Any) -> Any:
    return lax.dynamic_update_index_in_dim(array, row, index, 0, allow_negative_indices=False)


class LoopCase:
    """`for t in range(count): state = step(t, state, *captures)`, where `state` is a list.

    A NumPy `count` is a run-time argument. With `takes_builder`, `step` takes a `Builder` first,
    and works on `Var`s. `target` replaces the installed one, and `options` are those of `convert`.
    """

    def __init__(
        self,
        step: Callable[..., Any],
        state: Sequence[Any],
        *captures: Any,
        count: Any = TRIP_COUNT,
        is_differentiable: bool = False,
        takes_builder: bool = False,
        target: Target | None = None,
        **options: Any,
    ) -> None:
        mode = CallMode.TRACED if is_differentiable else CallMode.DIRECT
        self.config = create_config(Options(**options), mode, target)
        self.arguments = [*state, *captures, np.int64(count)]
        parameters = [Var(x.shape, x.dtype) for x in self.arguments]
        limit = make_constant(count, np.int64) if isinstance(count, int) else parameters[-1]

        def build_body(builder: Builder, index: Var, carries: list[Var], _: Any) -> Any:
            operands = index, carries, *parameters[len(state) : -1]
            return step(builder, *operands) if takes_builder else builder.emit_call(
                step, *operands
            ), []

        builder = self.config.make_builder()
        loop = builder.build_loop(
            limit, parameters[: len(state)], build_body, Remarks("the test case")
        )
        self.remarks = loop.remarks.entries
        self.original = eliminate_dead_code(Program(parameters, builder.ops, loop.outputs[:-1]))
        self.program = self.original

    @property
    def loops(self) -> list[Loop]:
        return [op for op in walk_ops(self.program.ops) if isinstance(op, Loop)]

    @property
    def body_op_names(self) -> list[str]:
        """Of the last loop."""
        return [op.name for op in self.loops[-1].body]

    def run_passes(self, *names: str) -> Self:
        """Run the named passes on `program`, and then `check_results`."""
        passes = {program_pass.name: program_pass for program_pass in self.config.passes}
        for name in names:
            self.program = run_pass(self.program, passes[name], self.config)
        return self.check_results()

    def make_function(self, program: Program) -> Callable[..., list[jax.Array]]:
        """Return `program` as a JAX function of `arguments`, with no further pass."""
        config = attrs.evolve(self.config, passes=())
        return lambda *arrays: emit_program(program, arrays, config)

    def check_results(self) -> Self:
        """Assert that `program` and `original` return the same values, up to rounding."""
        self._compare_programs(lambda function: function, self.arguments, rtol=2e-5, atol=2e-5)
        return self

    def check_gradient(self) -> None:
        """Assert that the first results of `program` and `original` have the same gradient."""
        *inputs, count = self.arguments

        def make_gradient_function(function: Callable[..., Any]) -> Callable[..., Any]:
            def compute_loss(*arrays: Any) -> Any:
                return jnp.sum(jnp.sin(function(*arrays, count)[0] / 9))

            return jax.grad(compute_loss, tuple(range(len(inputs))))

        self._compare_programs(
            make_gradient_function, inputs, rtol=1e-4, atol=1e-5, equal_nan=False
        )

    def _compare_programs(
        self, transform: Callable[..., Any], arguments: Sequence[Any], **tolerances: Any
    ) -> None:
        with jax.enable_x64(True):
            functions = map(self.make_function, (self.program, self.original))
            actual, expected = (jax.jit(transform(function))(*arguments) for function in functions)
        for pair in zip(actual, expected, strict=True):
            np.testing.assert_allclose(*pair, strict=True, **tolerances)
