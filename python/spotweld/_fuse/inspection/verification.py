"""`verify`.

Rounding errors grow from layer to layer, so one comparison at the model's end would find only gross faults, and not
say where. Instead each program is compared with its forward, and each plan with PyTorch, on the tensors that reach it.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from spotweld import _core, _ranks, _torch
from spotweld._fuse import calibration, calls
from spotweld._fuse.inspection import tolerance
from spotweld._fuse.inspection.observer import Observer
from spotweld._fuse.inspection.rehearsal import copy_module, copy_tensors, is_sharded, rehearse, same_random_numbers
from spotweld._fuse.inspection.report import module_name
from spotweld._fuse.inspection.tolerance import Trial
from spotweld._fuse.install import require_module, unfuse
from spotweld._fuse.interpreter import Interpreter
from spotweld._fuse.lowering.ops.casts import CASTS
from spotweld._fuse.lowering.stretch import Stretch
from spotweld._fuse.primitives.dropout import with_noise
from spotweld._fuse.program import Op, evaluate, fill, map_leaves

_ATTEMPTS = 3  # A gradient must be wrong on the data and on each nudged copy of it.
_LOSS_SCALES = (2**16, 2**12, 2**8)
_HEADROOM = 16


def verify(model: nn.Module, /, *inputs: Any, **keywords: Any) -> None:
    """Raises `spotweld.Error` at the first region whose outputs, buffers or gradients differ from PyTorch's.

    Like `explain`, it calls a copy of the model, under the current grad mode and autocast.
    """
    require_module("verify", model)
    if not rehearse(_Verifier, model, inputs, keywords).plans:
        warnings.warn("verify: nothing is fused, so nothing was compared; `spotweld.explain` says why", stacklevel=2)


class _Results(NamedTuple):
    """By register."""

    values: dict[int, Tensor]
    gradients: dict[int, Tensor]


class _Verifier(Observer):
    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        calibration.forget(model)  # PyTorch has no 8-bit result to compare with.
        self.plans = 0
        self._names: dict[int, str] = {}

    def traced(self, interpreter: Interpreter, values: list[Any], args: Any, kwargs: dict[str, Any]) -> None:
        if is_sharded(self.module):  # It has no copy to compare with.
            return
        program = interpreter.program
        with same_random_numbers(values):
            plain_args, plain_kwargs = copy_tensors((args, kwargs))
            wanted = _torch.tree_leaves(_plain_copy(self.module).forward(*plain_args, **plain_kwargs))
        with same_random_numbers(values):
            registers = copy_tensors(values) + [None] * (len(program.last_use) - len(values))
            _in_pytorch(program.ops, registers)
            results = _torch.tree_leaves(fill(program.result, registers.__getitem__))
        if len(results) != len(wanted) or not all(map(tolerance.agree, results, wanted)):
            raise _core.Error(
                f"verify: {module_name(self.path())} differs from PyTorch: its forward depends on something that a "
                "trace does not follow"
            )

    def fused(self, stretch: Stretch, ops: list[Op], values: list[Any]) -> None:
        self.plans += 1
        self._names = {id(x): name for name, x in (*self.model.named_parameters(), *self.model.named_buffers())}
        with same_random_numbers(values):
            ops, values = with_noise(ops, len(values)), stretch.draw(values)
        if fault := self._fault(stretch, ops, values):
            first, last = (module_name(self.path(op.label)) for op in (ops[0], ops[-1]))
            where = f"{module_name(self.path())} (plan {self.plans}, from {first} to {last})"
            raise _core.Error(f"verify: {where} differs from PyTorch: {fault}")

    def _fault(self, stretch: Stretch, ops: list[Op], values: list[Any]) -> str | None:
        inputs = {register: values[register] for op in ops for register in op.reads if values[register] is not None}
        names = {op.writes: f"the result of {op.name} in {module_name(self.path(op.label))}" for op in ops}
        names |= {register: self._names.get(id(tensor), "an input") for register, tensor in inputs.items()}
        weights = {register for register, tensor in inputs.items() if id(tensor) in self._names}
        leaves = {register: x.detach().requires_grad_(x.requires_grad) for register, x in inputs.items()}
        given, eps = list(map(leaves.get, range(len(values)))), tolerance.narrowest_eps(inputs.values())

        scale = _loss_scale(ops, given, stretch.outputs) if eps == torch.finfo(torch.float16).eps else 1

        # In a small tensor, one ReLU that rounds the other way looks like a wrong gradient. But it does not recur.
        first, passed, wide_ops = None, False, list(map(_widen_op, ops))
        # The runs may make collectives, so every rank must make as many, whatever it finds.
        for attempt in range(_ATTEMPTS):
            given = _nudged(given, eps**0.5, attempt) if attempt else given
            runs = (
                _run_both_ways(partial(_in_plan, stretch), copy_tensors(given), stretch.outputs, scale),
                _run_both_ways(partial(_in_pytorch, ops), copy_tensors(given), stretch.outputs, scale),
                _run_both_ways(
                    partial(_in_pytorch, wide_ops), list(map(_widen, copy_tensors(given))), stretch.outputs, scale
                ),
            )
            if passed:
                continue
            ours, theirs, exact = runs
            results = (Trial(names[i], *(run.values[i] for run in runs)) for i in exact.values)
            if fault := tolerance.wrong_value(results, eps):
                return fault
            gradients = {
                i: Trial(f"the gradient of {names[i]}", ours.gradients.get(i), theirs.gradients[i], exact.gradients[i])
                for i in reversed(exact.gradients)
            }
            of_weights = [gradients.pop(i) for i in list(gradients) if i in weights]
            fault = tolerance.wrong_gradient(of_weights, gradients.values(), eps)
            first, passed = first or fault, not fault
            if passed and _is_alone():
                break
        return None if passed else first


def _is_alone() -> bool:
    world = _ranks.world()
    return world is None or world.size() == 1


def _loss_scale(ops: list[Op], registers: list[Any], outputs: list[int]) -> float:
    """Well below the largest that PyTorch bears. Without one, its small gradients are as wrong in fp16 as any."""
    chosen = None
    for scale in _LOSS_SCALES:
        found = _run_both_ways(partial(_in_pytorch, ops), copy_tensors(registers), outputs, scale).gradients
        if chosen is None and all(gradient.isfinite().all() for gradient in found.values()):
            chosen = scale
        if chosen and _is_alone():
            break
    return (chosen or _HEADROOM) / _HEADROOM


def _plain_copy(model: nn.Module) -> nn.Module:
    """It runs in PyTorch, with a fused model's collectives. `nn.SyncBatchNorm`'s own forward needs a GPU."""
    twin = unfuse(copy_module(model))
    for module in twin.modules():
        if calls.norm_layer(module) is calls.sync_norm_layer and "forward" not in vars(module):
            vars(module)["forward"] = partial(calls.sync_norm_layer, module)
    return twin


def _in_plan(stretch: Stretch, registers: list[Any]) -> None:
    inputs = [registers[register] for register in stretch.inputs]
    for register, y in zip(stretch.outputs, stretch.node(inputs, [x.data_ptr() for x in inputs]), strict=True):
        registers[register] = y


def _in_pytorch(ops: Sequence[Op], registers: list[Any]) -> None:
    for op in ops:
        evaluate(op, registers)


def _nudged(registers: list[Any], amount: float, seed: int) -> list[Any]:
    """Copies with other roundings. Each element shrinks by a random share of up to `amount`, so none overflows."""
    generator = torch.Generator().manual_seed(seed)
    copies: list[Any] = copy_tensors(registers)
    for x in copies:
        if x is not None and x.is_floating_point() and 0 not in x.stride():
            x.detach().mul_(1 - amount * torch.rand(x.shape, generator=generator, device="cpu").to(x))
    return copies


def _widen(value: Any) -> Any:
    """Autocast leaves fp64 alone."""
    return value.double() if isinstance(value, Tensor) and value.is_floating_point() else value


def _widen_op(op: Op) -> Op:
    """A cast would leave fp64."""
    args, kwargs = map_leaves(lambda x: torch.float64 if type(x) is torch.dtype else x, (op.args, op.kwargs))
    return replace(op, function=Tensor.double if op.function in CASTS else op.function, args=args, kwargs=kwargs)


def _run_both_ways(
    run: Callable[[list[Any]], None], registers: list[Any], outputs: list[int], scale: float
) -> _Results:
    """Runs forward, and backward from gradients that depend only on the outputs' shapes."""
    inputs = [i for i, value in enumerate(registers) if value is not None]
    leaves = {i: registers[i] for i in inputs if registers[i].requires_grad}
    run(registers)
    ends = [registers[i] for i in outputs if registers[i].requires_grad]
    generator = torch.Generator().manual_seed(0)
    # Sixteenths are exact in every type, and small enough for fp16's sums.
    seeds = [(torch.randint(-8, 9, y.shape, generator=generator, device="cpu") / 16 * scale).to(y) for y in ends]
    found = torch.autograd.grad(ends, list(leaves.values()), seeds, materialize_grads=True) if ends else ()
    values = {i: registers[i].detach() for i in (*outputs, *inputs)}
    return _Results(values, dict(zip(leaves, found, strict=False)))
