"""Regenerate docs/ops.md and graphlax/data/families.json from the registry.

Run it with every family installed after adding or removing an op, and commit the result.
"""

import json
import re
import textwrap
import tomllib
from collections import defaultdict
from collections.abc import Collection, Iterable
from pathlib import Path

from graphlax.family import HOST
from graphlax.first_party_families import get_distribution_name
from graphlax.registry import CORE, Registry, get_installed_plugins, get_registry

ROOT = Path(__file__).parents[1]
# The ops that the XLA bridge of TensorFlow 2.22 registers for the CPU.
BRIDGE_OPS = set((ROOT / "scripts" / "xla_bridge_ops.txt").read_text().split())

# Every op of the bridge that no family implements must match one of these patterns.
UNSUPPORTED_BRIDGE_OPS = {
    "Collective.*|XlaAllReduce|XlaReduceScatter|XlaSend|XlaRecv": (
        "They communicate across a TensorFlow cluster. Shard `apply` with JAX instead."
    ),
    "XlaCustomCall.*": "They call native code that the graph references but does not contain.",
    "Uniform(Quantize|Dequantize|Requantize).*": (
        "They are an intermediate form of TensorFlow's quantizer. Load the float model."
    ),
    "_.*": "TensorFlow's optimizers create them at run time, after a graph has been saved.",
}

OTHER_UNSUPPORTED_OPS_TABLE = """\
| Ops | Reason and workaround |
| --- | --- |
| Strings: `String*`, `Regex*`, `Parse*`, `Decode*`, `Encode*` | JAX has no string arrays. \
Feed the first numeric tensor after them; `graphlax inspect` names it. |
| Lookup tables: `HashTable*`, `LookupTable*` | They are host resources, and most contain strings. \
Look up the ids first, and feed those. |
| Datasets, iterators, queues and readers | An input pipeline is not part of a compiled function. \
Feed the tensors that it yields. |
| Files and Python: `ReadFile`, `WriteFile`, `Save*`, `Restore*`, `PyFunc` | No model may read, \
write or run anything on the host. `load` reads the checkpoint itself. |
| TPU system ops, `CudnnRNN*`, `Nccl*` | TensorFlow has no CPU kernel for them. A Keras LSTM or \
GRU also contains a portable implementation, which graphlax uses. |
| `Quantized*`, `SparseMatrix*`, `BoostedTrees*`, the learned candidate samplers, and any other \
op that is not listed below | Not implemented. A [plugin](plugins.md) can add them. |"""


def find_family_names() -> list[str]:
    """Return the op families in this repository. Passes and targets use other entry points."""
    paths = ROOT.glob("plugins/*/pyproject.toml")
    projects = (tomllib.loads(path.read_text())["project"] for path in paths)
    return sorted(
        name for project in projects for name in project["entry-points"].get("graphlax", ())
    )


def collect_first_party_ops() -> dict[str, list[str]]:
    """Return the ops of the core and of each family in this repository."""
    names = find_family_names()
    loaded = {plugin.name: plugin.value for plugin in get_installed_plugins() if not plugin.error}
    if missing := [name for name in names if name not in loaded]:
        raise SystemExit(f"op families {missing} are not installed or failed to load")
    families = Registry.from_plugins(loaded[name] for name in names).get_family_by_op()
    return {name: sorted(op for op in families if families[op] == name) for name in [CORE, *names]}


def collect_host_ops() -> dict[str, list[str]]:
    """Return the ops for which each family in this repository has a host kernel."""
    kernels = [x for x in get_registry().kernels.values() if x.backend == HOST]
    ops = {name: sorted(x.op for x in kernels if x.family == name) for name in find_family_names()}
    return {name: family_ops for name, family_ops in ops.items() if family_ops}


def format_ops(ops: Iterable[str]) -> str:
    return ", ".join(f"`{op}`" for op in sorted(ops))


def format_unsupported_rows(supported: Collection[str]) -> list[str]:
    remaining, rows = BRIDGE_OPS.difference(supported), []
    for pattern, reason in UNSUPPORTED_BRIDGE_OPS.items():
        if ops := {op for op in remaining if re.fullmatch(pattern, op)}:
            rows.append(f"| {format_ops(ops)} | {reason} |")
            remaining -= ops
    if remaining:
        raise SystemExit(f"no pattern in UNSUPPORTED_BRIDGE_OPS matches {sorted(remaining)}")
    return rows


def format_static_shape_rows(ops: Iterable[str]) -> list[str]:
    ops_by_reason = defaultdict(list)
    for op in sorted(ops):
        kernel = get_registry(()).find_kernel(op, "cpu")
        if kernel and kernel.static_shape_reason:
            ops_by_reason[kernel.static_shape_reason].append(op)
    return [f"| {format_ops(ops)} | {reason} |" for reason, ops in ops_by_reason.items()]


def render_page(families: dict[str, list[str]]) -> str:
    supported = {op for ops in families.values() for op in ops}
    summary = [
        f"| [{name}](#{name}) | `{get_distribution_name(name)}` "
        f"| {len(ops)} | {len(BRIDGE_OPS & {*ops})} |"
        for name, ops in families.items()
    ]
    sections = [
        "# Ops",
        "<!-- Generated by scripts/generate_op_table.py. Do not edit. -->",
        f"graphlax implements {len(supported)} ops. Among them are {len(BRIDGE_OPS & supported)} "
        f"of the {len(BRIDGE_OPS)} that the XLA bridge of TensorFlow 2.22\nregisters for the CPU. "
        "`graphlax inspect MODEL` lists the families that a model requires,\n"
        "and `graphlax.supported_ops()` returns the installed ops.",
        "\n".join(
            ["| Family | Distribution | Ops | In the bridge |", "| --- " * 4 + "|", *summary]
        ),
        "## Unsupported ops",
        "The XLA bridge registers these ops, but graphlax does not implement them:",
        "\n".join(["| Ops | Reason |", "| --- | --- |", *format_unsupported_rows(supported)]),
        "Neither graphlax nor the XLA bridge implements these ops:",
        OTHER_UNSUPPORTED_OPS_TABLE,
        "## Ops that require static shapes",
        "Where an op cannot be [padded](loops-and-shapes.md), it is compiled for each shape:",
        "\n".join(["| Ops | Reason |", "| --- | --- |", *format_static_shape_rows(supported)]),
        "## Ops by family",
    ]
    for name, ops in families.items():
        sections += [f"### {name}", textwrap.fill(format_ops(ops), 100)]
    return "\n\n".join(sections) + "\n"


def generate_files() -> dict[Path, str]:
    families = collect_first_party_ops()
    plugin_ops = {name: ops for name, ops in families.items() if name != CORE}
    return {
        ROOT / "core/src/graphlax/data/families.json": json.dumps(plugin_ops, indent=4) + "\n",
        ROOT / "core/src/graphlax/data/host_families.json": json.dumps(collect_host_ops(), indent=4)
        + "\n",
        ROOT / "docs/ops.md": render_page(families),
    }


if __name__ == "__main__":
    for path, text in generate_files().items():
        path.write_text(text, "utf-8")
        print(f"wrote {path.relative_to(ROOT)}")
