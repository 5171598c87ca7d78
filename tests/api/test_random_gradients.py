"""`gradient` on random fp64 graphs, for inputs and for values on the way, against PyTorch's autograd."""

import random

import pytest
import torch
import torch.nn.functional as F

import spotweld

MODES = ["nearest", "nearest-exact", "bilinear", "bilinear", "area"]


def standardized(t, axes):
    centred = t - t.mean(axes, True)
    return centred * (centred.square().mean(axes, True) + 0.1).rsqrt()


class Pair:
    """The same graph in Spotweld and in PyTorch. A value is a tensor of each."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.generator = torch.Generator().manual_seed(seed)
        self.g = spotweld.Graph()
        self.inputs, self.values = {}, []
        x = self.input([self.random.choice([1, 2, 3, 4]) for _ in range(self.random.choice([1, 2, 3, 4, 4, 4, 5]))])
        steps = [self.unary, self.binary, self.binary, self.reduce, self.transpose, self.reshape, self.matmul]
        steps += [self.concat, self.slice, self.split, self.norm, self.softmax, self.attention, self.expand]
        for _ in range(self.random.randint(2, 8)):
            on_images = [self.conv, self.dgrad, self.pool, self.pad, self.upsample, self.interpolate]
            x = self.random.choice(steps + on_images * (x[1].dim() == 4))(*x)
            self.values.append(x)

    def input(self, shape):
        name = f"x{len(self.inputs)}"
        data = self.inputs[name] = torch.randn(shape, dtype=torch.float64, generator=self.generator)
        self.values.append((self.g.input(name, shape, "float64"), data.clone().requires_grad_()))
        return self.values[-1]

    def unary(self, x, t):
        op = self.random.choice(["gelu", "silu", "sigmoid", "tanh", "hardswish", "softplus", "mish", "elu"])
        return getattr(self.g, op)(x), getattr(F, op)(t)

    def binary(self, x, t):
        if self.random.random() < 0.5:
            y, u = self.random.choice([value for value in self.values if value[1].shape == t.shape])
        else:
            shape = [self.random.choice([1, size if size > 1 else 2]) for size in t.shape]
            y, u = self.input(shape[self.random.randint(0, len(shape)) :])
        op = self.random.choice(["add", "sub", "mul"])
        return getattr(self.g, op)(x, y), getattr(torch, op)(t, u)

    def reduce(self, x, t):
        axes = self.random.sample(range(t.dim()), self.random.randint(1, t.dim()))
        op = self.random.choice(["sum", "mean"])
        return getattr(self.g, op)(x, axes), getattr(torch, op)(t, axes, True)

    def norm(self, x, t):
        kind, axes = self.random.choice(["group", "layer", "rms"]), self.random.sample(range(t.dim()), t.dim())
        if kind == "group" and t.dim() > 1:
            groups = self.random.choice([n for n in (1, 2, t.shape[1]) if t.shape[1] % n == 0])
            (gain, u), (bias, v) = (self.input([t.shape[1], *[1] * (t.dim() - 2)]) for _ in range(2))
            normal = standardized(t.reshape(len(t), groups, -1), [2]).view(t.shape)
            return self.g.group_norm(x, groups, gain, bias, eps=0.1), normal * u + v
        axes, (gain, u) = axes[: self.random.randint(1, t.dim())], self.input(t.shape[-1:])
        if kind == "rms":
            return self.g.rms_norm(x, axes, gain, eps=0.1), t * (t.square().mean(axes, True) + 0.1).rsqrt() * u
        return self.g.layer_norm(x, axes, gain, 2, eps=0.1), standardized(t, axes) * u + 2

    def softmax(self, x, t):
        axis = self.random.randrange(-t.dim(), t.dim())
        return self.g.softmax(x, axis), t.softmax(axis)

    def attention(self, x, t):
        if t.dim() < 2:
            return self.softmax(x, t)
        (k, u), (v, w) = (self.input([*t.shape[:-2], 3, width]) for width in (t.shape[-1], 2))
        if self.random.random() < 0.3:
            k, u = v, w = x, t
        return self.g.attention(x, k, v, 0.7), (t @ u.mT * 0.7).softmax(-1) @ w

    def expand(self, x, t):
        shape = [2] * (t.dim() < 4) + [size if size > 1 else self.random.randint(1, 3) for size in t.shape]
        return self.g.expand(x, shape), t.expand(shape)

    def transpose(self, x, t):
        axes = self.random.sample(range(t.dim()), t.dim())
        return self.g.transpose(x, axes), t.permute(axes)

    def reshape(self, x, t):
        shape = self.random.sample(t.shape, t.dim())
        shape = self.random.choice([shape, [-1, *shape[2:]], [*shape[:2], 1, *shape[2:]][:8]])
        return self.g.reshape(x, shape), t.reshape(shape)

    def concat(self, x, t):
        axis = self.random.randrange(t.dim())
        fits = [v for v in self.values if v[1].dim() == t.dim() and v[1].sum(axis).shape == t.sum(axis).shape]
        xs, ts = zip(*self.random.choices(fits, k=self.random.randint(0, 2)), (x, t), strict=True)
        return self.g.concat(xs, axis), torch.cat(ts, axis)

    def slice(self, x, t):
        axis = self.random.randrange(t.dim())
        start, step = self.random.randrange(-t.shape[axis], t.shape[axis]), self.random.randint(1, 2)
        return self.g.slice(x, axis, start, 2**62, step), t[(slice(None),) * axis + (slice(start, None, step),)]

    def split(self, x, t):
        """Some of the slices change before they come together again."""
        axis = self.random.randrange(t.dim())
        pieces = [
            (self.g.slice(x, axis, i, i + 2), u) for i, u in zip(range(0, 999, 2), t.split(2, axis), strict=False)
        ]
        xs, ts = zip(*(self.unary(*piece) if self.random.random() < 0.5 else piece for piece in pieces), strict=True)
        return self.g.concat(xs, axis), torch.cat(ts, axis)

    def pad(self, x, t):
        mode = self.random.choice(["reflect", "replicate", "circular"])
        top, bottom, left, right = (self.random.randrange(t.shape[axis]) for axis in (2, 2, 3, 3))
        return self.g.pad(x, (0, 0, top, left), (0, 0, bottom, right), mode), F.pad(t, (left, right, top, bottom), mode)

    def upsample(self, x, t):
        factor = [self.random.randint(1, 3), self.random.randint(1, 2)]
        return self.g.upsample(x, factor), F.interpolate(t, scale_factor=factor)

    def interpolate(self, x, t):
        size, mode = [self.random.randint(1, 7) for _ in range(2)], self.random.choice(MODES)
        corners = {"align_corners": self.random.random() < 0.5} if mode == "bilinear" else {}
        return self.g.interpolate(x, size, mode, **corners), F.interpolate(t, size, mode=mode, **corners)

    def matmul(self, x, t):
        if t.dim() < 2:
            return self.unary(x, t)
        batch = [self.random.choice([1, size]) for size in t.shape[self.random.randint(0, t.dim() - 2) : -2]]
        w, u = self.input([*batch, t.shape[-1], self.random.randint(1, 3)])
        return self.g.matmul(x, w), t @ u

    def window(self, channels):
        groups = self.random.choice([1, channels])
        return {"stride": self.random.randint(1, 2), "padding": 1, "groups": groups}, self.random.randint(1, 3)

    def conv(self, x, t):
        options, taps = self.window(t.shape[1])
        w, u = self.input([2 * options["groups"], t.shape[1] // options["groups"], taps, 3])
        return self.g.conv(x, w, **options), F.conv2d(t, u, **options)

    def dgrad(self, x, t):
        options, _ = self.window(t.shape[1])
        w, u = self.input([t.shape[1], 2, 3, 3])
        want = F.conv_transpose2d(t, u, **options)
        return self.g.dgrad(x, w, want.shape, **options), want

    def pool(self, x, t):
        stride, counts = self.random.randint(1, 3), self.random.random() < 0.5
        ours = self.g.avg_pool(x, 2, stride=stride, padding=1, count_padding=counts)
        return ours, F.avg_pool2d(t, 2, stride, 1, False, counts)


@pytest.mark.parametrize("order", [1, 2])
def test_random_gradients(order):
    for seed in range(80):
        pair = Pair(seed)
        y, want = pair.values[-1]
        for _ in range(order):
            # A derivative may be written in its op's operand or in its result, so only inputs have a second one.
            values = [(x, t) for x, t in pair.values if order == 1 or t.is_leaf]
            dy, seeds = pair.input(want.shape)
            got = [pair.g.gradient(y, x, dy) for x, _ in values]
            wanted = torch.autograd.grad(want, [t for _, t in values], seeds, create_graph=True, materialize_grads=True)
            y, want = got[0], wanted[0]
        for i, gradient in enumerate(got):
            pair.g.output(f"y{i}", gradient)
        outputs = pair.g.compile("cpu")(**pair.inputs)
        message = f"seed {seed}\n{pair.g}\n{{}}".format
        torch.testing.assert_close(list(outputs.values()), wanted, rtol=1e-9, atol=1e-9, msg=message)
