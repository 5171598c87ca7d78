"""Each public op against PyTorch, with its gradient, and what each refuses."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import spotweld

ACTIVATIONS = {
    **{op: (getattr(F, op), ()) for op in ("relu", "gelu", "silu", "sigmoid", "tanh", "hardswish", "mish")},
    "softplus": (F.softplus, ()),
    "leaky_relu": (F.leaky_relu, (0.2,)),
    "elu": (F.elu, (0.7,)),
    "gelu_tanh": (lambda x: F.gelu(x, approximate="tanh"), ()),
    "clamp": (torch.clamp, (-0.5, 1.25)),
}
UNARY = "neg abs sign floor ceil reciprocal sqrt rsqrt exp log sin cos erf logical_not".split()  # noqa: SIM905
BINARY = "add sub mul div fmod pow maximum minimum not_equal less less_equal greater greater_equal".split()  # noqa: SIM905


def random(*shape):
    return 2 * torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(sum(shape)))


def evaluate(function, *tensors, device="cpu"):
    g = spotweld.Graph()
    results = function(g, *(g.input(f"x{i}", x.shape, x.dtype) for i, x in enumerate(tensors)))
    for i, y in enumerate(results):
        g.output(f"y{i}", y)
    return [y.cpu() for y in g.compile(device)(**{f"x{i}": x.to(device) for i, x in enumerate(tensors)}).values()]


def assert_same(got, want):
    torch.testing.assert_close(got, [y.detach() for y in want], rtol=1e-10, atol=1e-10, equal_nan=True)


def test_pointwise_ops(device):
    a, b = random(2, 3, 4, 5).round(decimals=1), random(3, 1, 5).round()
    a[0, 0, 0] = torch.tensor([0, torch.inf, -torch.inf, torch.nan, 1])

    def ours(g, a, b):
        unary = [getattr(g, op)(a) for op in UNARY]
        binary = [getattr(g, op)(a, b) for op in BINARY]
        return [*unary, *binary, g.equal(a, b), g.logical_and(a, b), g.logical_or(a, b), g.select(a > 0, b, 2)]

    want = [getattr(torch, op)(a) for op in UNARY] + [getattr(torch, op)(a, b) for op in BINARY]
    want += [a == b, a.logical_and(b), a.logical_or(b), torch.where(a > 0, b, 2)]
    assert_same(evaluate(ours, a, b, device=device), want)


def test_operators():
    def both(a, b):
        numbers = [1 + a, a - 2, 3 - a, np.float32(2) * a, a / 3, 0.1 / a, a * 2**40, -a, a * b, a / b]
        return [*numbers, a == b, a != b, (a < b) & (a >= 0), (a <= 1) | ~(a > b), 2 > a, True & (a > 0)]  # noqa: SIM300

    a, b = random(7, 5).round(), random(5).round()
    assert_same(evaluate(lambda g, a, b: both(a, b), a, b), both(a, b))


def test_activations_and_their_backward_ops(device):
    x, dy = random(4, 33).requires_grad_(), random(4, 33, 1)[..., 0]

    def ours(g, x, dy):
        for op, (_, rest) in ACTIVATIONS.items():
            y = getattr(g, op)(x, *rest)
            yield from (y, getattr(g, f"{op}_backward")(dy, x, *rest), g.gradient(y, x, dy))

    want = []
    for function, rest in ACTIVATIONS.values():
        want += [y := function(x, *rest), *torch.autograd.grad(y, x, dy) * 2]
    assert_same(evaluate(ours, x.detach(), dy, device=device), want)


NETWORKS = {
    "conv": (
        lambda g, x, w, b: g.max_pool(g.gelu(g.conv(x, w, stride=2, padding=(1, 2), groups=2) + b), 2),
        lambda x, w, b: F.max_pool2d(F.gelu(F.conv2d(x, w, None, 2, (1, 2), 1, 2) + b), 2),
        [(2, 4, 9, 8), (6, 2, 3, 3), (6, 1, 1)],
    ),
    "attention": (
        lambda g, q, k: (e := g.exp(g.matmul(q, g.transpose(k, (0, 1, 3, 2))) / 8)) / g.sum(e, -1),
        lambda q, k: (q @ k.mT / 8).softmax(-1),
        [(2, 3, 5, 4), (2, 1, 6, 4)],
    ),
    "head": (
        lambda g, x, w, b: g.matmul(g.reshape(g.avg_pool(x, 2), (3, -1)), w) + b - g.reshape(g.absmax(x), ()),
        lambda x, w, b: F.avg_pool2d(x, 2).flatten(1) @ w + b - x.abs().max(),
        [(3, 5, 4, 6), (30, 7), (7,)],
    ),
    "outer": (
        lambda g, a, b: g.reshape(a, (1, 4, 1, 1)) * g.transpose(b, (2, 0, 1)),
        lambda a, b: a.view(1, 4, 1, 1) * b.permute(2, 0, 1),
        [(4,), (3, 5, 1)],
    ),
    "rows": (
        lambda g, x, v: g.mean(x * v, (1, 3)) + g.max(x, (1, 3)) * g.min(x),
        lambda x, v: (x * v).mean((1, 3), True) + x.amax((1, 3), True) * x.min(),
        [(2, 3, 4, 5), (5,)],
    ),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_gradient(name, device):
    ours, theirs, shapes = NETWORKS[name]
    inputs = [random(*shape).requires_grad_() for shape in shapes]
    y = theirs(*inputs)
    dy = random(*y.shape)

    def differentiate(g, dy, *inputs):
        y = ours(g, *inputs)
        return [y, *(g.gradient(y, x, dy) for x in inputs)]

    got = evaluate(differentiate, dy, *(x.detach() for x in inputs), device=device)
    assert_same(got, [y, *torch.autograd.grad(y, inputs, dy)])


def test_a_gradient_counts_only_the_uses_of_its_own_tensor():
    def ours(g, x):
        one, twin, turned = g.exp(x), g.exp(x), g.transpose(x, (1, 0))
        y = one * 2 + twin * 3 + g.transpose(turned, (1, 0)) * 5
        return [g.gradient(y, tensor, x) for tensor in (one, twin, turned, x)]

    x = random(3, 4)
    assert_same(evaluate(ours, x), [2 * x, 3 * x, 5 * x.T, x * (5 * x.exp() + 5)])


def test_concatenations_may_nest_deeply_and_have_many_pieces(device):
    def ours(g, x):
        nested = x
        for i in range(200):
            nested = g.concat([nested, x + i], 1)
        return [nested, g.concat([-x] * 200, 0), g.gradient(nested, x, nested)]

    x = random(2, 3)
    nested = torch.cat([x, *(x + i for i in range(200))], 1)
    assert_same(evaluate(ours, x, device=device), [nested, -x.repeat(200, 1), nested.view(2, -1, 3).sum(1)])


def test_types_and_default_layouts():
    g = spotweld.Graph()
    half, byte = g.input("half", (2, 8, 3, 5), torch.float16), g.input("byte", (8, 8, 1, 1), np.int8)
    fp8, single = g.cast(byte, "float8_e5m2"), g.input("single", (3, 5), np.dtype("float32"))
    types = [half * 0.1, half * g.scalar("s"), half + single, byte * 0.5, byte + 1, -fp8, half > 0, g.sum(half)]
    assert [x.dtype for x in types] == ["float16"] * 2 + ["float32"] * 2 + ["int8", "float32", "bool", "float32"]
    products = [g.conv(half, byte), g.conv(half, fp8), g.conv(byte, byte), g.conv(fp8, fp8), g.conv(fp8, byte)]
    assert [x.dtype for x in products] == ["float16", "float16", "int32", "float32", "float32"]
    g.output("y", half)
    plan = g.compile("cpu")
    assert [x.strides for x in plan.inputs] == [(120, 1, 40, 8), (8, 1, 8, 8), (5, 1), ()]
    assert plan.outputs == (spotweld.TensorInfo("y", (2, 8, 3, 5), "float16", (120, 1, 40, 8), 480, False),)


REFUSALS = [
    (lambda g, x: x + g.input("b", (8,), "float32"), "add: shapes [2, 8, 5, 6] and [8] do not broadcast"),
    (lambda g, x: g.conv(x, g.input("w", (4, 7, 3, 3), "float16")), "conv: x [2, 8, 5, 6] and w [4, 7, 3, 3] differ"),
    (lambda g, x: g.conv(x, x, groups=0), "conv: the 2 filters do not fall into 0 groups"),
    (lambda g, x: g.conv(x, x, stride=0), "conv: size, stride and dilation must be positive"),
    (
        lambda g, x: g.conv(x, x, padding=(1, 2, 3)),
        "conv: the padding must be one number, or one or two for each of 2 axes",
    ),
    (lambda g, x: g.conv(x, g.cast(x, "int32")), "conv: cast the int32 operand"),
    (lambda g, x: g.dgrad(x, x, x.shape), "dgrad: dy must have shape [2, 2, 1, 1], got [2, 8, 5, 6]"),
    (lambda g, x: g.max_pool(g.reshape(x, (-1,)), 2), "max_pool: x must have rank 3, 4 or 5, got shape [480]"),
    (lambda g, x: g.matmul(x, x), "matmul: "),
    (lambda g, x: g.sum(x, 4), "sum: shape [2, 8, 5, 6] has no axis 4"),
    (lambda g, x: g.sum(x, (1, -3)), "sum: axis 1 is given twice"),
    (lambda g, x: g.reshape(x, (7, -1)), "reshape: shape [2, 8, 5, 6] does not fit [7, -1]"),
    (lambda g, x: g.transpose(x, (1, 0)), "transpose: expected 4 axes"),
    (lambda g, x: g.slice(x, 1, 5, -3), "slice: 5:-3 leaves nothing of axis 1 of shape [2, 8, 5, 6]"),
    (lambda g, x: g.slice(x, 1, 0, 8, -1), "slice: the step must be positive, got -1"),
    (lambda g, x: g.concat([], 0), "concat: expected 1 operands, got 0"),
    (lambda g, x: g.concat(x, 0), "concat: expected a list of tensors"),
    (lambda g, x: g.concat([x, g.sum(x, 0)], 1), "concat: shapes [2, 8, 5, 6] and [1, 8, 5, 6] may differ only along"),
    (
        lambda g, x: g.pad(x, (0, 0, 5, 0), (0,) * 4, "reflect"),
        "pad: on an axis of size 5, amounts must be from 0 to 4",
    ),
    (lambda g, x: g.pad(x, (0,) * 4, (0,) * 4, "edge"), "pad: the mode must be one of reflect, replicate, circular"),
    (lambda g, x: g.pad(x, (2**62,) * 4, (2**62,) * 4, "replicate"), "pad: on an axis of size 8, amounts must be"),
    (lambda g, x: g.upsample(x, 0), "upsample: the factor must be from 1 to 2^20, got [0]"),
    (lambda g, x: g.upsample(g.upsample(x, 2**20), 2**20), "too many elements"),
    (lambda g, x: g.gradient(x > 0, x, x), "gradient: y must have a floating type"),
    (lambda g, x: g.gradient(g.sum(x), x, x), "gradient: dy must have shape [1, 1, 1, 1]"),
    (lambda g, x: g.input("x", (1,), "float32"), 'the name "x" is already taken'),
    (lambda g, x: g.input("a", (1,) * 9, "float32"), "input a: rank 9 is above the limit of 8"),
    (lambda g, x: g.input("a", (2**40, 2**40), "float32"), "has too many elements"),
    (lambda g, x: g.input("a", (2,), "float32", (2**62,)), "are too large"),
    (lambda g, x: g.input("a", (2,), "half"), "dtype: expected one of"),
    (lambda g, x: g.output("z", x, strides=(240, 30, 5, 1)), "output z: strides [240, 30, 5, 1] make the elements"),
    (lambda g, x: x + spotweld.Graph().scalar("s"), "add: an operand belongs to another graph"),
    (lambda g, x: x + torch.ones(1), "add: expected a tensor of the graph or a number, got torch.Tensor"),
    (lambda g, x: x * 10**400, "mul: a number is beyond the range of float64"),
    (lambda g, x: g.index(x, 0) & 1, "&: expected bool, got int32"),
    (lambda g, x: 2 | (x > 0), "|: expected bool, got int"),
    (lambda g, x: ~x, "~: expected bool, got float16"),
    (lambda g, x: g.conv(x, x, padding="same"), "conv: padding must be 64-bit integers, got 'same'"),
    (lambda g, x: g.conv(x, x, groups=1.0), "conv: groups must be a 64-bit integer, got 1.0"),
    (lambda g, x: g.input("a", (2**70,), "float32"), "input: shape must be 64-bit integers"),
    (lambda g, x: g.output(None, x), "output: name must be a string, got None"),
    (lambda g, x: g.max_pool_backward(x, x, x.shape, 1), "max_pool_backward: index must have an integer type"),
    (lambda g, x: g.compile("cpu", workspace_limit=1e9), "compile: workspace_limit must be a 64-bit integer"),
    (lambda g, x: 0 < x < 1, "bool: a tensor has no value"),
    (lambda g, x: g.compile("tpu"), 'device: expected "cpu", "cuda"'),
    (lambda g, x: g.interpolate(x, 4, "cubic"), "interpolate: the mode must be one of nearest, nearest-exact,"),
    (lambda g, x: g.interpolate(x, 4, align_corners=True), "interpolate: only bilinear can align corners"),
    (lambda g, x: g.interpolate(x, (4, 0)), "interpolate: a side must be from 1 to 1048576, got 6 and 0"),
    (lambda g, x: g.interpolate(x > 0, 4), "interpolate: expected a floating type of 16 bits or more, got bool"),
    (lambda g, x: g.interpolate(g.reshape(x, (2, -1)), 4), "interpolate: x must have rank 3, 4 or 5"),
    (lambda g, x: g.compile("cpu"), "compile: the graph has no output"),
]


@pytest.mark.parametrize(("mistake", "message"), REFUSALS, ids=[message[:40] for _, message in REFUSALS])
def test_a_refusal_names_its_cause_and_leaves_the_graph_usable(mistake, message):
    g = spotweld.Graph()
    x = g.input("x", (2, 8, 5, 6), "float16")
    with pytest.raises(spotweld.Error, match=re.escape(message)):
        mistake(g, x)
    g.output("y", x * 2)
    plan = g.compile("cpu")
    inputs = {info.name: torch.ones(info.shape, dtype=getattr(torch, info.dtype)) for info in plan.inputs}
    assert plan(**inputs)["y"].eq(2).all()


def test_the_limit_on_ops():
    g = spotweld.Graph()
    x = g.input("x", (4,), "float32")
    for _ in range(99_999):
        x = -x
    with pytest.raises(spotweld.Error, match="limit of 100000 ops"):
        g.relu(x)


def test_both_languages_and_the_manual_have_every_op():
    root = Path(__file__).parents[2]
    header = (root / "include/spotweld/graph.hpp").read_text()
    ops = {name for name in vars(spotweld.Graph) if name[0] != "_"} - {"compile", "save", "load", "output"}
    assert ops == set(re.findall(r"^  Tensor (\w+)\(", header, re.MULTILINE))
    assert ops <= set(re.findall(r"`(\w+)[`(]", (root / "docs/ops.md").read_text()))


def test_a_gradient_through_a_huge_max_pool_backward_is_refused():
    g = spotweld.Graph()
    dy, x = g.input("dy", (1, 1, 1, 1), "float32"), g.input("x", (1, 1, 317, 316), "float32")
    dx = g.max_pool_backward(dy, g.input("index", dy.shape, "int32"), x.shape, (317, 316))
    g.output("y", g.gradient(dx, dy, x))
    with pytest.raises(spotweld.Error, match="windows of at most 100000 taps, got 100172"):
        g.compile("cpu")
