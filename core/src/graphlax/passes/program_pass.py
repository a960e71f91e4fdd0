"""`ProgramPass`, and the order in which passes run."""

import itertools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import attrs

from graphlax.errors import PluginError
from graphlax.ir.ops import Program
from graphlax.options import convert_names_to_tuple

if TYPE_CHECKING:
    from graphlax.passes.config import CompileConfig

PHASES = ("canonicalize", "loops", "target", "autodiff", "codegen")


@attrs.frozen(eq=False)
class ProgramPass:
    """A named rewrite of a `Program`.

    Attributes:
        name: Identifies the pass in `disabled_passes`, in `explain` and in logs. A pass that runs
            several times is listed several times under one name.
        phase: In execution order, "canonicalize", "loops", "target", "autodiff" or "codegen". The
            phase "canonicalize" repeats until nothing changes, up to a maximum number of rounds. An
            export runs only the first two phases.
        run: `run(program, config)` returns the rewritten program, or `program` itself if nothing
            changed. The result must keep the types of the parameters and results, and is checked by
            `verify_program`.
        after: Names of passes of the same phase that must run earlier, if they are installed.
        before: Names of passes of the same phase that must run later, if they are installed.
        condition: If given, the pass runs only when `condition(config)` is true.
    """

    name: str
    phase: str
    run: Callable[[Program, "CompileConfig"], Program]
    after: tuple[str, ...] = attrs.field(default=(), converter=convert_names_to_tuple, kw_only=True)
    before: tuple[str, ...] = attrs.field(
        default=(), converter=convert_names_to_tuple, kw_only=True
    )
    condition: Callable[["CompileConfig"], bool] | None = attrs.field(default=None, kw_only=True)

    def __attrs_post_init__(self) -> None:
        if self.phase not in PHASES:
            raise PluginError(
                f"phase of the pass {self.name!r} must be one of {PHASES}, got {self.phase!r}"
            )


def order_passes(pass_lists: Sequence[Sequence[ProgramPass]]) -> tuple[ProgramPass, ...]:
    """Merge `pass_lists` by phase, keeping the order within each list, `after` and `before`."""
    for item in itertools.chain(*pass_lists):
        if not isinstance(item, ProgramPass):
            raise PluginError(
                f"each element of passes must be a graphlax.extend.ProgramPass, got {item!r}"
            )
    phases = (
        [[x for x in passes if x.phase == phase] for passes in pass_lists] for phase in PHASES
    )
    return tuple(itertools.chain.from_iterable(map(_order_phase_passes, phases)))


def _order_phase_passes(pass_lists: Sequence[Sequence[ProgramPass]]) -> list[ProgramPass]:
    """Sort one phase topologically. Passes with `after` have priority, then earlier lists."""
    pending = list(itertools.chain(*pass_lists))
    edges = {pair for passes in pass_lists for pair in itertools.pairwise(passes)}
    edges |= {(a, b) for a in pending for b in pending if a.name in b.after or b.name in a.before}
    ordered = []
    while pending:
        ready = [b for b in pending if not any((a, b) in edges for a in pending)]
        if not ready:
            names = list(dict.fromkeys(x.name for x in pending))
            raise PluginError(
                f"ProgramPass.after and ProgramPass.before must be acyclic, got a cycle among the "
                f"passes {names} in phase={pending[0].phase!r}"
            )
        ordered.append(min(ready, key=lambda x: not x.after))
        pending.remove(ordered[-1])
    return ordered
