"""The operations of the IR, and queries on them.

Blocks nest, and an op may use any value that is defined before it in an enclosing block. An op with
blocks caches its `operands`, so rewrite it with `attrs.evolve` and never in place.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import attrs
import jax
import numpy as np
from jax.extend.core import Primitive

from graphlax.compat.jax_internals.jaxprs import bind_primitive
from graphlax.ir.values import Var

# The dtype of a loop's `step`, `limit` and `iteration_count`.
STEP_DTYPE = np.dtype(np.int64)
# The `limit` of a loop whose trip count has no known bound.
MAX_TRIP_COUNT = 2**62
# The colon keeps it distinct from the scopes that are named after nodes.
RELAXED_SCOPE = "graphlax:relaxed_numerics"


def relaxed_numerics() -> contextlib.AbstractContextManager[None]:
    """Return a scope for a kernel's inner arithmetic, in which XLA may optimize freely.

    Within it, XLA may fuse a multiply and an add, a division may multiply by a reciprocal, a
    maximum may ignore NaN, and a float32 `exp` may overflow from 88.4 on instead of 88.7.
    """
    return jax.named_scope(RELAXED_SCOPE)


@attrs.frozen(cache_hash=True)
class Instruction:
    """A JAX primitive with its parameters. It is hashable, and compares by value.

    Attributes:
        primitive: The primitive, such as `lax.add_p`.
        parameters: Its parameters as `(name, value)` pairs, sorted by name.
        has_effects: Whether it has JAX effects, which exempt it from folding, common subexpression
            elimination and dead code elimination.
        is_relaxed: Whether it was traced within `relaxed_numerics`.
    """

    primitive: Primitive
    parameters: tuple[tuple[str, Any], ...]
    has_effects: bool = False
    is_relaxed: bool = False

    def bind_operands(self, operands: Sequence[Any]) -> Sequence[Any]:
        """Apply the primitive to the JAX arrays `operands`, and return all of its outputs."""
        with relaxed_numerics() if self.is_relaxed else contextlib.nullcontext():
            return bind_primitive(self.primitive, operands, dict(self.parameters))


@attrs.define(eq=False)
class Op:
    """The base class of all operations. Ops compare and hash by identity.

    Attributes:
        source: The path of the TensorFlow node that the op was lowered from, or "" if there is
            none. It appears in the printed IR and in HLO.
        operands: The values that the op reads, including the outer values that its blocks read.
        outputs: The values that the op defines.
    """

    source: str = attrs.field(default="", kw_only=True)

    if TYPE_CHECKING:

        @property
        def operands(self) -> Sequence[Var]: ...
        @property
        def outputs(self) -> Sequence[Var]: ...

    @property
    def name(self) -> str:
        """The primitive's name for an `Apply`, and otherwise the class name in lowercase."""
        return type(self).__name__.lower()

    @property
    def blocks(self) -> Sequence[Sequence["Op"]]:
        """The ops of each nested block. It is empty except in a `Cond`, `Loop` or `Region`."""
        return ()

    def __str__(self) -> str:
        return f"{self.name} of node {self.source!r}" if self.source else self.name


@attrs.define(eq=False)
class Apply(Op):
    """An application of one JAX primitive: `outputs = instruction.bind_operands(operands)`.

    Create one through `Builder.emit_call`, which also infers the output types.

    Attributes:
        instruction: The primitive and its parameters.
        operands: The primitive's positional arguments.
        outputs: Its results.
        name: The primitive's name, such as "dot_general".
        params: The parameters of `instruction`, by name.
    """

    instruction: Instruction
    operands: Sequence[Var]
    outputs: Sequence[Var]
    name: str = attrs.field(init=False)
    params: Mapping[str, Any] = attrs.field(init=False)

    def __attrs_post_init__(self) -> None:
        self.name = self.instruction.primitive.name
        self.params = dict(self.instruction.parameters)

    @property
    def output(self) -> Var:
        """The first output, which is the only one for most primitives."""
        return self.outputs[0]


@attrs.frozen(eq=False)
class Failure:
    """The error that a failed `Check` reports.

    `format_message` takes the run-time contents of the check's `values`, and returns the error
    text. `location` describes the TensorFlow node.
    """

    format_message: Callable[..., str]
    location: str


@attrs.frozen(eq=False)
class StaticFailure(Failure):
    """An error that lowering found in a branch or loop body. It is raised only if that runs."""


@attrs.frozen(eq=False)
class GuardFailure(Failure):
    """A failed speculation of the compiler, as opposed to an error in the user's program."""

    # The paths of the guarded nodes. Lists whose lengths are always equal share one check.
    node_paths: set[Any]
    # The capacity of those lists, or None for a guard on a speculated value.
    capacity: int | None = None
    # Whether the length is a size that a loop computes, whose proved bound is seldom reached.
    has_loose_bound: bool = False


@attrs.frozen(eq=False)
class PaddingGuardFailure(GuardFailure):
    """Padded arrays would not match TensorFlow's result, so the call must run without padding."""


@attrs.define(eq=False)
class Check(Op):
    """A run-time assertion. The call fails unless the bool scalar `predicate` is true.

    `failure` describes the error, and `values` are the arguments of its message. `outputs` is
    always empty. Only the first failed check in program order is reported. Later ops may still run
    on invalid values, but no later `Effect` does.
    """

    predicate: Var
    failure: Failure
    values: Sequence[Var] = ()
    outputs: Sequence[Var] = ()

    @property
    def operands(self) -> Sequence[Var]:
        return (self.predicate, *self.values)


@attrs.define(eq=False)
class Effect(Op):
    """A host callback, which runs in program order unless an earlier check has failed.

    Attributes:
        callback: Takes one NumPy array for each of `operands`.
        operands: The values that are copied to the host.
        outputs: Always empty.
    """

    callback: Callable[..., None]
    operands: Sequence[Var]
    outputs: Sequence[Var] = ()


@attrs.frozen(eq=False)
class Block:
    """A branch of a `Cond`. It has no parameters, and reads outer values directly.

    Attributes:
        ops: The ops, in execution order.
        results: The values that become the outputs of the `Cond`.
    """

    ops: Sequence[Op]
    results: Sequence[Var]


@attrs.define(eq=False, slots=False)
class Cond(Op):
    """A multiway branch: `outputs = branches[index]()`. Only the selected branch runs.

    Attributes:
        index: The scalar that selects a branch, as in `lax.switch`.
        branches: Blocks whose results have the types of `outputs`.
        outputs: The results of the selected branch.
    """

    index: Var
    branches: Sequence[Block]
    outputs: Sequence[Var]

    @property
    def blocks(self) -> Sequence[Sequence[Op]]:
        return [branch.ops for branch in self.branches]

    @functools.cached_property
    def operands(self) -> Sequence[Var]:
        inner = (var for block in self.branches for var in find_free_vars(block.ops, block.results))
        return list(dict.fromkeys([self.index, *inner]))


@attrs.frozen(eq=False)
class Carry:
    """A loop-carried variable, as four values of one shape and dtype.

    Attributes:
        initial: The value before the loop, which is defined outside it.
        current: The value at the start of an iteration, which is a parameter of the body.
        next: The value at the end of an iteration, which is a result of the body.
        final: The value after the loop, which is an output of the loop.
    """

    initial: Var
    current: Var
    next: Var
    final: Var


@attrs.frozen(eq=False)
class ScanOperand:
    """A scan input or output of a `Loop`: in iteration `step`, `row` equals `array[step]`.

    The leading dimension of `array` is the trip count. For an input, `array` is defined before the
    loop and `row` is a parameter of the body. For an output, `row` is a result of the body and
    `array` is an output of the loop.
    """

    row: Var
    array: Var


class Remark(NamedTuple):
    """An optimization remark on a loop, which `explain` shows.

    Attributes:
        pass_name: The name of the pass that made the remark.
        message: What the pass did to the loop or, unless `is_applied`, why it did not.
        is_applied: Whether the pass changed the loop.
    """

    pass_name: str
    message: str
    is_applied: bool = True


@attrs.define(eq=False)
class Remarks:
    """The optimization remarks on one loop. Every rewrite of that loop keeps this object.

    Attributes:
        location: The description of the TensorFlow node that the loop was lowered from.
        entries: The remarks, as the keys of an ordered set.
    """

    location: str
    entries: dict[Remark, None] = attrs.field(factory=dict)

    def add_entry(self, remark: Remark) -> None:
        """Append `remark`, unless an equal one is already present."""
        self.entries[remark] = None


# Takes the loop, its body as `step(constants, carry, xs) -> (carry, ys)`, the constants, the
# initial carry and the scan inputs. Returns what `lax.scan` does. `carry[0]` is the loop index.
ScanLowering = Callable[["Loop", Callable[..., Any], list[Any], list[Any], list[Any]], Any]


@attrs.define(eq=False, slots=False)
class Loop(Op):
    """A loop that runs `body` for `step` in `range(limit)`, while its predicate is true.

    Only a loop with a static `trip_count` can have `scan_inputs` or `scan_outputs`, or run in
    `reverse`.

    Attributes:
        step: The iteration index, a `STEP_DTYPE` scalar that is a parameter of the body.
        limit: The maximum trip count, a `STEP_DTYPE` scalar that is defined before the loop. It is
            2**62 if there is no known bound.
        carries: The loop-carried variables.
        body: The ops of one iteration. They read loop-invariant outer values directly.
        iteration_count: An output: the number of iterations that ran, as a `STEP_DTYPE` scalar.
        remarks: The optimization remarks on this loop.
        predicate_index: The index in `carries` of the loop predicate, a bool scalar that is tested
            before each iteration. If it is None, all `limit` iterations run.
        scan_inputs: The arrays of which each iteration reads one element of the leading axis.
        scan_outputs: The arrays of which each iteration writes one element of the leading axis.
        reverse: Whether `step` counts down from `limit - 1` to 0.
        lower_scan: A replacement for `extend.lower_scan`. Only the phase "codegen" may set it.
    """

    step: Var
    limit: Var
    carries: Sequence[Carry]
    body: Sequence[Op]
    iteration_count: Var
    remarks: Remarks
    predicate_index: int | None = None
    scan_inputs: Sequence[ScanOperand] = ()
    scan_outputs: Sequence[ScanOperand] = ()
    reverse: bool = False
    lower_scan: ScanLowering | None = None

    @property
    def trip_count(self) -> int | None:
        """The number of iterations if it is known at compile time, and otherwise None."""
        return (
            None
            if self.predicate_index is not None or self.limit.value is None
            else int(self.limit.value)
        )

    @property
    def blocks(self) -> Sequence[Sequence[Op]]:
        return [self.body]

    @property
    def parameters(self) -> list[Var]:
        """The inputs of `body`: `step`, each carry's `current`, each scan input's element."""
        return [self.step, *(c.current for c in self.carries), *(r.row for r in self.scan_inputs)]

    @property
    def results(self) -> list[Var]:
        """The results of `body`: each carry's `next`, then each scan output's element."""
        return [
            *(carry.next for carry in self.carries),
            *(scan_output.row for scan_output in self.scan_outputs),
        ]

    @property
    def outputs(self) -> Sequence[Var]:
        """Each carry's `final`, then each scan output's `array`, then `iteration_count`."""
        return [
            *(c.final for c in self.carries),
            *(w.array for w in self.scan_outputs),
            self.iteration_count,
        ]

    @functools.cached_property
    def captures(self) -> list[Var]:
        """The outer values, including constants, that `body` and `results` use."""
        parameters = set(self.parameters)
        return [var for var in find_free_vars(self.body, self.results) if var not in parameters]

    @functools.cached_property
    def operands(self) -> Sequence[Var]:
        initials = (carry.initial for carry in self.carries)
        arrays = (scan_input.array for scan_input in self.scan_inputs)
        return list(dict.fromkeys([self.limit, *initials, *arrays, *self.captures]))


@attrs.define(eq=False, slots=False)
class Region(Op):
    """A group of ops that is emitted as one unit. Only the phase "codegen" may create one.

    Attributes:
        body: The ops, which read outer values directly.
        outputs: The values of `body` that later ops use.
        lower: The emitter calls `lower(function, inputs, arrays)`, which must return the equivalent
            of `function(*arrays)`. `inputs` has one `Var` for each of `arrays`.
    """

    body: Sequence[Op]
    outputs: Sequence[Var]
    lower: Callable[[Callable[..., Any], Sequence[Var], Sequence[Any]], Sequence[Any]]

    @property
    def blocks(self) -> Sequence[Sequence[Op]]:
        return [self.body]

    @functools.cached_property
    def operands(self) -> Sequence[Var]:
        return find_free_vars(self.body)


@attrs.frozen(eq=False)
class Program:
    """A function from flat arrays to flat arrays: the input and the result of a pass.

    Attributes:
        parameters: The inputs. Every other value is a constant or is defined by an op.
        ops: The top-level ops, in execution order.
        results: The outputs, which may include parameters and constants.
    """

    parameters: Sequence[Var]
    ops: Sequence[Op]
    results: Sequence[Var]


def find_free_vars(ops: Iterable[Op], results: Iterable[Var] = ()) -> list[Var]:
    """Return the values, including constants, that `ops` and `results` use but do not define.

    Each appears once, in the order of first use.
    """
    defined: set[Var] = set()
    free: dict[Var, None] = {}
    for op in ops:
        free.update((var, None) for var in op.operands if var not in defined)
        defined.update(op.outputs)
    free.update((var, None) for var in results if var not in defined)
    return list(free)
