"""Builds a graph for given PyTorch tensors, keeping track of what PyTorch would say about each result."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from spotweld import _torch
from spotweld._arrays import to_float
from spotweld._fuse.calibration import Calibration
from spotweld._fuse.lowering import layout
from spotweld._fuse.lowering.layout import Order, Sizes
from spotweld._fuse.node import Backward, Collective, FusedNode, Spec
from spotweld._fuse.outline import Outline, outline
from spotweld._fuse.primitives.dropout import Draw
from spotweld._fuse.program import Refusal
from spotweld.graph import Graph, Tensor

HALVES = (torch.float16, torch.bfloat16)
FLOATS = (*HALVES, torch.float32, torch.float64)


@dataclass(eq=False)
class Value:
    """A tensor as PyTorch would have it."""

    shape: Sizes
    strides: Sizes
    dtype: torch.dtype
    leaves: int  # A bit for each register that a gradient flows back to.
    register: int | None = None  # Set for an input.
    tensor: Tensor | None = None  # An input has none until an op reads it.
    base: Value | None = None  # The one whose memory it shows, if it is a view.
    factors: Sequence[Tensor] = ()  # If it is a tensor times a vector of channels, those two.
    parts: Sequence[Value] = ()  # If it stands for the tuple that a split returns.

    @property
    def is_input(self) -> bool:
        return self.register is not None

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def memory_order(self) -> Order:
        return layout.order_of(self.shape, self.strides)

    @property
    def spec(self) -> Spec:
        """That of a new tensor like it. An axis of size 1 keeps its stride, from which PyTorch reads the format."""
        dense = layout.dense_strides(self.shape, self.memory_order)
        strides = tuple(d if size > 1 else s for size, s, d in zip(self.shape, self.strides, dense, strict=True))
        return Spec(self.shape, strides, self.dtype)


Operand = Value | Tensor | float


@functools.cache
def type_name(dtype: torch.dtype | str) -> str:
    return str(dtype).removeprefix("torch.")


class Builder:
    def __init__(self, tensors: Sequence[Any], device: torch.device) -> None:
        """`tensors` is indexed by register."""
        self.graph = Graph()
        self.device = device
        self.label = ""  # Of the ops that are added from now on.
        self.calibration: Calibration | None = None  # Likewise.
        # For each calibrated contraction: its label, its own type, and what becomes of it here.
        self.layers: list[tuple[str, torch.dtype, Calibration]] = []
        self.values: dict[int, Value] = {}
        self.inputs: list[int] = []  # The registers that the plan takes, in its order.
        self.collectives: list[Collective] = []  # Indexed by a norm's tag.
        self.draws: list[Draw] = []  # Their noise takes the registers after the program's.
        self._tensors = tensors
        self._outlines: dict[int, Outline] = {}
        self._given: dict[int, Value] = {}  # All that come from outside, whether an op has read them yet or not.
        self._constants: dict[str, Tensor] = {}
        self._updates: dict[Value, Tensor] = {}
        self._saved: set[Value] = set()
        self._addresses: Counter[int] = Counter()
        self._updated_addresses: set[int] = set()
        enabled = device.type in ("cpu", "cuda") and torch.is_autocast_enabled(device.type)
        self.autocast = torch.get_autocast_dtype(device.type) if enabled else None
        self.widens = enabled and device.type == "cuda"  # Whether autocast runs `exp` and the like in fp32.

    def value(self, register: int) -> Value:
        if register not in self.values:
            tensor = self._outlines[register] = outline(self._tensors[register])
            self._check(tensor)
            leaves = 1 << register if tensor.requires_grad and torch.is_grad_enabled() else 0
            value = Value(tensor.shape or (1,), tensor.strides or (1,), tensor.dtype, leaves, register)
            self.values[register] = value
            self._given[register] = value
            self._addresses[tensor.address] += 1
        return self.values[register]

    def noise(self, draw: Draw) -> Value:
        """An input that is drawn before each call."""
        register, like = len(self._tensors) + len(self.draws), draw.noise
        self.draws.append(draw)
        self._outlines[register] = like
        self._given[register] = Value(like.shape, like.strides, like.dtype, 0, register)
        return self._given[register]

    def is_aligned(self, value: Value) -> bool:
        return value.register is None or self._outlines[value.register].is_aligned

    def _check(self, tensor: Outline) -> None:
        if tensor.device != self.device:
            raise Refusal("its operands are on different devices")
        if 0 in tensor.shape or tensor.address == 0:
            raise Refusal("an operand is empty")
        if tensor.address % tensor.dtype.itemsize:
            raise Refusal("an operand's elements are misaligned")
        if tensor.address in self._updated_addresses:
            raise Refusal("an operand is also a running statistic")
        if not tensor.shape and tensor.dtype != torch.int64:
            raise Refusal("an operand has no axes")

    def read(self, value: Value) -> Tensor:
        if value in self._updates:
            raise Refusal("it reads a running statistic that has just changed")  # A gradient would flow through it.
        if value.tensor is None:
            assert value.register is not None
            options = {} if self.is_aligned(value) else {"aligned": False}
            value.tensor = self._input(f"input{len(self.inputs)}", value.shape, value.strides, value.dtype, **options)
            self.inputs.append(value.register)
        return value.tensor

    def _input(self, name: str, shape: Sizes, strides: Sizes, dtype: torch.dtype, **options: bool) -> Tensor:
        return self.add("input", name=name, shape=shape, strides=strides, dtype=dtype, **options)

    def add(self, op: str, *operands: Operand, **parameters: Any) -> Tensor:
        """Any op of the graph's table. Each new size is planned anew, so this skips the conversions of `Graph`."""
        if "dtype" in parameters:
            parameters["dtype"] = type_name(parameters["dtype"])
        positions = [(x if isinstance(x, Tensor) else self._tensor(x))._id for x in operands]
        return Tensor(self.graph, self.graph._recording.add(op, positions, parameters, self.label))

    def _tensor(self, x: Value | float) -> Tensor:
        if isinstance(x, Value):
            return self.read(x)
        # Numbers are floating, since PyTorch's promotion has been worked out. Their bits tell 0 from -0.
        if (bits := (number := to_float("a number", x)).hex()) not in self._constants:
            self._constants[bits] = self.add("constant", value=number, dtype="float32")
        return self._constants[bits]

    def narrowed(self, x: Value) -> torch.dtype:
        """Its type in an op that autocast runs in 16 bits."""
        return self.autocast if self.autocast and x.dtype != torch.float64 else x.dtype

    def cast(self, x: Value, dtype: torch.dtype) -> Tensor:
        return self.read(x) if x.dtype == dtype else self.add("cast", x, dtype=dtype)

    def result(self, tensor: Tensor, memory: Order, *operands: Operand | None) -> Value:
        """PyTorch would lay it out in the order `memory`."""
        shape, leaves = tensor.shape, 0
        for operand in operands:
            leaves |= operand.leaves if isinstance(operand, Value) else 0
        return Value(shape, layout.dense_strides(shape, memory), getattr(torch, tensor.dtype), leaves, None, tensor)

    def save(self, result: Value, *values: Value | None) -> Value:
        """Notes what PyTorch saves for the gradient of `result`. The user may overwrite any other before backward."""
        for value in values if result.leaves else ():
            while value:
                self._saved.add(value)
                value = value.base
        return result

    def latest(self, state: Value) -> Tensor:
        """A running statistic, with the updates so far."""
        return self.add("cast", self._updates[state], dtype=state.dtype) if state in self._updates else self.read(state)

    def update(self, state: Value, tensor: Tensor) -> None:
        """Overwrites a running statistic."""
        if state.register is None or 0 in state.strides:
            raise Refusal("a running statistic has no memory of its own")
        address = self._outlines[state.register].address
        if self._addresses[address] > 1:
            raise Refusal("a running statistic is also another operand")
        self._updated_addresses.add(address)
        self._updates[state] = tensor

    def finish(self, outputs: list[int], rewrites: Mapping[str, bool]) -> FusedNode:
        """A plan that computes the registers `outputs`. Its kernels are not yet compiled."""
        self.label = ""
        for state, tensor in self._updates.items():
            assert state.tensor is not None
            self.add("update", state.tensor, tensor)
        values = [self.values[register] for register in outputs]
        specs = [value.spec for value in values]
        for i, (value, spec) in enumerate(zip(values, specs, strict=True)):
            self.add("output", value, name=f"output{i}", dtype=spec.dtype, strides=spec.strides)
        position = {register: index for index, register in enumerate(self.inputs)}
        backward = self._differentiate(values, position)
        for name, on in rewrites.items():
            self.add("rewrite", name=name, on=bool(on))

        # Collectives hold some multiprocessors while they wait for other ranks.
        compiled = self.graph._recording.compile(str(self.device), shares_gpu=_torch.world() is not None)
        inputs = [self._outlines[register] for register in self.inputs]
        states = sorted(position[state.register] for state in self._updates if state.register is not None)
        return FusedNode(self.graph, compiled, inputs, states, specs, backward, self.collectives)

    def _differentiate(self, outputs: list[Value], position: dict[int, int]) -> Backward:
        seeded = [i for i, output in enumerate(outputs) if output.leaves]
        leaves = {position[i]: x for i, x in self._given.items() if any(x.leaves & y.leaves for y in outputs)}
        gradients = [leaf.spec for leaf in leaves.values()]
        pairs = [x for i in seeded for x in (self.read(outputs[i]), self._input(f"seed{i}", *outputs[i].spec))]
        for (i, leaf), spec in zip(leaves.items(), gradients, strict=True):
            gradient = self.add("gradient", pairs[0], leaf, *pairs[1:])
            self.add("output", gradient, name=f"gradient{i}", dtype=spec.dtype, strides=spec.strides, backward=True)
        if leaves:
            unsaved = [i for i, register in enumerate(self.inputs) if self._given[register] not in self._saved]
            self.add("fleeting", inputs=unsaved, outputs=[i for i, y in enumerate(outputs) if y not in self._saved])
        reaches = [[bool(leaf.leaves & outputs[i].leaves) for i in seeded] for leaf in leaves.values()]
        return Backward(list(leaves), gradients, seeded, reaches)
