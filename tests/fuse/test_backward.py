"""Backward reads only what PyTorch's would, and runs only what a wanted gradient needs."""

import copy
import random

import pytest
import torch
from torch import nn
from torch.nn import functional

import spotweld
from spotweld._fuse.node import FusedNode
from support.comparison import EXACT, Net, block, randn, twins
from support.modules import is_fused


def conv(bias=True):
    return nn.Conv2d(8, 8, 3, padding=1, bias=bias)


UNARY = [
    *(torch.relu, torch.sigmoid, torch.tanh, torch.neg, functional.silu, functional.gelu, functional.relu6),
    *(functional.hardswish, functional.hardsigmoid, functional.leaky_relu, lambda x: functional.silu(x * 1, True)),
    *(lambda x: (x * x + 1).sqrt(), lambda x: (x * x + 1).rsqrt(), lambda x: 1 / (x * x + 1), lambda x: x * 3),
    *(functional.softplus, functional.mish, functional.elu, lambda x: functional.selu(x * 1, True), torch.clone),
    *(torch.abs, torch.sin, torch.square, lambda x: x.tanh().exp(), lambda x: (x * x + 1).log_(), lambda x: 2**x),
    *(lambda x: x.clamp(-1, 1), lambda x: (x * 1).clamp_(min=0), lambda x: x.double().sin().type_as(x)),
    *(lambda x: functional.max_pool2d(x, 3, 1, 1), lambda x: functional.avg_pool2d(x, 3, 1, 1)),
    *(lambda x: x.permute(0, 1, 3, 2), lambda x: x.flatten(2).reshape(x.shape), lambda x: x.contiguous()),
]
BINARY = [torch.add, torch.sub, torch.mul, lambda x, y: x / (y.sigmoid() + 1), lambda x, y: (x + 1).mul_(y)]
BINARY += [torch.maximum, torch.clamp_max, lambda x, y: torch.where(x > y, x, y), lambda x, y: x.sigmoid() ** y]
LAYERS = [conv, lambda: nn.Linear(4, 4), lambda: nn.BatchNorm2d(8), lambda: nn.BatchNorm2d(8).eval()]
LAYERS += [lambda: nn.ConvTranspose2d(8, 8, 3, padding=1), lambda: nn.PReLU(8)]


def random_model(seed):
    def forward(m, *values):
        for kind, index, first, second in m.steps:
            function = m.layers[index] if kind == "layer" else (UNARY if kind == "unary" else BINARY)[index]
            values += (function(*(values[first], values[second])[: 1 + (kind == "binary")]),)
        return values[-1] + 0 * m.layers[0](values[0]), values[-2] * 1

    draw, sizes = random.Random(seed), {"layer": len(LAYERS), "unary": len(UNARY), "binary": len(BINARY)}
    kinds = draw.choices(list(sizes), k=draw.randint(2, 5))
    steps = [
        (kind, draw.randrange(sizes[kind]), draw.randrange(i + 2), draw.randrange(i + 2))
        for i, kind in enumerate(kinds)
    ]
    model = Net(forward, layers=nn.ModuleList(layer() for layer in LAYERS), steps=steps)
    for parameter in model.parameters():
        parameter.requires_grad_(draw.random() < 0.7)
    return model


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("seed", range(40))
def test_all_that_pytorch_does_not_save_may_be_overwritten(seed, autocast):
    plain = random_model(seed).to(torch.float32 if autocast else torch.float64)
    fused = spotweld.fuse(copy.deepcopy(plain))
    data = [torch.randn(2, 8, 4, 4, dtype=plain.layers[0].weight.dtype) for _ in range(2)]

    def run(model, spoiled=None):
        """Returns the gradients, and for each tensor in the user's hands whether autograd has saved it."""
        leaves = [x.clone().requires_grad_(i == 0) for i, x in enumerate(data)]
        inputs, saved = [x * 1 for x in leaves], set()
        note = torch.autograd.graph.saved_tensors_hooks(lambda x: saved.add(x.data_ptr()) or x.detach(), lambda x: x)
        with note, torch.autocast("cpu", torch.bfloat16, autocast):
            outputs = model(*inputs)
        tensors = [*inputs, *outputs, *model.parameters()]
        for tensor, spoils in zip(tensors, spoiled or (), strict=False):
            tensor.data.fill_(torch.nan) if spoils else None
        wanted = [leaves[0], *(p for p in model.parameters() if p.requires_grad)]
        ends = [y for y in outputs if y.requires_grad]
        gradients = torch.autograd.grad(ends, wanted, list(map(torch.ones_like, ends)), allow_unused=True)
        return gradients, [tensor.data_ptr() in saved for tensor in tensors]

    want, _ = run(copy.deepcopy(fused))
    got, _ = run(fused, [not is_saved for is_saved in run(plain)[1]])
    torch.testing.assert_close(got, want, rtol=0, atol=0)


def test_a_residual_that_is_added_in_place(device):
    def forward(m, x):
        h = functional.interpolate(x, scale_factor=2, mode="bicubic")
        h += m.conv(functional.relu(h))
        return h

    plain = Net(forward, conv=conv()).to(device, torch.float16)
    x, found = torch.randn(2, 8, 4, 4, device=device).half().requires_grad_(), []
    for model in (spotweld.fuse(copy.deepcopy(plain)), plain):
        found.append(torch.autograd.grad(model(x).sum(), [x, *model.parameters()]))
    torch.testing.assert_close(*found, rtol=1e-2, atol=5e-2)


def test_a_relu_on_an_input_saves_a_mask_and_no_copy():
    (plan,) = spotweld.explain(
        nn.Sequential(nn.ReLU(), conv()).requires_grad_(False), torch.randn(2, 8, 16, 16).requires_grad_()
    ).plans
    assert plan._compiled.executable.saved_bytes <= 2 * 8 * 16 * 16 + 4 * 8 * 8 * 9 + 256


def test_an_output_may_be_overwritten():
    found = []
    for model in twins(Net(lambda m, x: m.a(x) / (m.b(x).sigmoid() + 1), a=conv(False), b=conv())):
        torch.manual_seed(1)
        y = model(x := randn(2, 8, 6, 6).to(memory_format=torch.channels_last))
        found.append(torch.autograd.grad(y.mul_(2).sum(), [x, *model.parameters()]))
    torch.testing.assert_close(*found, **EXACT)


@pytest.mark.parametrize("head", [functional.silu, torch.rsqrt, lambda h: 1 / (h - h), lambda h: h * h])
def test_an_unused_head_that_overflows(device, head):
    def forward(m, x):
        h = m.trunk(x)
        return m.main(h), m.head(m.side(h))

    plain = Net(forward, trunk=conv(), main=conv(), side=conv(), head=head).to(device, torch.float16)
    nn.init.constant_(plain.side.weight, 6e4)
    fused, x = spotweld.fuse(copy.deepcopy(plain)), torch.randn(2, 8, 4, 4, device=device).half()
    assert len(spotweld.explain(fused, x).plans) == 1
    for model in (plain, fused):
        main, side = model(x)
        assert not side.isfinite().all()
        main.sum().backward()
    assert fused.side.weight.grad is None
    assert (fused.trunk.weight.grad - plain.trunk.weight.grad).norm() < 1e-2 * plain.trunk.weight.grad.norm()


def assert_same_gradients(model, run):
    found = []
    for twin in twins(model.to(memory_format=torch.channels_last)):
        torch.manual_seed(0)
        run(twin, randn(2, 8, 6, 6).to(memory_format=torch.channels_last) * 1)
        found.append([parameter.grad for parameter in twin.parameters()])
    torch.testing.assert_close(*found, **EXACT)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("through_data", [True, False])
def test_uneven_padding_saves_a_copy_of_the_input(through_data):
    def run(model, x):
        y = model(x)
        (x.data if through_data else x).mul_(2)
        y.sum().backward()

    assert_same_gradients(nn.Sequential(nn.Conv2d(8, 8, 2, padding="same"), nn.ReLU()), run)


def two_heads():
    return Net(lambda m, x: (m.a(h := m.trunk(x)), m.b(h).sigmoid()), trunk=conv(), a=conv(), b=conv())


def test_what_only_an_unused_head_reads_may_be_overwritten():
    def run(model, x):
        a, b = model(x)
        b.sum().backward(retain_graph=True)
        with torch.no_grad():
            model.b.weight -= model.b.weight.grad
        b.clamp_(0.1, 0.9)
        a.sum().backward(retain_graph=True)
        with torch.no_grad():
            model.a.weight += 1
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            torch.autograd.grad(a.sum(), x)

    assert_same_gradients(two_heads(), run)


@pytest.mark.parametrize("seed", range(40))
def test_any_outputs_and_any_gradients(seed, monkeypatch):
    models, draw = twins(random_model(seed)), random.Random(seed)
    inputs = randn(2, 8, 4, 4), randn(2, 8, 4, 4)
    outputs = [models[0](*inputs)]
    # PyTorch's gradient of hardsigmoid has its sixth in fp32.
    exact = [(lambda x: functional.relu6(x + 3) / 6) if f is functional.hardsigmoid else f for f in UNARY]
    monkeypatch.setitem(globals(), "UNARY", exact)
    outputs.append(models[1](*inputs))
    leaves = [[*inputs, *(p for p in model.parameters() if p.requires_grad)] for model in models]
    for _ in range(3):
        used = draw.sample(range(2), draw.randint(1, 2))
        wanted = draw.sample(range(len(leaves[0])), draw.randint(1, len(leaves[0])))
        found = [
            torch.autograd.grad(sum(ys[i].sum() for i in used), [xs[i] for i in wanted], None, True, allow_unused=True)
            for ys, xs in zip(outputs, leaves, strict=True)
        ]
        torch.testing.assert_close(*found, **EXACT)


@pytest.mark.parametrize("ask", [torch.autograd.grad, lambda y, x, **keep: y.backward(inputs=x, **keep)])
def test_the_last_layers_gradient_costs_that_layer(device, monkeypatch, ask):
    model = spotweld.fuse(nn.Sequential(block(8), block(8), block(8), conv())).to(device, torch.bfloat16)
    y = model(torch.randn(2, 8, 6, 6, device=device).bfloat16().requires_grad_())
    assert is_fused(y)
    steps, blocks, run, allocate = [], [], FusedNode._run, FusedNode._block
    monkeypatch.setattr(
        FusedNode, "_run", lambda p, call, *args: steps.extend(call.executable.steps()) or run(p, call, *args)
    )
    monkeypatch.setattr(FusedNode, "_block", lambda plan, size: blocks.append(size) or allocate(plan, size))
    ask(y.sum(), [model[-1].weight], retain_graph=True)
    assert [op for step in steps for op in step["ops"] if op != "copy"] == ["wgrad"]
    assert y.grad_fn.node.saved_bytes not in blocks, "the saved block was copied"
