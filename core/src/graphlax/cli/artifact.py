"""The result of `graphlax.export`, with what the command reports about it."""

import warnings
from collections.abc import Sequence
from typing import Any

import attrs
import flatbuffers
import jax
import numpy as np

import graphlax

OK_KEY, VARIABLES_KEY = "_ok", "_variables"


@attrs.frozen
class Artifact:
    exported: jax.export.Exported
    can_fail: bool
    takes_rng: bool
    # The initial values of the variables that the model writes.
    variables: dict[str, np.ndarray]
    notes: Sequence[str]

    @property
    def needs_x64(self) -> bool:
        """Whether JAX narrows one of the inputs or outputs unless `jax_enable_x64` is set."""
        avals = (*self.exported.in_avals, *self.exported.out_avals)
        with jax.enable_x64(False):
            return any(jax.dtypes.canonicalize_dtype(x.dtype) != x.dtype for x in avals)

    def serialize_program(self, has_gradient: bool) -> bytearray:
        try:
            with jax.enable_x64(True):
                return self.exported.serialize(vjp_order=int(has_gradient))
        except flatbuffers.builder.BuilderSizeError:
            message = (
                f"serialized size of function {self.exported.fun_name!r} exceeds the FlatBuffers "
                "limit of 2 GiB"
            )
            raise graphlax.LimitError(message) from None


def make_artifact(function: graphlax.Function, specs: Sequence[Any], platform: str) -> Artifact:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", graphlax.ExportWarning)
        exported = graphlax.export(function, *specs, platforms=[platform])
    notes = list(dict.fromkeys(str(warning.message) for warning in caught))
    _, keywords = jax.tree.unflatten(exported.in_tree, exported.in_avals)
    can_fail = OK_KEY in jax.tree.unflatten(exported.out_tree, exported.out_avals)
    values = function.variables
    variables = {name: np.asarray(values[name]) for name in keywords.get("variables", ())}
    return Artifact(exported, can_fail, "rng" in keywords, variables, notes)
