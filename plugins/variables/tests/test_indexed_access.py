import jax
import numpy as np
import tensorflow as tf

import graphlax
from graphlax.testing import NUMBERS, Case, assert_same, normal, table, uniform

raw = tf.raw_ops
DIRECT = ["direct"]
ROW_OPS = [f"Scatter{how}" for how in ("Update", "Add", "Sub", "Mul", "Div", "Min", "Max")]
ND_OPS = [f"ScatterNd{how}" for how in ("Update", "Add", "Sub", "Min", "Max")]
TABLE = uniform(1, 9, 4, 3)
ROWS, ROW_UPDATES = np.int32([[3, 0], [3, 1]]), uniform(1, 9, 2, 2, 3)
POINTS, POINT_UPDATES = np.int64([[3, 2], [0, 1], [3, 2]]), uniform(1, 9, 3)


def make_variable_case(function, *args, **options):
    variable = tf.Variable(TABLE)
    return Case(lambda *args: function(variable, *args), *args, **options)


def make_resource_scatters(ops, **attributes):
    """Return a function that applies `ops` to one variable in sequence, reading it after each."""

    def apply_scatters(variable, indices, updates):
        results = []
        for op in ops:
            handle = {"ref" if op in ND_OPS else "resource": variable.handle}
            getattr(raw, f"Resource{op}")(**handle, indices=indices, updates=updates, **attributes)
            results.append(variable.read_value())
        return results

    return apply_scatters


def make_ref_updates(updates):
    """Return a function that applies each `update(ref, *args)` to a separate TF1 variable."""

    @tf.function(autograph=False)
    def apply_updates(initial, *args):
        results = []
        for label, update in updates.items():
            name = label + initial.dtype.name
            ref = raw.TemporaryVariable(shape=TABLE.shape, dtype=initial.dtype, var_name=name)
            ref = update(raw.Assign(ref=ref, value=initial), *args)
            results.append(raw.DestroyTemporaryVariable(ref=ref, var_name=name))
        return results

    return apply_updates


def make_ref_scatters(ops):
    def make_scatter(op):
        return lambda ref, indices, updates: getattr(raw, op)(
            ref=ref, indices=indices, updates=updates
        )

    return make_ref_updates({op: make_scatter(op) for op in ops})


def assign_slice(variable, begin, value, **masks):
    raw.ResourceStridedSliceAssign(
        ref=variable.handle, begin=begin, end=[0, 0], strides=[1, -2], value=value, **masks
    )
    return variable.read_value()


def assign_row(variable, begin, value):
    return assign_slice(variable, begin, value, shrink_axis_mask=1, begin_mask=2, end_mask=2)


def assign_ref_slice(ref, value):
    return raw.StridedSliceAssign(ref=ref, begin=[1], end=[4], strides=[2], value=value)


def gather_rows(variable, indices, **attributes):
    return raw.ResourceGather(
        resource=variable.handle, indices=indices, dtype=tf.float32, **attributes
    )


test_gather = table(
    {
        "rows": make_variable_case(gather_rows, ROWS),
        "one-row": make_variable_case(gather_rows, np.int64(2), modes=DIRECT),
        "batched": make_variable_case(
            lambda v, i: gather_rows(v, i, batch_dims=1),
            np.int32([[2], [0], [1], [2]]),
            modes=DIRECT,
        ),
        "negative-index": make_variable_case(
            gather_rows, np.int32([0, -1]), raises=r"indices\[1\] = -1"
        ),
        "points": make_variable_case(lambda v, i: v.gather_nd(i), POINTS),
        "point-out-of-range": make_variable_case(
            lambda v, i: v.gather_nd(i), POINTS + 1, raises="does not index"
        ),
    }
)

test_scatter = table(
    {
        "rows-with-duplicates": make_variable_case(
            make_resource_scatters(ROW_OPS), ROWS, ROW_UPDATES
        ),
        "div-does-not-multiply-the-divisors": Case(
            make_ref_scatters(["ScatterDiv"]),
            np.int32(TABLE),
            np.int32([0, 0]),
            np.full((2, 3), 2**16, np.int32),
            modes=DIRECT,
        ),
        "div-by-float-zero": make_variable_case(
            make_resource_scatters(["ScatterDiv"]),
            ROWS,
            0 * ROW_UPDATES,
            raises="must not contain 0",
        ),
        "rows-from-a-scalar": make_variable_case(
            make_resource_scatters(ROW_OPS), ROWS, normal(), modes=DIRECT
        ),
        "no-rows": make_variable_case(
            make_resource_scatters(ROW_OPS), np.int32([]), normal(0, 3), modes=DIRECT
        ),
        "row-out-of-range": make_variable_case(
            make_resource_scatters(["ScatterAdd"]), ROWS + 1, ROW_UPDATES, raises=r"not in \[0, 4\)"
        ),
        "points-with-duplicates": make_variable_case(
            make_resource_scatters(ND_OPS), POINTS, POINT_UPDATES
        ),
        "points-out-of-range-ignored": make_variable_case(
            make_resource_scatters(ND_OPS, bad_indices_policy="IGNORE"),
            POINTS + 1,
            POINT_UPDATES,
            modes=DIRECT,
        ),
        "ref-rows": Case(make_ref_scatters(ROW_OPS), TABLE, ROWS, ROW_UPDATES),
        "ref-rows-of-any-dtype": Case(
            make_ref_scatters(ROW_OPS[:3]), TABLE, ROWS, ROW_UPDATES, dtypes=NUMBERS, modes=[]
        ),
        "ref-points": Case(make_ref_scatters(ND_OPS), TABLE, POINTS, POINT_UPDATES),
    }
)

test_slice_assignment = table(
    {
        "run-time-row-with-negative-stride": make_variable_case(
            assign_row, np.int32([-2, 0]), normal(2)
        ),
        "row-out-of-range": make_variable_case(
            assign_row, np.int32([4, 0]), normal(2), raises="out of bounds"
        ),
        "ref": Case(make_ref_updates({"v": assign_ref_slice}), TABLE, normal(2, 3)),
    }
)


def test_scatter_mul_is_differentiable_with_repeated_indices():
    variable, scatter = tf.Variable([2.0]), make_resource_scatters(["ScatterMul"])
    multiply = graphlax.convert(tf.function(lambda x: scatter(variable, [0, 0], x)[0]))
    updates = np.float32([3, 0])
    multiply.trace(updates)
    gradient = jax.grad(lambda x: multiply.apply(multiply.variables, x)[0].sum())(updates)
    assert_same(gradient, np.float32([0, 6]))
