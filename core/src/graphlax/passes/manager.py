"""Runs the passes of a configuration, logs each one, and verifies its result."""

import logging
import time
from collections.abc import Sequence
from typing import Any

import attrs
import jax
import jax.numpy as jnp

from graphlax.codegen.emitter import Emitter
from graphlax.errors import Error, PluginError
from graphlax.ir.dead_code import eliminate_dead_code
from graphlax.ir.ops import Program
from graphlax.ir.printer import format_program
from graphlax.ir.verifier import VerificationError, verify_program
from graphlax.passes.config import CompileConfig
from graphlax.passes.program_pass import ProgramPass

logger = logging.getLogger(__name__)

# At this log level, the program is printed after each pass that changes it.
IR_LOG_LEVEL = 5
MAX_CANONICALIZE_ROUNDS = 6


def run_early_phases(program: Program, config: CompileConfig) -> Program:
    """Run the phases whose result is still portable, and can be exported."""
    program = eliminate_dead_code(program)
    # Once a forward loop stops saving a value, its gradient's loop stops reading it, and the lists
    # that it indexed with that value can become scan operands.
    for _ in range(MAX_CANONICALIZE_ROUNDS):
        program, previous = run_phase(program, "canonicalize", config), program
        if program is previous:
            break
    return run_phase(program, "loops", config)


def run_late_phases(program: Program, config: CompileConfig) -> Program:
    """Run the phases that are useful only if XLA compiles the program."""
    return run_phase(run_phase(program, "target", config), "autodiff", config)


def optimize_program(program: Program, config: CompileConfig) -> Program:
    """Return `program` after every phase except "codegen", for a pass that builds a subprogram."""
    return run_late_phases(run_early_phases(program, config), config)


def emit_program(
    program: Program, arrays: Sequence[Any], config: CompileConfig, *, is_plain: bool = False
) -> list[jax.Array]:
    """Compute `program(*arrays)` in the current JAX trace, and return its results.

    `program` must have no checks or effects. With `is_plain`, skip the phase "codegen" and the
    strict-numerics barriers. Use that for code that a `Builder` will trace, and that is emitted
    again later.
    """
    program = program if is_plain else run_phase(program, "codegen", config)
    values = dict(zip(program.parameters, arrays, strict=True))
    with jax.enable_x64(True):
        emitter = Emitter(values, config.is_differentiable, is_plain=is_plain)
        return list(map(jnp.asarray, emitter.emit_ops(program.ops, program.results)))


def run_phase(program: Program, phase: str, config: CompileConfig) -> Program:
    for program_pass in config.passes:
        if program_pass.phase == phase:
            program = run_pass(program, program_pass, config)
    return program


def run_pass(program: Program, program_pass: ProgramPass, config: CompileConfig) -> Program:
    name = program_pass.name
    if program_pass.condition and not program_pass.condition(config):
        return program
    start_time = time.perf_counter()
    try:
        result = program_pass.run(program, attrs.evolve(config, pass_name=name))
        if result is not program:
            verify_program(result, like=program)
    except Error:
        raise
    except Exception as error:
        is_invalid = isinstance(error, VerificationError)
        fault = "produced invalid IR" if is_invalid else f"raised {type(error).__name__}"
        raise PluginError(
            f"the pass {name!r} {fault}: {error}. To run without it, pass "
            f"disabled_passes=[{name!r}]."
        ) from error
    milliseconds = 1000 * (time.perf_counter() - start_time)
    outcome = "unchanged" if result is program else "changed"
    logger.debug("%s: pass %s took %.1f ms, program %s", config.name, name, milliseconds, outcome)
    if result is not program:
        config.applied_passes[name] = None
        if logger.isEnabledFor(IR_LOG_LEVEL):
            logger.log(IR_LOG_LEVEL, "%s after %s:\n%s", config.name, name, format_program(result))
    return result
