"""Activations."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from spotweld import _core
from spotweld._fuse.lowering.builder import Builder, Value
from spotweld._fuse.lowering.ops.common import lowers, require, require_float, require_number
from spotweld._fuse.lowering.ops.formats import elementwise_result, working_order

# Takes the operand as the core has it, then the call's options.
Formula = Callable[..., _core.Tensor]


def _activation(*functions: Callable[..., Any], saves_result: bool = False) -> Callable[[Formula], Formula]:
    """For backward, PyTorch saves either the result or the operand."""

    def register(formula: Formula) -> Formula:
        for function in functions:
            lowers(function)(_lowering(formula, function.__name__.endswith("_"), saves_result))
        return formula

    return register


def _lowering(formula: Formula, overwrites: bool, saves_result: bool) -> Callable[..., Value]:
    def lowering(b: Builder, input: Value, *args: Any, inplace: bool = False, **kwargs: Any) -> Value:
        require_float(input)
        order, in_place = working_order(input), overwrites or inplace
        y = formula(b.graph, b.read(input, order), *args, **kwargs)
        result = elementwise_result(b, y, order, input.dtype, [input], in_place)
        return b.save(result, result if saves_result else None if in_place else input)

    return lowering


def _table_op(name: str) -> Formula:
    return lambda _, x: _core.pointwise(name, [x])


_activation(functional.relu, torch.relu, torch.relu_, Tensor.relu, Tensor.relu_, saves_result=True)(_table_op("relu"))
_activation(torch.sigmoid, torch.sigmoid_, Tensor.sigmoid, Tensor.sigmoid_, saves_result=True)(_table_op("sigmoid"))
_activation(torch.tanh, torch.tanh_, Tensor.tanh, Tensor.tanh_, saves_result=True)(_table_op("tanh"))
_activation(functional.silu)(_table_op("silu"))
_activation(functional.hardswish)(_table_op("hardswish"))


@_activation(functional.gelu)
def gelu(_: _core.Graph, x: _core.Tensor, *, approximate: str = "none") -> _core.Tensor:
    require(approximate in ("none", "tanh"))
    return _core.pointwise("gelu_tanh" if approximate == "tanh" else "gelu", [x])


@_activation(functional.leaky_relu, functional.leaky_relu_)
def leaky_relu(graph: _core.Graph, x: _core.Tensor, negative_slope: float = 0.01) -> _core.Tensor:
    require_number(negative_slope)
    return _core.pointwise("leaky_relu", [x, graph.constant(negative_slope)])


def _flat_beyond(
    graph: _core.Graph, x: _core.Tensor, y: _core.Tensor, ends: dict[str, tuple[float, float]]
) -> _core.Tensor:
    """`ends` maps a comparison to its bound and the result there. A clamp would pass a gradient at the bound itself."""
    for comparison, (bound, level) in ends.items():
        beyond = _core.pointwise(comparison, [x, graph.constant(bound)])
        y = _core.pointwise("select", [beyond, graph.constant(level), y])
    return y


@_activation(functional.hardtanh, functional.hardtanh_)
def hardtanh(graph: _core.Graph, x: _core.Tensor, min_val: float = -1.0, max_val: float = 1.0) -> _core.Tensor:
    require_number(min_val, max_val)
    require(min_val <= max_val)
    return _flat_beyond(graph, x, x, {"less_equal": (min_val, min_val), "greater_equal": (max_val, max_val)})


@_activation(functional.relu6)
def relu6(graph: _core.Graph, x: _core.Tensor) -> _core.Tensor:
    return hardtanh(graph, x, 0, 6)


@_activation(functional.hardsigmoid)
def hardsigmoid(graph: _core.Graph, x: _core.Tensor) -> _core.Tensor:
    def apply(op: str, *args: _core.Tensor | float) -> _core.Tensor:
        return _core.pointwise(op, [arg if isinstance(arg, _core.Tensor) else graph.constant(arg) for arg in args])

    # A NaN passes, but gets no gradient. Neither does anything else through `ceil`.
    flat = apply("select", apply("less_equal", x, -3), 0, apply("minimum", apply("ceil", x), 1))
    return apply("select", apply("less", apply("abs", x), 3), apply("fma", x, 1 / 6, 0.5), flat)
