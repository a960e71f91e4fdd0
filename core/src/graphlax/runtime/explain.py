"""Renders a `Lowered` as the text of `Function.explain`."""

from collections.abc import Iterable, Iterator

from graphlax.runtime.lowered import LoopReport, Lowered, SubgraphReport


def format_explanation(lowered: Lowered) -> str:
    if lowered.graph_breaks or lowered.host_stages:
        lines = [f"subgraphs: {len(lowered.subgraphs)}, graph breaks: {len(lowered.graph_breaks)}"]
        for number, subgraph in enumerate(lowered.subgraphs, 1):
            lines.append(f"subgraph {number}: {_summarize_subgraph(subgraph)}")
            lines += _indent_lines(_format_subgraph(subgraph))
        for number, nodes in enumerate(lowered.host_stages, 1):
            ops = ", ".join(dict.fromkeys(node.op for node in nodes))
            lines.append(f"host stage {number}: {len(nodes)} nodes ({ops})")
    else:
        lines = ["one XLA program"]
        lines += (line for subgraph in lowered.subgraphs for line in _format_subgraph(subgraph))
    lines += (f"{name} is not installed, so loops are slower" for name in lowered.missing_plugins)
    return "\n".join(lines)


def _summarize_subgraph(subgraph: SubgraphReport) -> str:
    node = subgraph.host_node
    text = (
        f"the host runs {node.op} {node.name!r}"
        if node
        else f"op count {len(subgraph.program.ops)}"
    )
    return f"{text}, run {subgraph.run_count} times" if subgraph.run_count > 1 else text


def _format_subgraph(subgraph: SubgraphReport) -> Iterator[str]:
    if subgraph.graph_break:
        yield f"graph break: {subgraph.graph_break}"
    yield from (f"padded input: {description}" for description in subgraph.padded_inputs)
    for loop in subgraph.loops:
        yield from _indent_lines([f"loop at {loop.location}"], loop.depth)
        yield from _indent_lines(_format_loop(loop), loop.depth + 1)
    yield from (f"guard on a speculated size, at {location}" for location in subgraph.guards)
    if subgraph.check_count:
        yield f"run-time checks: {subgraph.check_count}"
    if subgraph.applied_passes:
        yield f"passes applied: {', '.join(subgraph.applied_passes)}"


def _format_loop(loop: LoopReport) -> Iterator[str]:
    yield f"kind: {_describe_loop_kind(loop)}"
    if loop.kind != "eliminated":
        yield f"carry: {', '.join(loop.carry_types) or 'none'}"
        operands = f"scan inputs: {loop.scan_input_count}, scan outputs: {loop.scan_output_count}"
        yield f"body ops: {loop.op_count}, {operands}"
    for remark in loop.remarks:
        yield f"{remark.pass_name}{'' if remark.is_applied else ' (not applied)'}: {remark.message}"


def _describe_loop_kind(loop: LoopReport) -> str:
    match loop.kind:
        case "scan":
            return f"scan, {loop.max_trip_count} iterations{', reversed' * loop.is_reversed}"
        case "for":
            return "while, with a trip count computed before the loop"
        case "while":
            bound = f", at most {loop.max_trip_count} iterations" if loop.max_trip_count else ""
            return f"while, with a data-dependent condition{bound}"
    return "eliminated"


def _indent_lines(lines: Iterable[str], depth: int = 1) -> list[str]:
    return ["  " * depth + line for line in lines]
