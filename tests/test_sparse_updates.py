"""Direct calls update large variables in place, and no caller can observe that."""

import copy
import itertools
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
import tensorflow as tf

import graphlax
from graphlax.runtime import in_place_updates

SHAPE = 20_000, 16
TABLE_BYTES = 4 * SHAPE[0] * SHAPE[1]


def make_arguments(seed):
    rng = np.random.default_rng(seed)
    ids = rng.integers(0, SHAPE[0] - 8, 4).astype(np.int32)
    return ids[[0, 1, 2, 3, 0]], rng.uniform(1, 2, (5, SHAPE[1])).astype(np.float32)


def make_table(name="table"):
    return tf.Variable(np.ones(SHAPE, np.float32), name=name)


def add_rows(table, ids, rows):
    return tf.gather(table.scatter_nd_add(ids[:, None], rows), ids)


def apply_adagrad(table, slot, ids, rows):
    tf.raw_ops.ResourceSparseApplyAdagrad(
        var=table.handle, accum=slot.handle, lr=0.1, grad=rows, indices=ids
    )


def read_between_updates(table, _, ids, rows):
    before, between = tf.gather(table, ids + 1), add_rows(table, ids, rows)
    table.scatter_update(tf.IndexedSlices(rows, ids + 1))
    return before + between


def update_in_static_loop(table, _, ids, rows):
    total = rows
    for i in tf.range(3):
        total += tf.gather(table, ids)
        table.scatter_sub(tf.IndexedSlices(rows, ids + i))
    return total


def update_in_branch(table, slot, ids, rows):
    if ids[0] % 2 == 0:
        apply_adagrad(table, slot, ids, rows)


def update_in_two_branches(table, slot, ids, rows):
    if ids[0] % 2 == 0:
        table[ids[0]].assign(rows[0])
    else:
        add_rows(slot, ids, rows)


def update_in_branches_of_dynamic_loop(table, slot, ids, rows):
    for i in tf.range(ids[0] % 5):
        if i % 2 == 0:
            table[ids[i]].assign(rows[i])
        else:
            add_rows(slot, ids + i, rows)


UPDATES = {
    "scatter-nd": lambda table, _, ids, rows: add_rows(table, ids, rows),
    "scatter-mul": lambda table, _, ids, rows: table.scatter_mul(tf.IndexedSlices(rows, ids))[0],
    "row-slice": lambda table, _, ids, rows: table[ids[0]].assign(rows[0])[ids[0]],
    "strided-slice": lambda table, _, ids, rows: table[:32:2, 3].assign(rows[0])[0],
    "branch": update_in_branch,
    "two-branches": update_in_two_branches,
    "optimizer": apply_adagrad,
    "read-between-updates": read_between_updates,
    "static-loop": update_in_static_loop,
    "branches-in-dynamic-loop": update_in_branches_of_dynamic_loop,
}


@pytest.fixture
def copies(monkeypatch):
    """The shapes of the variables that had no spare buffer."""
    shapes, copy_to_device = [], in_place_updates.copy_to_device

    def record_copy(value):
        shapes.append(value.shape)
        return copy_to_device(value)

    monkeypatch.setattr(in_place_updates, "copy_to_device", record_copy)
    return shapes


@pytest.fixture
def allocations(monkeypatch):
    """The bytes that XLA allocates in each run of a program."""
    sizes, run_executable = [], in_place_updates.XlaExecutable.__call__

    def record_allocation(self, arguments, call_state):
        function, _, constants = self._jitted
        required = itertools.compress(arguments, self._is_required)
        with jax.enable_x64(True):
            memory = function.lower(*required, *constants).compile().memory_analysis()
        output_bytes = memory.output_size_in_bytes - memory.alias_size_in_bytes
        sizes.append(memory.temp_size_in_bytes + output_bytes)
        return run_executable(self, arguments, call_state)

    monkeypatch.setattr(in_place_updates.XlaExecutable, "__call__", record_allocation)
    return sizes


@pytest.fixture
def updater():
    """A function that adds rows to its table, after enough calls that the table has a spare."""
    table = make_table()
    f = graphlax.convert(lambda ids, rows: add_rows(table, ids, rows))
    run_updates(f)
    return f


def run_updates(f):
    for seed in range(3):
        f(*make_arguments(seed))


def compute_expected_table(round_count):
    table = np.ones(SHAPE, np.float32)
    for seed in list(range(3)) * round_count:
        np.add.at(table, *make_arguments(seed))
    return table


@pytest.mark.parametrize("name", UPDATES)
def test_repeated_update_copies_no_variable(name, copies, allocations):
    table, slot = make_table(), make_table("slot")
    update = tf.function(lambda ids, rows: UPDATES[name](table, slot, ids, rows))
    f = graphlax.convert(update).trace(*make_arguments(0))
    for seed in range(7):
        actual, expected = f(*make_arguments(seed)), update(*make_arguments(seed))
        if expected is not None:
            np.testing.assert_allclose(actual, expected, rtol=1e-6)
        if seed == 1:
            copies.clear()
    assert not copies
    assert max(allocations) < TABLE_BYTES / 2
    for key, value in f.variables.items():
        expected = slot if key in ("slot", "Variable_1") else table
        np.testing.assert_allclose(value, expected.numpy(), rtol=1e-6)


def test_loop_that_overflows_its_log_loses_no_update():
    table = make_table()

    def increment_rows(count):
        for i in tf.range(count):
            table[i].assign(table[i] + 1)

    f, expected = graphlax.convert(increment_rows), np.ones(SHAPE, np.float32)
    for count in (3, 3, 3, SHAPE[0], 3, 3, 0, 3):
        f(np.int32(count))
        expected[:count] += 1
    np.testing.assert_array_equal(f.variables["table"], expected)


def test_failed_call_leaves_variables_unchanged(updater):
    ids, rows = make_arguments(5)
    ids[-1] = SHAPE[0]
    with pytest.raises(graphlax.InvalidArgumentError, match="does not index into"):
        updater(ids, rows)
    run_updates(updater)
    np.testing.assert_array_equal(updater.variables["table"], compute_expected_table(2))


def assign_array(f):
    array = jax.numpy.array(f.variables["table"])
    f.variables = {"table": array}
    return array


# Each returns the table, or a function with a copy of it.
REFERENCES = {
    "snapshot": lambda f: f.variables["table"],
    "numpy-view": lambda f: np.asarray(f.variables["table"]),
    "apply": lambda f: f.apply({}, make_arguments(0)[0], np.zeros((5, 16), "f4"))[1]["table"],
    "assigned": assign_array,
    "deepcopy": copy.deepcopy,
    "pickle": lambda f: pickle.loads(pickle.dumps(f)),
}


@pytest.mark.parametrize("name", REFERENCES)
def test_later_updates_do_not_change_a_referenced_value(updater, name):
    reference = REFERENCES[name](updater)
    run_updates(updater)
    table = reference.variables["table"] if callable(reference) else reference
    np.testing.assert_array_equal(table, compute_expected_table(1))
    np.testing.assert_array_equal(updater.variables["table"], compute_expected_table(2))


def test_later_updates_do_not_change_a_returned_table():
    table = make_table()
    f = graphlax.convert(lambda ids, rows: table.scatter_nd_add(ids[:, None], rows).read_value())
    tables = [f(*make_arguments(seed % 3)) for seed in range(9)]
    for round_count, actual in enumerate(tables[2::3], 1):
        np.testing.assert_array_equal(actual, compute_expected_table(round_count))


def test_later_updates_do_not_change_residuals_or_the_synchronized_value():
    table = make_table()
    f = graphlax.convert(lambda ids, rows: add_rows(table, ids, rows))
    scale = graphlax.convert(lambda x: x * table)
    scale(np.float32(1))
    run_updates(f)
    _, pullback = jax.vjp(scale, np.ones(SHAPE, np.float32))
    run_updates(f)
    f.copy_to_tensorflow()
    run_updates(f)
    f.copy_to_tensorflow()
    np.testing.assert_array_equal(*pullback(np.ones(SHAPE, np.float32)), compute_expected_table(1))
    np.testing.assert_array_equal(table.numpy(), compute_expected_table(3))


def test_argument_is_not_updated_in_place(copies):
    f = graphlax.convert(lambda x, ids, rows: tf.tensor_scatter_nd_add(x, ids[:, None], rows))
    tables = [jax.numpy.ones(SHAPE)]
    for seed in range(3):
        tables.append(f(tables[-1], *make_arguments(seed)))
    assert not copies
    assert not any(table.is_deleted() for table in tables)


def test_concurrent_readers_and_writers_lose_no_update():
    table, (ids, rows) = make_table(), (np.arange(4, dtype=np.int32), np.ones((4, 16), np.float32))
    functions = [graphlax.convert(lambda ids: add_rows(table, ids, rows)) for _ in range(2)]
    functions += [graphlax.convert(lambda ids: tf.gather(table, ids))] * 2
    with ThreadPoolExecutor(4) as pool:
        results = np.array(list(pool.map(lambda f: [f(ids) for _ in range(100)], functions)))
    assert (results == results[..., :1, :1]).all()
    assert sorted(results[:2, :, 0, 0].ravel()) == list(range(2, 202))


def test_keyboard_interrupt_loses_no_variable():
    table, (ids, rows) = make_table(), (np.arange(4, dtype=np.int32), np.ones((4, 16), np.float32))
    f = graphlax.convert(lambda ids: add_rows(table, ids, rows))

    def is_call_interrupted(call_index):
        call_counter = itertools.count()

        def interrupt_call(frame, event, _):
            is_graphlax_frame = "graphlax" in frame.f_code.co_filename
            if is_graphlax_frame and next(call_counter) == call_index:
                raise KeyboardInterrupt

        sys.settrace(interrupt_call)
        try:
            f(ids)
        except KeyboardInterrupt:
            return True
        finally:
            sys.settrace(None)
        return False

    for call_index in itertools.count():
        before = [f(ids) for _ in range(3)][-1]
        is_interrupted = is_call_interrupted(call_index)
        assert np.unique(f(ids) - before).tolist() in ([1], [2])
        if not is_interrupted:
            break
    assert call_index > 20
