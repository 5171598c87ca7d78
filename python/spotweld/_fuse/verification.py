"""`verify`.

Rounding errors grow from layer to layer, so one comparison at the model's end would find only gross faults, and not
say where. Instead each program is compared with its forward, and each plan with PyTorch, on the tensors that reach it.
"""

from __future__ import annotations

import copy
import functools
import statistics
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from spotweld import _core
from spotweld._fuse import calls
from spotweld._fuse.install import require_module, unfuse
from spotweld._fuse.interpreter import Interpreter
from spotweld._fuse.lower import Stretch
from spotweld._fuse.observer import Observer
from spotweld._fuse.program import Op, evaluate, fill
from spotweld._fuse.rehearsal import copy_module, copy_tensors, rehearse, same_random_numbers
from spotweld._fuse.report import module_name

SLACK = 4  # How many times PyTorch's own rounding error a plan's may be.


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
        self.plans = 0
        self._names: dict[int, str] = {}

    def traced(self, interpreter: Interpreter, values: list[Any], args: Any, kwargs: dict[str, Any]) -> None:
        program = interpreter.program
        tensors = [*self.module.named_parameters(), *self.module.named_buffers()]
        self._names = {id(tensor): self.path(name) for name, tensor in tensors}
        with same_random_numbers(values):
            plain_args, plain_kwargs = copy_tensors((args, kwargs))
            wanted = tree_leaves(unfuse(copy_module(self.module)).forward(*plain_args, **plain_kwargs))
        with same_random_numbers(values):
            registers = copy_tensors(values) + [None] * (len(program.last_use) - len(values))
            _in_pytorch(program.ops, registers)
            results = tree_leaves(fill(program.result, registers.__getitem__))
        if len(results) != len(wanted) or not all(map(_agree, results, wanted)):
            raise _core.Error(
                f"verify: {module_name(self.path())} differs from PyTorch: its forward depends on something that a "
                "recording does not follow"
            )

    def fused(self, stretch: Stretch, ops: list[Op], values: list[Any]) -> None:
        self.plans += 1
        inputs = {register: values[register] for op in ops for register in op.reads if values[register] is not None}
        leaves = {register: x.detach().requires_grad_(x.requires_grad) for register, x in inputs.items()}
        given = list(map(leaves.get, range(len(values))))

        def run_plan(registers: list[Any]) -> None:
            tensors = [registers[register] for register in stretch.inputs]
            outputs = stretch.plan(tensors, [tensor.data_ptr() for tensor in tensors])
            for register, output in zip(stretch.outputs, outputs, strict=True):
                registers[register] = output

        got = _try(run_plan, copy_tensors(given), stretch.outputs)
        plain = _try(functools.partial(_in_pytorch, ops), copy_tensors(given), stretch.outputs)
        exact = _try(functools.partial(_in_pytorch, ops), list(map(_widen, copy_tensors(given))), stretch.outputs)

        names = {op.writes: f"the result of {op.name} in {module_name(self.path(op.label))}" for op in ops}
        names |= {register: self._names.get(id(tensor), "an input") for register, tensor in inputs.items()}
        weights = [register for register, tensor in inputs.items() if id(tensor) in self._names]
        if fault := _compare(got, plain, exact, names, weights, _eps(inputs.values())):
            first, last = (module_name(self.path(op.label)) for op in (ops[0], ops[-1]))
            where = f"{module_name(self.path())} (plan {self.plans}, from {first} to {last})"
            raise _core.Error(f"verify: {where} differs from PyTorch: {fault}")


def _agree(got: object, want: object) -> bool:
    if not (isinstance(got, Tensor) and isinstance(want, Tensor)):
        return type(got) is type(want) and got == want
    if (got.shape, got.dtype) != (want.shape, want.dtype):
        return False
    if not want.is_floating_point() or want.layout != torch.strided:
        return torch.equal(got.to_dense(), want.to_dense())
    # Both ran the same ops, but not all of those repeat bit for bit.
    return bool(_largest(_error(got, want)) <= _eps([want]) ** 0.5 * _size(want))


def _eps(tensors: Iterable[Tensor]) -> float:
    """That of the narrowest type in which PyTorch would compute."""
    dtypes = {torch.float64}
    for tensor in filter(Tensor.is_floating_point, tensors):
        narrowed = tensor.dtype != torch.float64 and torch.is_autocast_enabled(tensor.device.type)
        dtypes |= {tensor.dtype, torch.get_autocast_dtype(tensor.device.type) if narrowed else tensor.dtype}
    return max(torch.finfo(dtype).eps for dtype in dtypes)


def _in_pytorch(ops: Sequence[Op], registers: list[Any]) -> None:
    for op in ops:
        if getattr(op.function, "func", op.function) in calls.LAYERS:
            # A layer's op reads its module, so that must hold the registers' tensors.
            module = copy.copy(op.args[0])
            vars(module).update(zip(calls.NORM_STATE, fill(op.args[2:], registers.__getitem__), strict=True))
            op = replace(op, args=(module, *op.args[1:]))
        evaluate(op, registers)


def _widen(value: Any) -> Any:
    """Autocast leaves fp64 alone."""
    return value.double() if isinstance(value, Tensor) and value.is_floating_point() else value


def _try(run: Callable[[list[Any]], None], registers: list[Any], outputs: list[int]) -> _Results:
    """Runs forward, and backward from gradients that depend only on the outputs' shapes."""
    inputs = [i for i, value in enumerate(registers) if value is not None]
    leaves = {i: registers[i] for i in inputs if registers[i].requires_grad}
    run(registers)
    ends = [registers[i] for i in outputs if registers[i].requires_grad]
    generator = torch.Generator().manual_seed(0)
    # Sixteenths are exact in every type, and small enough for fp16's sums.
    seeds = [(torch.randint(-8, 9, y.shape, generator=generator, device="cpu") / 16).to(y) for y in ends]
    found = torch.autograd.grad(ends, list(leaves.values()), seeds, materialize_grads=True) if ends else ()
    values = {i: registers[i].detach() for i in (*outputs, *inputs)}
    return _Results(values, dict(zip(leaves, found, strict=False)))


def _compare(
    got: _Results, plain: _Results, exact: _Results, names: dict[int, str], weights: list[int], eps: float
) -> str | None:
    """Describes the first tensor that is too far from the exact one."""

    def check(name: str, tensors: list[Tensor], measure: Callable[[Tensor], float], floor: float) -> str | None:
        ours, theirs, truth = tensors
        if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
            return f"{name} is {ours.dtype} {tuple(ours.shape)}, not {theirs.dtype} {tuple(theirs.shape)}"
        # Where PyTorch overflows, any value will do.
        usable = _error(theirs, truth).isfinite()
        error, usual = (measure(_error(tensor, truth)[usable]) for tensor in (ours, theirs))
        if error <= SLACK * usual + floor:
            return None
        return f"{name} is off by {error:.3g} from the result in fp64, and PyTorch's by {usual:.3g}"

    for register, truth in exact.values.items():
        tensors = [got.values[register], plain.values[register], truth]
        if fault := check(names[register], tensors, _largest, eps**0.5 * _size(truth)):
            return fault

    # One ReLU that rounds the other way moves a gradient far more than rounding does. And some weights, such as a bias
    # before a norm, have no gradient but for rounding errors, whose size only the other gradients tell.
    noise = eps**0.5 * statistics.median([*map(_size, exact.gradients.values())] or [0])
    for register in sorted(exact.gradients, key=lambda register: (register not in weights, -register)):
        name, truth = f"the gradient of {names[register]}", exact.gradients[register]
        if register not in got.gradients:
            return f"{name} is missing"
        tensors = [got.gradients[register], plain.gradients[register], truth]
        if fault := check(name, tensors, _rms, eps**0.25 * _size(truth) + noise * (register in weights)):
            return fault
    return None


def _error(got: Tensor, want: Tensor) -> Tensor:
    """Zero where both hold the same infinity or NaN, and infinite where only one does."""
    got, want = got.detach().double(), want.detach().double()
    same = (got == want) | (got.isnan() & want.isnan())
    return (got - want).abs().nan_to_num(torch.inf, torch.inf).masked_fill(same, 0)


def _size(tensor: Tensor) -> float:
    """What a tolerance is a fraction of. Integers must be exact."""
    return _rms(tensor.nan_to_num(0, 0, 0)) if tensor.is_floating_point() else 0


def _largest(errors: Tensor) -> float:
    return errors.max().item() if errors.numel() else 0


def _rms(values: Tensor) -> float:
    return values.detach().double().square().mean().sqrt().item() if values.numel() else 0
