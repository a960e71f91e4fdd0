"""Configures all tests. Environment variables are set before TensorFlow and JAX are imported."""

import collections
import copy
import gc
import os
import tomllib
import zlib
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent
# The test matrix sets this. Otherwise the run is shortened: see `docs/contributing.md`.
IS_EXHAUSTIVE = os.environ.get("GRAPHLAX_EXHAUSTIVE") == "1"
# In a shortened run, one in this many of a family's cases runs in all its modes and dtypes.
SAMPLING_PERIOD = 30
# In a shortened run, a test in one of these files runs for one in `SWEEP_PERIOD` of its parameters.
SWEEP_PERIOD = 9
SWEEP_FILES = {
    "core/tests/importers/test_shape_relaxation.py",
    "core/tests/ir/test_simplify.py",
    "plugins/array/tests/test_data_dependent_sizes.py",
    "plugins/array/tests/test_sparse_arithmetic.py",
    "plugins/control_flow/tests/test_tf1_graphs.py",
    "plugins/cpu/tests/test_partitioner.py",
    "plugins/cpu/tests/test_rewrites.py",
    "plugins/image/tests/test_boxes.py",
    "plugins/image/tests/test_resize.py",
    "plugins/lookup/tests/test_table_ops.py",
    "plugins/lookup/tests/test_vocabulary_files.py",
    "plugins/math/tests/test_special.py",
    "plugins/nn/tests/test_ctc.py",
    "plugins/random/tests/test_stateful.py",
    "plugins/random/tests/test_stateless.py",
    "plugins/variables/tests/test_optimizers.py",
    "plugins/xla/tests/test_call_module.py",
    "plugins/xla/tests/test_ops.py",
    "tests/test_dynamic_shapes.py",
    "tests/test_edge_cases.py",
    "tests/test_embedding_lookups.py",
    "tests/test_gradient_graphs.py",
    "tests/test_gradients.py",
    "tests/test_host_loops.py",
    "tests/test_image_dynamic_shapes.py",
    "tests/test_nn_dynamic_shapes.py",
    "tests/test_padded_batches.py",
    "tests/test_padded_transformations.py",
    "tests/test_padding.py",
    "tests/test_preprocessing.py",
    "tests/test_ragged_map.py",
    "tests/test_saving.py",
    "tests/test_sparse_loop_accesses.py",
    "tests/test_sparse_updates.py",
    "tests/test_transformations.py",
}

if not IS_EXHAUSTIVE:
    os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
    os.environ.setdefault("GRAPHLAX_SEEDS", "0:4")
# oneDNN replaces TensorFlow's reference kernels, and those are the oracle.
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
# The tests' programs are too small to benefit from parallel code generation.
os.environ.setdefault("XLA_FLAGS", "--xla_cpu_parallel_codegen_split_count=1")

# Importing and tracing allocate millions of objects, and few of them are in reference cycles.
gc.set_threshold(50_000, 20, 20)


def pytest_collection_finish() -> None:
    """Freeze the imported objects, so that garbage collection skips TensorFlow's modules."""
    gc.freeze()


def pytest_collection_modifyitems(config, items) -> None:
    if IS_EXHAUSTIVE:
        return
    # A test that the command line selects always runs.
    if not (config.option.keyword or any("::" in argument for argument in config.args)):
        sample_sweeps(config, items)
    reduce_case_modes(items)


def sample_sweeps(config, items) -> None:
    counts, selected, deselected = collections.Counter(), [], []
    for item in items:
        function_id = item.nodeid.partition("[")[0]
        is_sweep = function_id.partition("::")[0] in SWEEP_FILES
        (deselected if is_sweep and counts[function_id] % SWEEP_PERIOD else selected).append(item)
        counts[function_id] += 1
    config.hook.pytest_deselected(items=deselected)
    items[:] = selected


def reduce_case_modes(items) -> None:
    """Reduce most of the families' cases to their first mode."""
    from graphlax.testing import Case

    for item in items:
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        case = parameters.get("case")
        if not isinstance(case, Case) or not zlib.crc32(item.nodeid.encode()) % SAMPLING_PERIOD:
            continue
        case = parameters["case"] = copy.copy(case)
        case.is_padded = False
        if type(case) is Case and ROOT / "plugins" in item.path.parents:
            case.modes, case.dtypes, case.shapes = case.modes[:1], (), ()


@pytest.fixture
def llvm_optimizations():
    """Enable the default XLA and LLVM optimizations, for tests that depend on their effects."""
    import jax

    was_disabled = jax.config.values["jax_disable_most_optimizations"]
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", was_disabled)


@pytest.fixture
def compilations():
    """Return a list that receives the name of each program that XLA compiles."""
    import jax

    names = []

    def record_compilation(event, seconds, fun_name="", **_):
        if event.endswith("backend_compile_duration"):
            names.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(record_compilation)
    yield names
    jax.monitoring.unregister_event_duration_listener(record_compilation)


@pytest.fixture
def no_background_compilation(monkeypatch):
    from graphlax.runtime import background_compiler

    monkeypatch.setattr(background_compiler, "schedule_refinement", lambda executable: None)


def find_declared_distributions(test_path: Path) -> set[str] | None:
    """Return the distributions that the member containing `test_path` declares, or None."""
    for directory in test_path.parents:
        if directory != ROOT and directory.parent in (ROOT, ROOT / "plugins"):
            if not (path := directory / "pyproject.toml").exists():
                break
            pyproject = tomllib.loads(path.read_text())
            return {pyproject["project"]["name"], *pyproject["dependency-groups"]["test"]}
    return None


@pytest.fixture(scope="module", autouse=True)
def declared_families(request):
    """Restrict a member's tests to the families that it declares, as in the test matrix."""
    from graphlax import registry

    declared = find_declared_distributions(request.path)
    plugins = registry.get_installed_plugins()
    with pytest.MonkeyPatch.context() as patch:
        if declared is not None:
            visible = tuple(plugin for plugin in plugins if plugin.distribution in declared)
            patch.setattr(registry, "get_installed_plugins", lambda: visible)
        registry._get_installed_registry.cache_clear()
        yield
    registry._get_installed_registry.cache_clear()
