import inspect

import jax
import numpy as np
import tensorflow as tf

import graphlax
from graphlax.testing import INEXACT, Case, assert_same, normal, table, uniform
from graphlax_variables import family

raw = tf.raw_ops
DIRECT = ["direct"]
OPS = sorted(op for op in family.ops if "Apply" in op)
SCALARS = {
    "alpha": 0.3,
    "beta": 0.8,
    "beta1": 0.9,
    "beta1_power": 0.81,
    "beta2": 0.7,
    "beta2_power": 0.49,
    "epsilon": 0.01,
    "global_step": 3,
    "l1": 0.4,
    "l2": 0.2,
    "l2_shrinkage": 0.1,
    "logbase": 0.7,
    "lr": 0.25,
    "lr_power": -0.4,
    "momentum": 0.6,
    "rho": 0.85,
    "sign_decay": 0.9,
}
GRAD = normal(5, 3)
UNIQUE, REPEATED = np.int32([4, 0, 2, 1, 3]), np.int64([3, 0, 3, 3, 0])


def make_initial_value(name, shape):
    """Return the initial value of slot `name`. As in training, `ms` exceeds `mg` squared."""
    return uniform(2, 3, *shape) if name == "ms" else uniform(0.1, 1, *shape, seed=len(name))


def make_update_function(op, shape=GRAD.shape, initializer=make_initial_value, **overrides):
    """Return a function that maps the gradient and indices to the variables after one step."""
    function = getattr(raw, op)
    parameters = inspect.signature(function).parameters.values()
    names = [parameter.name for parameter in parameters if parameter.default is parameter.empty]
    slots = [name for name in names if name not in (*SCALARS, "grad", "delta", "indices")]

    def apply_op(handles, grad, indices=None):
        arguments = SCALARS | handles | {"grad": grad, "delta": grad, "indices": indices}
        return function(**{name: arguments[name] for name in names} | overrides)

    def update_refs(grad, *indices):
        refs, prefix = {}, op + grad.dtype.name
        for name in slots:
            ref = raw.TemporaryVariable(shape=shape, dtype=grad.dtype, var_name=prefix + name)
            value = initializer(name, shape).astype(grad.dtype.as_numpy_dtype)
            refs[name] = raw.Assign(ref=ref, value=value)
        refs["var"] = apply_op(refs, grad, *indices)
        with tf.control_dependencies([refs["var"]]):
            return [raw.DestroyTemporaryVariable(ref=refs[n], var_name=prefix + n) for n in slots]

    if not op.startswith("Resource"):
        return tf.function(update_refs, autograph=False)
    variables = {name: tf.Variable(initializer(name, shape)) for name in slots}

    def update_variables(grad, *indices):
        apply_op({name: variable.handle for name, variable in variables.items()}, grad, *indices)
        return [variable.read_value() for variable in variables.values()]

    return tf.function(update_variables, autograph=False)


def combine_updates(*updates):
    return lambda *args: [function(*args) for function in updates]


def combine_ops_with_prefix(prefix):
    return combine_updates(*(make_update_function(op) for op in OPS if op.startswith(prefix)))


def combine_variants(kind):
    return combine_updates(
        make_update_function(f"Resource{kind}Momentum", use_nesterov=True),
        make_update_function(f"Resource{kind}KerasMomentum", use_nesterov=True),
        make_update_function(f"Resource{kind}Adagrad", update_slots=False),
        make_update_function(f"Resource{kind}AdagradDA", l1=0.0),
        make_update_function(f"Resource{kind}ProximalGradientDescent", l1=-1.0),
        make_update_function(f"Resource{kind}Ftrl", multiply_linear_by_lr=True, lr_power=-0.5),
        make_update_function(f"Resource{kind}FtrlV2", multiply_linear_by_lr=True, lr=0.0),
    )


def make_large_accumulator(name, shape):
    """Return a value so large that `average + (sample - average)` loses the sample at decay 0."""
    return np.full(shape, 1e9 if name in ("accum", "m", "ms") else 1, np.float32)


def make_updates_without_decay(*ops):
    decays = ["beta" if "Sign" in op else "rho" for op in ops]
    pairs = zip(ops, decays, strict=True)
    return combine_updates(
        *(
            make_update_function(op, initializer=make_large_accumulator, **{d: 0.0})
            for op, d in pairs
        )
    )


test_dense = table(
    {
        "moving-averages-do-not-cancel": Case(
            make_updates_without_decay("ResourceApplyAdadelta", "ResourceApplyAddSign"),
            GRAD,
            modes=DIRECT,
        ),
        "maximum-skips-a-nan-gradient": Case(
            combine_updates(
                make_update_function("ResourceApplyAdaMax"),
                make_update_function("ResourceApplyAdamWithAmsgrad"),
            ),
            GRAD * np.nan,
            modes=DIRECT,
        ),
        "resource": Case(combine_ops_with_prefix("ResourceApply"), GRAD),
        "ref": Case(combine_ops_with_prefix("Apply"), GRAD, modes=DIRECT),
        "variants": Case(combine_variants("Apply"), GRAD, modes=DIRECT),
        "adam-nesterov": Case(
            make_update_function("ApplyAdam", use_nesterov=True), GRAD, dtypes=INEXACT, modes=DIRECT
        ),
        "rms-prop-of-any-dtype": Case(
            make_update_function("ApplyCenteredRMSProp"), GRAD, dtypes=INEXACT, modes=[]
        ),
        "scalar-variable": Case(
            make_update_function("ResourceApplyAdam", shape=()), normal(), modes=DIRECT
        ),
        "gradient-does-not-broadcast": Case(
            make_update_function("ResourceApplyMomentum"),
            normal(3),
            raises="must have var.shape",
        ),
        "ftrl-accepts-any-signs": Case(
            make_update_function("ApplyFtrl", l1=-1.0, lr_power=0.5), GRAD, modes=DIRECT
        ),
        "proximal-adagrad-needs-a-non-negative-l1": Case(
            make_update_function("ResourceApplyProximalAdagrad", l1=-1.0),
            GRAD,
            raises="l1 regularization",
        ),
    }
)

test_sparse = table(
    {
        "formulas-that-differ-from-the-dense-ones": Case(
            combine_updates(
                make_updates_without_decay("ResourceSparseApplyRMSProp"),
                make_update_function("ResourceSparseApplyAdagradDA", global_step=0),
            ),
            GRAD,
            UNIQUE,
            modes=DIRECT,
        ),
        "ftrl-propagates-nan": Case(
            make_update_function("ResourceSparseApplyFtrl"), GRAD * np.nan, UNIQUE, modes=DIRECT
        ),
        "empty-rows": Case(
            make_update_function("ResourceSparseApplyAdagrad", [5, 0]),
            GRAD[:, :0],
            UNIQUE,
            raises="not be empty",
        ),
        "duplicate-indices-update-sequentially": Case(
            combine_ops_with_prefix("ResourceSparseApply"), GRAD, REPEATED, modes=DIRECT
        ),
        "ref": Case(combine_ops_with_prefix("SparseApply"), GRAD, UNIQUE, modes=DIRECT),
        "variants": Case(combine_variants("SparseApply"), GRAD, REPEATED, modes=DIRECT),
        "transformed": Case(make_update_function("ResourceSparseApplyRMSProp"), GRAD, REPEATED),
        "vector": Case(
            make_update_function("ResourceSparseApplyAdagrad", [4]),
            normal(5),
            REPEATED,
            modes=DIRECT,
        ),
        "one-row": Case(
            make_update_function("ResourceSparseApplyAdagrad"), GRAD[:1], UNIQUE[:1], modes=DIRECT
        ),
        "no-rows": Case(
            make_update_function("ResourceSparseApplyAdagrad"), GRAD[:0], UNIQUE[:0], modes=DIRECT
        ),
        "ftrl-needs-a-positive-rate": Case(
            make_update_function("ResourceSparseApplyFtrl", lr=0.0),
            GRAD,
            UNIQUE,
            raises="lr must be >",
        ),
        "ftrl-needs-a-non-positive-power": Case(
            make_update_function("ResourceSparseApplyFtrl", lr_power=0.5),
            GRAD,
            UNIQUE,
            raises="lr_power",
        ),
        "index-out-of-range": Case(
            make_update_function("ResourceSparseApplyMomentum"),
            GRAD,
            UNIQUE + 1,
            raises=r"indices\[0\] = 5",
        ),
        "one-index-per-row": Case(
            make_update_function("ResourceSparseApplyMomentum"),
            GRAD,
            UNIQUE[:4],
            raises="one row of var per index",
        ),
    }
)


def test_a_sparse_step_is_differentiable():
    step = graphlax.convert(make_update_function("ResourceSparseApplyMomentum"))
    step.trace(GRAD, REPEATED)
    gradient = jax.grad(lambda grad: step.apply(step.variables, grad, REPEATED)[0][0].sum())(GRAD)
    later_steps = np.float32([2, 1, 1, 0, 0])[:, None].repeat(3, axis=1)
    momentum, lr = SCALARS["momentum"], SCALARS["lr"]
    assert_same(gradient, -lr * (1 - momentum ** (later_steps + 1)) / (1 - momentum))
