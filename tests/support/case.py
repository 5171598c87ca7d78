"""Builds a graph for the library and evaluates it in the oracle, op by op; then runs the one against the other."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from spotweld import _core
from support import oracle, records
from support.ball import Ball, accumulator, ulp
from support.compare import mismatches
from support.direct import type_name
from support.machine_code import check_machine_code
from support.memory import POISON, Block, allocate
from support.oracle import Window
from support.records import MATRIX, Shape

NARROW_PORTABLE = re.compile(r"Portable\w+<(?!float|double)")


def planned_chip(device: str) -> str:
    if device == "cpu":
        return device
    own = "sm_{}{}".format(*torch.cuda.get_device_capability()) if device == "cuda" else device
    return os.environ.get("SPOTWELD_PLAN_AS") or own


def lacks_fp8(device: str) -> bool:
    """On its tensor cores."""
    return planned_chip(device) in ("sm_80", "sm_86", "sm_87")


@dataclass(eq=False)
class Value:
    """One tensor, as the library and the oracle each know it."""

    case: Case
    core: records.Tensor
    node: oracle.Node
    name: str = ""  # Of an input.

    def __post_init__(self) -> None:
        assert (self.core.shape, self.core.dtype) == (list(self.node.shape), type_name(self.node.dtype))

    @property
    def shape(self) -> list[int]:
        return self.core.shape

    def __add__(self, other: Value | float) -> Value:
        return self.case.pointwise("add", self, other)

    def __sub__(self, other: Value | float) -> Value:
        return self.case.pointwise("sub", self, other)

    def __mul__(self, other: Value | float) -> Value:
        return self.case.pointwise("mul", self, other)

    def relu(self) -> Value:
        return self.case.pointwise("relu", self)

    def cast(self, dtype: torch.dtype) -> Value:
        return Value(self.case, records.cast(self.core, type_name(dtype)), oracle.cast(self.node, dtype))

    def reshape(self, *shape: int) -> Value:
        return Value(self.case, records.reshape(self.core, shape), oracle.view(self.node, lambda t: t.reshape(shape)))

    def transpose(self, *axes: int) -> Value:
        return Value(self.case, records.transpose(self.core, axes), oracle.view(self.node, lambda t: t.permute(axes)))

    def pad(self, before: Shape, after: Shape) -> Value:
        amounts = [amount for pair in reversed(list(zip(before, after, strict=True))) for amount in pair]
        return Value(
            self.case, records.pad(self.core, before, after), oracle.view(self.node, lambda t: F.pad(t, amounts))
        )

    def extend(self, mode: str, top: int, bottom: int, left: int, right: int) -> Value:
        """Pads an image with its own pixels."""

        def padded(t: Tensor) -> Tensor:
            return F.pad(oracle.planes(t), (left, right, top, bottom), mode).permute(0, 2, 3, 1)

        core = records.pad(self.core, (0, top, left, 0), (0, bottom, right, 0), mode)
        node = oracle.repeat(self.node, padded, (1 + top + bottom) * (1 + left + right))
        # Its gradient adds up the corners' in two steps.
        share = node.operands[0][1]
        node.operands = [(self.node, lambda g: share(g.widen(ulp(node.dtype) / 2 * g.value.abs())))]
        return Value(self.case, core, node)

    def slice(self, axis: int, start: int, stop: int, step: int = 1) -> Value:
        node = oracle.view(self.node, lambda t: t[(slice(None),) * axis + (slice(start, stop, step),)])
        return Value(self.case, self.core.add("slice", axis=axis, start=start, stop=stop, step=step), node)

    def concat(self, *others: Value, axis: int = -1) -> Value:
        core = records.settled(self.core.add("concat", *(x.core for x in others), axis=axis))
        return Value(self.case, core, oracle.concat([x.node for x in (self, *others)], axis))

    def upsample(self, *factors: int) -> Value:
        def repeated(t: Tensor) -> Tensor:
            for axis, factor in enumerate(factors, 1):
                t = t.repeat_interleave(factor, axis)
            return t

        node = oracle.repeat(self.node, repeated, math.prod(factors))
        return Value(self.case, self.core.planes.add("upsample", factor=list(factors)).pixels, node)

    def sum(self, begin: int, end: int) -> Value:
        terms, wide = math.prod(self.shape[begin:end]), accumulator(self.node.dtype)
        node = oracle.total(self.node, lambda t: t.sum(list(range(begin, end))), terms, wide)
        return Value(self.case, records.reduce("sum", self.core, range(begin, end)), node)

    def mean(self, begin: int, end: int) -> Value:
        terms = math.prod(self.shape[begin:end])
        node = oracle.average(self.node, lambda t: t.mean(list(range(begin, end)), keepdim=True), terms)
        total = records.reduce("sum", self.core, range(begin, end))
        core = records.pointwise("mul", [total, self.case.graph.constant(1 / terms)], self.core.dtype)
        return Value(self.case, records.reshape(core, node.shape), node)

    def conv(self, w: Value, window: Window = MATRIX, groups: int = 1) -> Value:
        core = records.conv(self.core, w.core, window, groups, self.case.tf32)
        return Value(self.case, core, oracle.conv(self.node, w.node, window, groups, self.case.tf32))

    def dgrad(self, w: Value, window: Window, shape: list[int], groups: int = 1) -> Value:
        core = records.dgrad(self.core, w.core, window, shape, groups, self.case.tf32)
        return Value(self.case, core, oracle.dgrad(self.node, w.node, window, shape, groups, self.case.tf32))

    def max_pool(self, window: Window, ceil_mode: bool = False) -> Value:
        core = records.max_pool(self.core, window, ceil_mode)
        return Value(self.case, core, oracle.max_pool(self.node, window, ceil_mode))

    def avg_pool(self, window: Window, ceil_mode: bool = False, count_padding: bool = True) -> Value:
        core = records.avg_pool(self.core, window, ceil_mode, count_padding)
        return Value(self.case, core, oracle.avg_pool(self.node, window, ceil_mode, count_padding))

    def interpolate(self, size: oracle.Sizes, mode: str) -> Value:
        return Value(self.case, records.interpolate(self.core, size, mode), oracle.interpolate(self.node, size, mode))

    def batch_norm(self, gain: Value | None, bias: Value | None, eps: float = 1e-5) -> list[Value]:
        """The result, the mean and the variance."""
        y = records.norm("batch_norm", self.core, gain and gain.core, bias and bias.core, eps=eps)
        cores = y, self.core.planes.add("batch_mean"), self.core.planes.add("batch_variance")
        nodes = oracle.batch_norm(self.node, self.case.node(gain or 1), self.case.node(bias or 0), eps)
        return [Value(self.case, core, node) for core, node in zip(cores, nodes, strict=True)]

    def group_norm(self, groups: int, gain: Value, bias: Value, eps: float = 1e-5) -> Value:
        core = records.norm("group_norm", self.core, gain.core, bias.core, groups=groups, eps=eps)
        return Value(self.case, core, oracle.group_norm(self.node, groups, gain.node, bias.node, eps))

    def layer_norm(self, gain: Value, bias: Value, eps: float = 1e-5) -> Value:
        core = self.core.add("layer_norm", gain.core, bias.core, axes=[-1], eps=eps)
        return Value(self.case, core, oracle.layer_norm(self.node, gain.node, bias.node, eps))

    def softmax(self, axis: int) -> Value:
        return Value(self.case, self.core.add("softmax", axis=axis), oracle.softmax(self.node, axis))

    def frozen_norm(self, gain: Value | None, bias: Value | None, mean: Value, variance: Value, eps: float) -> Value:
        operands = (x and x.core for x in (self, gain, bias, mean, variance))
        core = records.norm("frozen_norm", *operands, eps=eps)
        nodes = map(self.case.node, (self, gain or 1, bias or 0, mean, variance, eps))
        return Value(self.case, core, oracle.frozen_norm(*nodes))


class Case:
    """A graph with its data. On a device such as "sm_90" it has no data, and `check` only compiles it."""

    def __init__(
        self, device: str = "cpu", dtype: torch.dtype = torch.float64, seed: int = 0, tf32: bool = False
    ) -> None:
        self.device = "meta" if device.startswith("sm_") else device
        self.target = f"cuda:{torch.cuda.current_device()}" if device == "cuda" else device
        self.is_hopper = planned_chip(device) == "sm_90"
        self.lacks_fp8 = lacks_fp8(device)
        self.tf32 = tf32  # Of every contraction.
        self.dtype = dtype
        self.real = accumulator(dtype)
        self.graph = records.Graph()
        self.random = None if self.device == "meta" else torch.Generator(device).manual_seed(seed)
        self.inputs: list[Value] = []
        self.memory: dict[str, tuple[Block, Tensor]] = {}
        self.initial: dict[str, Tensor] = {}  # Each input's bytes.
        self.expected: dict[str, oracle.Node] = {}

    def batch(self, size: int) -> int:
        """A batch that is there to fill a GPU is cut down for the CPU."""
        return min(size, 2) if self.device == "cpu" else size

    def input(self, name: str, data: Tensor, dtype: torch.dtype | None = None, layout: str = "dense") -> Value:
        dtype = dtype or self.dtype
        block, tensor = self.memory[name] = allocate(data.shape, dtype, self.device, layout)
        if layout == "expanded":
            block.bytes.view(dtype).copy_(data.flatten()[0])
        else:
            tensor.copy_(data)
        self.initial[name] = block.bytes.clone()
        core = self.graph.input(name, data.shape, type_name(dtype), tensor.stride(), layout != "misaligned")
        self.inputs.append(Value(self, core, oracle.Node(Ball.exactly(tensor.clone(), self.real), dtype), name))
        return self.inputs[-1]

    def randn(self, shape: Shape) -> Tensor:
        return torch.randn(shape, generator=self.random, dtype=torch.float64, device=self.device)

    def randint(self, shape: Shape, limit: int = 2) -> Tensor:
        return torch.randint(-limit, limit + 1, shape, generator=self.random, device=self.device).double()

    def normal(self, name: str, shape: Shape, dtype: torch.dtype | None = None, layout: str = "dense") -> Value:
        return self.input(name, self.randn(shape), dtype, layout)

    def integers(self, name: str, shape: Shape, dtype: torch.dtype | None = None, layout: str = "dense") -> Value:
        return self.input(name, self.randint(shape), dtype, layout)

    def buffer(self, name: str, data: Tensor) -> Value:
        """An input that has no gradient, such as a running statistic."""
        self.input(name, data, self.real)
        return self.inputs.pop()

    def node(self, x: Value | float) -> oracle.Node:
        if isinstance(x, Value):
            return x.node
        return oracle.Node(Ball.exactly(torch.tensor(x, dtype=torch.float64, device=self.device), self.real), self.real)

    def pointwise(self, op: str, *args: Value | float, dtype: torch.dtype | None = None) -> Value:
        """The result has the type of the first operand, unless `dtype` is given."""
        dtype = dtype or self.node(args[0]).dtype
        cores = [arg.core if isinstance(arg, Value) else self.graph.constant(arg) for arg in args]
        node = oracle.pointwise(op, [self.node(arg) for arg in args], dtype)
        return Value(self, records.pointwise(op, cores, type_name(dtype)), node)

    def output(self, segment: int = 0, layout: str = "dense", **values: Value) -> None:
        for name, value in values.items():
            _, tensor = self.memory[name] = allocate(value.shape, value.node.dtype, self.device, layout)
            self.graph.output(name, value.core, segment, tensor.stride())
            self.expected[name] = value.node

    def update(self, target: Value, value: Value) -> None:
        self.graph.update(target.core, value.core)
        self.expected[target.name] = value.node

    def backward(self, outputs: Sequence[Value], seeds: Sequence[Value], inputs: Sequence[Value]) -> None:
        """Adds the output "dx" to segment 1 for an input "x"."""
        nodes = oracle.gradients(*([value.node for value in values] for values in (outputs, seeds, inputs)))
        for x, node in zip(inputs, nodes, strict=True):
            core = records.gradient(x.core, [y.core for y in outputs], [seed.core for seed in seeds])
            self.output(1, **{f"d{x.name}": Value(self, core, node)})

    def train(self, y: Value, inputs: Sequence[Value] | None = None, layout: str = "dense") -> None:
        """Outputs `y`, and its gradients for a seed of integers: by default, those of every input so far."""
        inputs = list(self.inputs if inputs is None else inputs)
        self.output(y=y)
        self.backward([y], [self.integers("dy", y.shape, y.node.dtype, layout)], inputs)

    def compile(self, rewrites: Mapping[str, bool] | None = None) -> _core.Executable:
        return self.graph.compile(self.target, rewrites)

    def run(self, executable: _core.Executable, filler: int = POISON) -> dict[str, Tensor]:
        """Runs every segment on fresh inputs, with `filler` in all other bytes. Returns each result's bytes."""
        saved = Block(executable.saved_bytes, self.device)
        blocks = {name: block for name, (block, _) in self.memory.items()} | {"the saved block": saved}
        for name, block in blocks.items():
            block.bytes[:] = self.initial.get(name, filler)
        stream = torch.cuda.current_stream().cuda_stream if self.device == "cuda" else 0
        for segment in range(self.graph.segments):
            workspace = blocks[f"workspace {segment}"] = Block(executable.workspace_bytes(segment), self.device)
            workspace.bytes[:] = filler
            pointers = [blocks[self.graph.externals[i]].pointer for i in executable.uses(segment)]
            executable.run(segment, pointers, saved.pointer, workspace.pointer, stream)
        for name, block in blocks.items():
            assert block.guards_intact(), f"a kernel wrote outside {name}"
        for name in self.initial.keys() - self.expected.keys():
            assert torch.equal(blocks[name].bytes, self.initial[name]), f"a kernel wrote to the input {name}"
        results = {name: blocks[name].bytes.clone() for name in self.expected}
        for name in self.expected.keys() - self.initial.keys():
            tensor = self.memory[name][1]
            by_element = results[name].view(-1, tensor.itemsize)
            gaps = torch.ones_like(by_element[:, 0], dtype=torch.bool)
            gaps.as_strided(tensor.shape, tensor.stride()).fill_(False)
            assert (by_element[gaps] == filler).all(), f"a kernel wrote between the elements of {name}"
            results[name] = by_element[~gaps]
        return results

    def check(
        self,
        rewrites: Mapping[str, bool] | None = None,
        tolerance: float | None = None,
        may_spill: bool = False,
        portable: bool | None = False,
    ) -> _core.Executable:
        """Each element must be within the oracle's bound, or else within `tolerance` times (1 + its size).

        No contraction of 8 or 16 bits may take the portable kernel, unless one must (`portable`) or may (None).
        """
        assert self.expected
        executable = self.compile(rewrites)
        if portable is not None and self.target != "cpu":
            slow = [name for name, source, *_ in executable.kernels() if NARROW_PORTABLE.search(source)]
            assert bool(slow) == portable, f"the kernels are {[step['name'] for step in executable.steps()]}"
        if self.device == "meta":
            assert executable.kernels()
            check_machine_code(executable, may_spill)
            return executable

        first = self.run(executable)
        reports = []
        for name, node in self.expected.items():
            ball = node.ball
            if tolerance is not None:
                ball = ball.result(ball.value, tolerance * (1 + ball.value.abs()))
            got = self.memory[name][1]
            reports.append(mismatches(name, got, ball.value, *ball.ends(got.dtype)))
        plan = "\n".join(f"  {step['segment']} {step['name']} {' '.join(step['ops'])}" for step in executable.steps())
        if any(reports):
            raise AssertionError("\n".join([*filter(None, reports), f"plan, with rewrites {rewrites}:", plan]))
        for name, again in self.run(executable, filler=0).items():
            assert torch.equal(first[name], again), f"{name} changed in a second run\nplan:\n{plan}"
        check_machine_code(executable, may_spill=True)
        return executable
