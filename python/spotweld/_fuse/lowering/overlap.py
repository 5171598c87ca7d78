"""Cuts a program under DDP, so that the all-reduce of one plan's gradients overlaps the next plan's backward pass."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from torch import nn
from torch.distributed import ProcessGroup

from spotweld import _buckets, _torch
from spotweld._fuse.program import Op, Program

MAX_PARTS = 8  # Each cut costs a call, and a pass over the tensors that cross it.


def next_cut(program: Program, start: int, tensors: Sequence[Any]) -> int:
    """The position after `start` at which a plan must end. `tensors` is indexed by register.

    Parts are measured from the program's end, as DDP fills its buckets. Each has at least a bucket's worth of
    parameters, and begins at a convolution or a linear layer where the fewest activations are alive: a block's border.
    """
    cut = len(program.ops)
    ddp, size = _torch.active_ddp(), _buckets.bucket_bytes()
    if ddp is None or size == 0 or any(map(has_collectives, program.ops)):
        return cut
    size = max(size, sum(weight.nbytes for weight in ddp.parameters() if weight.requires_grad) // MAX_PARTS)

    weights = {i: x for i, x in enumerate(tensors) if isinstance(x, nn.Parameter) and x.requires_grad}
    behind = {cut: 0}  # For each place where a part may begin, the bytes of the parameters from there on.
    total = 0
    for position in reversed(range(start, cut)):
        own = [weights.pop(register) for register in program.ops[position].reads if register in weights]
        total += sum(weight.nbytes for weight in own)
        if position == start or any(weight.dim() > 1 for weight in own):
            behind[position] = total

    alive = _alive(program)
    while places := [position for position in behind if behind[position] >= behind[cut] + size]:
        near = [position for position in places if behind[position] < behind[places[0]] + size]
        best = min(near, key=alive.__getitem__)
        if best == start:
            break
        cut = best
    return cut


def has_collectives(op: Op) -> bool:
    """Whether it is a norm over a group. The buckets then wait for the end of backward, so a cut would gain nothing."""
    return any(isinstance(arg, ProcessGroup) or (type(arg) is nn.SyncBatchNorm and arg.training) for arg in op.args)


def _alive(program: Program) -> list[int]:
    """For each position, how many results of earlier ops are still needed."""
    changes = [0] * (len(program.ops) + 2)
    for position, op in enumerate(program.ops):
        if op.writes not in op.reads:
            changes[position + 1] += 1
            changes[program.last_use[op.writes] + 1] -= 1
    return list(accumulate(changes))
