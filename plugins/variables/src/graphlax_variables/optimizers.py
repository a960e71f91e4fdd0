"""The optimizers' update formulas. `register_optimizer` documents their signatures.

Each keeps the order of operations of TensorFlow's CPU kernel: algebraically equal forms differ in
cancellation, overflow and NaN propagation.
"""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from graphlax import InvalidArgumentError, XlaOpKernelContext
from graphlax_variables.optimizer_kernels import register_optimizer

Values = tuple[Array, ...]


def _interpolate_moving_average(average: Array, sample: Array, decay: Array) -> Array:
    """Update a moving average by a difference, which cancels if `average` far exceeds `sample`."""
    return average + (sample - average) * (1 - decay)


def _compute_weighted_average(average: Array, sample: Array, decay: Array) -> Array:
    """Update a moving average by a weighted sum."""
    return average * decay + sample * (1 - decay)


def _compute_maximum(first: Array, second: Array) -> Array:
    """Return the maximum, or `first` if either operand is NaN, as C++'s `std::max` does."""
    return jnp.where(first < second, second, first)


def _apply_soft_threshold(x: Array, threshold: Array, l1: Array) -> Array:
    """Reduce the magnitude of `x` by `threshold`, down to 0. Return `x` unless `l1` is positive."""
    return jnp.where(l1 > 0, lax.sign(x) * jnp.maximum(abs(x) - threshold, 0), x)


def _check_hyperparameter_signs(
    ctx: XlaOpKernelContext, hyperparameters: Mapping[str, Any]
) -> None:
    lr = hyperparameters["lr"]
    is_zero_allowed = hyperparameters.get("multiply_linear_by_lr")
    is_lr_valid = lr >= 0 if is_zero_allowed else lr > 0
    ctx.check(is_lr_valid, f"lr must be {'>=' if is_zero_allowed else '>'} 0, got {{}}", lr)
    for name in filter(hyperparameters.__contains__, ["l1", "l2", "l2_shrinkage"]):
        message = f"{name} regularization strength must be >= 0, got {{}}"
        ctx.check(hyperparameters[name] >= 0, message, hyperparameters[name])
    if (lr_power := hyperparameters.get("lr_power")) is not None:
        ctx.check(lr_power <= 0, "lr_power must be <= 0, got {}", lr_power)


def _check_sparse_hyperparameter_signs(
    ctx: XlaOpKernelContext, hyperparameters: Mapping[str, Any]
) -> None:
    if ctx.has_input("indices"):
        _check_hyperparameter_signs(ctx, hyperparameters)


def _require_nonempty_rows(ctx: XlaOpKernelContext, _: Mapping[str, Any]) -> None:
    if ctx.has_input("indices") and 0 in (shape := ctx.input_shape("grad"))[1:]:
        raise InvalidArgumentError(f"the rows of grad must not be empty, got shape {list(shape)}")


@register_optimizer("GradientDescent")
def apply_gradient_descent(var: Array, /, grad: Array, alpha: Array) -> Values:
    return (var - grad * alpha,)


@register_optimizer("ProximalGradientDescent", sparse=True, validate=[_require_nonempty_rows])
def apply_proximal_descent(
    var: Array, /, grad: Array, alpha: Array, l1: Array, l2: Array
) -> Values:
    return (_apply_soft_threshold(var - grad * alpha, alpha * l1, l1) / (1 + l2 * alpha),)


@register_optimizer("Momentum", sparse=True)
def apply_momentum(
    var: Array, accum: Array, /, grad: Array, lr: Array, momentum: Array, *, use_nesterov: bool
) -> Values:
    accum = accum * momentum + grad
    return var - (grad * lr + accum * momentum * lr if use_nesterov else accum * lr), accum


@register_optimizer("KerasMomentum", sparse=True, ref=False)
def apply_keras_momentum(
    var: Array, accum: Array, /, grad: Array, lr: Array, momentum: Array, *, use_nesterov: bool
) -> Values:
    accum = accum * momentum - grad * lr
    return var + (accum * momentum - grad * lr if use_nesterov else accum), accum


@register_optimizer("Adagrad", "AdagradV2", sparse=True, validate=[_require_nonempty_rows])
def apply_adagrad(
    var: Array,
    accum: Array,
    /,
    grad: Array,
    lr: Array,
    epsilon: Array | int = 0,
    *,
    update_slots: bool,
) -> Values:
    accum = accum + grad * grad if update_slots else accum
    return var - grad * lr / (lax.sqrt(accum) + epsilon), accum


@register_optimizer(
    "ProximalAdagrad", sparse=True, validate=[_check_hyperparameter_signs, _require_nonempty_rows]
)
def apply_proximal_adagrad(
    var: Array, accum: Array, /, grad: Array, lr: Array, l1: Array, l2: Array
) -> Values:
    accum = accum + grad * grad
    return *apply_proximal_descent(var, grad, lr * lax.rsqrt(accum), l1, l2), accum


@register_optimizer("AdagradDA", sparse=True, validate=[_require_nonempty_rows])
def apply_adagrad_dual_averaging(
    var: Array,
    gradient_accumulator: Array,
    gradient_squared_accumulator: Array,
    /,
    grad: Array,
    lr: Array,
    l1: Array,
    l2: Array,
    global_step: Array,
    *,
    row_size: int | None,
) -> Values:
    total, squares = gradient_accumulator + grad, gradient_squared_accumulator + grad * grad
    step_count = global_step.astype(var.dtype)
    if row_size not in (None, 1):
        var = -_apply_soft_threshold(total / step_count, l1, l1) / (
            l2 + lax.sqrt(squares) / (step_count * lr)
        )
    else:
        var = (
            -lr
            * _apply_soft_threshold(total, step_count * l1, l1)
            / (l2 * (step_count * lr) + lax.sqrt(squares))
        )
    return var, total, squares


@register_optimizer("Adadelta", sparse=True)
def apply_adadelta(
    var: Array,
    accum: Array,
    accum_update: Array,
    /,
    grad: Array,
    lr: Array,
    rho: Array,
    epsilon: Array,
) -> Values:
    accum = _compute_weighted_average(accum, grad * grad, rho)
    update = lax.sqrt(accum_update + epsilon) * lax.rsqrt(accum + epsilon) * grad
    return var - update * lr, accum, _compute_weighted_average(accum_update, update * update, rho)


@register_optimizer(
    "Ftrl",
    "FtrlV2",
    sparse=True,
    validate=[_check_sparse_hyperparameter_signs, _require_nonempty_rows],
)
def apply_ftrl(
    var: Array,
    accum: Array,
    linear: Array,
    /,
    grad: Array,
    lr: Array,
    l1: Array,
    l2: Array,
    lr_power: Array,
    l2_shrinkage: Array | None = None,
    *,
    multiply_linear_by_lr: bool,
    row_size: int | None,
) -> Values:
    new_accum = accum + grad * grad
    if l2_shrinkage is not None:
        grad = grad + 2 * l2_shrinkage * var
    # The difference of the roots cancels, so it needs the correctly rounded `sqrt` if that applies.
    old_root, root = (
        jnp.where(lr_power == -0.5, lax.sqrt(x), x**-lr_power) for x in (accum, new_accum)
    )
    if multiply_linear_by_lr:
        linear = linear + (grad * lr - (root - old_root) * var)
        l1, quadratic = l1 * lr, root + 2 * l2 * lr
    else:
        linear = linear + (grad - (root - old_root) / lr * var)
        quadratic = root / lr + 2 * l2
    if row_size is not None:
        var = (jnp.clip(linear, -l1, l1) - linear) / quadratic
    else:
        var = jnp.where(abs(linear) > l1, (l1 * lax.sign(linear) - linear) / quadratic, 0)
    return var, new_accum, linear


@register_optimizer("RMSProp", sparse=True)
def apply_rms_prop(
    var: Array,
    ms: Array,
    mom: Array,
    /,
    grad: Array,
    lr: Array,
    rho: Array,
    momentum: Array,
    epsilon: Array,
    *,
    row_size: int | None,
) -> Values:
    if row_size is not None:
        ms = _compute_weighted_average(ms, grad * grad, rho)
        mom = mom * momentum + lax.rsqrt(ms + epsilon) * lr * grad
    else:
        ms = _interpolate_moving_average(ms, grad * grad, rho)
        mom = mom * momentum + grad * lr / lax.sqrt(ms + epsilon)
    return var - mom, ms, mom


@register_optimizer("CenteredRMSProp", sparse=True)
def apply_centered_rms_prop(
    var: Array,
    mg: Array,
    ms: Array,
    mom: Array,
    /,
    grad: Array,
    lr: Array,
    rho: Array,
    momentum: Array,
    epsilon: Array,
    *,
    row_size: int | None,
) -> Values:
    if row_size is not None:
        mg, ms = (
            _compute_weighted_average(mg, grad, rho),
            _compute_weighted_average(ms, grad * grad, rho),
        )
        mom = mom * momentum + lax.rsqrt(ms + epsilon - mg * mg) * lr * grad
    else:
        mg, ms = (
            _interpolate_moving_average(mg, grad, rho),
            _interpolate_moving_average(ms, grad * grad, rho),
        )
        mom = mom * momentum + grad * lr / lax.sqrt(ms - mg * mg + epsilon)
    return var - mom, mg, ms, mom


def _debias_learning_rate(lr: Array, beta1_power: Array, beta2_power: Array) -> Array:
    return lr * lax.sqrt(1 - beta2_power) / (1 - beta1_power)


@register_optimizer("Adam")
def apply_adam(
    var: Array,
    m: Array,
    v: Array,
    /,
    grad: Array,
    beta1_power: Array,
    beta2_power: Array,
    lr: Array,
    beta1: Array,
    beta2: Array,
    epsilon: Array,
    *,
    use_nesterov: bool,
) -> Values:
    m, v = (
        _interpolate_moving_average(m, grad, beta1),
        _interpolate_moving_average(v, grad * grad, beta2),
    )
    direction = _compute_weighted_average(m, grad, beta1) if use_nesterov else m
    return (
        var
        - direction * _debias_learning_rate(lr, beta1_power, beta2_power) / (lax.sqrt(v) + epsilon),
        m,
        v,
    )


@register_optimizer("AdamWithAmsgrad", ref=False)
def apply_amsgrad(
    var: Array,
    m: Array,
    v: Array,
    vhat: Array,
    /,
    grad: Array,
    beta1_power: Array,
    beta2_power: Array,
    lr: Array,
    beta1: Array,
    beta2: Array,
    epsilon: Array,
) -> Values:
    m, v = (
        _interpolate_moving_average(m, grad, beta1),
        _interpolate_moving_average(v, grad * grad, beta2),
    )
    vhat = _compute_maximum(vhat, v)
    var = var - m * _debias_learning_rate(lr, beta1_power, beta2_power) / (lax.sqrt(vhat) + epsilon)
    return var, m, v, vhat


@register_optimizer("AdaMax")
def apply_adamax(
    var: Array,
    m: Array,
    v: Array,
    /,
    grad: Array,
    beta1_power: Array,
    lr: Array,
    beta1: Array,
    beta2: Array,
    epsilon: Array,
) -> Values:
    m, v = _interpolate_moving_average(m, grad, beta1), _compute_maximum(beta2 * v, abs(grad))
    return var - lr / (1 - beta1_power) * (m / (v + epsilon)), m, v


@register_optimizer("AddSign")
def apply_add_sign(
    var: Array, m: Array, /, grad: Array, lr: Array, alpha: Array, sign_decay: Array, beta: Array
) -> Values:
    m = _compute_weighted_average(m, grad, beta)
    return var - lr * (alpha + sign_decay * lax.sign(grad) * lax.sign(m)) * grad, m


@register_optimizer("PowerSign")
def apply_power_sign(
    var: Array, m: Array, /, grad: Array, lr: Array, logbase: Array, sign_decay: Array, beta: Array
) -> Values:
    m = _compute_weighted_average(m, grad, beta)
    return var - lr * lax.exp(logbase * sign_decay * lax.sign(grad) * lax.sign(m)) * grad, m
