"""Builds records with axes in memory order: an image is N,H,W,C and a filter K,R,S,C.

The library is free to keep a value in any order, and to put a transpose off. A test of the planner or a kernel must say
what lies how, so each value here is settled in the order of its shape.
"""

from __future__ import annotations

import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from spotweld import _core
from support.oracle import Window

Shape = Sequence[int]
MATRIX = Window()


def channels_first(rank: int) -> list[int]:
    return [0, rank - 1, *range(1, rank - 1)]


def channels_last(rank: int) -> list[int]:
    return [0, *range(2, rank), 1]


def compile_records(
    recording: _core.Recording, device: str, rewrites: Mapping[str, bool] | None = None
) -> _core.Compiled:
    """Only plans. The switches are records too, so they go into a copy."""
    if rewrites:
        with tempfile.TemporaryDirectory() as folder:
            recording.save(f"{folder}/graph.json")
            recording = _core.Recording.load(f"{folder}/graph.json")
        for name, on in rewrites.items():
            recording.add("rewrite", [], {"name": name, "on": on})
    return recording.compile(device)


@dataclass(frozen=True)
class Tensor:
    graph: Graph
    id: int
    declared: Tensor | None = None  # The input itself, if this is its transpose.

    @property
    def shape(self) -> list[int]:
        return self.graph.recording.shape(self.id)

    @property
    def dtype(self) -> str:
        return self.graph.recording.dtype(self.id)

    @property
    def rank(self) -> int:
        return len(self.shape)

    def add(self, op: str, *others: Tensor, **attributes: object) -> Tensor:
        return self.graph.add(op, self, *others, **attributes)

    @property
    def planes(self) -> Tensor:
        """As records have an image."""
        return self.add("transpose", axes=channels_first(self.rank)) if self.rank > 2 else self

    @property
    def pixels(self) -> Tensor:
        """The way back."""
        return self.add("transpose", axes=channels_last(self.rank)) if self.rank > 2 else self


class Graph:
    def __init__(self) -> None:
        self.recording = _core.Recording()
        self.inputs: list[str] = []
        self.outputs: list[str] = []
        self.segments = 1

    @property
    def externals(self) -> list[str]:
        """The names that `Executable.uses` indexes."""
        return self.inputs + self.outputs

    def add(self, op: str, *operands: Tensor, **attributes: object) -> Tensor:
        assert all(x.graph is self for x in operands)
        return Tensor(self, self.recording.add(op, [x.id for x in operands], attributes))

    def input(self, name: str, shape: Shape, dtype: str, strides: Shape = (), aligned: bool = True) -> Tensor:
        if len(shape) == 4:
            shape, strides = ([each[axis] for axis in channels_first(4) if each] for each in (shape, strides))
        x = self.add("input", name=name, shape=list(shape), dtype=dtype, strides=list(strides), aligned=aligned)
        self.inputs.append(name)
        x.add("pad", before=[0] * x.rank, after=[0] * x.rank)  # Its first user decides its order, whatever its strides.
        return Tensor(self, x.pixels.id, x) if x.rank == 4 else x

    def constant(self, value: float) -> Tensor:
        return self.add("constant", value=float(value), dtype="float32")

    def output(self, name: str, y: Tensor, segment: int = 0, strides: Shape = ()) -> None:
        strides = strides or torch.empty(y.shape, device="meta").stride()
        y.add("output", name=name, dtype=y.dtype, strides=list(strides), backward=segment == 1)
        self.outputs.append(name)
        self.segments = max(self.segments, segment + 1)

    def update(self, x: Tensor, value: Tensor) -> None:
        self.add("update", *((x.declared, value.planes) if x.declared else (x, value)))

    def compile(self, device: str, rewrites: Mapping[str, bool] | None = None, load: bool = True) -> _core.Executable:
        executable = compile_records(self.recording, device, rewrites).executable
        if load:
            executable.load()
        return executable


def pad(x: Tensor, before: Shape, after: Shape, mode: str = "zeros") -> Tensor:
    if x.rank != 4:
        return x.add("pad", before=list(before), after=list(after), mode=mode)
    before, after = ([amounts[axis] for axis in channels_first(4)] for amounts in (before, after))
    return x.planes.add("pad", before=before, after=after, mode=mode).pixels


def settled(x: Tensor) -> Tensor:
    """Padding takes its operand with all axes in order."""
    return pad(x, [0] * x.rank, [0] * x.rank)


def reshape(x: Tensor, shape: Shape) -> Tensor:
    return settled(x.add("reshape", shape=list(shape)))


def transpose(x: Tensor, axes: Sequence[int]) -> Tensor:
    return settled(x.add("transpose", axes=list(axes)))


def pointwise(op: str, args: Sequence[Tensor], dtype: str | None = None) -> Tensor:
    options = {"dtype": dtype} if dtype else {}
    shape = list(torch.broadcast_shapes(*(x.shape for x in args)))
    if len(shape) != 4 or any(x.shape == shape for x in args):
        return args[0].add(op, *args[1:], **options)
    # No operand sets the order, so the result gets that of an image.
    first, *rest = (x.add("reshape", shape=[1] * (4 - x.rank) + x.shape).planes if x.rank else x for x in args)
    return first.add(op, *rest, **options).pixels


def cast(x: Tensor, dtype: str) -> Tensor:
    return x if x.dtype == dtype else x.add("cast", dtype=dtype)


def reduce(op: str, x: Tensor, axes: Sequence[int]) -> Tensor:
    """Drops the axes."""
    kept = [size for axis, size in enumerate(x.shape) if axis not in axes]
    if not axes:  # To a record, none means all.
        x, axes = x.add("reshape", shape=[1, *x.shape]), [0]
    return reshape(x.add(op, axes=list(axes)), kept)


def _sliding(window: Window) -> dict[str, list[int]]:
    padding = [amount for sides in zip(window.before, window.after, strict=True) for amount in sides]
    return {"stride": list(window.stride), "padding": padding}


def _rounding(tf32: bool) -> dict[str, bool]:
    return {"tf32": True} if tf32 else {}


def conv(x: Tensor, w: Tensor, window: Window = MATRIX, groups: int = 1, tf32: bool = False) -> Tensor:
    """As a matrix product, x may have any rank, and w be K,C."""
    if window == MATRIX and (x.rank, w.rank) != (4, 4):
        assert groups == 1
        return x.add("linear", reshape(w, [w.shape[0], w.shape[-1]]), **_rounding(tf32))
    assert tuple(w.shape[1:-1]) == tuple(window.size)
    options = {"dilation": list(window.dilation), "groups": groups, **_rounding(tf32)}
    return x.planes.add("conv", w.planes, **_sliding(window), **options).pixels


def dgrad(dy: Tensor, w: Tensor, window: Window, shape: Shape, groups: int = 1, tf32: bool = False) -> Tensor:
    options = {
        "shape": [shape[axis] for axis in channels_first(dy.rank)],
        "dilation": list(window.dilation),
        "groups": groups,
        **_rounding(tf32),
    }
    return dy.planes.add("dgrad", w.planes, **_sliding(window), **options).pixels


def max_pool(x: Tensor, window: Window, ceil_mode: bool = False) -> Tensor:
    options = {"dilation": list(window.dilation), "ceil_mode": ceil_mode, "propagate_nan": True}
    return x.planes.add("max_pool", size=list(window.size), **_sliding(window), **options).pixels


def avg_pool(x: Tensor, window: Window, ceil_mode: bool = False, count_padding: bool = True) -> Tensor:
    options = {"ceil_mode": ceil_mode, "count_padding": count_padding}
    return x.planes.add("avg_pool", size=list(window.size), **_sliding(window), **options).pixels


def interpolate(x: Tensor, size: Sequence[int], mode: str) -> Tensor:
    linear = ("linear", "bilinear", "trilinear")[len(size) - 1]
    options = {"mode": linear if mode in ("bilinear", "corners") else mode, "align_corners": mode == "corners"}
    return x.planes.add("interpolate", size=list(size), **options).pixels


def norm(op: str, x: Tensor, gain: Tensor | None, bias: Tensor | None, *statistics: Tensor, **options) -> Tensor:
    return x.planes.add(op, gain or x.graph.constant(1), bias or x.graph.constant(0), *statistics, **options).pixels


def gradient(x: Tensor, outputs: Sequence[Tensor], seeds: Sequence[Tensor]) -> Tensor:
    pairs = [each for pair in zip(outputs, seeds, strict=True) for each in pair]
    dx = pairs[0].add("gradient", x.declared or x, *pairs[1:])
    return dx.pixels if x.declared else dx
