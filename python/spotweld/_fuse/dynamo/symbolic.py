"""Runs a program on the tensors that a compiler traces with, which have no memory."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from spotweld import _torch
from spotweld._fuse import modes
from spotweld._fuse.dynamo import internals, operators
from spotweld._fuse.lowering import ops
from spotweld._fuse.lowering.builder import Builder
from spotweld._fuse.lowering.stretch import Stretch, find_stretch
from spotweld._fuse.outline import Outline, is_strided
from spotweld._fuse.primitives import operands
from spotweld._fuse.program import Op, Program, Refusal, evaluate, fill

_TRACED = (_torch.FakeTensor, internals.FunctionalTensor)
_PLAIN = (Tensor, nn.Parameter, *_TRACED)
_STORAGE_SPACING = 1 << 48


def symbolic(program: Program, rewrites: Mapping[str, bool]) -> Callable[..., Any]:
    """It plans when the backend traces it, and so under the grad mode and the autocast of its place in the graph."""
    choices: dict[object, Stretch | None] = {}  # A backend traces several times.

    def choose(position: int, values: list[Any]) -> Stretch | None:
        outlines = _outlines(values, program, position)
        key = position, modes.current(), tuple(outlines)
        if key not in choices:
            try:
                choices[key] = find_stretch(program, position, outlines, rewrites, _worth_fusing)
            except Refusal:
                choices[key] = None
        return choices[key]

    def spotweld_program(*tensors: Tensor) -> Any:
        values: list[Any] = [*tensors, *[None] * (len(program.last_use) - len(tensors))]
        position, may_plan = 0, _may_plan(tensors)
        while position < len(program.ops):
            if may_plan:
                _autocast_operand(program, position, values)
            if may_plan and (stretch := choose(position, values)):
                inputs = list(map(stretch.draw(values).__getitem__, stretch.inputs))
                _fix_sizes(inputs)
                for register, output in zip(stretch.outputs, operators.call(stretch.node, inputs), strict=True):
                    values[register] = output
                position = stretch.stop
            else:
                evaluate(program.ops[position], values)
                position += 1
        return fill(program.result, values.__getitem__)

    return spotweld_program


def _may_plan(tensors: Sequence[Tensor]) -> bool:
    # A backend that runs the graph as it is, such as "eager", promises gradients at every tensor and to any order.
    if not any(type(tensor) in _TRACED for tensor in tensors):
        return False
    # Precompiled code is loaded without being traced again, in a process that lacks the plans.
    if _torch.is_transformed() or internals.is_precompiling():
        return False
    return all(type(tensor) in _PLAIN and is_strided(tensor) for tensor in tensors)


def _fix_sizes(tensors: list[Tensor]) -> None:
    """Converting a symbolic size makes the compiler guard on its value."""
    for tensor in tensors:
        for size in (*tensor.shape, *tensor.stride()):
            int(size)


def _example(size: Any) -> int:
    """The size in this call, without a guard: what gets no plan stays dynamic."""
    return int(size if isinstance(size, int) else size.node.hint)


def _autocast_operand(program: Program, position: int, values: list[Any]) -> None:
    """Narrows a contraction's input outside the plan, where the compiler can do it in the kernel that makes it."""
    op = program.ops[position]
    register = op.reads[0]
    if ops.is_contraction(op.function) and program.last_use[register] == position:
        values[register] = operands.autocast(values[register])


def _worth_fusing(stretch: list[Op], builder: Builder) -> int:
    """The compiler fuses all else itself, also with what comes before and after."""
    last = max((index for index, op in enumerate(stretch) if ops.is_contraction(op.function)), default=None)
    if len(ops.work(stretch)) < 2 or last is None:
        raise Refusal("it fuses nothing with a convolution or a linear layer")
    # Under autocast, fp32 arithmetic behind the last contraction would only make the plan's results larger.
    wide = (i for i in range(last + 1, len(stretch)) if builder.values[stretch[i].writes].dtype == torch.float32)
    return next(wide, len(stretch)) if builder.autocast else len(stretch)


def _outlines(values: list[Any], program: Program, position: int) -> list[Outline | None]:
    """Each storage gets a made-up, aligned address. The parts of a split that PyTorch has made get no outline."""
    starts: dict[int, int] = {}

    def outline(tensor: Tensor) -> Outline:
        start = starts.setdefault(internals.storage_id(tensor.untyped_storage()), (len(starts) + 1) * _STORAGE_SPACING)
        shape, strides = tuple(map(_example, tensor.shape)), tuple(map(_example, tensor.stride()))
        address = start + _example(tensor.storage_offset()) * tensor.element_size()
        return Outline(shape, strides, tensor.dtype, tensor.device, tensor.requires_grad, address)

    with _torch.without_torch_function():
        return [
            outline(value) if isinstance(value, Tensor) and program.last_use[register] >= position else None
            for register, value in enumerate(values)
        ]
