"""Each pointwise op and its gradients against PyTorch in fp64, on a grid that holds the kinks."""

from collections.abc import Callable

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor

from support import records
from support.direct import Direct

GRID = torch.tensor([-20, -3.5, -3, -1, -0.25, 0, 0.25, 1, 2, 3, 3.5, 20], dtype=torch.float64)

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "hardswish": F.hardswish,
    "softplus": lambda x: F.softplus(x, threshold=40),
    "mish": F.mish,
}


def backward(f: Callable[[Tensor], Tensor]) -> Callable[[Tensor, Tensor], Tensor]:
    return lambda dy, x: torch.autograd.grad(f(x), x, dy, create_graph=True)[0]


def same_name(arity: int, names: str) -> dict[str, tuple[int, Callable[..., Tensor]]]:
    return {name: (arity, getattr(torch, name)) for name in names.split()}


OPS = {
    **same_name(1, "neg abs sign floor ceil reciprocal sqrt rsqrt exp log sin cos erf logical_not"),
    **same_name(2, "add sub mul div fmod pow minimum maximum logical_and logical_or"),
    **same_name(2, "not_equal less less_equal greater greater_equal"),
    "equal": (2, torch.eq),
    "clamp": (3, torch.clamp),
    "fma": (3, lambda a, b, c: a * b + c),
    "select": (3, lambda a, b, c: torch.where(a != 0, b, c)),
    "leaky_relu": (2, lambda x, slope: torch.where(x > 0, x, x * slope)),
    "leaky_relu_backward": (3, lambda dy, x, slope: torch.where(x > 0, dy, dy * slope)),
    "elu": (2, lambda x, alpha: torch.where(x <= 0, alpha * x.expm1(), x)),
    "elu_backward": (3, lambda dy, x, alpha: torch.where(x <= 0, dy * alpha * x.exp(), dy)),
    **{name: (1, f) for name, f in ACTIVATIONS.items()},
    **{f"{name}_backward": (2, backward(f)) for name, f in ACTIVATIONS.items()},
}


def operands(values: Tensor, arity: int) -> list[Tensor]:
    return [x.contiguous().requires_grad_() for x in torch.meshgrid([values] * arity, indexing="ij")]


@pytest.mark.parametrize("op", OPS)
def test_values(op: str) -> None:
    arity, reference = OPS[op]
    # At a NaN, PyTorch's own kernels for hardswish's gradient disagree.
    args = operands(GRID if op == "hardswish_backward" else F.pad(GRID, (0, 1), value=torch.nan), arity)
    direct = Direct()
    (y,) = direct.run(records.pointwise(op, [direct.input(x) for x in args]))
    torch.testing.assert_close(y, reference(*args), rtol=1e-12, atol=1e-12, equal_nan=True)


@pytest.mark.parametrize("op", [op for op, (arity, f) in OPS.items() if f(*operands(GRID, arity)).requires_grad])
def test_gradients(op: str) -> None:
    arity, reference = OPS[op]
    args = operands(GRID, arity)
    if op == "clamp":  # PyTorch's versions differ at its kinks, which have a test of their own.
        args = [(x.detach() + i / 16).requires_grad_() for i, x in enumerate(args)]
    result = reference(*args)
    seed = torch.rand_like(result) + 1
    direct = Direct()
    inputs = [direct.input(x) for x in args]
    y, g = records.pointwise(op, inputs), direct.input(seed)
    found = direct.run(*(records.gradient(x, [y], [g]) for x in inputs))
    for ours, theirs in zip(found, torch.autograd.grad(result, args, seed, materialize_grads=True), strict=True):
        defined = theirs.isfinite()
        torch.testing.assert_close(ours[defined], theirs[defined], rtol=1e-10, atol=1e-10)
        assert not ours[~defined].isfinite().any()


def test_a_value_on_a_bound_of_clamp_takes_the_gradient() -> None:
    direct = Direct()
    inputs = [direct.input(torch.tensor(values)) for values in ([1.0, 2, 1], [1.0, 1, 1], [2.0, 2, 1])]
    y, g = records.pointwise("clamp", inputs), direct.input(torch.ones(3))
    found = direct.run(*(records.gradient(x, [y], [g]) for x in inputs))
    assert [x.tolist() for x in found] == [[1, 1, 1], [0, 0, 0], [0, 0, 0]]
