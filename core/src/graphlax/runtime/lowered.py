"""`Lowered`: the optimized programs of one call, and what happened to their loops, as data."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Literal

import attrs

from graphlax.graph import Node
from graphlax.ir.ops import MAX_TRIP_COUNT, Check, GuardFailure, Loop, Op, Program, Remark
from graphlax.ir.printer import format_program
from graphlax.ir.traversal import walk_ops
from graphlax.runtime.compile_requests import CompiledSubgraph, ShapeProgram
from graphlax.runtime.executor import ProgramRun


@attrs.frozen
class LoopReport:
    """One loop. `depth` counts the loops around it.

    `kind` is "scan" if the trip count is static, "for" if it is computed before the loop, "while"
    if the body decides it, and "eliminated" if passes left no loop. `max_trip_count` is exact for
    a scan, and None if it is unbounded.
    """

    location: str
    kind: Literal["scan", "for", "while", "eliminated"]
    remarks: tuple[Remark, ...]
    depth: int = 0
    max_trip_count: int | None = None
    is_reversed: bool = False
    carry_types: tuple[str, ...] = ()
    op_count: int = 0
    scan_input_count: int = 0
    scan_output_count: int = 0


@attrs.frozen
class SubgraphReport:
    """One program: a subgraph, or the part of one that computes a size for its graph break.

    Attributes:
        program: The IR before the passes of the target, whose results only XLA can read.
        graph_break: Why the host reads values before this subgraph, if it does.
        host_node: The control-flow node that the host runs, if the subgraph is one.
        run_count: How often the call runs it.
        loops: Its loops, outer ones first.
        applied_passes: The names of the passes that changed it, in any phase.
        guards: The locations of speculated sizes and list capacities.
        check_count: The run-time checks that range analysis did not remove.
        padded_inputs: Each input with dimensions that vary, as its type and its padded type.
    """

    program: Program
    graph_break: str | None
    host_node: Node | None
    run_count: int
    loops: tuple[LoopReport, ...]
    applied_passes: tuple[str, ...]
    guards: tuple[str, ...]
    check_count: int
    padded_inputs: tuple[str, ...] = ()


@attrs.frozen(repr=False)
class Lowered:
    """The result of `Function.lower`. Printing it shows the IR."""

    subgraphs: tuple[SubgraphReport, ...]
    # The nodes of each group of host kernels, in the order in which the groups first run.
    host_stages: tuple[tuple[Node, ...], ...]
    # The first-party optimization plugins that are not installed.
    missing_plugins: tuple[str, ...]

    @property
    def loops(self) -> list[LoopReport]:
        return [loop for subgraph in self.subgraphs for loop in subgraph.loops]

    @property
    def remarks(self) -> list[Remark]:
        return [remark for loop in self.loops for remark in loop.remarks]

    @property
    def applied_passes(self) -> set[str]:
        return {name for subgraph in self.subgraphs for name in subgraph.applied_passes}

    @property
    def graph_breaks(self) -> list[str]:
        return [subgraph.graph_break for subgraph in self.subgraphs if subgraph.graph_break]

    def __repr__(self) -> str:
        return "\n".join(
            (f"# graph break: {x.graph_break}\n" if x.graph_break else "")
            + format_program(x.program)
            for x in self.subgraphs
        )


def build_subgraph_reports(runs: Sequence[ProgramRun]) -> tuple[SubgraphReport, ...]:
    """Describe each distinct program among `runs`, except those that only forward values."""
    keys = [(subgraph, isinstance(x, ShapeProgram) and x.node_path) for subgraph, x, _ in runs]
    run_counts = Counter(keys)
    latest_runs = dict(zip(keys, runs, strict=True))
    reports = [_build_subgraph_report(run, run_counts[key]) for key, run in latest_runs.items()]
    return tuple(x for x in reports if x.program.ops or x.graph_break or len(reports) == 1)


def _build_subgraph_report(run: ProgramRun, run_count: int) -> SubgraphReport:
    (subgraph, compiled, _), executable = run, run.executable
    is_complete = isinstance(compiled, CompiledSubgraph)
    program = executable.program
    remaining = {op.remarks for op in walk_ops(program.ops) if isinstance(op, Loop)}
    eliminated = (
        LoopReport(remarks.location, "eliminated", tuple(remarks.entries))
        for remarks in (compiled.loops if isinstance(compiled, CompiledSubgraph) else ())
        if remarks not in remaining and remarks.entries
    )
    failures = [op.failure for op in walk_ops(program.ops) if isinstance(op, Check)]
    guards = tuple(failure.location for failure in failures if type(failure) is GuardFailure)
    return SubgraphReport(
        program=program,
        graph_break=subgraph.graph_break if is_complete else None,
        host_node=subgraph.nodes[0] if subgraph.runs_on_host and is_complete else None,
        run_count=run_count,
        loops=(*_iterate_loop_reports(program.ops, depth=0), *eliminated),
        applied_passes=tuple(executable.config.applied_passes),
        guards=guards,
        check_count=len(failures) - len(guards),
        padded_inputs=tuple(compiled.executable.describe_padded_inputs(run.sizes)),
    )


def _iterate_loop_reports(ops: Sequence[Op], depth: int) -> Iterator[LoopReport]:
    for op in ops:
        if isinstance(op, Loop):
            limit = op.limit.bounds[1]
            yield LoopReport(
                location=op.remarks.location,
                kind=_get_loop_kind(op),
                remarks=tuple(op.remarks.entries),
                depth=depth,
                max_trip_count=limit if limit < MAX_TRIP_COUNT else None,
                is_reversed=op.reverse,
                carry_types=tuple(carry.current.type for carry in op.carries),
                op_count=len(op.body),
                scan_input_count=len(op.scan_inputs),
                scan_output_count=len(op.scan_outputs),
            )
        for block in op.blocks:
            yield from _iterate_loop_reports(block, depth + isinstance(op, Loop))


def _get_loop_kind(loop: Loop) -> Literal["scan", "for", "while"]:
    if loop.trip_count is not None:
        return "scan"
    return "for" if loop.predicate_index is None else "while"
