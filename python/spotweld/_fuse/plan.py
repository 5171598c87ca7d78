"""Runs an executable on PyTorch's memory and stream, as one node of autograd's graph."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import starmap
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from spotweld import _core, _ranks
from spotweld._fuse.layout import Sizes
from spotweld._fuse.outline import TENSOR_ALIGNMENT, Outline

_BLOCK_ALIGNMENT = 256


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

    def reached(self, grads: Sequence[Tensor | None], gradients: Sequence[Tensor]) -> Sequence[Tensor | None]:
        """A leaf behind unused outputs gets no gradient rather than zeros: optimizers treat the two differently."""
        given = [grads[output] is not None for output in self.seeded]
        if all(given):
            return gradients
        reached = [any(map(min, given, reaches)) for reaches in self.reaches]
        return [gradient if keep else None for gradient, keep in zip(gradients, reached, strict=True)]


class Plan:
    """A call's tensors are numbered as `names` is: inputs, outputs, seeds, gradients."""

    def __init__(
        self,
        graph: _core.Graph,
        executable: _core.Executable,
        names: list[str],
        inputs: Sequence[Outline],
        states: list[int],
        outputs: list[Spec],
        backward: Backward,
        collectives: list[Collective],
    ) -> None:
        self.graph = graph
        self.executable = executable
        self.states = states  # The inputs that forward overwrites.
        self.outputs = outputs
        self.backward = backward
        self.saved_bytes = executable.saved_bytes
        self._device = inputs[0].device
        self._collectives = collectives
        self._workspace_bytes = [executable.workspace_bytes(segment) for segment in range(executable.segments)]

        number = {name: index for index, name in enumerate(names)}
        externals = [number[name] for name in executable.externals]
        self._uses = [[externals[use] for use in executable.uses(segment)] for segment in range(executable.segments)]

        self._inputs = [Spec(tensor.shape, tensor.strides, tensor.dtype) for tensor in inputs]
        self._input_alignments = [TENSOR_ALIGNMENT if x.is_aligned else x.dtype.itemsize for x in inputs]

        # Backward sees the tensors that forward kept for it, then the seeds and the gradients.
        specs, alignments = self._inputs + outputs, self._input_alignments + [TENSOR_ALIGNMENT] * len(outputs)
        self._kept = [use for use in self._uses[1] if use < len(specs)] if backward.leaves else []
        self._expected = [specs[use] for use in self._kept] + [outputs[output] for output in backward.seeded]
        if backward.leaves:
            seen = {use: index for index, use in enumerate([*self._kept, *range(len(specs), len(names))])}
            self._uses[1] = [seen[use] for use in self._uses[1]]
        self._alignments = [alignments[use] for use in self._kept] + [TENSOR_ALIGNMENT] * len(backward.seeded)

    def __call__(self, inputs: list[Tensor], pointers: list[int]) -> Sequence[Tensor]:
        """`pointers` are the inputs' addresses."""
        if not self.backward.leaves:
            return self.forward(pointers)[0]
        return _apply((self, inputs, pointers), *map(inputs.__getitem__, self.backward.leaves))

    def conform_inputs(self, inputs: list[Tensor]) -> list[Tensor]:
        """Copies those that are not laid out as the plan expects."""
        return list(map(self._conform, inputs, self._inputs, self._input_alignments))

    def forward(self, pointers: list[int]) -> tuple[list[Tensor], Tensor | None]:
        """The outputs and the saved block."""
        outputs = self._allocate(self.outputs)
        saved = self._block(self.saved_bytes) if self.saved_bytes else None
        self._run(0, pointers + list(map(Tensor.data_ptr, outputs)), saved)
        return outputs, saved

    def record(self, ctx: Any, inputs: list[Tensor], outputs: list[Tensor], saved: Tensor | None) -> tuple[Tensor, ...]:
        """Leaves in `ctx` what backward needs."""
        tensors = inputs + outputs
        ctx.save_for_backward(saved, *[tensors[index] for index in self._kept])
        ctx.set_materialize_grads(False)
        if len(self.backward.seeded) < len(outputs):
            ctx.mark_non_differentiable(*[y for index, y in enumerate(outputs) if index not in self.backward.seeded])
        return tuple(outputs)

    def differentiate(self, kept: Sequence[Any], grads: Sequence[Tensor | None]) -> list[Tensor]:
        backward = self.backward
        saved, *tensors = kept
        # Backward works in the saved block, so a graph that will be used again lends it a copy.
        if saved is not None and (
            torch._C._autograd._get_current_graph_task_keep_graph() or saved.data_ptr() % _BLOCK_ALIGNMENT
        ):
            saved = self._block(self.saved_bytes).copy_(saved)
        seeds = [grads[output] for output in backward.seeded]
        tensors += [
            self._allocate([self.outputs[output]])[0].zero_() if seed is None else seed
            for output, seed in zip(backward.seeded, seeds, strict=True)
        ]
        tensors = list(map(self._conform, tensors, self._expected, self._alignments))
        gradients = self._allocate(backward.gradients)
        self._run(1, list(map(Tensor.data_ptr, tensors + gradients)), saved)
        return gradients

    def _run(self, segment: int, pointers: list[int], saved: Tensor | None) -> None:
        size = self._workspace_bytes[segment]
        workspace = self._block(size) if size else None
        if self._device.index is None:
            stream = 0
            _core.set_cpu_threads(torch.get_num_threads())
        else:
            stream = torch._C._cuda_getCurrentRawStream(self._device.index)
        self.executable.run(
            segment,
            [pointers[use] for use in self._uses[segment]],
            0 if saved is None else saved.data_ptr(),
            0 if workspace is None else workspace.data_ptr(),
            stream,
            functools.partial(self._all_gather, (workspace, saved)) if self._collectives else None,
        )

    def _all_gather(self, blocks: tuple[Any, Any], tag: int, *extents: _core.Extent) -> None:
        group, dtype = self._collectives[tag]
        _ranks.all_gather(group, *[blocks[is_saved][start:stop].view(dtype) for is_saved, start, stop in extents])

    def _allocate(self, specs: list[Spec]) -> list[Tensor]:
        index = self._device.index
        if index is not None and index == torch._C._cuda_getDevice():
            # Inductor's way to allocate skips the dispatcher. That counts, with a gradient for every parameter.
            return list(starmap(torch._C._dynamo.guards._empty_strided_cuda, specs))  # type: ignore[attr-defined]
        return [torch.empty_strided(spec.shape, spec.strides, dtype=spec.dtype, device=self._device) for spec in specs]

    def _block(self, size: int) -> Tensor:
        if self._device.index is not None:
            return self._allocate([Spec((size,), (1,), torch.uint8)])[0]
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
        copy = self._allocate([spec])[0]
        distinct = tuple(slice(None if stride else 1) for stride in spec.strides)
        copy[distinct] = tensor[distinct]
        return copy


def require_first_derivative() -> None:
    if torch.is_grad_enabled():
        raise _core.Error("backward: a fused model has no second derivatives, so create_graph must be False")


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Plan, list[Tensor], list[int]], *_leaves: Tensor) -> tuple[Tensor, ...]:
        ctx.plan, inputs, pointers = call
        return call[0].record(ctx, inputs, *call[0].forward(pointers))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        require_first_derivative()
        return None, *ctx.plan.backward.reached(grads, ctx.plan.differentiate(ctx.saved_tensors, grads))


# `Function.apply` would first walk over every argument in Python, for transforms that never get this far.
_apply: Callable[..., tuple[Tensor, ...]] = super(torch.autograd.Function, _Fused).apply
