"""A plan's forward and backward as PyTorch operators, which a compiler calls without looking inside."""

from __future__ import annotations

import functools
import hashlib
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from spotweld._fuse.dynamo import internals
from spotweld._fuse.node import FusedNode, Spec
from spotweld._fuse.replay import refusal

_library = torch.library.Library("spotweld", "FRAGMENT")  # type: ignore[no-untyped-call]
_lock = threading.Lock()
# Compiled code names a plan by a string, and does not say when it is dropped. So these live as long as the process.
_nodes: dict[str, FusedNode] = {}


def call(node: FusedNode, inputs: list[Tensor]) -> Sequence[Tensor]:
    if not node.backward.leaves:
        return _forward(node, inputs)[1:]
    return _Compiled.apply(node, inputs, *[inputs[leaf] for leaf in node.backward.leaves])  # type: ignore[no-any-return]


class _Compiled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, node: FusedNode, inputs: list[Tensor], *_leaves: Tensor) -> tuple[Tensor, ...]:
        ctx.node = node
        saved, *outputs = _forward(node, inputs)
        return node.save(ctx, inputs, outputs, saved)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise refusal("a compiled plan")
        node: FusedNode = ctx.node
        # Traced here, a change of layout joins the kernel that computes the gradient.
        seeds = [
            grad if grad is None or grad.stride() == spec.strides else _empty(spec, grad).copy_(grad)
            for grad, spec in zip(grads, node.outputs, strict=True)
        ]
        gradients = _apply("backward", len(node.backward.leaves), _name(node), list(ctx.saved_tensors), seeds)
        reached = node.backward.reached([grads[output] is not None for output in node.backward.seeded])
        return None, None, *[gradient if keep else None for gradient, keep in zip(gradients, reached, strict=True)]


def _forward(node: FusedNode, inputs: list[Tensor]) -> Sequence[Tensor]:
    """The saved block, then the outputs."""
    states = [inputs[index] for index in node.states]
    operands = [tensor for index, tensor in enumerate(inputs) if index not in node.states]
    return _apply("forward", 1 + len(node.outputs), _name(node), operands, states)


def _run_forward(name: str, operands: list[Tensor], states: list[Tensor]) -> list[Tensor]:
    node = _nodes[name]
    given = list(operands)
    for index, state in zip(node.states, states, strict=True):
        given.insert(index, state)
    # A compiler guards on sizes and strides, but not on addresses.
    inputs = node.conform_inputs(given)
    outputs, saved = node.forward(list(map(Tensor.data_ptr, inputs)))
    for index in node.states:
        if inputs[index] is not given[index]:
            given[index].copy_(inputs[index])
    return [outputs[0].new_empty(0, dtype=torch.uint8) if saved is None else saved, *outputs]


def _trace_forward(name: str, operands: list[Tensor], _states: list[Tensor]) -> list[Tensor]:
    node = _nodes[name]
    return [_empty(spec, operands[0]) for spec in (Spec((node.saved_bytes,), (1,), torch.uint8), *node.outputs)]


def _run_backward(name: str, kept: list[Tensor], grads: list[Tensor | None]) -> list[Tensor]:
    saved, *tensors = kept
    node = _nodes[name]
    found = node.differentiate([saved if saved.numel() else None, *tensors], grads)
    # An operator returns tensors only. Nobody reads those of the leaves that no seed reaches.
    return [_empty(spec, saved) if x is None else x for x, spec in zip(found, node.backward.gradients, strict=True)]


def _trace_backward(name: str, kept: list[Tensor], _grads: list[Tensor | None]) -> list[Tensor]:
    return [_empty(spec, kept[0]) for spec in _nodes[name].backward.gradients]


_PASSES: dict[str, tuple[str, Callable[..., list[Tensor]], Callable[..., list[Tensor]]]] = {
    "forward": ("str plan, Tensor[] operands, Tensor(a!)[] states", _run_forward, _trace_forward),
    "backward": ("str plan, Tensor[] kept, Tensor?[] grads", _run_backward, _trace_backward),
}


def _apply(direction: str, results: int, *args: Any) -> Sequence[Tensor]:
    with _lock:
        operator = _operator(direction, results)
    outputs = operator(*args)
    return outputs if results > 1 else [outputs]


@functools.cache
def _operator(direction: str, results: int) -> Any:
    """One for each number of results, since a compiler takes no list from an op that overwrites an operand."""
    name, (parameters, run, trace) = f"{direction}_{results}", _PASSES[direction]

    def unlisted(function: Callable[..., list[Tensor]]) -> Callable[..., Any]:
        return lambda *args: tuple(function(*args)) if results > 1 else function(*args)[0]

    schema = f"{name}({parameters}) -> ({', '.join(['Tensor'] * results)})"
    _library.define(schema, tags=torch.Tag.needs_exact_strides)  # type: ignore[no-untyped-call]
    _library.impl(name, unlisted(run), "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
    torch.library.register_fake(f"spotweld::{name}", unlisted(trace), lib=_library)
    operator = getattr(torch.ops.spotweld, name).default
    internals.show_to_inductor(operator)
    return operator


@functools.cache
def _name(node: FusedNode) -> str:
    """Inductor's disk cache finds code by its ops' arguments, so the name must tell apart what the plan returns."""
    results = repr((node.saved_bytes, node.outputs, node.backward.gradients))
    with _lock:
        name = f"{len(_nodes)}-{hashlib.sha256(results.encode()).hexdigest()[:16]}"
        _nodes[name] = node
    return name


def _empty(spec: Spec, like: Tensor) -> Tensor:
    return like.new_empty_strided(spec.shape, spec.strides, dtype=spec.dtype)
