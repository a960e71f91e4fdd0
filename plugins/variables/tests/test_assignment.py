import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.framework import op_def_library

import graphlax
from graphlax.testing import ALL, NUMBERS, Case, normal, table

raw = tf.raw_ops
DIRECT = ["direct"]


def make_variable_case(function, initial, *args, **options):
    """Return a case for `function(variable, *args)`, where the variable has an unknown shape."""
    variable = tf.Variable(initial, shape=tf.TensorShape(None))
    return Case(lambda *args: function(variable, *args), *args, **options)


def make_ref_case(function, initial, *args, **options):
    """Return a case whose result is the value of the TF1 ref from `function(ref, *args)`."""

    @tf.function(autograph=False)
    def run_function_on_ref(initial, *args):
        ref = raw.TemporaryVariable(shape=[], dtype=initial.dtype, var_name=initial.dtype.name)
        ref = raw.Assign(ref=ref, value=initial, validate_shape=False)
        return raw.DestroyTemporaryVariable(ref=function(ref, *args), var_name=initial.dtype.name)

    return Case(run_function_on_ref, initial, *args, **options)


def write_variable_between_reads(variable, x):
    before = variable.read_value()
    variable.assign(x)
    variable.assign_add(before)
    between = variable.read_value()
    variable.assign_sub(x)
    return before, between, variable.read_value()


def resize_variable(variable, x):
    variable.assign(x)
    return raw.VariableShape(input=variable.handle, out_type=tf.int64), variable.read_value()


def assign_same_shape(variable, x):
    raw.AssignVariableOp(resource=variable.handle, value=x, validate_shape=True)
    return variable.read_value()


def read_variable_twice_in_one_op(variable):
    raw.DisableCopyOnRead(resource=variable.handle)
    handles, dtypes = [variable.handle] * 2, [tf.float32] * 2
    return op_def_library.apply_op("_ReadVariablesOp", "read", resources=handles, dtypes=dtypes)


def destroy_and_reassign_variable(variable, x):
    raw.DestroyResourceOp(resource=variable.handle)
    variable.assign(x)
    return variable.is_initialized(), variable.read_value()


def increment_variable_twice(variable):
    return [raw.ResourceCountUpTo(resource=variable.handle, limit=5, T=tf.int64) for _ in range(2)]


def add_value_under_lock(variable, x):
    lock = raw.MutexLock(mutex=raw.MutexV2(shared_name="guard"))
    with tf.control_dependencies([lock]):
        total = variable.assign_add(x).read_value()
    raw.ConsumeMutexLock(mutex_lock=lock)
    return total


def add_and_subtract_values(ref, x, y):
    return raw.AssignSub(ref=raw.AssignAdd(ref=ref, value=x), value=y)


def read_ref_after_op(operation, ref):
    with tf.control_dependencies([operation]):
        return raw.AssignAdd(ref=ref, value=0)


def query_initialization(ref):
    return read_ref_after_op(raw.IsVariableInitialized(ref=ref), ref)


test_resource_variables = table(
    {
        "reads-observe-earlier-writes": make_variable_case(
            write_variable_between_reads, normal(3), normal(3) + 1
        ),
        "scalar": make_variable_case(
            write_variable_between_reads, np.int64(2**40), np.int64(3), modes=DIRECT
        ),
        "empty": make_variable_case(
            write_variable_between_reads, normal(0, 2), normal(0, 2), modes=DIRECT
        ),
        "assignment-changes-the-shape": make_variable_case(
            resize_variable, normal(3), normal(2, 4)
        ),
        "validated-assignment-keeps-the-shape": make_variable_case(
            assign_same_shape, normal(3), normal(4), raises="shapes must be equal"
        ),
        "assign-add-does-not-broadcast": make_variable_case(
            lambda v, x: v.assign_add(x).read_value(), normal(3), normal(), raises="must be equal"
        ),
        "several-reads-in-one-op": make_variable_case(
            read_variable_twice_in_one_op, normal(2), modes=DIRECT
        ),
        "assigned-after-destruction": make_variable_case(
            destroy_and_reassign_variable, normal(2), normal(3), modes=DIRECT
        ),
        "count-returns-the-old-value": make_variable_case(
            increment_variable_twice, np.int64(3), modes=DIRECT
        ),
        "count-stops-at-its-limit": make_variable_case(
            increment_variable_twice, np.int64(5), raises="less than limit=5"
        ),
        "mutex": make_variable_case(add_value_under_lock, normal(2), normal(2)),
    }
)

test_ref_variables = table(
    {
        "assign": make_ref_case(
            lambda ref, x: raw.Assign(ref=ref, value=x), normal(3), -normal(3), dtypes=ALL
        ),
        "add-and-subtract": make_ref_case(
            add_and_subtract_values, *(9 * normal(3, 4)), dtypes=NUMBERS
        ),
        "count": make_ref_case(
            lambda ref: read_ref_after_op(raw.CountUpTo(ref=ref, limit=9), ref), np.int32(4)
        ),
        "is-initialized": make_ref_case(query_initialization, np.int32(4), modes=DIRECT),
    }
)


def test_a_destroyed_variable_is_uninitialized():
    variable = tf.Variable(1.0)

    def read_destroyed_variable(read):
        raw.DestroyResourceOp(resource=variable.handle)
        return read()

    with pytest.raises(graphlax.InvalidArgumentError, match="uninitialized"):
        graphlax.convert(lambda: read_destroyed_variable(variable.read_value))()
    assert not graphlax.convert(lambda: read_destroyed_variable(variable.is_initialized))()
