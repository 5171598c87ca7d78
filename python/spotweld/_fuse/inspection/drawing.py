"""Draws a report as an SVG. Time runs down the page; a plan has a column for each pass."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from xml.etree.ElementTree import Element, SubElement, tostring

from spotweld import _core
from spotweld._fuse.inspection.report import (
    Fused,
    Kernel,
    Unfused,
    kernel_contents,
    megabytes,
    module_name,
    plan_title,
    shortened,
)

_MARGIN = 16
_GUTTER = 72  # Left of each column, for its arcs.
_BOX_WIDTH, _BOX_HEIGHT = 440, 36
_PITCH = _BOX_HEIGHT + 10
_LINE = 18
_CHARACTER = 6.7  # The width of one, in the style's font.
_WIDTH = 2 * (_GUTTER + _BOX_WIDTH) + 3 * _MARGIN

_STYLE = """
.spotweld text { font: 11px monospace; fill: #1f2328 }
.spotweld .heading { font-weight: bold }
.spotweld .note { fill: #59636e }
.spotweld .page { fill: #fff }
.spotweld .plan > rect { fill: #f6f8fa; stroke: #59636e }
.spotweld .kernel > rect { fill: #fff; stroke: #0969da }
.spotweld .contraction > rect { fill: #ddf4ff }
.spotweld .kernel > .bytes { fill: #0969da; stroke: none }
.spotweld .pytorch > rect { fill: #fff8c5; stroke: #9a6700; stroke-dasharray: 4 3 }
.spotweld path { fill: none; stroke: #59636e; stroke-opacity: 0.6 }
"""


def draw(steps: Sequence[Fused | Unfused]) -> str:
    svg = Element("svg", {"xmlns": "http://www.w3.org/2000/svg", "class": "spotweld"})
    SubElement(svg, "style").text = _STYLE
    _add(svg, "rect", "page", width="100%", height="100%")
    numbers, top = itertools.count(1), _MARGIN
    for panel in _panels(steps):
        if top > _MARGIN:
            _add(svg, "path", d=f"M{_WIDTH // 2} {top - _MARGIN} v{_MARGIN}")
        style = "plan" if isinstance(panel, Fused) else "pytorch"
        group = _add(svg, "g", style, transform=f"translate({_MARGIN} {top})")
        frame = _add(group, "rect", width=_WIDTH - 2 * _MARGIN, rx=6)
        height = _draw_plan(group, panel, next(numbers)) if isinstance(panel, Fused) else _draw_ops(group, panel)
        frame.set("height", str(height))
        top += height + _MARGIN
    svg.attrib.update(width=str(_WIDTH), height=str(top), viewBox=f"0 0 {_WIDTH} {top}")
    return tostring(svg, encoding="unicode")


def _panels(steps: Iterable[Fused | Unfused]) -> list[Fused | list[Unfused]]:
    """PyTorch's ops between two plans share one."""
    panels: list[Fused | list[Unfused]] = []
    for step in steps:
        if isinstance(step, Fused):
            panels.append(step)
        elif panels and isinstance(panels[-1], list):
            panels[-1].append(step)
        else:
            panels.append([step])
    return panels


def _draw_plan(group: Element, plan: Fused, number: int) -> int:
    """Returns its height."""
    _write(group, _MARGIN, _LINE, plan_title(plan, number), "heading")
    places: dict[int, tuple[int, int]] = {}
    for column, name in enumerate(("forward", "backward")):
        left = _GUTTER + column * (_GUTTER + _BOX_WIDTH)
        members = [index for index, kernel in enumerate(plan.kernels) if kernel.backward == column]
        places |= {index: (left, 2 * _LINE + 8 + row * _PITCH) for row, index in enumerate(members)}
        if members:
            _write(group, left, 2 * _LINE, name, "note")

    most = max(kernel.bytes for kernel in plan.kernels)
    for index, sources in enumerate(_core.step_sources(plan._compiled.executable)):
        _draw_kernel(group, plan.kernels[index], *places[index], most)
        # What forward saves for backward would cover the page with lines.
        for source in sorted(sources):
            if places[source][0] == places[index][0]:
                _add(group, "path", "edge", d=_edge(places[index][0], places[source][1], places[index][1]))
    return max(top for _, top in places.values()) + _PITCH


def _draw_kernel(parent: Element, kernel: Kernel, left: int, top: int, most_bytes: int) -> None:
    box = _add(parent, "g", "kernel contraction" if kernel.flops else "kernel", transform=f"translate({left} {top})")
    ops, modules = kernel_contents(kernel)
    SubElement(box, "title").text = f"{kernel.name}\n{ops}\n{modules}"
    _add(box, "rect", width=_BOX_WIDTH, height=_BOX_HEIGHT)
    _add(box, "rect", "bytes", y=_BOX_HEIGHT - 3, width=round(_BOX_WIDTH * kernel.bytes / most_bytes), height=3)
    _write(box, 6, 13, ops, "heading", _BOX_WIDTH)
    _write(box, 6, 27, f"{megabytes(kernel.bytes)} MB, {modules or kernel.name}", "note", _BOX_WIDTH)


def _edge(left: int, source: int, reader: int) -> str:
    """A line between neighbours; otherwise an arc, which swings wider the farther it goes."""
    if reader - source == _PITCH:
        return f"M{left + _BOX_WIDTH // 2} {source + _BOX_HEIGHT} V{reader}"
    start, end = source + _BOX_HEIGHT * 2 // 3, reader + _BOX_HEIGHT // 3
    swing = left - min(_GUTTER, round(16 * math.log2((reader - source) / _PITCH)))
    return f"M{left} {start} C{swing} {start} {swing} {end} {left} {end}"


def _draw_ops(group: Element, items: Iterable[Unfused]) -> int:
    """Returns their height."""
    _write(group, _MARGIN, _LINE, "In PyTorch", "heading")
    lines = [f"{item.op} in {module_name(item.module)}: {item.reason}" for item in items]
    for row, line in enumerate(lines, 2):
        _write(group, _MARGIN, row * _LINE, line)
    return (len(lines) + 1) * _LINE + 10


def _write(parent: Element, x: int, y: int, text: str, style: str = "", right: int = _WIDTH - 2 * _MARGIN) -> None:
    room = int((right - x) / _CHARACTER) - 1
    text = "".join(character if character.isprintable() else " " for character in text)  # XML has no escape for these.
    _add(parent, "text", style, x=x, y=y).text = shortened(text, room)


def _add(parent: Element, tag: str, style: str = "", **attributes: object) -> Element:
    named = {name: str(value) for name, value in attributes.items()}
    return SubElement(parent, tag, ({"class": style} if style else {}) | named)
