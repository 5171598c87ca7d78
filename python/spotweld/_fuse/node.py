"""Runs an executable on PyTorch's memory and stream, as one node of autograd's graph."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import compress, repeat, starmap
from operator import and_, not_
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from spotweld import _buckets, _core, _ranks, _torch
from spotweld._fuse.outline import TENSOR_ALIGNMENT, Outline, Sizes
from spotweld._fuse.replay import Record, Replay, refusal
from spotweld.graph import Graph

_BLOCK_ALIGNMENT = 256
_MAX_PRUNED = 16


class Spec(NamedTuple):
    shape: Sizes
    strides: Sizes
    dtype: torch.dtype


class Collective(NamedTuple):
    """What the all-gathers of one norm go over, and the type of their messages."""

    group: ProcessGroup
    dtype: torch.dtype


@dataclass(frozen=True)
class Backward:
    leaves: list[int]  # The inputs that get a gradient.
    gradients: list[Spec]
    seeded: list[int]  # The outputs that take one.
    reaches: list[list[bool]]  # For each leaf and seeded output, whether the output depends on the leaf.

    def reached(self, given: Sequence[bool]) -> list[bool]:
        """A leaf behind unused outputs gets no gradient rather than zeros: optimizers treat the two differently."""
        return [any(map(min, given, reaches)) for reaches in self.reaches]


class _Segment(NamedTuple):
    """One call of an executable."""

    executable: _core.Executable
    number: int
    uses: list[int]  # The numbers of the tensors that it takes.
    workspace_bytes: int


class _Sweep(NamedTuple):
    """A backward pass, for some of the seeds and gradients."""

    segment: _Segment
    reads: list[int]  # Positions among the kept tensors and the seeds.
    writes: list[Spec]
    gradients: list[int | None]  # For each leaf, its position in `writes`.


class FusedNode:
    """A call's tensors are numbered in this order: inputs, outputs, seeds, gradients."""

    replay: Replay  # Whoever has lowered the ops sets it.

    def __init__(
        self,
        graph: Graph,
        compiled: _core.Compiled,
        inputs: Sequence[Outline],
        states: list[int],
        outputs: list[Spec],
        backward: Backward,
        collectives: list[Collective],
    ) -> None:
        self.graph = graph
        self.compiled = compiled
        self.executable = executable = compiled.executable
        self.states = states  # The inputs that forward overwrites.
        self.outputs = outputs
        self.backward = backward
        self.saved_bytes = executable.saved_bytes
        self._device = inputs[0].device
        self._collectives = collectives

        results = range(len(inputs), len(inputs) + len(outputs))
        self._seeds = range(results.stop, results.stop + len(backward.seeded))
        self._gradients = range(self._seeds.stop, self._seeds.stop + len(backward.leaves))
        self._externals = [*range(len(inputs)), *self._seeds, *results, *self._gradients]  # In the executable's order.
        self._forward = _Segment(executable, 0, self._uses(executable, 0), executable.workspace_bytes(0))
        self._inputs = [Spec(tensor.shape, tensor.strides, tensor.dtype) for tensor in inputs]
        self._input_alignments = [TENSOR_ALIGNMENT if x.is_aligned else x.dtype.itemsize for x in inputs]
        if not backward.leaves:
            return

        # Backward sees the tensors that forward kept for it, then the seeds.
        specs, alignments = self._inputs + outputs, self._input_alignments + [TENSOR_ALIGNMENT] * len(outputs)
        self._kept = [use for use in self._uses(executable, 1) if use < len(specs)]
        self._expected = [specs[use] for use in self._kept] + [outputs[output] for output in backward.seeded]
        self._alignments = [alignments[use] for use in self._kept] + [TENSOR_ALIGNMENT] * len(backward.seeded)
        self._whole = self._sweep(executable, [True] * len(backward.leaves))
        self._pruned: dict[object, _Sweep] = {}

    def __call__(self, inputs: list[Tensor], pointers: list[int]) -> Sequence[Tensor]:
        """`pointers` are the inputs' addresses."""
        if self._collectives:
            _buckets.hold()
        if not self.backward.leaves:
            return self.forward(pointers)[0]
        call = self, inputs, pointers, self.replay.record(inputs, self._kept)
        return _apply(call, *map(inputs.__getitem__, self.backward.leaves))

    def conform_inputs(self, inputs: list[Tensor]) -> list[Tensor]:
        """Copies those that are not laid out as the plan expects."""
        return list(map(self._conform, inputs, self._inputs, self._input_alignments))

    def forward(self, pointers: list[int]) -> tuple[list[Tensor], Tensor | None]:
        """The outputs and the saved block."""
        outputs = self.allocate(self.outputs)
        saved = self._block(self.saved_bytes) if self.saved_bytes else None
        self._run(self._forward, pointers + list(map(Tensor.data_ptr, outputs)), saved)
        return outputs, saved

    def save(
        self, ctx: Any, inputs: list[Tensor], outputs: list[Tensor], saved: Tensor | None, *more: Tensor
    ) -> tuple[Tensor, ...]:
        """Leaves in `ctx` what backward needs."""
        tensors = inputs + outputs
        ctx.save_for_backward(saved, *[tensors[index] for index in self._kept], *more)
        ctx.set_materialize_grads(False)
        if len(self.backward.seeded) > 1:
            ctx.versions = [_torch.version(tensors[index]) for index in self._kept]
        if len(self.backward.seeded) < len(outputs):
            ctx.mark_non_differentiable(*[y for index, y in enumerate(outputs) if index not in self.backward.seeded])
        return tuple(outputs)

    def unpack(self, ctx: Any, grads: Sequence[Tensor | None]) -> Sequence[Any]:
        """What `save` has left. A tensor may have been overwritten if only a branch without a seed reads it."""
        try:
            return list(ctx.saved_tensors)
        except RuntimeError:
            given = [grads[output] is not None for output in self.backward.seeded]
            if all(given) or not (kept := _torch.saved_unchecked(ctx)):
                raise
            reads = (i for i in self._prune(given, None).reads if i < len(self._kept))
            if any(_torch.version(kept[1 + i]) != ctx.versions[i] for i in reads):
                raise
            return kept

    def differentiate(
        self, kept: Sequence[Any], grads: Sequence[Tensor | None], wanted: Sequence[bool] | None = None
    ) -> list[Tensor | None]:
        """The gradient of each leaf that is `wanted`, by default all, and that a given seed reaches."""
        saved, *tensors = kept[: 1 + len(self._kept)]
        seeds = [grads[output] for output in self.backward.seeded]
        given = [seed is not None for seed in seeds]
        # The whole pass works in the saved block, which a graph that will be used again must keep.
        is_whole = wanted is None and all(given) and not _torch.keeps_graph()
        sweep = self._whole if is_whole else self._prune(given, wanted)
        if saved is not None and saved.data_ptr() % _BLOCK_ALIGNMENT:  # As a hook may have unpacked it.
            saved = self._block(self.saved_bytes).copy_(saved)
        tensors += seeds
        tensors = [self._conform(tensors[i], self._expected[i], self._alignments[i]) for i in sweep.reads]
        written = self.allocate(sweep.writes)
        self._run(sweep.segment, list(map(Tensor.data_ptr, tensors + written)), saved)
        return [None if position is None else written[position] for position in sweep.gradients]

    def differentiate_in_pytorch(self, ctx: Any, grads: Sequence[Tensor | None]) -> list[Tensor | None]:
        """Gradients that have gradients."""
        if self._collectives:
            raise refusal("a fused norm that spans ranks")
        positions = [*self._kept, *ctx.checkpointed]
        saved = dict(zip(positions, ctx.saved_tensors[1:], strict=True))
        inputs, outputs = self.replay.run(ctx.record, saved, self.states, self.backward.leaves)
        ends = [output for output in self.backward.seeded if grads[output] is not None]
        leaves = list(compress(self.backward.leaves, self.wanted(ctx) or repeat(True)))
        if not (ends and leaves):
            return [None] * len(self.backward.leaves)
        ys, xs, seeds = [outputs[i] for i in ends], [inputs[i] for i in leaves], [grads[i] for i in ends]
        found = torch.autograd.grad(ys, xs, seeds, create_graph=True, allow_unused=True)
        return list(map(dict(zip(leaves, found, strict=True)).get, self.backward.leaves))

    def wanted(self, ctx: Any) -> list[bool] | None:
        """Which gradients the running backward pass asks for, unless that is as good as all."""
        if _torch.wants_all_gradients():
            return None
        nodes = [node for node, _ in ctx.next_functions]
        # Each yes costs 20 us, and the first weight's gradient takes most of the pass anyway. But ranks must agree.
        first_weight = 1 if len(nodes) > 1 and self.backward.leaves[0] == 0 else 0
        if not self._collectives and _torch.is_wanted(nodes[first_weight]):
            return None
        return list(map(_torch.is_wanted, nodes))

    def _prune(self, given: list[bool], wanted: Sequence[bool] | None) -> _Sweep:
        key = (*given, wanted and tuple(wanted))
        if (sweep := self._pruned.get(key)) is None:
            reached = self.backward.reached(given)
            due = reached if wanted is None else list(map(and_, reached, wanted))
            external = {number: position for position, number in enumerate(self._externals)}
            executable = self.executable.pruned(
                given=[external[seed] for seed in compress(self._seeds, given)],
                missing=[external[seed] for seed in compress(self._seeds, map(not_, given))],
                wanted=[external[gradient] for gradient in compress(self._gradients, due)],
            )
            if len(self._pruned) >= _MAX_PRUNED:
                self._pruned.clear()
            sweep = self._pruned[key] = self._sweep(executable, due)
        return sweep

    def _sweep(self, executable: _core.Executable, due: list[bool]) -> _Sweep:
        uses = self._uses(executable, 1)
        used = set(uses)
        reads = {number: i for i, number in enumerate([*self._kept, *self._seeds]) if number in used}
        writes = {n: spec for n, spec in zip(self._gradients, self.backward.gradients, strict=True) if n in used}
        position = {number: index for index, number in enumerate([*reads, *writes])}
        segment = _Segment(executable, 1, [position[use] for use in uses], executable.workspace_bytes(1))
        gradients = [position[n] - len(reads) if keep else None for n, keep in zip(self._gradients, due, strict=True)]
        return _Sweep(segment, list(reads.values()), list(writes.values()), gradients)

    def _uses(self, executable: _core.Executable, segment: int) -> list[int]:
        return [self._externals[use] for use in executable.uses(segment)]

    def _run(self, segment: _Segment, pointers: list[int], saved: Tensor | None) -> None:
        executable, index, uses, size = segment
        workspace = self._block(size) if size else None
        if self._device.index is None:
            stream = 0
            _core.set_cpu_threads(torch.get_num_threads())
        else:
            stream = _torch.current_stream(self._device.index)
        executable.run(
            index,
            [pointers[use] for use in uses],
            0 if saved is None else saved.data_ptr(),
            0 if workspace is None else workspace.data_ptr(),
            stream,
            functools.partial(self._all_gather, (workspace, saved)) if self._collectives else None,
        )

    def _all_gather(self, blocks: tuple[Any, Any], tag: int, *extents: tuple[bool, int, int]) -> None:
        group, dtype = self._collectives[tag]
        _ranks.all_gather(group, *[blocks[is_saved][start:stop].view(dtype) for is_saved, start, stop in extents])

    def allocate(self, specs: list[Spec]) -> list[Tensor]:
        index = self._device.index
        if index is not None and index == _torch.current_gpu():
            return list(starmap(_torch.empty_on_current_gpu, specs))
        return [torch.empty_strided(spec.shape, spec.strides, dtype=spec.dtype, device=self._device) for spec in specs]

    def _block(self, size: int) -> Tensor:
        if self._device.index is not None:
            return self.allocate([Spec((size,), (1,), torch.uint8)])[0]
        # PyTorch aligns CPU memory to 64 bytes only.
        block = torch.empty(size + _BLOCK_ALIGNMENT, dtype=torch.uint8, device=self._device)
        start = -block.data_ptr() % _BLOCK_ALIGNMENT
        return block[start : start + size]

    def _conform(self, tensor: Tensor, spec: Spec, alignment: int) -> Tensor:
        """A seed comes in any layout, and so does a saved tensor that a hook has packed and unpacked."""
        if tensor.shape != spec.shape or tensor.dtype is not spec.dtype or tensor.device != self._device:
            raise _core.Error(
                f"backward: expected {spec.dtype} {spec.shape} on {self._device}, got {tensor.dtype} "
                f"{tuple(tensor.shape)} on {tensor.device}; was the model converted between forward and backward?"
            )
        pointer = tensor.data_ptr()  # Null where autograd's zeros have no memory.
        if tensor.stride() == spec.strides and pointer and pointer % alignment == 0 and not tensor.is_neg():
            return tensor
        copy = self.allocate([spec])[0]
        distinct = tuple(slice(None if stride else 1) for stride in spec.strides)
        copy[distinct] = tensor[distinct]
        return copy


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[FusedNode, list[Tensor], list[int], Record], *_leaves: Tensor) -> Any:
        node, inputs, pointers, record = call
        # A checkpoint drops what is saved, and computes it again. Other hooks might copy it for nothing.
        dropped = record.activations if record.activations and _torch.is_checkpointing() else {}
        ctx.node, ctx.checkpointed = node, list(dropped)
        ctx.record = record._replace(activations={}) if dropped else record
        return node.save(ctx, inputs, *node.forward(pointers), *dropped.values())

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        node = ctx.node
        if torch.is_grad_enabled():
            return None, *node.differentiate_in_pytorch(ctx, grads)
        if not _torch.keeps_graph():
            ctx.record = None
        return None, *node.differentiate(node.unpack(ctx, grads), grads, node.wanted(ctx))


_apply: Callable[..., tuple[Tensor, ...]] = _torch.direct_apply(_Fused)  # No transform gets this far.
