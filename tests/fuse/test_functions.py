"""Elementary functions, conditions and casts."""

import copy
import math
import random

import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn import functional

import spotweld
from spotweld._fuse.lowering.builder import Builder
from spotweld._fuse.lowering.ops import LOWERINGS
from spotweld._fuse.outline import Outline
from support.comparison import Net, assert_one_plan, assert_same_step, check, check_mixed, randn, step, twins

pytestmark = pytest.mark.usefixtures("any_speed")

GRID = torch.tensor([-math.inf, -3, -1, -0.5, 0, 0.5, 1, 2, math.inf, math.nan], dtype=torch.float64)


def squared_in_place(x, y):
    same = x
    x **= 2
    return same


def masked_in_place(x, y):
    mask = same = x > 0
    mask &= y > 0
    return torch.where(same, x, y)


FUNCTIONS = {
    **{name: lambda x, y, name=name: getattr(torch, name)(x) for name in ("exp", "log", "sin", "cos", "square")},
    **{name: lambda x, y, name=name: getattr(x, name)() for name in ("abs_", "exp_", "log_", "sin_", "square_")},
    **{f"power {n}": lambda x, y, n=n: x**n for n in (0, 1, 2, 3, 0.5, -0.5, -1, -2, 1.7)},
    "abs": lambda x, y: abs(x),
    "power in place": squared_in_place,
    "tensor power": lambda x, y: x.pow(y),
    "number's power": lambda x, y: 2**x,
    "clamp": lambda x, y: x.clamp(-1, 0.5),
    "crossed bounds": lambda x, y: torch.clip(x, min=1, max=0),
    "clamp in place": lambda x, y: x.clamp_(max=1),
    "clamp_min": lambda x, y: x.clamp_min(0),
    "tensor bound": lambda x, y: torch.clamp_max(x, y),
    "tensor bounds": lambda x, y: x.clamp(y, x.abs() - 1),
    "maximum": lambda x, y: torch.maximum(x, y),
    "minimum": lambda x, y: x.minimum(y),
    "where": lambda x, y: torch.where((x > y) | (x == 1), x, y),
    "where with a number": lambda x, y: x.where(~(0 >= x) & torch.ne(y, x), 0.1),  # noqa: SIM300
    "returned condition": lambda x, y: x <= y,
    "condition as a number": lambda x, y: (x < 0.5).type_as(y) + torch.greater_equal(x, y).double(),
    "clone": lambda x, y: x.clone(),
    "contiguous clone": lambda x, y: torch.clone(x, memory_format=torch.contiguous_format),
    "cast": lambda x, y: x.float().to(y),
    "copy": lambda x, y: x.to(torch.float64, copy=True),
    "type": lambda x, y: x.type(torch.bfloat16),
}


def around(function, traces=True):
    def forward(m, x, y):
        if not traces:
            m.calls = 0  # No trace may set an attribute.
        return function(-x.neg(), y)

    return Net(forward)


@pytest.mark.parametrize("traces", [True, False])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_values_and_gradients_at_kinks_infinities_and_nan(device, name, traces):
    x, y = (z[None, None].to(device, copy=True).requires_grad_() for z in torch.meshgrid(GRID, GRID, indexing="ij"))
    fused, plain = twins(around(FUNCTIONS[name], traces))
    assert_one_plan(fused, x, y)
    got, want = step(fused, x, y), step(plain, x, y)
    # PyTorch rounds a gradient at each cast.
    tolerance = 1e-2 if name in ("cast", "type") else 1e-12
    torch.testing.assert_close(got["outputs"], want["outputs"], equal_nan=True, rtol=1e-12, atol=0)
    torch.testing.assert_close(got["grads"], want["grads"], equal_nan=True, rtol=tolerance, atol=1e-12)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_results_have_pytorchs_strides_and_types(device, name):
    rng = random.Random(name)

    def operand(shape):
        order = rng.choice([(0, 2, 3, 1), rng.sample(range(4), 4)])
        dtype = rng.choice([torch.float16, torch.bfloat16, torch.float32, torch.float64])
        return torch.empty_permuted(shape, order, dtype=dtype, device=device).copy_(torch.randint(1, 4, shape))

    fused, plain = spotweld.fuse(around(FUNCTIONS[name])), around(FUNCTIONS[name])
    for i in range(6):
        x, y = operand((2, 3, 4, 2)), operand([rng.choice([1, size]) for size in (2, 3, 4, 2)])
        with torch.autocast(device, torch.bfloat16, i % 2 == 1):
            got, want = fused(x, y), plain(x, y)
        torch.testing.assert_close(got, want, check_stride=True, rtol=2e-2, atol=1e-2)


def test_clamp_where_its_bounds_meet_or_cross(device):
    grids = torch.meshgrid(*[torch.arange(3.0, dtype=torch.float64, device=device)] * 3, indexing="ij")
    check(Net(lambda _, *operands: torch.clamp(*operands).neg()), *[x.clone().requires_grad_() for x in grids])


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
def test_cudas_autocast_is_followed(dtype):
    """PyTorch's dispatcher answers for tensors without memory, and so without a GPU."""
    names = "abs cos exp exp_ log log_ sin sqrt square square_ clone"
    calls = [(getattr(torch.Tensor, name), ["x"]) for name in names.split()]
    calls += [(f, ["x", other]) for f in (torch.pow, torch.Tensor.pow_, torch.clamp_min) for other in (2, "w")]
    calls += [(torch.pow, [2, "x"]), (torch.maximum, ["x", "w"]), (torch.prelu, ["x", "w"]), (functional.elu, ["x"])]
    gpu = torch.device("cuda", 0)
    torch.set_autocast_enabled("cuda", True)
    try:
        for function, args in calls:
            b = Builder(
                [Outline((3, 3), (3, 1), dtype, gpu, False, 16), Outline((3,), (1,), dtype, gpu, False, 32)], gpu
            )
            got = LOWERINGS[function](b, *[{"x": b.value(0), "w": b.value(1)}.get(arg, arg) for arg in args])
            with FakeTensorMode():
                fakes = {"x": torch.empty(3, 3, dtype=dtype, device=gpu), "w": torch.empty(3, dtype=dtype, device=gpu)}
                assert got.dtype == function(*[fakes.get(arg, arg) for arg in args]).dtype, function
    finally:
        torch.set_autocast_enabled("cuda", False)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_a_number_is_compared_in_the_tensors_type(device, dtype):
    model = Net(lambda _, x: (x.neg() == -0.1, x > 0.1, x <= 0.1, x * 0.1 == 0.1, x.clamp(max=0.1) >= 0.1))
    x = torch.tensor([0.1, 0.2, 1], dtype=dtype, device=device)
    fused = spotweld.fuse(copy.deepcopy(model))
    assert_one_plan(fused, x)
    torch.testing.assert_close(fused(x), model(x))


@pytest.mark.parametrize("slopes", [1, 3])
@pytest.mark.parametrize("shape", [(2, 3), (2, 3, 4), (2, 3, 4, 5)], ids=str)
def test_prelu(device, slopes, shape):
    x = randn(*shape, grad=False).round().to(device).requires_grad_()
    check(nn.Sequential(nn.ELU(), nn.PReLU(slopes)).to(device), x)


def test_prelu_is_narrowed_by_autocast(device):
    plain, x = nn.Sequential(nn.ReLU6(), nn.Hardtanh(), nn.PReLU(3)).to(device), torch.randn(2, 3, 4, device=device)
    fused = spotweld.fuse(copy.deepcopy(plain))
    with torch.autocast(device, torch.bfloat16):
        assert_one_plan(fused, x)
        torch.testing.assert_close(fused(x), plain(x))


@pytest.mark.parametrize("traces", [True, False])
def test_casts_between_layers(traces):
    def forward(m, x):
        if not traces:
            x = x.to(x.device, non_blocking=True)
        y = m.first(x.to("cpu", torch.float32) / 255).to(memory_format=torch.channels_last)
        return m.second(y.double().relu_()).half()

    plain = Net(forward, first=nn.Conv2d(3, 4, 1), second=nn.Conv2d(4, 4, 1).double())
    fused, x = spotweld.fuse(copy.deepcopy(plain)), torch.randint(256, (2, 3, 4, 5), dtype=torch.uint8)
    assert len(spotweld.explain(fused, x).plans) == 1
    torch.testing.assert_close(fused(x), plain(x), check_stride=True)
    spotweld.verify(fused, x)


def test_a_cast_follows_the_other_tensors_type():
    model = spotweld.fuse(Net(lambda _, x, y: (x.relu().exp().to(y), x.neg().type_as(y))))
    for dtype in (torch.float16, torch.float64):
        assert {z.dtype for z in model(torch.ones(3), torch.ones(3, dtype=dtype))} == {dtype}


def test_a_needless_cast_shares_memory_and_a_clone_does_not():
    def forward(m, x):
        before, y = m.norm.running_mean.clone(), m.norm(x)
        copied = y.clone()
        y.double().relu_()
        return y, copied, copied.clone(), x.to(torch.float64), before

    fused, plain = twins(Net(forward, norm=nn.BatchNorm2d(3)))
    x = randn(2, 3, 4, 5)
    assert_same_step(fused, plain, x)
    outputs = fused(x)
    assert outputs[3] is x and len({y.data_ptr() for y in outputs}) == 5


def test_a_condition_that_is_overwritten():
    check_mixed(around(masked_in_place), randn(5, 4), randn(5, 4))


@pytest.mark.parametrize("function", [torch.exp, lambda x: x.float(), lambda x: x.double().abs(), nn.Dropout()])
def test_a_lone_op_stays_in_pytorch(function):
    assert not spotweld.explain(Net(lambda m, x: m.f(x), f=function), randn(2, 3, 4, 5)).plans


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.clamp(),
        lambda x: x.half().clamp(max=1e6),
        lambda x: x.clamp(min=math.nan),
        lambda x: x.clamp(x, 1),
        lambda x: torch.where(x, x, x),
        lambda x: torch.where(x > 0),
        lambda x: torch.where(x > 0, 1, 0),
        lambda x: torch.maximum(x, 0),
        lambda x: x & x,
        lambda x: x.sum(0, keepdim=True).exp().pow_(x),
        lambda x: x.to(torch.int64),
        lambda x: x.to("meta").is_meta,
        lambda x: x.to(memory_format=torch.channels_last_3d),
        lambda x: x.type(),
        lambda x: x.type(torch.FloatTensor),
        lambda x: x == None,  # noqa: E711
        lambda x: x != "a",
        lambda x: x**None,
        lambda x: functional.prelu(x, x.flatten()),
        lambda x: functional.celu(x, 0.0),
        lambda x: functional.dropout(x, 1.5),
        lambda x: functional.dropout(x, 1.0),
    ],
)
@pytest.mark.parametrize("traces", [True, False])
def test_other_calls_get_pytorchs_result_or_error(function, traces):
    def outcome(model):
        try:
            return model(x, x)
        except Exception as error:
            return repr(error)

    x, plain = randn(2, 3, 4, 2), around(lambda x, _: function(x), traces)
    got, want = outcome(spotweld.fuse(copy.deepcopy(plain))), outcome(plain)
    if isinstance(want, str):
        assert got == want
    else:
        torch.testing.assert_close(got, want, equal_nan=True)


def test_equality_in_fp32_within_a_kernel_of_fp64():
    check(Net(lambda m, x: (x * 0).float().add(0.1) == 0.1), randn(2, 3))
