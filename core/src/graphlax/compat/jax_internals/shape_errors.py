"""Distinguishes JAX's shape errors from other instances of `TypeError`."""

import re
import traceback

# A quoted term is excluded, since it is the name of a Python parameter.
_SHAPE_TERMS = re.compile(
    r"(?<!')\b(shapes?|dim|dimension(s|al)?|rank|ndim|sizes?|ax[ie]s|length|indices|scalar)\b(?!')"
)


def is_shape_error(error: TypeError) -> bool:
    """Return whether JAX raised `error` for incompatible shapes, and not for a malformed call."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    # JAX may have removed its own frames from the traceback, and then adds a note.
    origins = [frame.f_globals.get("__name__", ""), *getattr(error, "__notes__", ())]
    is_from_jax = any(text.startswith("jax.") or "JAX" in text for text in origins)
    return is_from_jax and bool(_SHAPE_TERMS.search(str(error)))
