"""Renders loops and branches as nested boxes in SVG."""

from collections.abc import Sequence
from xml.sax.saxutils import escape

import attrs

import graphlax
from graphlax.cli import console

FONT_SIZE, CHARACTER_WIDTH, LINE_HEIGHT, PADDING = 12, 7.3, 17, 10
MAX_LABEL_CHARACTERS = 60
MAX_OPS_PER_BLOCK = 4
# The stroke and the fill of each kind of box.
COLORS = {
    "loop": ("#1f5fa8", "#e4effb"),
    "branch": ("#a35a00", "#fdf0dc"),
    "block": ("#7b838c", "#ffffff"),
}


@attrs.frozen
class Box:
    kind: str
    title: str
    lines: Sequence[str]
    children: Sequence["Box"]
    width: float = attrs.field(init=False)
    height: float = attrs.field(init=False)

    @width.default
    def _compute_width(self) -> float:
        text_width = max(map(len, [self.title, *self.lines])) * CHARACTER_WIDTH + PADDING
        widths = [child.width + PADDING for child in self.children]
        return PADDING + max(
            text_width, sum(widths) if self.is_horizontal else max(widths, default=0)
        )

    @height.default
    def _compute_height(self) -> float:
        heights = [child.height + PADDING for child in self.children]
        return self.header_height + (
            max(heights, default=0) if self.is_horizontal else sum(heights)
        )

    @property
    def is_horizontal(self) -> bool:
        """Whether the children are laid out horizontally, and not vertically."""
        return self.kind == "branch"

    @property
    def header_height(self) -> float:
        return PADDING + LINE_HEIGHT * (1 + len(self.lines))


def render_tree(tree: graphlax.ControlFlowTree) -> str:
    box = _make_box(tree)
    width, height = round(box.width + 2 * PADDING), round(box.height + 2 * PADDING)
    start_tag = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'font-family="DejaVu Sans Mono, Menlo, Consolas, monospace" font-size="{FONT_SIZE}">'
    )
    background = '<rect width="100%" height="100%" fill="#ffffff"/>'
    elements = _render_box(box, PADDING, PADDING, box.width)
    return "\n".join([start_tag, background, *elements, "</svg>\n"])


def _make_box(tree: graphlax.ControlFlowTree) -> Box:
    children = list(map(_make_box, tree.children))
    if tree.kind != "block":
        return Box(tree.kind, f"{tree.kind} {_format_label(tree.name)}", [], children)
    entries = [f"{count} {op}" for op, count in tree.op_counts.most_common(MAX_OPS_PER_BLOCK)]
    if len(tree.op_counts) > MAX_OPS_PER_BLOCK:
        entries.append("...")
    lines = [_format_label(", ".join(entries[i : i + 2])) for i in range(0, len(entries), 2)]
    title = f"{_format_label(tree.name)}: {console.format_count(tree.op_counts.total(), 'op')}"
    return Box(tree.kind, title, lines, children)


def _format_label(text: str) -> str:
    text = console.escape_unprintable(text.replace("\n", " "))
    return text if len(text) <= MAX_LABEL_CHARACTERS else f"...{text[3 - MAX_LABEL_CHARACTERS :]}"


def _render_box(box: Box, x: float, y: float, width: float) -> list[str]:
    stroke, fill = COLORS[box.kind]
    elements = [
        f'<rect x="{x:.0f}" y="{y:.0f}" width="{width:.0f}" height="{box.height:.0f}" rx="6" '
        f'fill="{fill}" stroke="{stroke}"/>'
    ]
    title_color = "#1c2126" if box.kind == "block" else stroke
    for row, text in enumerate([box.title, *box.lines], 1):
        style = f'fill="{title_color}" font-weight="bold"' if row == 1 else 'fill="#4a525a"'
        position = f'x="{x + PADDING:.0f}" y="{y + row * LINE_HEIGHT:.0f}"'
        elements.append(f"<text {position} {style}>{escape(text)}</text>")
    x, y = x + PADDING, y + box.header_height
    for child in box.children:
        elements += _render_box(
            child, x, y, child.width if box.is_horizontal else width - 2 * PADDING
        )
        x, y = (
            (x + child.width + PADDING, y) if box.is_horizontal else (x, y + child.height + PADDING)
        )
    return elements
