"""The table of rewrite rules, by primitive name."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from graphlax.ir.ops import Apply
from graphlax.ir.sizes import list_dimensions
from graphlax.ir.values import Var

if TYPE_CHECKING:
    from graphlax.ir.builder import Builder

Rule = Callable[["Builder", Apply], Var | Sequence[Var] | None]
RULES: dict[str, list[Rule]] = defaultdict(list)
_DYNAMIC_RULES: dict[str, list[Rule]] = defaultdict(list)


def find_rules(op: Apply) -> Sequence[Rule]:
    """Return the rules for `op`. Most wait until padding has made its dimensions static."""
    rules = RULES.get(op.name, ())
    return _DYNAMIC_RULES.get(op.name, ()) if rules and list_dimensions(op) else rules


def register_rule(*primitives: str, is_dynamic: bool = False) -> Callable[[Rule], Rule]:
    """Return a decorator that adds a rule for `primitives`. Earlier rules have priority.

    With `is_dynamic`, the rule also applies to an op that has a `Dimension`.
    """

    def add_rule(function: Rule) -> Rule:
        for primitive in primitives:
            RULES[primitive].append(function)
            _DYNAMIC_RULES[primitive] += [function] * is_dynamic
        return function

    return add_rule
