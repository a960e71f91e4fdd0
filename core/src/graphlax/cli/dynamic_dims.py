"""Exports a model with as many symbolic dimensions as its graph allows."""

from collections.abc import Mapping, Sequence

import jax
import numpy as np

import graphlax
from graphlax.cli.arrays import Dimensions
from graphlax.cli.artifact import Artifact, make_artifact
from graphlax.cli.console import CommandError, format_flag
from graphlax.cli.random_inputs import require_known_rank

BATCH = "batch"

# The shape of each input, by name.
InputShapes = Mapping[str, Dimensions]


def list_candidate_shapes(
    model: graphlax.ModelDescription, examples: Mapping[str, np.ndarray], requested: InputShapes
) -> list[InputShapes]:
    """Return the most general input shapes, followed by the same with a static batch size."""
    general: dict[str, Dimensions] = {}
    batch_size = None
    for number, name in enumerate(model.inputs, 1):
        spec = model.infer_input_spec(name)
        if name in requested:
            shape = requested[name]
            if not model.inputs[name].is_compatible_shape(shape):
                raise CommandError(
                    f"--shape of input {name!r} must be compatible with {spec.type}, got "
                    f"{list(shape)}"
                )
        elif name in examples:
            shape = examples[name].shape
            has_dynamic_batch = not spec.shape or spec.shape[0] is None
            if shape and has_dynamic_batch and batch_size in (None, shape[0]):
                batch_size, shape = shape[0], (BATCH, *shape[1:])
        else:
            sizes = enumerate(require_known_rank(spec))
            shape = tuple(
                _make_dimension_name(number, axis) if x is None else x for axis, x in sizes
            )
        general[name] = shape
    static_batch = {
        name: tuple((batch_size or 1) if x == BATCH else x for x in shape)
        for name, shape in general.items()
    }
    is_batch_requested = any(BATCH in shape for shape in requested.values())
    return [general] if is_batch_requested or static_batch == general else [general, static_batch]


def _make_dimension_name(input_number: int, axis: int) -> str:
    return f"size_{input_number}_{axis}" if axis else BATCH


def export_first_candidate(
    model: graphlax.ModelDescription,
    function: graphlax.Function,
    candidates: Sequence[InputShapes],
    platform: str,
) -> tuple[Artifact, list[str]]:
    """Return the artifact for the first of `candidates` that compiles, and why others did not."""

    def export_with_shapes(shapes: InputShapes) -> Artifact:
        scope = jax.export.SymbolicScope()
        specs = [
            jax.ShapeDtypeStruct(
                jax.export.symbolic_shape(_format_shape(shapes[name]), scope=scope), spec.dtype
            )
            for name, spec in model.inputs.items()
        ]
        return make_artifact(function, specs, platform)

    notes: list[str] = []
    for shapes in candidates:
        try:
            return export_with_shapes(shapes), notes
        except Exception as error:  # JAX rejects a symbolic dimension with errors of many types.
            is_symbolic = any(map(_has_symbolic_dimensions, shapes.values()))
            is_host_op_error = isinstance(error, graphlax.TransformationError)
            if is_host_op_error or not (
                is_symbolic or isinstance(error, graphlax.DynamicShapeError)
            ):
                raise
            reason = _summarize_error(error)
            notes.append(f"The batch size is static, because a symbolic one fails: {reason}")
    advice = _format_static_shape_hint(candidates)
    raise graphlax.DynamicShapeError(
        f"cannot export the model with input shapes {dict(shapes)}: {reason}\n{advice}"
    )


def _summarize_error(error: Exception) -> str:
    first_line = str(error).partition("\n")[0]
    return str(graphlax.Error(first_line, where=getattr(error, "where", None)))


def _format_shape(shape: Dimensions) -> str:
    return ",".join(map(str, shape))


def _has_symbolic_dimensions(shape: Dimensions) -> bool:
    return any(isinstance(size, str) for size in shape)


def _format_static_shape_hint(candidates: Sequence[InputShapes]) -> str:
    advice = "The shapes in an artifact cannot depend on values; those in `graphlax run` can."
    if any(map(_has_symbolic_dimensions, candidates[-1].values())):
        flags = " ".join(
            format_flag("shape", name, _format_shape(shape))
            for name, shape in candidates[0].items()
            if _has_symbolic_dimensions(shape)
        )
        advice += f"\nIf a symbolic dimension is the cause, replace it with an integer in {flags}"
    return advice
