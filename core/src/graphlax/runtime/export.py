"""Exports a `Function` with `jax.export`.

An exported program cannot raise, call the host or keep state. So the error state, the written
variables and the random key become results and arguments, each only if the model needs it.
"""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import attrs
import jax
import jax.numpy as jnp
import numpy as np

from graphlax import variable_store
from graphlax.codegen.error_reporting import CallState
from graphlax.errors import ExportWarning, InvalidArgumentError, UnsupportedOpError
from graphlax.host_values import is_string_array
from graphlax.ir.ops import Check, Cond, Op, StaticFailure
from graphlax.ir.traversal import walk_ops
from graphlax.ir.values import is_static
from graphlax.lowering.kernel_table import KernelTable
from graphlax.padding.bounded_array import BoundedArray
from graphlax.passes.config import CallMode
from graphlax.runtime.dispatch import DispatchCache
from graphlax.runtime.executor import ProgramRun
from graphlax.runtime.function import Function, get_source
from graphlax.runtime.host_stages import HostStage

# No node name starts with an underscore, so these collide with no output.
OK_KEY, VARIABLES_KEY, SHAPES_KEY = "_ok", "_variables", "_shapes"

_KEY_SPEC = jax.ShapeDtypeStruct((2,), np.uint32)
_BACKEND_BY_PLATFORM = {"cuda": "gpu", "rocm": "gpu"}


class _Call(NamedTuple):
    results: dict[str, Any]
    # The previous values of the variables that the call wrote.
    overwritten: dict[str, Any]
    ops: Sequence[Op]


def export(
    function: Function,
    /,
    *specs: Any,
    platforms: Sequence[str] | None = None,
    **keyword_specs: Any,
) -> jax.export.Exported:
    """Return `function` as a `jax.export.Exported`, which runs with JAX alone.

    The result takes the arguments of `function`, and returns a dict of its outputs by name. If the
    model has run-time checks, the entry "_ok" is false where one failed, and float outputs are then
    NaN. If it writes variables, it takes them as `variables=` and returns them as "_variables". If
    it has stateful random ops, it takes a `jax.random.PRNGKey` as `rng=`. With
    `padded_outputs`, "_shapes" has the shape of each output that is padded.

    Args:
        function: From `convert` or `load`. Variables that it does not write become constants.
        specs: Arrays or `jax.ShapeDtypeStruct`s, whose dimensions may be symbolic.
        platforms: As in `jax.export.export`. Kernels are chosen for the first.
        keyword_specs: Like `specs`, for keyword arguments.
    """
    options = function.options
    if platforms and options.backend is None:
        backend = _BACKEND_BY_PLATFORM.get(platforms[0], platforms[0])
        options = attrs.evolve(options, backend=backend)
    cache = DispatchCache(get_source(function), KernelTable(options, CallMode.EXPORTED))
    calls: list[_Call] = []

    def run_model(*args: Any, variables: Any = None, rng: Any = None, **kwargs: Any) -> Any:
        calls.append(_trace_call(cache, args, kwargs, variables or {}, rng))
        return calls[-1].results

    run_model.__name__ = function.__name__
    # Dimensions must have 64 bits as well, or a scan of symbolic length cannot be lowered.
    with jax.enable_x64(True):
        jaxpr = jax.make_jaxpr(lambda rng, args, kwargs: run_model(*args, rng=rng, **kwargs))(
            _KEY_SPEC, specs, keyword_specs
        )
        _report_static_failures(calls[0].ops, all(is_static(x.shape) for x in jaxpr.in_avals))
        state = {"variables": calls[0].overwritten} if calls[0].overwritten else {}
        is_key_used = any(x is jaxpr.jaxpr.invars[0] for eqn in jaxpr.eqns for x in eqn.invars)
        keywords = keyword_specs | state | ({"rng": _KEY_SPEC} if is_key_used else {})
        return jax.export.export(jax.jit(run_model), platforms=platforms)(*specs, **keywords)


def _trace_call(
    cache: DispatchCache,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    variables: Mapping[str, Any],
    rng: Any,
) -> _Call:
    specialization, inputs = cache.find_specialization(args, kwargs)
    stored = variable_store.read_values(specialization.resources)
    before = list(map(variables.get, specialization.names, stored))
    key = np.zeros(_KEY_SPEC.shape, _KEY_SPEC.dtype) if rng is None else rng
    counters, state = specialization.derive_counters(lambda: key), CallState()
    runs: list[ProgramRun | HostStage] = []
    outputs, after = specialization.run_subgraphs(
        inputs, before, lambda: key, counters, runs, state
    )

    results = {x.name: y for x, y in zip(specialization.model.outputs, outputs, strict=True)}
    if string_names := [name for name, x in results.items() if is_string_array(x)]:
        raise UnsupportedOpError(
            f"an exported program cannot return strings, got the string outputs {string_names}; "
            "load the model with only its numeric `outputs`"
        )
    bounded = {name: x for name, x in results.items() if isinstance(x, BoundedArray)}
    results |= {name: x.data for name, x in bounded.items()}
    updated = specialization.find_written_variables(before, after)
    overwritten = {k: x for k, x in zip(specialization.names, before, strict=True) if k in updated}
    if (is_ok := state.is_ok) is not None:
        results = {name: _fill_nan_on_failure(is_ok, x) for name, x in results.items()}
        results[OK_KEY] = is_ok
        updated = {name: jnp.where(is_ok, x, overwritten[name]) for name, x in updated.items()}
    if bounded:
        results[SHAPES_KEY] = {name: x.compute_shape() for name, x in bounded.items()}
    ops = [op for run in runs if isinstance(run, ProgramRun) for op in run.executable.program.ops]
    return _Call(results | ({VARIABLES_KEY: updated} if updated else {}), overwritten, ops)


def _fill_nan_on_failure(is_ok: jax.Array, output: jax.Array) -> jax.Array:
    """Return NaN for a float `output` unless `is_ok`, in case the caller ignores "_ok"."""
    is_inexact = jnp.issubdtype(output.dtype, jnp.inexact)
    return jnp.where(is_ok, output, jnp.array(np.nan, output.dtype)) if is_inexact else output


def _report_static_failures(ops: Sequence[Op], has_static_shapes: bool) -> None:
    """Warn of the first check that fails whenever it runs.

    With symbolic dimensions, raise instead: the check might pass for a specific size.
    """
    # An assertion is often in a branch that runs only if it fails.
    conditional = {x for op in walk_ops(ops) if isinstance(op, Cond) for x in walk_ops([op])}
    for op in walk_ops(ops):
        if isinstance(op, Check) and op.predicate.is_constant_fill(0) and not op.values:
            if op in conditional and not isinstance(op.failure, StaticFailure):
                continue
            error = InvalidArgumentError(op.failure.format_message(), where=op.failure.location)
            if not has_static_shapes:
                raise error
            warnings.warn(
                f"check predicate is constant False, so it always fails: {error}",
                ExportWarning,
                stacklevel=3,
            )
            return
