"""Seeded random models, with in-place ops, views, unknown ops and several outputs in any mixture."""

import random

import pytest
import torch
from torch import nn
from torch.nn import functional
from torchvision.ops import FrozenBatchNorm2d

import spotweld
from support.comparison import EXACT, Net, assert_same_step, randn, step, twins

WIDTH = 3
LAYERS = [
    lambda: nn.Conv2d(WIDTH, WIDTH, 1),
    lambda: nn.Conv2d(WIDTH, WIDTH, 3, padding=1, bias=False).to(memory_format=torch.channels_last),
    lambda: nn.Conv2d(WIDTH, WIDTH, 3, padding=1, groups=WIDTH),
    lambda: nn.Sequential(nn.ZeroPad2d((0, 1, 1, 0)), nn.Conv2d(WIDTH, WIDTH, 2)),
    lambda: nn.Linear(WIDTH, WIDTH),
    lambda: nn.BatchNorm2d(WIDTH),
    lambda: nn.BatchNorm2d(WIDTH).eval().requires_grad_(False),
    lambda: FrozenBatchNorm2d(WIDTH),
    lambda: nn.Sequential(nn.BatchNorm2d(WIDTH), nn.ReLU(inplace=True)),
    lambda: nn.AvgPool2d(3, 1, 1),
    lambda: nn.MaxPool2d(3, 1, 1),
]
FUNCTIONS = [
    lambda x, y: x + y,
    lambda x, y: (x + y).add_(x),
    lambda x, y: x + functional.adaptive_avg_pool2d(y, 1),
    lambda x, y: x.relu(),
    lambda x, y: x.sin(),
    lambda x, y: x.transpose(2, 3),
    lambda x, y: x.flatten(1).reshape(-1, WIDTH, WIDTH, WIDTH),
]


def forward(m, x):
    values = [x]
    for layer, function, first, second in m.steps:
        operands = values[first], values[second]
        values.append(m.layers[layer](operands[0]) if function is None else function(*operands))
    return [values[index] for index in m.returned]


def random_case(seed):
    draw = random.Random(seed)
    layers = nn.ModuleList(draw.choice(LAYERS)() for _ in range(8))
    steps = [(0, None, 0, 0)]
    for count in range(2, draw.randint(4, 14)):
        function = draw.choice(FUNCTIONS) if draw.random() < 0.4 else None
        steps.append((draw.randrange(8), function, count - draw.choice((1, 1, 2)), draw.randrange(count)))
    layers[0] = nn.Conv2d(WIDTH, WIDTH, 1)
    fused, plain = twins(Net(forward, layers=layers, steps=steps, returned=(1, draw.randrange(len(steps)), -1)))
    x = randn(2, WIDTH, WIDTH, WIDTH, grad=draw.random() < 0.5)
    return fused, plain, x.contiguous(memory_format=draw.choice((torch.contiguous_format, torch.channels_last)))


@pytest.mark.parametrize("seed", range(60))
def test_random_model(seed):
    fused, plain, x = random_case(seed)
    report = spotweld.explain(fused, x)
    assert report.plans and all(item.op != "forward" for item in report.unfused), report
    assert_same_step(fused, plain, x)


@pytest.mark.parametrize("seed", range(12))
def test_random_model_under_compile(seed):
    torch.compiler.reset()
    fused, plain, x = random_case(seed)
    fused.compile(backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(step(fused, x), step(plain, x), **EXACT)
