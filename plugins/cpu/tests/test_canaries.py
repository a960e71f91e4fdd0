"""Canaries for the undocumented behavior of JAX and XLA that the CPU target is tuned for.

A failure means lost performance, not a wrong result. `docs/jax-compatibility.md` lists them.
"""

import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from graphlax.extend import count_available_cores, emit_small_call
from graphlax_cpu import compiler_options
from graphlax_cpu.rewrites import unrolling

pytestmark = pytest.mark.usefixtures("llvm_optimizations")


@pytest.fixture(autouse=True)
def cpu_device():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def measure_calling_thread_seconds(function, x):
    """Return the CPU time of the calling thread in one call, which other load does not affect."""
    compiled = jax.jit(function)
    compiled(x).block_until_ready()
    start = time.thread_time()
    compiled(x).block_until_ready()
    return time.thread_time() - start


def test_dead_callback_keeps_a_program_on_the_calling_thread():
    def iterate_sine(x):
        # JAX runs a cheap program inline, and its cost estimate ignores the trip count.
        return lax.fori_loop(0, 1000, lambda _, y: lax.sin(y), x * x + x)

    def iterate_with_dead_callback(x):
        y = iterate_sine(x)
        return lax.cond(False, lambda: jax.pure_callback(np.empty, jax.typeof(y)), lambda: y)

    x = jnp.ones(20_000, np.float32)
    inline_seconds = measure_calling_thread_seconds(iterate_with_dead_callback, x)
    assert inline_seconds > 4 * measure_calling_thread_seconds(iterate_sine, x)
    assert "custom-call" not in jax.jit(iterate_with_dead_callback).lower(x).compile().as_text()


def test_xla_accepts_the_compiler_options():
    options = {"xla_cpu_prefer_vector_width": 512, "xla_backend_optimization_level": 2}
    assert jax.jit(lax.neg, compiler_options=options)(np.float32(1)) == -1


def test_disabling_the_task_assigner_keeps_an_op_on_one_thread():
    lowered = jax.jit(lax.sin).lower(jax.ShapeDtypeStruct((2048, 2048), np.float32))
    partitions = '"outer_dimension_partitions":["'
    options = {"xla_disable_hlo_passes": "cpu-parallel-task-assigner"}
    assert partitions not in lowered.compile(options).as_text()
    if count_available_cores() > 1:
        assert partitions in lowered.compile().as_text()


def test_options_select_the_library_ops_and_the_reduction_tree():
    def compile_text(function, options):
        x = jax.ShapeDtypeStruct((2, 64, 64, 64), np.float32)
        return jax.jit(function).lower(x).compile(options).as_text()

    def convolve(x):
        layouts = "NHWC", "HWIO", "NHWC"
        return lax.conv_general_dilated(x, x[:, :2], (1, 1), "VALID", None, None, layouts)

    library = compiler_options.YNNPACK_OPTION
    assert "__ynn" not in compile_text(convolve, {library: compiler_options.NO_CONVOLUTIONS})
    no_tree = {library: "", "xla_disable_hlo_passes": "tree_reduction_rewriter"}
    assert "reduce-window" not in compile_text(lambda x: x.sum(3), no_tree)
    assert "reduce-window" in compile_text(lambda x: x.sum(3), {library: ""})


@pytest.mark.parametrize("is_nested", [False, True], ids=["plain", "nested"])
def test_xla_splits_an_outlined_loop_over_large_buffers_unless_its_body_is_outlined(
    is_nested, tmp_path
):
    buffers = [jax.ShapeDtypeStruct((2**14, 8), np.float32)] * 4
    is_overwritten = [True] * len(buffers)

    def update_rows(index, *buffers):
        rows = [lax.sin(lax.dynamic_index_in_dim(x, index)) for x in buffers]
        pairs = zip(buffers, rows, strict=True)
        return [lax.dynamic_update_index_in_dim(x, row, index + 1, 0) for x, row in pairs]

    def run_body(index, buffers):
        if is_nested:
            return emit_small_call(update_rows, [index, *buffers], [False, *is_overwritten])
        return update_rows(index, *buffers)

    def run_loop(*buffers):
        return lax.fori_loop(0, 100, run_body, list(buffers))

    outlined = jax.jit(lambda *buffers: emit_small_call(run_loop, buffers, is_overwritten))
    outlined.lower(*buffers).compile({"xla_dump_to": str(tmp_path)})
    # The split happens after the last HLO pass, so only the object files show it.
    is_split = len(list(tmp_path.glob("*.o"))) != 1
    assert is_split == (jax.__version_info__ >= (0, 12) and not is_nested)


@pytest.mark.parametrize("length", [8, 16])
@pytest.mark.parametrize("is_prevented", [False, True], ids=["unrolled", "rolled"])
def test_llvm_vectorizes_a_short_row_only_if_it_is_not_unrolled(is_prevented, length, tmp_path):
    def sum_rows(rows):
        def add_row(step, total):
            total = unrolling.prevent_unrolling(total, step) if is_prevented else total
            return total + rows[step]

        return lax.fori_loop(0, len(rows), add_row, rows[0])

    outlined = jax.jit(lambda rows: emit_small_call(sum_rows, [rows], [False]))
    lowered = outlined.lower(jax.ShapeDtypeStruct((100, length), np.float32))
    lowered.compile({"xla_dump_to": str(tmp_path), "xla_dump_emitter_re": "llvm"})
    code = "".join(path.read_text() for path in tmp_path.glob("*with-opt.ll"))
    additions = [line for line in code.splitlines() if " fadd " in line]
    assert {"x float>" in line for line in additions} == {is_prevented}
