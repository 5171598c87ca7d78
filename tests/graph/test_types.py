"""Rounding to narrow types, and integers that floating arithmetic must not spoil."""

import pytest
import torch

from support import records
from support.direct import Direct, type_name

FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)


@pytest.mark.parametrize("dtype", FP8)
def test_every_fp8_value_is_read(dtype: torch.dtype) -> None:
    x = torch.arange(256, dtype=torch.uint8).view(dtype)
    direct = Direct()
    (y,) = direct.run(records.pointwise("neg", [direct.input(x)]))
    torch.testing.assert_close(y, -x.float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", FP8)
def test_fp8_rounds_to_nearest_even_and_saturates(dtype: torch.dtype) -> None:
    halves = torch.arange(-(2**15), 2**15).short().view(torch.float16).float()
    x = torch.cat([halves, halves.nextafter(halves * 2), halves.nextafter(halves / 2), halves * 1e30])
    direct = Direct()
    (y,) = direct.run(records.cast(direct.input(x), type_name(dtype)))
    largest = torch.finfo(dtype).max
    torch.testing.assert_close(y.float(), x.clamp(-largest, largest).to(dtype).float(), rtol=0, atol=0, equal_nan=True)


def test_integers_round_to_nearest_even_and_saturate() -> None:
    direct = Direct()
    x = direct.input(torch.tensor([0.5, 1.5, -2.5, 126.6, 1e10, -torch.inf, torch.nan]))
    narrow, wide, flags = direct.run(*(records.cast(x, dtype) for dtype in ("int8", "int32", "bool")))
    assert narrow.tolist() == [0, 2, -2, 127, 127, -128, 0]
    assert wide.tolist() == [0, 2, -2, 127, 2**31 - 1, -(2**31), 0]
    assert flags.all()


def test_integer_arithmetic_saturates_even_if_it_is_not_stored() -> None:
    direct = Direct()
    x = direct.input(torch.tensor([100, -100, 5], dtype=torch.int8))
    (y,) = direct.run(records.pointwise("sub", [records.pointwise("add", [x, x]), x]))
    assert y.tolist() == [27, -28, 5]


@pytest.mark.parametrize(("dtype", "wanted"), [("int8", [0, 127]), ("float8_e4m3fn", [0.25, 448])])
def test_a_cast_back_does_not_undo_saturation(dtype: str, wanted: list[float]) -> None:
    direct = Direct()
    x = direct.input(torch.tensor([0.25])).add("concat", direct.input(torch.tensor([1000.0])), axis=0)
    (y,) = direct.run(x.add("copy", dtype=dtype).add("cast", dtype="float32"))
    assert y.tolist() == wanted


@pytest.mark.parametrize("op", ["sub", "equal", "maximum", "fmod"])
def test_integers_beyond_fp32_stay_exact(op: str) -> None:
    a = torch.tensor([2**24 + 1, 2**30 + 3], dtype=torch.int32)
    direct = Direct()
    (y,) = direct.run(records.pointwise(op, [direct.input(a), direct.input(a - 1)]))
    assert torch.equal(y, getattr(torch, op.replace("equal", "eq"))(a, a - 1))


def test_integer_reductions_stay_exact() -> None:
    x = torch.randint(2**30, (300, 40), dtype=torch.int32)
    direct = Direct()
    tensor = direct.input(x)
    total, largest = direct.run(records.reduce("sum", tensor, [0, 1]), records.reduce("max", tensor, [0]))
    assert torch.equal(total, x.sum())
    assert torch.equal(largest, x.amax(0))
