"""Groups, batches and 8-bit operands, with and without the rewrites for tensor cores. Small integers are exact."""

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor

from spotweld import _core
from support import Window, records
from support.direct import Direct

WINDOW = Window((3, 3), (2, 1), before=(1, 1), after=(1, 1))
FORCED = dict.fromkeys(_core.rewrite_names(), True)
with_and_without_rewrites = pytest.mark.parametrize("rewrites", [{}, FORCED], ids=["plain", "rewritten"])


def integers(*shape: int, dtype: torch.dtype = torch.float64) -> Tensor:
    return torch.randint(-4, 5, shape).to(dtype)


def convolve(x: Tensor, w: Tensor, groups: int = 1) -> Tensor:
    return F.conv2d(x.movedim(3, 1), w.movedim(3, 1), None, (2, 1), 1, 1, groups).movedim(1, 3)


def check_training(
    direct: Direct, y: records.Tensor, inputs: list[records.Tensor], expected: Tensor, **options
) -> None:
    seed = integers(*expected.shape)
    gradients = torch.autograd.grad(expected, direct.inputs, seed)
    g = direct.input(seed)
    found = direct.run(y, *(records.gradient(x, [y], [g]) for x in inputs), **options)
    torch.testing.assert_close(found, [expected, *gradients], rtol=0, atol=0)


@with_and_without_rewrites
@pytest.mark.parametrize(("groups", "channels", "filters"), [(2, 3, 5), (7, 1, 1), (3, 100, 90)])
def test_groups(groups: int, channels: int, filters: int, rewrites: dict[str, bool]) -> None:
    x, w = integers(2, 7, 6, groups * channels), integers(groups * filters, 3, 3, channels)
    direct = Direct()
    inputs = [direct.input(t.requires_grad_()) for t in (x, w)]
    check_training(direct, records.conv(*inputs, WINDOW, groups), inputs, convolve(x, w, groups), rewrites=rewrites)


@with_and_without_rewrites
@pytest.mark.parametrize("by_columns", [False, True])
@pytest.mark.parametrize("stacks", [((), ()), ((3,), (3,)), ((2, 3), ()), ((), (2,)), ((2, 3), (2, 1)), ((2, 1), (3,))])
def test_matmul(stacks: tuple[tuple[int, ...], ...], by_columns: bool, rewrites: dict[str, bool]) -> None:
    a = integers(*stacks[0], 70, 5)
    b = integers(*stacks[1], 9, 5).mT if by_columns else integers(*stacks[1], 5, 9)
    direct = Direct()
    inputs = [direct.input(t.requires_grad_()) for t in (a, b)]
    check_training(direct, direct.graph.add("matmul", *inputs), inputs, a @ b, rewrites=rewrites)


@pytest.mark.parametrize("by_columns", [False, True])
def test_matmul_reads_its_right_operand_as_it_lies(by_columns: bool) -> None:
    a, b = integers(2, 3, 8, 16), integers(2, 1, 16, 16)
    b = b.mT if by_columns else b
    direct = Direct()
    (y,) = direct.run(records.pointwise("relu", [direct.graph.add("matmul", direct.input(a), direct.input(b))]))
    assert torch.equal(y, (a @ b).relu())
    assert len(direct.steps) == 1


@with_and_without_rewrites
@pytest.mark.parametrize("types", [(torch.int8, torch.int8), (torch.float8_e5m2, torch.float8_e4m3fn)])
def test_8_bit_operands(types: tuple[torch.dtype, torch.dtype], rewrites: dict[str, bool]) -> None:
    x, w, dy, a, b = (
        integers(2, 7, 6, 5),
        integers(9, 3, 3, 5),
        integers(2, 4, 6, 9),
        integers(3, 4, 5),
        integers(3, 5, 6),
    )
    direct = Direct()
    left = [direct.input(t.to(types[0])) for t in (x, dy, a)]
    right = [direct.input(t.to(types[1])) for t in (w, b)]
    products = records.conv(left[0], right[0], WINDOW), records.dgrad(left[1], right[0], WINDOW, x.shape)
    found = direct.run(*products, direct.graph.add("matmul", left[2], right[1]), rewrites=rewrites)
    y = convolve(x.requires_grad_(), w)
    result = torch.int32 if types[0] == torch.int8 else torch.float32
    torch.testing.assert_close(
        found, [t.to(result) for t in (y, *torch.autograd.grad(y, x, dy), a @ b)], rtol=0, atol=0
    )


@pytest.mark.parametrize(("swapped", "launches"), [(False, 2), (True, 1)])
def test_swap_filters_copies_only_weights_that_lie_the_usual_way(swapped: bool, launches: int) -> None:
    dy, w = integers(1, 4, 6, 16, dtype=torch.int8), integers(16, 3, 3, 16, dtype=torch.int8)
    w = w.transpose(0, 3) if swapped else w
    direct = Direct()
    y = records.dgrad(direct.input(dy), direct.input(w), WINDOW, (1, 7, 6, 16))
    (found,) = direct.run(y, rewrites={"swap_filters": True})
    x = integers(1, 7, 6, 16).requires_grad_()
    assert torch.equal(found, torch.autograd.grad(convolve(x, w.double()), x, dy.double())[0].int())
    assert len(direct.steps) == launches


@pytest.mark.parametrize("depth", [5001, 2**17 + 1])
def test_long_int8_sums_are_exact_and_saturate(depth: int) -> None:
    x = torch.tensor([[127], [-128]], dtype=torch.int8).repeat(1, depth)
    direct = Direct()
    tensor = direct.input(x)
    (y,) = direct.run(records.conv(tensor, tensor))
    assert torch.equal(y, (x.long() @ x.long().T).clamp(max=2**31 - 1).int())


@with_and_without_rewrites
def test_an_epilogue_sees_sums_beyond_the_range_of_their_type(rewrites: dict[str, bool]) -> None:
    direct = Direct()
    x = direct.input(torch.full((3, 8), 256, dtype=torch.float16))
    (y,) = direct.run(records.pointwise("sqrt", [records.conv(x, x)]), rewrites=rewrites)
    assert torch.equal(y, torch.full((3, 3), 256 * 8**0.5, dtype=torch.float16))
