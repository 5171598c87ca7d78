"""Softmax, products of two activations, and attention."""

from __future__ import annotations

import torch
from torch.nn import functional

from spotweld._fuse.lowering import layout
from spotweld._fuse.lowering.builder import FLOATS, Builder, Value
from spotweld._fuse.lowering.ops.common import (
    CONTESTED,
    HEAVY,
    lowers,
    require,
    require_float,
    require_number,
    spellings,
)
from spotweld._fuse.lowering.ops.contractions import precision, require_tensor_cores
from spotweld._fuse.lowering.ops.formats import broadcast_shape, rehearse

_FLASH_CHANNELS = 256  # Up to here, PyTorch's kernels keep a head's scores on the chip.


@lowers(*spellings("softmax"))
def softmax(b: Builder, input: Value, dim: int, dtype: torch.dtype | None = None) -> Value:
    require_float(input)
    require(type(dim) is int and dtype in (None, *FLOATS), "it has no axis, or no floating type")
    own, order = rehearse(b, torch.softmax, input, layout.row_major(input.rank), dim, dtype)
    result = b.result(b.add("softmax", b.cast(input, dtype or input.dtype), axis=dim, dtype=own), order, input)
    return b.save(result, result)


@lowers(functional.softmax)
def functional_softmax(
    b: Builder, input: Value, dim: int, _stacklevel: int = 3, dtype: torch.dtype | None = None
) -> Value:
    return softmax(b, input, dim, dtype)


def _product_type(b: Builder, *operands: Value) -> torch.dtype:
    for operand in operands:
        require_float(operand)
    dtype, *others = set(map(b.narrowed, operands))
    require(not others, "its operands' types differ")
    return dtype


def _save_factors(b: Builder, result: Value, x: Value, y: Value) -> Value:
    """Other operands than these PyTorch may copy, to cast them or to merge their leading axes."""
    if x.shape[:-2] != y.shape[:-2] or x.rank > 3:
        return result
    return b.save(result, *[one for one, other in ((x, y), (y, x)) if one.dtype == result.dtype and other.leaves])


@lowers(*spellings("matmul"), kind=HEAVY)
def matmul(b: Builder, input: Value, other: Value) -> Value:
    dtype = _product_type(b, input, other)
    require_tensor_cores(b, dtype, **(options := precision(b, dtype)))
    require(min(input.rank, other.rank) > 1, "an operand is a vector")
    y = b.add("matmul", b.cast(input, dtype), b.cast(other, dtype), **options)
    return _save_factors(b, b.result(y, layout.row_major(len(y.shape)), input, other), input, other)


@lowers(*spellings("bmm"), kind=HEAVY)
def bmm(b: Builder, input: Value, mat2: Value) -> Value:
    require_float(input, 3)
    require_float(mat2, 3)
    require(input.shape[0] == mat2.shape[0])
    return matmul(b, input, mat2)


@lowers(*spellings("baddbmm"), kind=HEAVY)
def baddbmm(b: Builder, input: Value, batch1: Value, batch2: Value, *, beta: float = 1, alpha: float = 1) -> Value:
    require_number(beta, alpha)
    require(alpha != 0 and (beta != 0 or not input.leaves), "it ignores an operand that may need a gradient")
    dtype, product = _product_type(b, input, batch1, batch2), bmm(b, batch1, batch2)
    require(broadcast_shape([input, product]) == product.shape)
    b.read(input)  # So that another shape gets another plan, also where its values do not count.
    if beta == 0:
        y = b.add("mul", product, alpha, dtype=dtype)
    else:
        y = b.add("fma", product, alpha, b.add("mul", input, beta), dtype=dtype)
    return b.result(y, layout.row_major(3), input, product)


@lowers(functional.scaled_dot_product_attention, kind=HEAVY)
def attention(
    b: Builder,
    query: Value,
    key: Value,
    value: Value,
    attn_mask: Value | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Value:
    require_float(query, 3, 4)
    require(query.shape[-1] > _FLASH_CHANNELS, f"its heads have at most {_FLASH_CHANNELS} channels")
    require(attn_mask is None and not (is_causal or dropout_p), "it has a mask or a dropout")
    # Which of PyTorch's kernels runs decides the order of the heads in the result, and what is saved.
    require(query.rank == 3 or query.shape[1] == 1, "it has several heads")
    require_number(scale := query.shape[-1] ** -0.5 if scale is None else scale)
    dtype = _product_type(b, query, key, value)
    require_tensor_cores(b, dtype)
    y = b.add("attention", *[b.cast(x, dtype) for x in (query, key, value)], scale=scale)
    return b.result(y, layout.row_major(query.rank), query, key, value)


PRODUCTS = {matmul, bmm, baddbmm}
CONTESTED.update(PRODUCTS, [attention])
