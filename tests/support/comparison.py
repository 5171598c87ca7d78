"""Runs a model fused and unfused, and compares everything that a user can see."""

import copy

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import spotweld
from support.modules import disturb

EXACT = {"rtol": 1e-9, "atol": 1e-9}


class Net(nn.Module):
    """A module around `function(self, *inputs)`."""

    def __init__(self, function, **attributes):
        super().__init__()
        self.function = function
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, *inputs, **keywords):
        return self.function(self, *inputs, **keywords)


def randn(*shape, grad=True):
    return torch.randn(shape, dtype=torch.float64, requires_grad=grad)


def block(channels=4):
    return nn.Sequential(
        nn.Conv2d(channels, 6, 3, padding=1),
        nn.BatchNorm2d(6),
        nn.ReLU(inplace=True),
        nn.Conv2d(6, channels, 1, bias=False),
        nn.BatchNorm2d(channels),
    )


def twins(model, **options):
    """The fused model and a plain copy, in fp64."""
    model = disturb(model.double())
    plain = copy.deepcopy(model)
    return spotweld.fuse(model, **options), plain


def step(model, *inputs):
    """The outputs, gradients and buffers of one forward and backward pass."""
    torch.manual_seed(1)
    outputs = [y for y in tree_leaves(model(*inputs)) if y is not None]
    leaves = {f"input {i}": x for i, x in enumerate(inputs) if isinstance(x, torch.Tensor)}
    leaves = {name: x for name, x in (leaves | dict(model.named_parameters())).items() if x.requires_grad}
    ends = [y for y in outputs if y.requires_grad]
    seeds = [torch.randn(y.shape).bfloat16().to(y) for y in ends]
    grads = torch.autograd.grad(ends, list(leaves.values()), seeds, allow_unused=True) if ends else ()
    return {"outputs": outputs, "grads": dict(zip(leaves, grads, strict=False)), "buffers": dict(model.named_buffers())}


def assert_same_step(fused, plain, *inputs):
    got, want = step(fused, *inputs), step(plain, *inputs)
    torch.testing.assert_close(got, want, equal_nan=True, **EXACT)
    for y, reference in zip(got["outputs"], want["outputs"], strict=True):
        assert y.requires_grad == reference.requires_grad
        assert all(n <= 1 or a == b for n, a, b in zip(y.shape, y.stride(), reference.stride(), strict=True))


def assert_one_plan(model, *inputs):
    report = spotweld.explain(model, *inputs)
    assert len(report.plans) == 1 and not report.unfused, report


def check(model, *inputs):
    """The model is one plan, and does what PyTorch does."""
    fused, plain = twins(model)
    assert_one_plan(fused, *inputs)
    assert_same_step(fused, plain, *inputs)


def check_mixed(model, *inputs):
    """The model does what PyTorch does. Returns the ops of each plan, and those that stay in PyTorch."""
    fused, plain = twins(model)
    report = spotweld.explain(fused, *inputs)
    for _ in range(2):
        assert_same_step(fused, plain, *inputs)
    return [" ".join(plan.ops) for plan in report.plans], [item.op for item in report.unfused]
