"""Formats ops for the remarks that `explain` shows."""

from collections.abc import Iterable

from graphlax.extend import Op, primitives


def summarize_ops(ops: Iterable[Op]) -> str:
    """Return a summary of `ops` for `explain`, such as "7 ops (dot_general, exp)"."""
    names = [op.name for op in ops]
    non_view_names = [name for name in dict.fromkeys(names) if name not in primitives.VIEWS]
    name_list = ", ".join(non_view_names[:5] + ["..."] * (len(non_view_names) > 5))
    return f"{len(names)} op{'s' * (len(names) != 1)}" + f" ({name_list})" * bool(name_list)
