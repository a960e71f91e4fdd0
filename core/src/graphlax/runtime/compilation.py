"""Turns an optimized program into an executable, through the hooks of its target."""

import functools
import logging
from typing import Any

import attrs

from graphlax.codegen.error_reporting import CallState
from graphlax.codegen.staged_call import call_with_transformable_variant
from graphlax.ir.dead_code import eliminate_dead_code
from graphlax.ir.ops import Program
from graphlax.passes import manager, weight_precomputation
from graphlax.passes.config import CallMode, CompileConfig
from graphlax.passes.loop_rewriter import simplify_program
from graphlax.passes.target import Executable
from graphlax.runtime import in_place_updates
from graphlax.runtime.executable import XlaExecutable
from graphlax.runtime.precomputed_weights import CachedPrologueExecutable

logger = logging.getLogger(__name__)


def run_eager_phases(program: Program, config: CompileConfig) -> Program:
    """Run the phases that precede `compile_program`. A traced call defers all to its variants."""
    if config.mode is CallMode.TRACED:
        return eliminate_dead_code(program)
    return manager.run_early_phases(program, config)


def compile_program(program: Program, config: CompileConfig) -> Executable:
    """Return the executable for `program`, which is a result of `run_eager_phases`."""
    if config.mode is CallMode.TRACED:
        return _TracedExecutable(program, config)
    if config.mode is CallMode.EXPORTED:
        # The late phases rely on the installed XLA version, and an export may run on any other.
        return XlaExecutable(program, attrs.evolve(config, passes=()))
    return config.target.compile_program(program, config, _compile_unpartitioned_program)


def _compile_unpartitioned_program(program: Program, config: CompileConfig) -> Executable:
    def compile_for_varying_weights() -> Executable:
        logger.info("The weights of %s change frequently, so none are precomputed", config.name)
        varying_config = attrs.evolve(config, invariant_parameters=())
        return _compile_unpartitioned_program(program, varying_config)

    optimized = manager.run_late_phases(program, config)
    if config.mode is CallMode.DIRECT and config.is_enabled(weight_precomputation.PASS_NAME):
        weights = config.invariant_parameters
        prologue, main = weight_precomputation.split_weight_computation(optimized, weights)
        if prologue.results:
            config.applied_passes[weight_precomputation.PASS_NAME] = None
            return CachedPrologueExecutable(prologue, main, config, compile_for_varying_weights)
    return in_place_updates.build_executable(optimized, config)


class _TracedExecutable:
    """Builds each of two variants of `program` when JAX first needs it.

    The variant for `CallMode.STAGED` is optimized like a direct call. JAX differentiates and
    batches the other one.
    """

    def __init__(self, program: Program, config: CompileConfig) -> None:
        self._get_variant = functools.cache(functools.partial(_compile_variant, program, config))

    def __call__(self, arguments: list[Any], call_state: CallState | None) -> list[Any]:
        return call_with_transformable_variant(
            lambda *arrays: self._get_variant(CallMode.STAGED)(list(arrays), None),
            lambda *arrays: self._get_variant(CallMode.TRACED)(list(arrays), None),
            arguments,
        )


def _compile_variant(program: Program, config: CompileConfig, mode: CallMode) -> Executable:
    config = attrs.evolve(config, mode=mode)
    if not config.is_differentiable:  # This removes the derivative rules, which hide their ops.
        program = simplify_program(program, config)
    program = manager.run_early_phases(program, config)
    return config.target.compile_program(program, config, _compile_unpartitioned_program)
