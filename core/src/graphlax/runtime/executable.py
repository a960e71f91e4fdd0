"""A program as one `jax.jit` function."""

import contextlib
import contextvars
import functools
import itertools
import logging
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import attrs
import jax
import numpy as np

from graphlax.codegen import error_reporting
from graphlax.codegen.emitter import Emitter
from graphlax.codegen.error_reporting import CallState
from graphlax.codegen.error_state import CODE_INDEX, ErrorStateLayout
from graphlax.codegen.sharding import emit_program_with_plain_types, has_multiple_devices
from graphlax.compat.jax_internals.tracing import try_concretize_array
from graphlax.compat.jax_internals.x64 import call_with_x64
from graphlax.errors import UnsupportedOpError
from graphlax.ir.ops import Effect, Program, find_free_vars
from graphlax.ir.traversal import walk_ops
from graphlax.ir.values import Var, check_tensor_sizes, collapse_broadcast
from graphlax.passes import manager
from graphlax.passes.config import CallMode, CompileConfig
from graphlax.runtime.device_arrays import get_device_constant

logger = logging.getLogger(__name__)

# A larger constant is an argument of the compiled program, not a literal in it.
MAX_LITERAL_ELEMENTS = 1024
# With excess precision, XLA would not round to bfloat16 after each op as TensorFlow does.
_REQUIRED_OPTIONS = {"xla_allow_excess_precision": False}


is_compile_only = contextvars.ContextVar("is_compile_only", default=False)


@contextlib.contextmanager
def compile_without_running() -> Iterator[None]:
    """Make each `XlaExecutable` that is called in this scope only compile, and return zeros."""
    token = is_compile_only.set(True)
    try:
        yield
    finally:
        is_compile_only.reset(token)


class XlaExecutable:
    """Runs `program`, and raises for a failed check. XLA compiles it in the first call.

    The first `donated_count` arguments, and `donated_parameters`, are donated to the first results.
    """

    def __init__(
        self,
        program: Program,
        config: CompileConfig,
        donated_count: int = 0,
        donated_parameters: Collection[Var] = (),
    ) -> None:
        for op in walk_ops(program.ops):
            check_tensor_sizes(*op.operands, *op.outputs)
        self._config = config
        donated = {*program.parameters[:donated_count], *donated_parameters}
        required = {*find_free_vars(program.ops, program.results), *donated}
        # JAX takes about a microsecond for each argument, even an unused one.
        self._is_required = [var in required for var in program.parameters]
        program = attrs.evolve(program, parameters=[x for x in program.parameters if x in required])
        self._donated_indices = [i for i, x in enumerate(program.parameters) if x in donated]
        transformed = manager.run_phase(program, "codegen", config)
        # Kept until the first call, in case XLA rejects what the phase "codegen" produced.
        self._fallback_program = None if transformed is program else program
        self._jitted = self._jit_program(transformed)

    def __call__(self, arguments: list[Any], call_state: CallState | None) -> list[Any]:
        function, layout, constants = self._jitted
        operands = [*itertools.compress(arguments, self._is_required), *constants]
        if layout.has_effects:
            skipped_count = call_state.effect_count if call_state else 0
            operands.append(layout.make_initial_state(skipped_count) if skipped_count else None)
        if is_compile_only.get():
            function = functools.partial(_compile_function, function)
        try:
            results = call_with_x64(function, operands)
        except jax.errors.JaxRuntimeError as error:
            if (program := self._fallback_program) is None or _can_compile_function(
                self._jitted[0], operands
            ):
                raise
            message = "XLA cannot compile %s after its codegen passes, so it runs without them: %s"
            logger.warning(message, self._config.name, error)
            self._jitted, self._fallback_program = self._jit_program(program), None
            return self(arguments, call_state)
        self._fallback_program = None
        if layout.has_state:
            self._handle_error_state(layout, results.pop(), call_state)
        return results

    def get_unchecked_function(self) -> Callable[..., list[Any]] | None:
        """After the first call, return the `jit` function if a call needs nothing else.

        It requires 64-bit types.
        """
        function, layout, constants = self._jitted
        changes_operands = constants or not all(self._is_required)
        return None if layout.has_state or changes_operands else function

    def _jit_program(self, program: Program) -> tuple[Any, ErrorStateLayout, list[jax.Array]]:
        config, layout = self._config, ErrorStateLayout(program.ops)
        if config.mode is CallMode.EXPORTED and layout.has_effects:
            callback_count = sum(isinstance(op, Effect) for op in walk_ops(program.ops))
            raise UnsupportedOpError(
                f"cannot export {config.name!r}: an exported program must have no Python "
                f"callbacks, got {callback_count}"
            )
        constants = [
            var
            for var in find_free_vars(program.ops, program.results)
            if var.value is not None and collapse_broadcast(var.value).size > MAX_LITERAL_ELEMENTS
        ]
        # A program's constants are its last parameters.
        lifted = attrs.evolve(program, parameters=[*program.parameters, *constants])

        def run_program(*arrays: Any) -> list[Any]:
            logger.info("Compiling %s in %s mode", config.name, config.mode.name.lower())
            return _emit_program(lifted, config, layout, list(arrays))

        run_program.__name__ = run_program.__qualname__ = config.name
        function = jax.jit(
            run_program,
            donate_argnums=self._donated_indices,
            keep_unused=bool(self._donated_indices),
            compiler_options=_get_compiler_options(program, config),
        )
        return function, layout, list(map(get_device_constant, constants))

    def _handle_error_state(
        self, layout: ErrorStateLayout, error_state: Any, call_state: CallState | None
    ) -> None:
        mode = self._config.mode
        if mode is CallMode.EXPORTED and call_state:
            call_state.is_ok = error_state[CODE_INDEX] == 0
        if not mode.has_concrete_values:
            return
        words = (
            np.asarray(error_state)
            if mode is CallMode.DIRECT
            else try_concretize_array(error_state)
        )
        assert words is not None
        if layout.has_effects:
            jax.effects_barrier()
            if call_state:
                call_state.update_effect_count(words)
        if words[CODE_INDEX]:
            error_reporting.raise_failure(layout, words, can_rerun=True)


def _emit_program(
    program: Program,
    config: CompileConfig,
    layout: ErrorStateLayout,
    arrays: list[Any],
) -> list[Any]:
    """Return the results of `program`, followed by its error state if it has checks or effects.

    If it has effects, the last of `arrays` is the initial error state, or None for the default.
    """
    error_state = arrays.pop() if layout.has_effects else None
    if error_state is None and layout.has_state:
        error_state = layout.make_initial_state()

    def emit_ops(values: dict[Var, Any]) -> tuple[list[Any], Any]:
        emitter = Emitter(values, config.is_differentiable, layout, error_state)
        emitter.has_traced_inputs = not config.mode.has_concrete_values
        emitter.has_ordered_effects = not has_multiple_devices(values)
        results = emitter.emit_ops(program.ops, program.results)
        if config.mode in (CallMode.TRACED, CallMode.STAGED) and layout.can_fail:
            error_reporting.emit_failure_callback(layout, emitter.error_state)
        return results, emitter.error_state

    with jax.enable_x64(True):
        values = dict(zip(program.parameters, arrays, strict=True))
        results, final_state = emit_program_with_plain_types(emit_ops, program, values)
    return results if final_state is None else [*results, final_state]


def _compile_function(function: Any, *operands: Any) -> Any:
    lowered = function.lower(*operands)
    lowered.compile()
    return jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), lowered.out_info)


def _can_compile_function(function: Any, operands: Sequence[Any]) -> bool:
    try:
        with jax.enable_x64(True):
            _compile_function(function, *operands)
    except jax.errors.JaxRuntimeError:
        return False
    return True


def _get_compiler_options(program: Program, config: CompileConfig) -> dict[str, Any] | None:
    if config.mode is not CallMode.DIRECT:  # Only the outermost `jit` may have options.
        return None
    options = config.target.get_compiler_options(program, config) | _REQUIRED_OPTIONS
    return {name: value for name, value in options.items() if _is_option_supported(name, value)}


@functools.cache
def _is_option_supported(name: str, value: Any) -> bool:
    """Test the option, since XLA's options vary between versions and an unknown one is an error."""
    try:
        jax.jit(lambda: None).lower().compile({name: value})
    except jax.errors.JaxRuntimeError as error:
        logger.warning("XLA rejects the option %s=%r, so it is not set: %s", name, value, error)
        return False
    return True
