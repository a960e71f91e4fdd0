"""Ops that return their input, optionally with a check or a different gradient."""

import itertools
from typing import Any

import attrs
import jax
import jax.numpy as jnp
from jax import lax

from graphlax import Graph, Node, Resource, Tensor, TransformationError, XlaOpKernelContext
from graphlax_array.registry import family

CHECK_NUMERICS_OPS = ("CheckNumerics", "CheckNumericsV2")
# Marks a node that `insert_gradient_checks` must not rewrite, which includes those that it creates.
_SKIP_GRADIENT_CHECK = "_skip_gradient_check"
_GRADIENT_MESSAGE = "Not a number (NaN) or infinity (Inf) values detected in gradient. "


@family.kernel(
    "DebugGradientIdentity",
    "DebugGradientRefIdentity",
    "DeepCopy",
    "GuaranteeConst",
    "RefIdentity",
    "Snapshot",
    "_EagerConst",
)
def lower_identity(ctx: XlaOpKernelContext) -> list[Any]:
    return ctx.inputs()


@family.kernel("StopGradient")
def lower_stop_gradient(ctx: XlaOpKernelContext) -> Any:
    (x,) = ctx.inputs("input")
    return x if isinstance(x, Resource) else lax.stop_gradient(x)


@family.kernel("PreventGradient")
def lower_prevent_gradient(ctx: XlaOpKernelContext) -> jax.Array:
    reason = ctx.attr("message")

    def raise_gradient_error(*_: Any) -> Any:
        raise TransformationError(
            f"cannot differentiate through input of PreventGradient with message={reason!r}"
        )

    identity = jax.custom_jvp(lambda x: x)
    identity.defjvp(raise_gradient_error)
    return identity(ctx.input("input"))


@family.graph_pass(*CHECK_NUMERICS_OPS)
def insert_gradient_checks(graph: Graph) -> Graph:
    """Give the input of each CheckNumerics a gradient rule that checks the cotangent."""
    nodes = (new_node for node in graph.nodes for new_node in _add_gradient_check(node))
    return attrs.evolve(graph, nodes=tuple(nodes))


def _add_gradient_check(node: Node) -> list[Node]:
    if node.op not in CHECK_NUMERICS_OPS or _SKIP_GRADIENT_CHECK in node.attrs:
        return [node]
    dtype, check_attrs = node.attrs["T"], {**node.attrs, _SKIP_GRADIENT_CHECK: True}
    cotangent = Node("cotangent", "_Arg", attrs={"T": dtype})
    message = _GRADIENT_MESSAGE + node.attrs["message"]
    check = Node("check", node.op, (Tensor(cotangent.name),), {**check_attrs, "message": message})
    rule = Graph(
        f"{node.name}:gradient", (cotangent.name,), (cotangent, check), (Tensor(check.name),)
    )
    rule_attrs = {"T": (dtype,), "Tcaptures": (), "gradient": rule, "differentiated": (0,)}
    identity = Node(f"{node.name}/_check_gradient", "_CustomGradient", node.inputs, rule_attrs)
    return [identity, attrs.evolve(node, inputs=(Tensor(identity.name),), attrs=check_attrs)]


@family.kernel(*CHECK_NUMERICS_OPS)
def lower_check_numerics(ctx: XlaOpKernelContext) -> jax.Array:
    x, prefix = ctx.input("tensor"), ctx.attr("message")
    signed_predicates = {"-Inf": jnp.isneginf, "+Inf": jnp.isposinf}
    predicates = {
        **(signed_predicates if ctx.op == "CheckNumericsV2" else {"Inf": jnp.isinf}),
        "NaN": jnp.isnan,
    }

    def format_message(*matches: Any) -> str:
        names = list(itertools.compress(predicates, matches))
        description = "{}, {}, and {}".format(*names) if len(names) == 3 else " and ".join(names)
        return f"{prefix} : Tensor had {description} values"

    ctx.check(
        lax.is_finite(x), format_message, *(predicate(x).any() for predicate in predicates.values())
    )
    return x
