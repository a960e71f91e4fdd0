"""Attaches to a scan a reverse-mode rule that is itself optimized.

JAX's rule for a scan accumulates the weights' gradient in every iteration, and undoes CPU
outlining. Here the forward and backward loops form one program, which runs through all passes.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import attrs
import jax
from jax import lax
from jax.custom_batching import custom_vmap

from graphlax.extend import (
    Apply,
    Builder,
    CompileConfig,
    Loop,
    Op,
    Program,
    ValueMap,
    Var,
    emit_program,
    find_dependents,
    find_free_vars,
    find_required_ops,
    find_weight_matmuls,
    is_pure,
    linear_maps,
    make_alias,
    make_filled_constant,
    optimize_program,
    primitives,
)
from graphlax_loop_optimizer.vectorizer import Vectorizer

# With fewer iterations, the speedup does not justify the additional tracing time.
MIN_TRIP_COUNT = 8


def attach_vjp_rule(loop: Loop, config: CompileConfig) -> Sequence[Op] | None:
    is_outlined = config.target.is_dispatch_free(loop, config)
    is_profitable = is_outlined or find_weight_matmuls(loop)
    has_inexact_outputs = any(map(linear_maps.is_inexact, loop.outputs))
    if (
        (loop.trip_count or 0) < MIN_TRIP_COUNT
        or not is_profitable
        or not has_inexact_outputs
        or not is_pure(loop)
    ):
        return None
    if not _has_only_recurrent_outputs(loop):
        return None
    rule = _ScanRule(loop, [x for x in loop.operands if x.value is None], config)

    def run_loop_with_rule(*arrays: Any) -> list[Any]:
        batchable = custom_vmap(lambda *arrays: rule.run_primal_loop(*arrays))
        batchable.def_vmap(rule.run_batched_loop)
        primal = batchable if is_outlined else rule.run_primal_loop
        function = jax.custom_jvp(lambda *arrays: primal(*arrays))
        function.defjvp(rule.compute_jvp_rule, symbolic_zeros=True)
        return function(*arrays)

    config.add_remark(loop, "the forward and backward loops are optimized as one program")
    builder = config.make_builder()
    results = builder.emit_call(run_loop_with_rule, *rule.operands)
    return [*builder.ops, *map(make_alias, loop.outputs, [*results, loop.limit])]


def _has_only_recurrent_outputs(loop: Loop) -> bool:
    """Return whether each inexact scan output is part of the recurrence, up to data movement.

    The rule takes a cotangent for every row. A zero cotangent must only be added to a real one.
    """
    recurrent = {carry.current for carry in loop.carries}
    required_ops = set(find_required_ops(loop.body, [carry.next for carry in loop.carries]))
    for op in loop.body:
        is_data_movement = isinstance(op, Apply) and op.name in primitives.DATA_MOVEMENT
        if op in required_ops or (is_data_movement and recurrent.issuperset(op.operands)):
            recurrent.update(op.outputs)
    return all(
        output.row in recurrent
        for output in loop.scan_outputs
        if linear_maps.is_inexact(output.row)
    )


@attrs.frozen(eq=False)
class _ScanRule:
    loop: Loop
    operands: Sequence[Var]
    config: CompileConfig

    def _emit_program(self, program: Program, arrays: Sequence[Any]) -> list[Any]:
        return emit_program(program, arrays, self.config)

    def run_primal_loop(self, *arrays: Any) -> list[Any]:
        return self._emit_program(
            Program(self.operands, [self.loop], self.loop.outputs[:-1]), arrays
        )

    def run_batched_loop(self, batch_size: int, is_batched: Sequence[bool], *arrays: Any) -> Any:
        builder = self.config.make_builder()
        fresh_operands = [Var(x.shape, x.dtype) for x in arrays]
        pairs = list(zip(self.operands, fresh_operands, strict=True))
        batched = dict(itertools.compress(pairs, is_batched))
        vectorizer = Vectorizer(
            builder, batch_size, batched, ValueMap(p for p in pairs if p[0] not in batched)
        )
        vectorizer.vectorize_ops([self.loop])
        results = list(map(vectorizer.get_batched_value, self.loop.outputs[:-1]))
        program = optimize_program(Program(fresh_operands, builder.ops, results), self.config)
        return self._emit_program(program, arrays), [True] * len(results)

    def compute_jvp_rule(self, primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
        perturbed = [i for i, tangent in enumerate(tangents) if not linear_maps.is_zero(tangent)]
        forward, backward = self._build_vjp_programs(
            linear_maps.select_items(self.operands, perturbed)
        )
        results = self._emit_program(forward, primals)
        output_count = len(self.loop.outputs) - 1
        outputs, residuals = results[:output_count], results[output_count:]
        inexact = [i for i, output in enumerate(outputs) if linear_maps.is_inexact(output)]
        types = linear_maps.get_abstract_types(linear_maps.select_items(outputs, inexact))
        arity = len(primals)

        def compute_jvp(residuals: Sequence[Any], input_tangents: Sequence[Any]) -> list[Any]:
            _, all_tangents = linear_maps.compute_sparse_jvp(
                self.run_primal_loop, residuals[:arity], input_tangents
            )
            return linear_maps.select_items(all_tangents, inexact)

        def compute_vjp(residuals: Sequence[Any], output_cotangents: Sequence[Any]) -> list[Any]:
            input_cotangents = self._emit_program(
                backward,
                [*residuals[arity:], *linear_maps.instantiate_zeros(output_cotangents, types)],
            )
            return linear_maps.replace_items([None] * arity, perturbed, input_cotangents)

        output_tangents = linear_maps.linear_map(
            compute_jvp, compute_vjp, [*primals, *residuals], tangents, types
        )
        zero_tangents = [
            jax.custom_derivatives.zero_from_primal(x, symbolic_zeros=True) for x in outputs
        ]
        return outputs, linear_maps.replace_items(zero_tangents, inexact, output_tangents)

    def _build_vjp_programs(self, perturbed: Sequence[Var]) -> tuple[Program, Program]:
        """Return the forward and backward programs of the VJP with respect to `perturbed`.

        The forward program maps operands to outputs and residuals. The backward program maps
        residuals and output cotangents to the cotangents of `perturbed`.
        """
        builder = self.config.make_builder()
        cotangents = {x: x.clone_var() for x in self.loop.outputs if linear_maps.is_inexact(x)}
        # Clone the operands, or passes would inspect producers that are outside this program.
        fresh_operands = ValueMap({var: var.clone_var() for var in self.operands})
        outputs, input_cotangents = _build_forward_and_backward_loops(
            builder, self.loop, fresh_operands, perturbed, cotangents, self.config
        )
        parameters = [*fresh_operands.values(), *cotangents.values()]
        combined = optimize_program(
            Program(parameters, builder.ops, [*outputs, *input_cotangents]), self.config
        )
        outputs, input_cotangents = (
            list(combined.results[: len(outputs)]),
            list(combined.results[len(outputs) :]),
        )
        backward_values = find_dependents(combined.ops, cotangents.values())
        forward_ops = [op for op in combined.ops if backward_values.isdisjoint(op.outputs)]
        backward_ops = [op for op in combined.ops if not backward_values.isdisjoint(op.outputs)]
        residuals = [
            x
            for x in find_free_vars(backward_ops, input_cotangents)
            if x not in backward_values and x.value is None
        ]
        return (
            Program(list(fresh_operands.values()), forward_ops, [*outputs, *residuals]),
            Program([*residuals, *cotangents.values()], backward_ops, input_cotangents),
        )


def _should_save_residual(primitive: Any, *_: Any, **__: Any) -> bool:
    return primitive.name not in primitives.ARITHMETIC | primitives.DATA_MOVEMENT


def _build_forward_and_backward_loops(
    builder: Builder,
    loop: Loop,
    operand_map: ValueMap,
    perturbed: Sequence[Var],
    cotangents: dict[Var, Var],
    config: CompileConfig,
) -> tuple[list[Var], list[Var]]:
    """Append to `builder` a copy of `loop` that saves residuals, followed by its transpose.

    Return the outputs of the loop and the cotangents of `perturbed`.
    """
    carries = [carry for carry in loop.carries if carry.final in cotangents]
    scan_outputs = [output for output in loop.scan_outputs if output.array in cotangents]
    weights = [var for var in loop.captures if var in perturbed]
    scan_inputs = [scan_input for scan_input in loop.scan_inputs if scan_input.array in perturbed]
    inputs = [
        *(carry.current for carry in carries),
        *weights,
        *(scan_input.row for scan_input in scan_inputs),
    ]
    traced_values = [var for var in (*loop.parameters, *loop.captures) if var.value is None]
    pullbacks: list[Any] = []

    def linearize_body(arrays: Sequence[Any]) -> Any:
        values = dict(zip(traced_values, arrays, strict=True))

        def run_body(*primals: Any) -> Any:
            arguments = values | dict(zip(inputs, primals, strict=True))
            body = Program(list(arguments), loop.body, loop.results)
            results = emit_program(body, list(arguments.values()), config, is_plain=True)
            return [x for x in results if linear_maps.is_inexact(x)], results

        checkpointed = jax.checkpoint(run_body, prevent_cse=False, policy=_should_save_residual)
        return jax.vjp(checkpointed, *(values[var] for var in inputs), has_aux=True)[1:]

    def build_forward_body(
        builder: Builder, step: Var, currents: list[Var], rows: list[Var]
    ) -> Any:
        value_map = ValueMap(operand_map)
        value_map.update(zip(loop.parameters, [step, *currents, *rows], strict=True))
        pullback, results = builder.emit_call(linearize_body, value_map.map_values(traced_values))
        residuals, structure = jax.tree.flatten(pullback)
        pullbacks.append(structure)
        return results[: len(currents)], [*results[len(currents) :], *residuals]

    def build_backward_body(
        builder: Builder, step: Var, currents: list[Var], rows: list[Var]
    ) -> Any:
        def apply_pullback(residuals: Sequence[Any], output_cotangents: list[Any]) -> Any:
            return pullbacks[0].unflatten(residuals)(output_cotangents)

        input_cotangents = builder.emit_call(
            apply_pullback,
            rows[len(scan_outputs) :],
            [*currents[: len(carries)], *rows[: len(scan_outputs)]],
        )
        pairs = zip(currents[len(carries) :], input_cotangents[len(carries) :], strict=False)
        weight_cotangents = [builder.emit_call(lax.add, *pair) for pair in pairs]
        return [*input_cotangents[: len(carries)], *weight_cotangents], input_cotangents[
            len(currents) :
        ]

    build_scan = functools.partial(builder.build_loop, loop.limit, remarks=loop.remarks)
    initials = operand_map.map_values(c.initial for c in loop.carries)
    arrays = operand_map.map_values(r.array for r in loop.scan_inputs)
    forward_loop = build_scan(initials, build_forward_body, arrays=arrays, reverse=loop.reverse)
    saved = [output.array for output in forward_loop.scan_outputs[len(loop.scan_outputs) :]]
    backward_loop = build_scan(
        [
            *(cotangents[c.final] for c in carries),
            *(make_filled_constant(w.shape, 0, w.dtype) for w in weights),
        ],
        build_backward_body,
        arrays=[*(cotangents[output.array] for output in scan_outputs), *saved],
        reverse=not loop.reverse,
    )
    input_cotangents = {var: make_filled_constant(var.shape, 0, var.dtype) for var in perturbed}
    sources = [
        *(carry.initial for carry in carries),
        *weights,
        *(scan_input.array for scan_input in scan_inputs),
    ]
    for source, cotangent in zip(sources, backward_loop.outputs, strict=False):
        if source in input_cotangents:
            input_cotangents[source] = builder.emit_call(
                lax.add, input_cotangents[source], cotangent
            )
    return list(forward_loop.outputs[: len(loop.outputs) - 1]), list(input_cotangents.values())
