"""Converts the error state of a run into an exception."""

from collections.abc import Sequence
from typing import Any

import attrs
import jax
import numpy as np
from jax import lax

from graphlax.codegen import vmap_masks
from graphlax.codegen.error_state import CODE_INDEX, EFFECT_COUNT_INDEX, ErrorStateLayout
from graphlax.errors import DynamicShapeError, InvalidArgumentError
from graphlax.ir.ops import GuardFailure


@attrs.define
class RecompileRequired(Exception):
    """A guard failed, so the program must be recompiled with a corrected speculation."""

    failure: GuardFailure
    values: Sequence[np.ndarray]


@attrs.define
class CallState:
    """The state that the programs of one call share with each other and with the caller."""

    # The effects that have run, and that a retry after a guard failure must skip.
    effect_count: int = 0
    # In an export, whether all checks passed. None if there are none.
    is_ok: Any = None

    def update_effect_count(self, error_state: np.ndarray) -> None:
        """Update `effect_count` after a program, which counts effects from `-effect_count`.

        A failed program will be rerun, and must then skip every effect that has run.
        """
        excess = int(error_state[EFFECT_COUNT_INDEX])
        self.effect_count = (
            self.effect_count + max(excess, 0) if error_state[CODE_INDEX] else max(-excess, 0)
        )


def raise_failure(layout: ErrorStateLayout, error_state: np.ndarray, can_rerun: bool) -> None:
    """Raise the failure in `error_state`: `RecompileRequired` for a guard, if `can_rerun`."""
    failure, values = layout.decode_failure(error_state)
    if isinstance(failure, GuardFailure) and can_rerun:
        raise RecompileRequired(failure, values)
    error_type = DynamicShapeError if isinstance(failure, GuardFailure) else InvalidArgumentError
    raise error_type(failure.format_message(*values), where=failure.location)


def emit_failure_callback(layout: ErrorStateLayout, error_state: Any) -> None:
    """Emit a host callback that raises the failure in the tracer `error_state`, if there is one.

    The callback is an effect, so it runs even if the program's results are unused.
    """

    def raise_recorded_failure(error_state: Any) -> None:
        if error_state[CODE_INDEX]:  # Under the caller's batched `cond`, both branches run.
            raise_failure(layout, np.asarray(error_state), can_rerun=False)

    # Reduce over the batch, so that the host is called only if a check failed.
    error_state = vmap_masks.select_first_failure(error_state)
    lax.cond(
        error_state[CODE_INDEX] != 0,
        lambda: jax.debug.callback(raise_recorded_failure, error_state),
        lambda: None,
    )
