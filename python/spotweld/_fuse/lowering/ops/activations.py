"""Activations."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch.nn import functional

from spotweld._fuse.lowering import layout
from spotweld._fuse.lowering.builder import HALVES, Builder, Value
from spotweld._fuse.lowering.ops.common import lowers, require, require_float, require_number, spellings
from spotweld._fuse.lowering.ops.formats import elementwise_result
from spotweld.graph import Tensor

Formula = Callable[..., Tensor]  # Takes the builder and the operand, then the call's options.

_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805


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
        in_place = overwrites or inplace
        result = elementwise_result(b, formula(b, input, *args, **kwargs), [input], in_place)
        return b.save(result, result if saves_result else None if in_place else input)

    return lowering


def _table_op(name: str) -> Formula:
    return lambda b, x: b.add(name, x)


for _name in ("relu", "sigmoid", "tanh"):
    _activation(*spellings(_name, f"{_name}_"), saves_result=True)(_table_op(_name))
_activation(functional.relu, saves_result=True)(_table_op("relu"))
_activation(functional.silu)(_table_op("silu"))
_activation(functional.hardswish)(_table_op("hardswish"))
_activation(functional.mish)(_table_op("mish"))


@_activation(functional.softplus)
def softplus(b: Builder, x: Value, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    require_number(beta, threshold)
    widens = b.widens and x.dtype in HALVES
    scaled = b.add("mul", x, beta, dtype=torch.promote_types(x.dtype, torch.float32))
    curved = b.add("div", b.add("softplus", scaled), beta)
    return b.add("select", b.add("greater", scaled, threshold), x, curved, dtype=torch.float32 if widens else x.dtype)


@_activation(functional.gelu)
def gelu(b: Builder, x: Value, *, approximate: str = "none") -> Tensor:
    require(approximate in ("none", "tanh"))
    return b.add("gelu_tanh" if approximate == "tanh" else "gelu", x)


@_activation(functional.leaky_relu, functional.leaky_relu_)
def leaky_relu(b: Builder, x: Value, negative_slope: float = 0.01) -> Tensor:
    require_number(negative_slope)
    return b.add("leaky_relu", x, negative_slope)


@lowers(*spellings("prelu"))
def prelu(b: Builder, input: Value, weight: Value) -> Value:
    require_float(input)
    require_float(weight, 1)
    require(weight.shape in ((1,), input.shape[1:2]))
    dtype = b.narrowed(input)
    require(dtype == b.narrowed(weight), "its operands' types differ")
    shape = tuple(weight.shape[0] if axis == 1 else 1 for axis in range(input.rank))
    slope = replace(weight, shape=shape, strides=layout.dense_strides(shape, layout.row_major(input.rank)))
    y = b.add("leaky_relu", b.cast(input, dtype), b.add("reshape", b.cast(weight, dtype), shape=shape), dtype=dtype)
    result = elementwise_result(b, y, (input, slope), in_place=False)
    return b.save(result, *[x for x in (input, weight) if x.dtype == dtype])


def _require_alpha(alpha: float) -> None:
    require_number(alpha)
    require(alpha > 0, "its alpha is not positive")


@_activation(functional.elu, functional.elu_)
def elu(b: Builder, x: Value, alpha: float = 1.0) -> Tensor:
    _require_alpha(alpha)
    return b.add("elu", x, alpha)


@_activation(functional.selu, *spellings("selu", "selu_"))
def selu(b: Builder, x: Value) -> Tensor:
    return b.add("mul", b.add("elu", x, _SELU_ALPHA), _SELU_SCALE)


@_activation(functional.celu, *spellings("celu", "celu_"))
def celu(b: Builder, x: Value, alpha: float = 1.0) -> Tensor:
    _require_alpha(alpha)
    scaled = b.add("div", x, alpha, dtype=torch.promote_types(x.dtype, torch.float32))
    return b.add("mul", b.add("elu", scaled, 1), alpha, dtype=x.dtype)


@_activation(functional.hardtanh, functional.hardtanh_)
def hardtanh(b: Builder, x: Value, min_val: float = -1.0, max_val: float = 1.0) -> Tensor:
    require_number(min_val, max_val)
    require(min_val <= max_val)
    # A clamp would pass a gradient at the bounds themselves.
    raised = b.add("select", b.add("less_equal", x, min_val), min_val, x)
    return b.add("select", b.add("greater_equal", x, max_val), max_val, raised)


@_activation(functional.relu6)
def relu6(b: Builder, x: Value) -> Tensor:
    return hardtanh(b, x, 0, 6)


@_activation(functional.hardsigmoid)
def hardsigmoid(b: Builder, x: Value) -> Tensor:
    # A NaN passes, but gets no gradient. Neither does anything else through `ceil`.
    flat = b.add("select", b.add("less_equal", x, -3), 0, b.add("minimum", b.add("ceil", x), 1))
    return b.add("select", b.add("less", b.add("abs", x), 3), b.add("fma", x, 1 / 6, 0.5), flat)
