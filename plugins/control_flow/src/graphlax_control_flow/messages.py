"""Assertions and printing."""

import itertools
import sys
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import attrs
import jax

import graphlax
from graphlax import ExportWarning, Graph, HostKernelContext, Node, NodeContext, XlaOpKernelContext
from graphlax_control_flow.deferred import (
    JoinedString,
    String,
    make_host_formatter,
    make_literal,
    render_message,
)
from graphlax_control_flow.registry import family
from graphlax_control_flow.summaries import HeadSummary

# The attribute of a Print node that counts its executions.
COUNTER_ATTR = "_counter"

# Attributes of `sys`, looked up at each write so that redirection takes effect.
STREAMS = {
    "stdout": "stdout",
    "stderr": "stderr",
    "log(info)": "stderr",
    "log(warning)": "stderr",
    "log(error)": "stderr",
}

PRINT_ATTRS = ("message", "first_n", "summarize", "output_stream", "end")

NOT_PRINTED = "{op} requires a host callback, so the exported program does not print"


def _make_data_message(ctx: NodeContext, message: str, separator: str) -> JoinedString:
    summarize = ctx.attr("summarize")
    data = [
        JoinedString((make_literal("["), HeadSummary.from_value(x, summarize), make_literal("]")))
        for x in ctx.inputs("data")
    ]
    return JoinedString((make_literal(message), JoinedString(tuple(data), separator)))


def _make_assertion_message(ctx: NodeContext) -> JoinedString:
    return _make_data_message(ctx, "assertion failed: ", separator=" ")


@family.kernel("Assert", ignore=["summarize"], handles_text=True)
def lower_assert(ctx: XlaOpKernelContext) -> None:
    condition = ctx.input("condition", rank=0)
    if not ctx.supports_host_callbacks:
        ctx.check(condition, "assertion failed: condition must be True, got False")
    elif ctx.checks:
        message, arrays = make_host_formatter(_make_assertion_message(ctx))
        ctx.check(condition, message, *arrays)


@family.host_kernel("Assert", attributes=["summarize"])
def check_assertion(ctx: HostKernelContext) -> None:
    if not ctx.input("condition", rank=0):
        raise graphlax.InvalidArgumentError(render_message(_make_assertion_message(ctx)))


@family.graph_pass("Print")
def assign_print_counters(graph: Graph) -> Graph:
    """Attach a counter to each Print node, since its `first_n` applies across all of its traces."""

    def attach_counter(node: Node) -> Node:
        return attrs.evolve(node, attrs={**node.attrs, COUNTER_ATTR: itertools.count()})

    nodes = (attach_counter(node) if node.op == "Print" else node for node in graph.nodes)
    return attrs.evolve(graph, nodes=tuple(nodes))


class Printout(NamedTuple):
    """What a Print or PrintV2 node writes to the attribute `stream` of `sys`."""

    text: String
    stream: str
    is_enabled: Callable[[], bool] = lambda: True


def _make_printout(ctx: NodeContext) -> Printout:
    if ctx.op == "Print":
        message = _make_data_message(ctx, ctx.attr("message"), separator="")
        first_n, counter = ctx.attr("first_n"), ctx.attr(COUNTER_ATTR)
        line = JoinedString((message, make_literal("\n")))
        return Printout(line, "stderr", lambda: first_n < 0 or next(counter) < first_n)
    text, stream = ctx.input("input", rank=0), ctx.attr("output_stream")
    if stream.startswith("file://"):
        raise graphlax.UnsupportedOpError(
            f"output_stream must be one of {list(STREAMS)}, "
            f"got {stream!r}: a model may not write to files"
        )
    if stream not in STREAMS:
        raise graphlax.InvalidArgumentError(
            f"output_stream must be one of {list(STREAMS)}, got {stream!r}"
        )
    return Printout(JoinedString((text, make_literal(ctx.attr("end")))), STREAMS[stream])


def _write_to_stream(stream: str, text: str) -> None:
    print(text, end="", file=getattr(sys, stream), flush=True)


def _get_print_outputs(ctx: NodeContext) -> list[Any]:
    return [ctx.input("input")] if ctx.op == "Print" else []


@family.kernel("Print", "PrintV2", ignore=PRINT_ATTRS, handles_text=True)
def lower_print(ctx: XlaOpKernelContext) -> list[Any]:
    if not ctx.supports_host_callbacks:
        warnings.warn(NOT_PRINTED.format(op=ctx.op), ExportWarning, stacklevel=1)
        return _get_print_outputs(ctx)
    text, stream, is_enabled = _make_printout(ctx)
    format_text, arrays = make_host_formatter(text)

    def write_text(*values: Any) -> None:
        if is_enabled():
            _write_to_stream(stream, format_text(*values))

    ctx.effect(write_text, *arrays)
    return _get_print_outputs(ctx)


@family.host_kernel("Print", "PrintV2", attributes=PRINT_ATTRS)
def print_message(ctx: HostKernelContext) -> list[Any]:
    text, stream, is_enabled = _make_printout(ctx)
    if is_enabled():
        jax.effects_barrier()  # Earlier programs may still have messages to print.
        _write_to_stream(stream, render_message(text))
    return _get_print_outputs(ctx)
