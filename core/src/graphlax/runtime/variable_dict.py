"""`VariableDict`: the mapping that `Function.variables` returns."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import jax

# The pytree key of `VariableDict.gradient_probe`.
_PROBE_KEY = jax.tree_util.GetAttrKey("gradient_probe")


def _guard_mutation(method: Callable[..., Any]) -> Callable[..., Any]:
    def call_mutating_method(self: "VariableDict", /, *args: Any, **kwargs: Any) -> Any:
        if self.is_read_only:
            raise TypeError(
                "f.variables and f.trainable_variables are read-only snapshots, got a call to "
                f"{method.__name__}(). Set a variable with `f.variables = {{name: value}}`, or "
                "modify a copy: `f.variables.copy()`."
            )
        return method(self, *args, **kwargs)

    return call_mutating_method


@jax.tree_util.register_pytree_with_keys_class
class VariableDict(dict[str, Any]):
    """Variable values by name, as a pytree.

    The snapshot that a `Function` returns is read-only, because an edit would not reach the
    model. Every dict derived from it (by `copy`, `|`, `apply` or a JAX function) is mutable.

    Attributes:
        gradient_probe: An extra leaf, or None. See `late_variables`.
    """

    is_read_only = False
    gradient_probe: Any = None

    __setitem__ = _guard_mutation(dict.__setitem__)
    __delitem__ = _guard_mutation(dict.__delitem__)
    __ior__ = _guard_mutation(dict.__ior__)
    clear = _guard_mutation(dict.clear)
    pop = _guard_mutation(dict.pop)
    popitem = _guard_mutation(dict.popitem)
    setdefault = _guard_mutation(dict.setdefault)
    update = _guard_mutation(dict.update)

    def copy(self) -> Self:
        duplicate = type(self)(self)
        duplicate.gradient_probe = self.gradient_probe
        return duplicate

    def __or__(self, other: Mapping[str, Any]) -> Self:  # type: ignore[override]
        merged = self.copy()
        merged.update(other)
        return merged

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (dict(self),), {"gradient_probe": self.gradient_probe}

    def tree_flatten(self) -> tuple[list[Any], tuple[str, ...]]:
        names = tuple(sorted(self))
        probes = [] if self.gradient_probe is None else [self.gradient_probe]
        return [*map(self.__getitem__, names), *probes], names

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], tuple[str, ...]]:
        children, names = self.tree_flatten()
        keys = [*map(jax.tree_util.DictKey, names), _PROBE_KEY]
        return list(zip(keys, children, strict=False)), names

    @classmethod
    def tree_unflatten(cls, names: tuple[str, ...], children: Sequence[Any]) -> Self:
        variables = cls(zip(names, children, strict=False))
        if len(children) > len(names):
            variables.gradient_probe = children[-1]
        return variables


# Pickles name the class by its public path.
VariableDict.__module__ = "graphlax"
jax.export.register_pytree_node_serialization(
    VariableDict,
    serialized_name="graphlax.VariableDict",
    serialize_auxdata=lambda names: json.dumps(names).encode(),
    deserialize_auxdata=lambda data: tuple(json.loads(data)),
)
