"""Builds the core's graph for given PyTorch tensors, keeping track of what PyTorch would say about each result."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from spotweld import _core, _ranks
from spotweld._fuse.lowering import layout
from spotweld._fuse.lowering.layout import Order, Sizes
from spotweld._fuse.node import Backward, Collective, FusedNode, Spec
from spotweld._fuse.outline import Outline, outline
from spotweld._fuse.program import Refusal

HALVES = (torch.float16, torch.bfloat16)
FLOATS = (*HALVES, torch.float32, torch.float64)


@functools.cache
def core_type(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


@dataclass(eq=False)
class Value:
    """A tensor as PyTorch would have it. The core's tensor has its axes in `order`."""

    shape: Sizes
    strides: Sizes
    dtype: torch.dtype
    leaves: int  # A bit for each register that a gradient flows back to.
    register: int | None = None  # Set for an input.
    tensor: _core.Tensor | None = None  # An input has none until an op says in which order it wants the axes.
    order: Order = ()
    base: Value | None = None  # The one whose memory it shows, if it is a view.

    @property
    def is_input(self) -> bool:
        return self.register is not None

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def memory_order(self) -> Order:
        return layout.order_of(self.shape, self.strides)


class Builder:
    def __init__(self, tensors: Sequence[Any], device: torch.device) -> None:
        """`tensors` is indexed by register."""
        self.graph = _core.Graph()
        self.device = device
        self.values: dict[int, Value] = {}
        self.inputs: list[int] = []  # The registers that the plan takes, in its order.
        self.collectives: list[Collective] = []  # Indexed by a norm's tag.
        self._tensors = tensors
        self._outlines: dict[int, Outline] = {}
        self._given: dict[int, Value] = {}  # All that come from outside, whether an op has read them yet or not.
        self._updates: dict[Value, _core.Tensor] = {}
        self._saved: set[Value] = set()
        self._addresses: Counter[int] = Counter()
        self._updated_addresses: set[int] = set()
        enabled = device.type in ("cpu", "cuda") and torch.is_autocast_enabled(device.type)
        self.autocast = torch.get_autocast_dtype(device.type) if enabled else None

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

    def read(self, value: Value, order: Order | None = None) -> _core.Tensor:
        """The core's tensor with its axes in `order`, by default in PyTorch's."""
        order = layout.row_major(value.rank) if order is None else order
        if value in self._updates:
            raise Refusal("it reads a running statistic that has just changed")  # A gradient would flow through it.
        if value.tensor is None:
            assert value.register is not None
            shape, strides = layout.permute(value.shape, order), layout.permute(value.strides, order)
            aligned = self._outlines[value.register].is_aligned
            value.tensor = self.graph.input(f"input{value.register}", shape, core_type(value.dtype), strides, aligned)
            value.order = order
            self.inputs.append(value.register)
        return _arrange(value.tensor, value.shape, value.order, order)

    def result(
        self, tensor: _core.Tensor, order: Order, memory: Order, dtype: torch.dtype, *operands: Value | None
    ) -> Value:
        """`tensor` has its axes in `order`; PyTorch would lay them out in the order `memory`."""
        shape = tuple([size for _, size in sorted(zip(order, tensor.shape, strict=True))])
        leaves = 0
        for operand in filter(None, operands):
            leaves |= operand.leaves
        return Value(shape, layout.dense_strides(shape, memory), dtype, leaves, None, tensor, order)

    def save(self, result: Value, *values: Value | None) -> Value:
        """Notes what PyTorch saves for the gradient of `result`. The user may overwrite any other before backward."""
        for value in values if result.leaves else ():
            while value:
                self._saved.add(value)
                value = value.base
        return result

    def latest(self, state: Value) -> _core.Tensor:
        """A running statistic, with the updates so far."""
        return _core.cast(self._updates[state], core_type(state.dtype)) if state in self._updates else self.read(state)

    def update(self, state: Value, tensor: _core.Tensor) -> None:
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
        self.graph.set_label("")
        for state, tensor in self._updates.items():
            assert state.tensor is not None
            self.graph.update(state.tensor, tensor)
        values = [self.values[register] for register in outputs]
        tensors = [self._emit(f"output{i}", v, self.read(v, v.order), 0) for i, v in zip(outputs, values, strict=True)]

        seeded = [position for position, value in enumerate(values) if value.leaves]
        ends = [tensors[position] for position in seeded]
        seeds = [self.graph.input(f"seed{i}", end.shape, end.dtype) for i, end in zip(seeded, ends, strict=True)]
        leaves = [value for value in self._given.values() if any(value.leaves & output.leaves for output in values)]
        for leaf in leaves:
            assert leaf.tensor is not None
            self._emit(f"gradient{leaf.register}", leaf, _core.gradient(leaf.tensor, ends, seeds), 1)

        externals = {f"input{register}": self._given[register] for register in self.inputs}
        externals |= {f"output{register}": self.values[register] for register in outputs}
        for name, value in externals.items():
            if value not in self._saved:
                self.graph.mark_fleeting(name)

        # Collectives hold some multiprocessors while they wait for other ranks.
        executable = _core.Executable(
            self.graph, str(self.device), rewrites, shares_gpu=_ranks.world() is not None, load=False
        )
        position = {register: index for index, register in enumerate(self.inputs)}
        backward = Backward(
            leaves=[position[leaf.register] for leaf in leaves if leaf.register is not None],
            gradients=[self._spec(leaf) for leaf in leaves],
            seeded=seeded,
            reaches=[[bool(leaf.leaves & values[i].leaves) for i in seeded] for leaf in leaves],
        )
        names = [*externals, *(f"seed{i}" for i in seeded), *(f"gradient{leaf.register}" for leaf in leaves)]
        inputs = [self._outlines[register] for register in self.inputs]
        states = sorted(position[state.register] for state in self._updates if state.register is not None)
        specs = [self._spec(value) for value in values]
        return FusedNode(self.graph, executable, names, inputs, states, specs, backward, self.collectives)

    def _emit(self, name: str, like: Value, tensor: _core.Tensor, segment: int) -> _core.Tensor:
        """Makes an output with the type and memory order of `like` from a tensor that has its axes in `like.order`."""
        if not layout.same_memory(like.shape, like.order, like.memory_order):
            tensor = _arrange(tensor, like.shape, like.order, like.memory_order)
        if tensor.dtype != core_type(like.dtype):
            tensor = _core.pointwise("copy", [tensor], core_type(like.dtype))
        self.graph.output(name, tensor, segment)
        return tensor

    def _spec(self, like: Value) -> Spec:
        dense = layout.dense_strides(like.shape, like.memory_order)
        # An axis of size 1 keeps its stride: PyTorch reads the memory format from it.
        strides = tuple(d if size > 1 else s for size, s, d in zip(like.shape, like.strides, dense, strict=True))
        return Spec(like.shape, strides, like.dtype)


def _arrange(tensor: _core.Tensor, shape: Sizes, old: Order, new: Order) -> _core.Tensor:
    if old == new:
        return tensor
    if layout.same_memory(shape, old, new):
        return _core.reshape(tensor, layout.permute(shape, new))
    return _core.transpose(tensor, [old.index(axis) for axis in new])
