"""Matches named values to the flattened inputs of one trace of a model."""

from collections.abc import Mapping
from typing import Any, TypeVar

import attrs
import numpy as np

from graphlax.errors import InvalidArgumentError, suggest_name
from graphlax.importers.arguments import conform_to_spec
from graphlax.importers.file_source import FileSource
from graphlax.importers.interface import ModelReader
from graphlax.importers.signatures import Signature
from graphlax.model import Model, TensorSpec

T = TypeVar("T")

# The name that stands for the input of a model that has exactly one.
UNNAMED_INPUT = ""


@attrs.frozen(eq=False)
class FlatTrace:
    """One model of `source`, with its inputs flattened and identified by name."""

    reader: ModelReader
    source: FileSource
    model: Model
    signature: Signature
    # `source` releases its initializer after running it.
    initializer: Model | None

    @property
    def inputs(self) -> dict[str, TensorSpec]:
        return {spec.name: spec for spec in self.model.inputs}

    def infer_input_spec(self, name: str) -> TensorSpec:
        spec, graph = self.inputs[name], self.model.graph
        if spec.shape is not None:
            return spec
        argument = graph.arguments[list(self.inputs).index(name)]
        return attrs.evolve(spec, shape=self.reader.infer_shape(graph, argument))

    def format_inputs(self) -> str:
        inputs = [f"{name} {self.infer_input_spec(name).type}" for name in self.inputs]
        return f"the inputs are {', '.join(inputs)}" if inputs else "the model has no inputs"

    def resolve_input_names(self, values: Mapping[str, T]) -> dict[str, T]:
        inputs, aliases = self.inputs, self.source.aliases
        pairs = [*zip(inputs, inputs, strict=True), *aliases.items()]
        names = {alias.removesuffix(":0"): name for alias, name in pairs if name in inputs}
        if len(inputs) == 1:
            names[UNNAMED_INPUT] = next(iter(inputs))
        keys_by_name: dict[str, str] = {}
        for key in values:
            if (name := names.get(key.removesuffix(":0"))) is not None:
                if keys_by_name.setdefault(name, key) != key:
                    raise InvalidArgumentError(
                        f"input {name!r} must be set once, got both {keys_by_name[name]!r} and "
                        f"{key!r}"
                    )
            elif key == UNNAMED_INPUT:
                raise InvalidArgumentError(
                    f"an unnamed value requires a model with exactly 1 input, got {len(inputs)}; "
                    f"{self.format_inputs()}"
                )
            elif aliases.get(key, key) not in self.source.unused:
                raise InvalidArgumentError(
                    f"unknown input name {key!r}{suggest_name(key, inputs)}; {self.format_inputs()}"
                )
        return {name: values[key] for name, key in keys_by_name.items()}

    def convert_inputs(self, values: Mapping[str, Any]) -> dict[str, np.ndarray]:
        defaults = {name: x for name, x in self.signature.defaults.items() if x is not None}
        merged = defaults | self.resolve_input_names(values)
        return {
            k: conform_to_spec(merged[k], spec) for k, spec in self.inputs.items() if k in merged
        }

    def can_accept_inputs(self, values: Mapping[str, Any]) -> bool:
        try:
            self.convert_inputs(values)
        except InvalidArgumentError:
            return False
        return True

    def has_default_flags(self) -> bool:
        """Return whether each bool parameter, such as `training`, was traced with its default."""
        parameters, defaults = self.signature.parameters, self.signature.defaults
        return all(x == bool(defaults.get(k)) for k, x in parameters.items() if isinstance(x, bool))
