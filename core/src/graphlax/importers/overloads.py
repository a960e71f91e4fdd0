"""Selects the trace that a call runs, by the rules of TensorFlow's restored functions."""

import collections
import enum
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import jax
import jax.numpy as jnp
import numpy as np

from graphlax.errors import Error, InvalidArgumentError
from graphlax.importers.arguments import NARROWED_DTYPES, infer_dtype, is_abstract_array
from graphlax.importers.nests import is_nest
from graphlax.importers.signatures import (
    Binding,
    DenseShapeSpec,
    Signature,
    VariableSpec,
    convert_bindings,
)
from graphlax.model import Model, TensorSpec
from graphlax.op_defs import Opaque


class Conversion(enum.IntEnum):
    """The conversion that an argument needs to match a parameter. The lowest is preferred."""

    NONE = enum.auto()
    # A Python value equals the traced one but has another type, such as 1 and 1.0.
    PYTHON_TYPE = enum.auto()
    PYTHON_TO_TENSOR = enum.auto()
    # TensorFlow rejects these, such as float64 for float32 or a tuple for a list. They are
    # accepted if the choice of trace is unambiguous.
    COMPATIBLE = enum.auto()
    # Only a declared input signature allows these, such as int32 or float32 for float16.
    CAST = enum.auto()


@attrs.frozen(eq=False)
class Overload:
    signature: Signature
    # A trace that fails to import raises its error only in the calls that select it.
    model: Model | Error


def select_overload(
    name: str,
    overloads: Sequence[Overload],
    max_conversion: Conversion,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
) -> tuple[Overload, list[Any]]:
    """Return the first overload of the function `name` with the lowest conversion, and its arrays.

    `max_conversion` is the highest conversion that the function accepts.
    """
    if len(overloads) == 1 and max_conversion is Conversion.CAST:
        return overloads[0], overloads[0].signature.bind_arguments(args, kwargs)
    failures: dict[Overload, InvalidArgumentError] = {}
    candidates_by_rank = collections.defaultdict(list)
    for overload in overloads:
        try:
            bindings = overload.signature.match_arguments(args, kwargs)
            conversion = _compute_required_conversion(bindings, max_conversion)
        except InvalidArgumentError as error:
            failures[overload] = error
        else:
            # TensorFlow compares Python values with `==`, so their types do not affect the order.
            candidates_by_rank[max(conversion, Conversion.PYTHON_TYPE)].append((overload, bindings))
    for rank in sorted(candidates_by_rank):
        matches = []
        for overload, bindings in candidates_by_rank[rank]:
            try:
                matches.append((overload, convert_bindings(map(_promote_bools, bindings))))
            except InvalidArgumentError as error:
                failures[overload] = error
            if matches and rank <= Conversion.PYTHON_TO_TENSOR:
                break
        if len(matches) > 1:
            _check_overload_ambiguity(name, [overload.signature for overload, _ in matches])
        if matches:
            return matches[0]
    reasons = "".join(f"\n  {x.signature}: {failures[x]}" for x in overloads)
    raise InvalidArgumentError(
        f"no saved trace of function {name!r} matches the arguments:{reasons}"
    )


def _promote_bools(binding: Binding) -> Binding:
    """Convert Python bools to ints for a numeric spec, as TensorFlow does for saved traces."""
    _, value, spec = binding
    dtype = spec.dtype if isinstance(spec, TensorSpec) else None
    if not isinstance(dtype, np.dtype) or dtype.kind == "b" or hasattr(value, "dtype"):
        return binding
    return binding._replace(value=jax.tree.map(lambda x: int(x) if type(x) is bool else x, value))


def _check_overload_ambiguity(name: str, signatures: Sequence[Signature]) -> None:
    """Raise if `signatures` differ in more than tensor shapes.

    Traces that differ only in tensor shapes are equivalent for arguments that match both.
    """

    def format_leaf_without_shape(leaf: Any) -> str:
        return str(leaf.dtype) if type(leaf) is TensorSpec else repr(leaf)

    if (
        len({repr(jax.tree.map(format_leaf_without_shape, dict(x.parameters))) for x in signatures})
        > 1
    ):
        raise InvalidArgumentError(
            f"arguments of function {name!r} must match one saved trace, but are convertible to "
            f"{len(signatures)}: {', '.join(map(str, signatures))}. Pass arguments of the traced "
            "types."
        )


def _compute_required_conversion(
    bindings: Sequence[Binding], max_conversion: Conversion
) -> Conversion:
    highest = Conversion.NONE
    for path, value, expected in bindings:
        highest = max(highest, conversion := _classify_conversion(value, expected))
        is_string = isinstance(expected, TensorSpec) and expected.dtype is Opaque.STRING
        if conversion > max_conversion and not is_string:
            traced = expected.type if isinstance(expected, TensorSpec) else type(expected).__name__
            actual = f"{type(value).__name__} of {getattr(value, 'dtype', 'Python values')}"
            raise InvalidArgumentError(
                f"input {path!r} must have the traced type {traced}, got {actual}"
            )
    return highest


def _classify_conversion(value: Any, expected: Any) -> Conversion:
    if isinstance(expected, TensorSpec):
        return _classify_tensor_conversion(value, expected)
    if is_nest(expected):
        return (
            Conversion.NONE if _is_same_container_type(value, expected) else Conversion.COMPATIBLE
        )
    if isinstance(expected, np.dtype):  # It equals the `tf.DType` that was traced.
        return Conversion.NONE
    if hasattr(value, "dtype"):
        return Conversion.NONE if hasattr(expected, "dtype") else Conversion.COMPATIBLE
    is_identical = type(value) is type(expected) and repr(value) == repr(expected)
    return Conversion.NONE if is_identical else Conversion.PYTHON_TYPE


def _is_same_container_type(value: Any, expected: Any) -> bool:
    if isinstance(value, list) != isinstance(expected, list):
        return False
    if hasattr(expected, "_fields") and isinstance(value, tuple):
        is_same_name = type(value).__name__ == type(expected).__name__
        return is_same_name and getattr(value, "_fields", None) == expected._fields
    return isinstance(value, Mapping) == isinstance(expected, Mapping)


def _classify_tensor_conversion(value: Any, spec: TensorSpec) -> Conversion:
    leaf = next(iter(jax.tree.leaves(value)), None)
    dtype = infer_dtype(value)
    if isinstance(spec.dtype, Opaque):
        if leaf is not None and np.dtype(dtype).kind in "OSU":
            return Conversion.PYTHON_TO_TENSOR
        raise InvalidArgumentError(
            f"input {spec.name!r} must be {spec.type}, got {type(value).__name__}"
        )
    if not hasattr(leaf, "dtype") or (dtype == spec.dtype and leaf is not value):
        return Conversion.PYTHON_TO_TENSOR
    if dtype == spec.dtype:
        is_array_for_variable = isinstance(spec, VariableSpec) and not hasattr(value, "assign")
        is_unchecked = isinstance(spec, DenseShapeSpec) and is_abstract_array(value)
        return Conversion.COMPATIBLE if is_array_for_variable or is_unchecked else Conversion.NONE
    is_traced_python_value = isinstance(leaf, jax.core.Tracer) and leaf.weak_type
    if is_traced_python_value or _is_compatible_dtype(dtype, spec.dtype):
        return Conversion.COMPATIBLE
    return Conversion.CAST


def _is_compatible_dtype(source: Any, target: Any) -> bool:
    """Return whether `source` may be converted to `target` without a declared signature.

    A float may widen, or narrow from 64 to 32 bits. `conform_to_spec` checks integers by value.
    """
    if jnp.issubdtype(source, jnp.integer):
        return bool(jnp.issubdtype(target, jnp.integer))
    return bool(np.can_cast(NARROWED_DTYPES.get(np.dtype(source), source), target))
