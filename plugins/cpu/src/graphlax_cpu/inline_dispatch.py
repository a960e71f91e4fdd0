"""Runs a program on the calling thread, which saves about 50 microseconds per call.

JAX does that for a program with a host callback, even one that XLA then removes. It also excludes
such a program from the persistent cache, which matters more if that is enabled.
"""

from typing import Any

import attrs
import jax
import numpy as np
from jax import lax

from graphlax.extend import CompileConfig, Program, walk_ops
from graphlax_cpu.conditions import is_partition

# The calling thread's heap is trimmed after each call, which is slow for larger temporaries.
MAX_VALUE_BYTES = 3 * 2**20


def keep_on_calling_thread(program: Program, config: CompileConfig) -> Program:
    if not program.results or jax.config.values["jax_compilation_cache_dir"]:
        return program
    sizes = (var.nbytes for op in walk_ops(program.ops) for var in op.outputs)
    if not is_partition(config) and max(sizes, default=0) > MAX_VALUE_BYTES:
        return program
    builder = config.make_builder()
    results = [*program.results[:-1], builder.emit_call(_add_dead_callback, program.results[-1])]
    return attrs.evolve(program, ops=[*program.ops, *builder.ops], results=results)


def _add_dead_callback(result: Any) -> Any:
    return lax.cond(False, lambda: jax.pure_callback(np.empty, jax.typeof(result)), lambda: result)
