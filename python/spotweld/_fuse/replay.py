"""Second derivatives. Under `create_graph`, backward runs a plan's ops again in PyTorch, and differentiates those."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from spotweld import _core, _torch
from spotweld._fuse import modes
from spotweld._fuse.outline import outline
from spotweld._fuse.program import Op, evaluate

_NOTHING = torch.empty(0, device="cpu")
_REMEDY = "call the model under `spotweld.disabled()`"


class Record(NamedTuple):
    """What one call leaves for a replay."""

    inputs: list[Tensor]  # In an activation's place is an empty tensor that counts the writes to it.
    versions: list[int]
    activations: dict[int, Tensor]  # By position.


class Replay:
    """Inputs are named by their positions among the plan's."""

    def __init__(self, ops: list[Op], inputs: list[int], outputs: list[int], tensors: Sequence[Any]) -> None:
        """`inputs` and `outputs` are registers, and `tensors` is indexed by register."""
        self._ops, self._inputs, self._outputs = ops, inputs, outputs
        self._autocast = modes.autocast()
        given = {i: tensors[i] for op in ops for i in op.reads if tensors[i] is not None}
        self._unread = {i: outline(x) for i, x in given.items() if i not in inputs}  # Only their types and sizes count.
        self._activations = [position for position, i in enumerate(inputs) if _is_activation(given[i])]

    def record(self, inputs: list[Tensor], saved: Sequence[int]) -> Record:
        """Backward has the inputs in `saved` anyway."""
        inputs, activations = inputs.copy(), {}
        for position in self._activations:
            x = inputs[position]
            if position in saved:
                inputs[position] = _NOTHING
            elif not x.is_inference():
                # With `x` itself, `x += model(x)` would make a cycle that no garbage collector sees.
                activations[position] = x.unsafe_split(x.shape[0])[0]
                inputs[position] = x.detach()
                inputs[position].data = _NOTHING
        return Record(inputs, _versions(inputs), activations)

    def run(
        self, record: Record, saved: Mapping[int, Tensor], states: list[int], leaves: list[int]
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Views of the inputs, at which a gradient stops, and the outputs as functions of those."""
        versions = zip(_versions(record.inputs), record.versions, strict=True)
        if any(now != then and position not in states for position, (now, then) in enumerate(versions)):
            raise _core.Error(
                "backward: create_graph needs all inputs of a fused model, but one was overwritten after the call; "
                f"overwrite a clone, or {_REMEDY}"
            )
        given = dict(enumerate(record.inputs)) | record.activations | dict(saved)
        given |= {i: given[i].detach().requires_grad_() for i in leaves if not given[i].requires_grad}  # Frozen since.
        inputs = [given[i].clone() if i in states else given[i].view_as(given[i]) for i in range(len(self._inputs))]
        # One that was thawed since is no part of the forward's graph, but PyTorch's backward reads it as it is now.
        thawed = {i: given[i] for i in given.keys() - {*leaves, *states} if _is_trainable(given[i])}
        inputs = [thawed.get(i, x) for i, x in enumerate(inputs)]
        values: Any = {i: torch.zeros(x.shape, dtype=x.dtype, device=x.device) for i, x in self._unread.items()}
        values.update(zip(self._inputs, inputs, strict=True))
        with modes.autocasting(self._autocast), _frozen(thawed.values()):
            for op in self._ops:
                evaluate(op, values)
        return inputs, [values[register] for register in self._outputs]


def refusal(subject: str) -> Exception:
    return _core.Error(f"backward: {subject} has no second derivatives; for create_graph, {_REMEDY}")


@contextmanager
def _frozen(leaves: Collection[Tensor]) -> Iterator[None]:
    for leaf in leaves:
        leaf.requires_grad = False
    try:
        yield
    finally:
        for leaf in leaves:
            leaf.requires_grad = True


def _is_trainable(x: Tensor) -> bool:
    return x.requires_grad and x.is_leaf and not _torch.is_view(x)


def _is_activation(x: Any) -> bool:
    return type(x) is not nn.Parameter and (x.requires_grad or len(x.shape) > 1)


def _versions(tensors: list[Tensor]) -> list[int]:
    try:
        return list(map(_torch.version, tensors))
    except RuntimeError:  # An inference tensor has none.
        return [0 if x.is_inference() else _torch.version(x) for x in tensors]
