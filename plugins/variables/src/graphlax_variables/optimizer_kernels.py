"""Registration of an optimizer's formula as the kernels of its dense and sparse ops."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from inspect import Parameter, signature
from typing import Any

import attrs
from jax import Array

from graphlax import InvalidArgumentError, Resource, XlaOpKernelContext
from graphlax_variables.registry import family
from graphlax_variables.row_updates import update_rows
from graphlax_variables.state import get_ref_output, read_variable_value

Formula = Callable[..., tuple[Array, ...]]
Validation = Callable[[XlaOpKernelContext, Mapping[str, Any]], None]


def register_optimizer(
    *ops: str, sparse: bool = False, ref: bool = True, validate: Sequence[Validation] = ()
) -> Callable[[Formula], Formula]:
    """Register an elementwise formula as `ResourceApply<op>`, and its sparse and TF1 ref forms.

    The signature `(var, *slots, /, grad, *scalars, *, attributes)` uses TensorFlow's names. An op
    may lack a scalar that has a default. The formula returns the new values of `var` and the slots.
    Where TensorFlow's sparse kernel has another formula, add the keyword-only `row_size`: it is the
    element count of a row of `var`, or None in a dense op.
    """
    kinds = ["Apply", "SparseApply"] if sparse else ["Apply"]
    prefixes = ["Resource", ""] if ref else ["Resource"]
    names = [prefix + kind + op for op in ops for kind in kinds for prefix in prefixes]

    def register_formula(formula: Formula) -> Formula:
        family.kernel(*names, ignore=["use_locking"])(
            OptimizerKernel(formula, validate).lower_update
        )
        return formula

    return register_formula


@attrs.frozen
class OptimizerKernel:
    formula: Formula
    validations: Sequence[Validation]

    def lower_update(self, ctx: XlaOpKernelContext) -> Resource | None:
        variables = {
            name: ctx.resource(name)
            for name in self._get_parameter_names(Parameter.POSITIONAL_ONLY)
        }
        values = [read_variable_value(variable, name) for name, variable in variables.items()]
        _require_var_shape(values[0], zip(variables, values, strict=True))
        grad_name = "grad" if ctx.has_input("grad") else "delta"
        grad = ctx.input(grad_name)
        row_size = math.prod(values[0].shape[1:]) if ctx.has_input("indices") else None
        hyperparameters = self._read_hyperparameters(ctx, row_size)
        for validate in self.validations:
            validate(ctx, hyperparameters)

        def apply_formula(old: Sequence[Array], grad: Array) -> tuple[Array, ...]:
            return self.formula(*old, grad, **hyperparameters)

        if ctx.has_input("indices"):
            updated = update_rows(
                apply_formula, values, _read_row_indices(ctx, values[0], grad), grad
            )
        else:
            _require_var_shape(values[0], [(grad_name, grad)])
            updated = apply_formula(values, grad)
        for variable, value in zip(variables.values(), updated, strict=True):
            variable.value = value
        return get_ref_output(ctx, variables["var"])

    def _get_parameter_names(self, kind: object) -> list[str]:
        parameters = signature(self.formula).parameters.values()
        return [parameter.name for parameter in parameters if parameter.kind is kind]

    def _read_hyperparameters(
        self, ctx: XlaOpKernelContext, row_size: int | None
    ) -> dict[str, Any]:
        _grad, *names = self._get_parameter_names(Parameter.POSITIONAL_OR_KEYWORD)
        scalars = {name: ctx.input(name, rank=0) for name in names if ctx.has_input(name)}
        return scalars | {
            name: row_size if name == "row_size" else ctx.attr(name)
            for name in self._get_parameter_names(Parameter.KEYWORD_ONLY)
        }


def _require_var_shape(var: Array, others: Iterable[tuple[str, Array]]) -> None:
    for name, other in others:
        if other.shape != var.shape:
            raise InvalidArgumentError(
                f"{name} must have var.shape={list(var.shape)}, got shape {list(other.shape)}"
            )


def _read_row_indices(ctx: XlaOpKernelContext, var: Array, grad: Array) -> Array:
    """Return the input `indices` of a sparse op, validated against `var` and `grad`."""
    indices = ctx.input("indices", rank=1)
    if var.ndim == 0:
        raise InvalidArgumentError("var must have rank at least 1, got shape []")
    if grad.shape != indices.shape + var.shape[1:]:
        raise InvalidArgumentError(
            "grad must have one row of var per index: expected shape "
            f"{list(indices.shape + var.shape[1:])}, got {list(grad.shape)}"
        )
    ctx.check_indices(indices, var.shape[0])
    return indices
