"""Finds the longest stretch of a program's ops that can be one plan."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from spotweld import _core
from spotweld._fuse import modes
from spotweld._fuse.calibration import Calibration
from spotweld._fuse.lowering import ops, overlap, speed
from spotweld._fuse.lowering.builder import Builder, Value
from spotweld._fuse.node import FusedNode
from spotweld._fuse.outline import Outline, made_up
from spotweld._fuse.primitives.dropout import Draw, with_noise
from spotweld._fuse.program import ALONE, UNKNOWN_OPTION, Op, Program, Refusal, arguments
from spotweld._fuse.replay import Replay


@dataclass(frozen=True)
class Stretch:
    """The ops from some position up to `stop`, as a plan from the registers `inputs` to the registers `outputs`."""

    stop: int
    inputs: list[int]
    outputs: list[int]
    node: FusedNode
    draws: list[Draw]  # Their noise is among the inputs, in the registers after the program's.
    given: list[int]  # The other inputs.
    layers: list[tuple[str, torch.dtype, Calibration]]  # As the builder has them.

    def draw(self, values: list[Any]) -> list[Any]:
        """The registers of one call."""
        return values + [draw() for draw in self.draws]


def _worth_fusing(stretch: list[Op], _builder: Builder) -> int:
    work = ops.work(stretch)
    if len(work) < 2 and ops.HEAVY.isdisjoint(work) and not modes.thread.is_exporting:
        raise Refusal(ALONE)
    return len(stretch)


def find_stretch(
    program: Program,
    start: int,
    tensors: Sequence[Any],
    rewrites: Mapping[str, bool],
    worth_fusing: Callable[[list[Op], Builder], int] = _worth_fusing,
) -> Stretch:
    """Raises a `Refusal` if the op at `start` stays in PyTorch. `worth_fusing` says how many of some ops to take."""
    if program.ops[start].function is operator.getitem:
        raise Refusal(ALONE)  # PyTorch has made the parts.
    device = _device(tensors[program.ops[start].reads[0]])
    end = min(_end(program, start), overlap.next_cut(program, start, tensors))
    while True:  # Each round shortens the stretch.
        builder, stop = _build(program, start, end, tensors, device)
        if (end := start + worth_fusing(program.ops[start:stop], builder)) < stop:
            continue
        outputs = [i for i, value in builder.values.items() if not value.is_input and program.last_use[i] >= stop]
        if not outputs:
            raise Refusal("its result is not used")
        node = builder.finish(outputs, rewrites)
        estimate = [] if modes.thread.is_exporting else node.executable.estimate()
        if (slow := speed.first_slow_op(program.ops[start:stop], builder, estimate)) is None:
            break
        if slow == 0:
            raise Refusal(speed.SLOWER)
        end = start + slow

    if not _core.nvrtc_knows(str(device)):
        raise Refusal("this GPU is newer than NVRTC")
    node.executable.load()
    noise = [draw.noise for draw in builder.draws]
    node.replay = Replay(with_noise(program.ops[start:stop], len(tensors)), builder.inputs, outputs, [*tensors, *noise])
    given = [register for register in builder.inputs if register < len(tensors)]
    return Stretch(stop, builder.inputs, outputs, node, builder.draws, given, builder.layers)


def _build(program: Program, start: int, end: int, tensors: Sequence[Any], device: torch.device) -> tuple[Builder, int]:
    """Adds as many of the ops before `end` as it can, and says where it stopped."""
    builder, stop, end = Builder(tensors, device), start, ops.end_without_aliases(program, start, end)
    while stop < end:
        try:
            _add(builder, program, stop)
            stop += 1
        except Refusal:
            if stop == start:
                raise
            # The refused op may have left inputs and updates in the graph, so begin again without it.
            builder, stop, end = Builder(tensors, device), start, ops.end_without_aliases(program, start, stop)
    return builder, stop


def _device(tensor: Any) -> torch.device:
    device: torch.device = tensor.device
    if device.type not in ("cpu", "cuda"):
        raise Refusal(f"it is on the device {device.type}")
    if device.type == "cuda":
        ops.tensor_core_types(device)  # Refuses an old GPU.
    return device


def _end(program: Program, start: int) -> int:
    """The first op that is unknown, or that reads a tensor which the stretch returns to the caller.

    The caller may ask for the gradient at such a tensor, so autograd must see it between two plans.
    """
    returned: set[int] = set()
    for position in range(start, len(program.ops)):
        op = program.ops[position]
        if op.function not in ops.LOWERINGS or any(read in returned and read != op.writes for read in op.reads):
            return position
        if op.writes in program.returned and not modes.thread.is_exporting:
            returned.add(op.writes)
    return len(program.ops)


def preview(op: Op, operands: Any) -> Outline:
    """The result of an op in a plan, or a `Refusal`. `operands` has their outlines by register."""
    device = _device(operands[op.reads[0]])
    y = _lower(Builder(operands, device), op)
    return Outline(y.shape, y.strides, y.dtype, device, bool(y.leaves), 0)


def _lower(builder: Builder, op: Op) -> Value:
    result = _apply(builder, op)
    if ops.LOWERINGS[op.function] in ops.CONTESTED and not (modes.thread.is_exporting or _gains_alone(builder, op)):
        raise Refusal(speed.SLOWER)
    return result


def _gains_alone(builder: Builder, op: Op) -> bool:
    operands: Any = {i: made_up(i, builder.values[i], builder.device, bool(builder.values[i].leaves)) for i in op.reads}
    alone = Builder(operands, builder.device)
    alone.values[op.writes] = _apply(alone, op)
    return speed.is_clear_gain(op, alone, alone.finish([op.writes], {}).executable.estimate())


def _apply(builder: Builder, op: Op) -> Value:
    lowering = ops.LOWERINGS[op.function]
    args, kwargs = arguments(op, builder.value)
    builder.label, builder.calibration = op.label, op.calibration
    try:
        return lowering(builder, *args, **kwargs)
    except _core.Error as error:
        raise Refusal(str(error)) from None
    except TypeError:
        raise Refusal(UNKNOWN_OPTION) from None


def _add(builder: Builder, program: Program, position: int) -> None:
    op = program.ops[position]
    operand, result = builder.value(op.reads[0]), _lower(builder, op)
    # Inside a plan no two tensors share memory. Where someone could tell the difference, PyTorch does the op.
    if op.writes == op.reads[0] and operand.is_input and result is not operand:
        raise Refusal("it overwrites a tensor from outside the plan")
    if op.writes == op.reads[0] and any(
        size > 1 and not step for size, step in zip(operand.shape, operand.strides, strict=True)
    ):
        raise Refusal("it overwrites a tensor that repeats its elements")
    builder.values[op.writes] = result
