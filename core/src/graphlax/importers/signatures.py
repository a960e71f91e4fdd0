"""The parameters of a traced function, and the binding of a call's arguments to them."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import attrs
import numpy as np

from graphlax.errors import InvalidArgumentError, suggest_name
from graphlax.graph import PartialShape
from graphlax.importers.arguments import conform_to_spec, is_abstract_array
from graphlax.importers.nests import get_children, has_fields, is_nest
from graphlax.model import TensorSpec, format_shape


@attrs.frozen
class VariableSpec(TensorSpec):
    """A parameter that was traced as a `tf.Variable`. The model takes its value."""


@attrs.frozen
class DenseShapeSpec(TensorSpec):
    """The `dense_shape` of a sparse tensor, whose value must agree with `traced_shape`."""

    traced_shape: PartialShape


def make_dense_shape_spec(name: str, traced_shape: PartialShape) -> TensorSpec:
    """Return the spec of `dense_shape` for a sparse tensor with the static shape `traced_shape`."""
    if traced_shape is None:
        return TensorSpec(name, np.dtype(np.int64), (None,))
    if all(size is None for size in traced_shape):
        return TensorSpec(name, np.dtype(np.int64), (len(traced_shape),))
    return DenseShapeSpec(name, np.dtype(np.int64), (len(traced_shape),), traced_shape)


class Binding(NamedTuple):
    """A part of an argument, with the spec, nest or Python value that was traced for it."""

    path: str
    value: Any
    expected: Any


@attrs.frozen(eq=False)
class Signature:
    """A trace's parameters. Each is a nest of `TensorSpec`s and static Python values."""

    parameters: Mapping[str, Any]
    positional: tuple[str, ...] = ()
    defaults: Mapping[str, Any] = attrs.field(factory=dict)
    # A call of a ConcreteFunction may omit the parameters that have no tensor.
    is_concrete: bool = True

    @property
    def specs(self) -> tuple[TensorSpec, ...]:
        return tuple(_iterate_specs(self.parameters.values()))

    def bind_arguments(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> list[Any]:
        """Bind `args` and `kwargs` to the parameters, and return one array for each of `specs`."""
        return convert_bindings(self.match_arguments(args, kwargs))

    def match_arguments(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> list[Binding]:
        """Check the structure and the Python values of a call. Tensors are not checked."""
        if len(args) > len(self.positional):
            raise InvalidArgumentError(
                f"expected at most {len(self.positional)} positional arguments, got {len(args)}; "
                f"the inputs are {self}"
            )
        actual = dict(zip(self.positional, args, strict=False))
        for keyword, value in kwargs.items():
            name = keyword if keyword in self.parameters else _sanitize_keyword(keyword)
            if name in actual:
                raise InvalidArgumentError(
                    f"input {name!r} must be passed once, got a second value as keyword {keyword!r}"
                )
            if name not in self.parameters:
                raise InvalidArgumentError(
                    "keyword must name an input, got "
                    f"{keyword!r}{suggest_name(keyword, self.parameters)}; the inputs are {self}"
                )
            actual[name] = value
        actual = {**self.defaults, **actual}
        bindings: list[Binding] = []
        for name, expected in self.parameters.items():
            if name in actual:
                bindings.extend(_match_argument(actual[name], expected, name))
            elif not self.is_concrete or any(_iterate_specs([expected])):
                raise InvalidArgumentError(
                    f"required input {name!r} is missing; the inputs are {self}"
                )
        return bindings

    def __str__(self) -> str:
        return f"({', '.join(f'{name}: {_format_nest(x)}' for name, x in self.parameters.items())})"


def convert_bindings(bindings: Iterable[Binding]) -> list[Any]:
    """Return an array for each binding to a `TensorSpec`."""
    return [_convert_argument(x, spec) for _, x, spec in bindings if isinstance(spec, TensorSpec)]


def get_parameter_defaults(
    names: Sequence[str],
    positional_defaults: Sequence[Any] | None,
    keyword_defaults: Mapping[str, Any] | None,
) -> dict[str, Any]:
    """Return the default values by parameter name, given the fields of an `inspect.FullArgSpec`."""
    return dict(
        zip(reversed(names), reversed(positional_defaults or ()), strict=False),
        **(keyword_defaults or {}),
    )


def get_positional_names(declared_names: Sequence[str], count: int) -> list[str]:
    """Return `count` parameter names: `declared_names`, then generated names for `*args`."""
    return [declared_names[i] if i < len(declared_names) else f"args_{i}" for i in range(count)]


def _iterate_specs(nests: Iterable[Any]) -> Iterator[TensorSpec]:
    for nest in nests:
        if isinstance(nest, TensorSpec):
            yield nest
        elif is_nest(nest):
            yield from _iterate_specs(get_children(nest).values())


def _sanitize_keyword(keyword: str) -> str:
    """Return the identifier under which TensorFlow records `keyword`."""
    name = re.sub(r"\W", "_", keyword)
    return name if name[:1].isalpha() else f"arg_{name}"


def _convert_argument(value: Any, spec: TensorSpec) -> Any:
    array = conform_to_spec(value, spec)
    if not isinstance(spec, DenseShapeSpec) or is_abstract_array(array):
        return array
    array = np.array(
        array
    )  # The dispatch cache skips `bind_arguments` only if it returns the arguments.
    if not TensorSpec(spec.name, None, spec.traced_shape).is_compatible_shape(array.tolist()):
        raise InvalidArgumentError(
            f"input {spec.name!r} must be {format_shape(spec.traced_shape)}, got {array.tolist()}"
        )
    return array


def _match_argument(value: Any, expected: Any, path: str) -> Iterator[Binding]:
    yield Binding(path, value, expected)
    if isinstance(expected, TensorSpec):
        return
    if is_nest(expected):
        expected_children = get_children(expected)
        actual = _get_matching_children(value, expected)
        if actual is None or actual.keys() != expected_children.keys():
            keys = "" if actual is None else f" with keys {list(actual)}"
            raise InvalidArgumentError(
                f"input {path!r} must have the structure {_format_nest(expected)}, got "
                f"{type(value).__name__}{keys}"
            )
        for key, child in expected_children.items():
            yield from _match_argument(actual[key], child, f"{path}[{key!r}]")
    elif not _is_same_value(value, expected):
        raise InvalidArgumentError(
            f"input {path!r} must equal the traced static value {expected!r}, got {value!r}"
        )


def _get_matching_children(value: Any, expected: Any) -> dict[Any, Any] | None:
    """Return the items of `value` under the keys of `expected`, or None if their types differ."""
    if hasattr(expected, "_fields"):
        if has_fields(value, expected):
            return dict(enumerate(getattr(value, field) for field in expected._fields))
        if hasattr(value, "_fields"):
            return None
    return get_children(value) if is_nest(value) else None


def _is_same_value(value: Any, expected: Any) -> bool:
    if value is expected or is_abstract_array(value):
        return value is expected
    if isinstance(expected, np.dtype):
        return bool(getattr(value, "as_numpy_dtype", value) == expected)
    return not is_nest(value) and bool(np.array_equal(value, expected))


def _format_nest(nest: Any) -> str:
    if isinstance(nest, TensorSpec):
        return nest.type
    if isinstance(nest, Mapping):
        return f"{{{', '.join(f'{key!r}: {_format_nest(item)}' for key, item in nest.items())}}}"
    if is_nest(nest):
        return f"[{', '.join(map(_format_nest, get_children(nest).values()))}]"
    return repr(nest)
