"""Runs a model on a rank's share of the data, and compares with plain PyTorch on all of it."""

import contextlib
import copy
import itertools
from unittest import mock

import torch
from torch import distributed, nn

from spotweld import _ranks
from spotweld._fuse.primitives import norm

EXACT = {"rtol": 1e-9, "atol": 1e-9}


class Shared(nn.BatchNorm2d):
    """The least layer around the library's norm."""

    def __init__(self, channels, group, average=False, **options):
        super().__init__(channels, **options)
        self.group, self.average = group, average

    def forward(self, x):
        return norm.batch_norm(self, x, self.group, self.average)


class Residual(nn.Module):
    def __init__(self, channels, make_norm):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(channels, channels, 3, padding=1, bias=False), make_norm(channels)
        self.conv2, self.bn2 = nn.Conv2d(channels, channels, 1, bias=False), make_norm(channels)
        self.conv3, self.bn3 = nn.Conv2d(channels, channels, 1, bias=False), make_norm(channels)

    def forward(self, x):
        return (self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())) + self.bn3(self.conv3(x))).relu()


class Block(nn.Module):
    """A bottleneck in plain PyTorch, with torchvision's keys."""

    def __init__(self, inputs, width, outputs, stride=1, stride_in_1x1=False, make_norm=nn.BatchNorm2d):
        super().__init__()
        first, second = (stride, 1) if stride_in_1x1 else (1, stride)
        self.conv1, self.bn1 = nn.Conv2d(inputs, width, 1, first, bias=False), make_norm(width)
        self.conv2, self.bn2 = nn.Conv2d(width, width, 3, second, 1, bias=False), make_norm(width)
        self.conv3, self.bn3 = nn.Conv2d(width, outputs, 1, bias=False), make_norm(outputs)
        self.downsample = nn.Identity()
        if stride > 1 or inputs != outputs:
            self.downsample = nn.Sequential(nn.Conv2d(inputs, outputs, 1, stride, bias=False), make_norm(outputs))

    def forward(self, x):
        y = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())).relu()
        return (self.bn3(self.conv3(y)) + self.downsample(x)).relu()


class Frozen(nn.Module):
    def __init__(self, channels, eps):
        super().__init__()
        self.eps = eps
        for name, value in {"weight": 1.0, "bias": 0.0, "running_mean": 0.0, "running_var": 1.0}.items():
            self.register_buffer(name, torch.full((channels,), value))

    def forward(self, x):
        y = (x.movedim(1, -1) - self.running_mean) / (self.running_var + self.eps).sqrt()
        return (y * self.weight + self.bias).movedim(-1, 1)


def rows_after(heights, stride):
    """How many rows of a strided convolution's result are centred on each slab."""
    ends = [0, *itertools.accumulate(heights)]
    return [sum(row % stride == 0 for row in range(begin, end)) for begin, end in itertools.pairwise(ends)]


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64)


def disturb(model):
    """Moves the norms off their initial ones and zeros, which hide mistakes."""
    for tensor in model.state_dict().values():
        if tensor.dim() == 1 and tensor.is_floating_point():
            tensor.add_(torch.rand_like(tensor) / 2)
    return model


def alike(model, reference):
    """Both in fp64, with the same state."""
    model.double().load_state_dict(disturb(reference.double()).state_dict())
    return model, reference


def share(tensor, sizes, group, axis=0):
    return tensor.split(list(sizes), axis)[group.rank()]


def total(tensor, group):
    tensor = tensor.detach().to("cpu", torch.float64, copy=True).contiguous()
    if group.size() > 1:
        distributed.all_reduce(tensor, group=group)
    return tensor


def step(model, x, seed):
    """One forward and backward pass: the output, the input's gradient, the parameters' and the buffers."""
    x = x.detach().requires_grad_()
    y = model(x)
    parameters = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    dx, *grads = torch.autograd.grad(y, [x, *parameters.values()], seed)
    return y.detach(), dx, dict(zip(parameters, grads, strict=True)), copy.deepcopy(dict(model.named_buffers()))


def assert_matches_whole(model, reference, x, group, sizes, axis=0, outputs=None):
    """`sizes` are the ranks' shares of `x` along `axis`, and `outputs` those of the result if they differ."""
    outputs = outputs or sizes
    seed = torch.randn_like(copy.deepcopy(reference)(x))
    want_y, want_dx, want_grads, want_buffers = step(reference, x, seed)
    y, dx, grads, buffers = step(model, share(x, sizes, group, axis), share(seed, outputs, group, axis))
    summed = total(torch.cat([grad.flatten() for grad in grads.values()] or [torch.zeros(0)]), group)
    torch.testing.assert_close(y, share(want_y, outputs, group, axis), **EXACT)
    torch.testing.assert_close(dx, share(want_dx, sizes, group, axis), **EXACT)
    torch.testing.assert_close(buffers, want_buffers, **EXACT)
    for name, grad in zip(grads, summed.split([grad.numel() for grad in grads.values()]), strict=True):
        torch.testing.assert_close(grad, want_grads[name].flatten(), **EXACT, msg=lambda text, n=name: f"{n}: {text}")


@contextlib.contextmanager
def gathers():
    """Lists the length of the message of each all-gather that is made meanwhile."""
    lengths, real = [], _ranks._all_gather

    def counted(gathered, message, *args, **kwargs):
        lengths.append(message.numel())
        return real(gathered, message, *args, **kwargs)

    with mock.patch.object(_ranks, "_all_gather", counted):
        yield lengths
