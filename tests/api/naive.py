"""Random graphs, each built in Spotweld and evaluated naively in fp64 at the same time.

Every value carries a bound on the error of any engine that keeps docs/ops.md's promises. Inputs are quarters and small
integers, so many values are exact; only those decide a comparison, a rounding to an integer or a kink's side.
"""

import math
import random
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from rounding import round_to
from torch import Tensor

import spotweld

FLOATS = ["float16", "bfloat16", "float32", "float64"]
FP8 = ["float8_e4m3fn", "float8_e5m2"]
TYPES = [*FLOATS, *FP8, "int8", "int32", "bool"]
FP32 = 2.0**-24

# Each with its Lipschitz constant.
SMOOTH = {
    "gelu": (F.gelu, 1.13),
    "gelu_tanh": (lambda x: F.gelu(x, approximate="tanh"), 1.13),
    "silu": (F.silu, 1.1),
    "sigmoid": (torch.sigmoid, 0.25),
    "tanh": (torch.tanh, 1),
    "hardswish": (F.hardswish, 1.5),
    "softplus": (lambda x: F.softplus(x, threshold=40), 1),
    "mish": (F.mish, 1.1),
    "elu": (F.elu, 1),
    "erf": (torch.erf, 1.13),
}
PIECEWISE = {"neg": torch.neg, "abs": torch.abs, "relu": torch.relu}
COMPARISONS = {
    "equal": torch.eq,
    "less": torch.lt,
    "greater_equal": torch.ge,
    "logical_and": torch.logical_and,
    "logical_or": torch.logical_or,
}


@dataclass
class Value:
    tensor: spotweld.Tensor
    want: Tensor
    error: Tensor

    @property
    def shape(self):
        return tuple(self.want.shape)

    @property
    def is_exact(self):
        return not self.error.any()

    @property
    def size(self):
        return self.want.abs() + self.error


class RandomGraph:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.generator = torch.Generator().manual_seed(seed)
        self.g = spotweld.Graph()
        self.inputs, self.outputs = {}, {}
        self.dtype = self.random.choice([*FLOATS, "float16", "bfloat16", *FP8, "int8"])
        rank = self.random.choice([4, 4, 4, 4, 4, 3, 3, 2, 2, 1, 5, 0])
        shape = [self.random.choice([1, 2, 3, 5, 8, 9][: 6 if rank < 5 else 4]) for _ in range(rank)]
        if rank >= 2:
            shape[1 if rank == 4 else -1] = self.channels()
        self.values = [self.input(shape, self.dtype)]

        steps = [self.unary, self.binary, self.binary, self.select, self.cast, self.reduce, self.view, self.matmul]
        steps += [self.conv, self.conv, self.conv, self.pool, self.concat, self.slice, self.enlarge]
        steps += [self.interpolate]
        count = self.random.randint(2, 7)
        while len(self.values) <= count:
            x = self.values[-1] if self.random.random() < 0.75 else self.random.choice(self.values)
            if (y := self.random.choice(steps)(x)) is not None and y.size.max() < 2**14:
                assert y.tensor.shape == y.shape
                self.values.append(y)
        for value in [self.values[-1], *self.random.sample(self.values, self.random.randint(0, 2))]:
            name = f"y{len(self.outputs)}"
            dtype = self.random.choice([value.tensor.dtype, self.random.choice(TYPES[:-1])])
            self.g.output(name, value.tensor, dtype, self.strides(value.shape))
            self.outputs[name] = value

    def channels(self):
        return self.random.choice([1, 3, 7, 8, 16, 16, 24, 32, 35, 64, 72])

    def strides(self, shape):
        """The default, or any order with gaps."""
        if self.random.random() < 0.6:
            return ()
        strides, step = [0] * len(shape), self.random.choice([1, 1, 1, 2])
        for axis in self.random.sample(range(len(shape)), len(shape)):
            strides[axis] = step
            step *= shape[axis] + self.random.choice([0, 0, 1, 8])
        return strides

    def input(self, shape, dtype):
        """Its memory has a layout of its own, which need not be the declared one."""
        name = f"x{len(self.inputs)}"
        data = torch.randint(-4, 5, tuple(shape), generator=self.generator).double()
        data = round_to(data / 4 if "float" in dtype else data, getattr(torch, dtype))
        declared = self.strides(shape)
        actual = declared if self.random.random() < 0.8 else self.strides(shape)
        if shape and self.random.random() < 0.1:
            axis, actual = self.random.randrange(len(shape)), list(actual or data.stride())
            data, actual[axis] = data.narrow(axis, 0, 1).expand(shape), 0
        self.inputs[name] = (data, dtype, actual, self.random.choice([0] * 9 + [1]))
        return Value(self.g.input(name, shape, dtype, declared), data, torch.zeros_like(data))

    def arguments(self, plan):
        arguments = {}
        for info in plan.inputs:
            if info.is_scalar:
                arguments[info.name] = self.inputs[info.name]
                continue
            data, dtype, strides, offset = self.inputs[info.name]
            strides = tuple(strides or info.strides)
            span = 1 + sum((size - 1) * stride for size, stride in zip(info.shape, strides, strict=True))
            block = torch.full((offset + span,), math.nan if "float" in dtype else 99, dtype=torch.float64)
            block[torch.arange(offset + span).as_strided(info.shape, strides, offset)] = data
            block = block.to(getattr(torch, dtype)).to(plan.device)
            arguments[info.name] = block.as_strided(info.shape, strides, offset)
        return arguments

    def result(self, tensor, want, error, terms=1, size=None):
        """Adds the error of `terms` roundings in fp32 at the scale of `size`, and that of storing the value."""
        size = want.abs() + error if size is None else size
        dtype = getattr(torch, tensor.dtype)
        # Multiples of 2^-10 below 2^13 add and multiply exactly in fp32.
        is_exact = not error.any() and size.max() < 2**13 and (want * 1024).frac().eq(0).all()
        error = error.expand_as(want) if is_exact else error + terms * FP32 * size
        if dtype.is_floating_point and dtype.itemsize > 1:
            moved = (round_to(want, dtype) - want).abs()
            widest = (want.abs() + error + torch.finfo(dtype).tiny) * torch.finfo(dtype).eps / 2
            return Value(tensor, want, torch.where(error > 0, error + widest, moved))
        return self.rounded(tensor, want, error)

    @staticmethod
    def rounded(tensor, want, error):
        low, middle, high = (round_to(want + side * error, getattr(torch, tensor.dtype)) for side in (-1, 0, 1))
        return Value(tensor, middle, torch.maximum(high - middle, middle - low))

    def partner(self, x):
        """Something that broadcasts with x."""
        known = [value for value in self.values if value.shape in (x.shape, x.shape[1:], (1,) * len(x.shape))]
        kind = self.random.random()
        if kind < 0.3:
            return self.random.choice(known)
        if kind < 0.45:
            number, name = self.random.choice([-1.5, 0.25, 2]), f"x{len(self.inputs)}"
            if self.random.random() < 0.5:
                return Value(number, torch.tensor(number).double(), torch.zeros(()).double())
            self.inputs[name] = number
            scalar = self.g.scalar(name, "int32" if number == 2 else "float32")
            return Value(scalar, torch.tensor(number).double(), torch.zeros(()).double())
        shape = [self.random.choice([1, size]) if size > 1 else self.random.choice([1, 1, 1, 3]) for size in x.shape]
        shape = shape[self.random.choice([0, 0, 0, self.random.randint(0, len(shape))]) :]
        return self.input(shape, self.random.choice([self.dtype, "float32", self.random.choice(TYPES)]))

    # Each step returns a new value, or None if it does not apply to x.

    def unary(self, x):
        op = self.random.choice([*SMOOTH, *PIECEWISE, "relu"])
        if op in PIECEWISE:
            return self.result(getattr(self.g, op)(x.tensor), PIECEWISE[op](x.want), x.error)
        function, slope = SMOOTH[op]
        return self.result(getattr(self.g, op)(x.tensor), function(x.want), slope * x.error + 16 * FP32 * (1 + x.size))

    def binary(self, x):
        a, b = self.random.sample([x, self.partner(x)], 2)
        op = self.random.choice(["add", "add", "sub", "mul", "mul", "maximum", "minimum"])
        error = a.error * b.size + b.error * a.size if op == "mul" else a.error + b.error
        return self.result(getattr(self.g, op)(a.tensor, b.tensor), getattr(torch, op)(a.want, b.want), error)

    def select(self, x):
        other = self.partner(x)
        if x.shape and self.random.random() < 0.4:
            axis = self.random.randrange(len(x.shape))
            index = torch.arange(x.shape[axis]).view(-1, *[1] * (len(x.shape) - 1 - axis)).expand(x.shape)
            condition, mask = self.g.index(x.tensor, axis) < 2, index < 2
        elif x.is_exact and other.is_exact:
            op = self.random.choice(list(COMPARISONS))
            condition, mask = getattr(self.g, op)(x.tensor, other.tensor), COMPARISONS[op](x.want, other.want)
        else:
            return None
        tensor = self.g.select(condition, x.tensor, other.tensor)
        return self.result(tensor, torch.where(mask, x.want, other.want), torch.where(mask, x.error, other.error))

    def cast(self, x, dtype=None):
        dtype = dtype or self.random.choice(TYPES if x.is_exact else TYPES[:-1])
        return self.rounded(self.g.cast(x.tensor, dtype), x.want, x.error)

    def reduce(self, x):
        if not x.shape:
            return None
        axes = self.random.sample(range(len(x.shape)), self.random.randint(1, len(x.shape)))
        axes = [0, 2, 3] if len(x.shape) == 4 and self.random.random() < 0.5 else axes
        op = self.random.choice(["sum", "sum", "mean", "max", "min", "absmax"])
        tensor = getattr(self.g, op)(x.tensor, axes)
        if op in ("sum", "mean"):
            want, error, size = (getattr(torch, op)(t, axes, True) for t in (x.want, x.error, x.size))
            return self.result(tensor, want, error + (op == "mean") * FP32 * size, self.depth(x.want, want), size)
        want = x.want.amin(axes, True) if op == "min" else (x.want if op == "max" else x.want.abs()).amax(axes, True)
        return self.result(tensor, want, x.error.amax(axes, True))

    @staticmethod
    def depth(x, y):
        return x.numel() // y.numel() + 1

    def view(self, x):
        if x.shape and self.random.random() < 0.5:
            axes = self.random.sample(range(len(x.shape)), len(x.shape))
            return Value(self.g.transpose(x.tensor, axes), x.want.permute(axes), x.error.permute(axes))
        shape = list(x.shape)
        if len(shape) > 1 and self.random.random() < 0.6:
            axis = self.random.randrange(len(shape) - 1)
            shape[axis : axis + 2] = [-1]
        elif len(shape) < 6:
            shape.insert(self.random.randint(0, len(shape)), 1)
        return Value(self.g.reshape(x.tensor, shape), x.want.reshape(shape), x.error.reshape(shape))

    def concat(self, x):
        if not x.shape:
            return None
        axis = self.random.choice([1 % len(x.shape), self.random.randrange(len(x.shape))])
        shape = [self.random.choice([1, 3, 8]) if i == axis else size for i, size in enumerate(x.shape)]
        known = [value for value in self.values if value.shape == x.shape]
        pieces = [x, self.random.choice([*known, self.input(shape, x.tensor.dtype)]), self.random.choice(known)]
        pieces = self.random.sample(pieces, self.random.randint(2, 3))
        want, error = (
            torch.cat(ts, axis) for ts in zip(*((p.want, p.error.expand(p.shape)) for p in pieces), strict=True)
        )
        return self.result(self.g.concat([piece.tensor for piece in pieces], axis), want, error)

    def slice(self, x):
        if not x.shape:
            return None
        axis = self.random.choice([1 % len(x.shape), self.random.randrange(len(x.shape))])
        start = self.random.choice([0, x.shape[axis] // 2, self.random.randrange(x.shape[axis])])
        cut = slice(start, self.random.choice([start + 1, start + 8, x.shape[axis]]), self.random.choice([1, 1, 1, 2]))
        want, error = (t.expand(x.shape)[(slice(None),) * axis + (cut,)] for t in (x.want, x.error))
        return Value(self.g.slice(x.tensor, axis, cut.start, cut.stop, cut.step), want, error)

    def enlarge(self, x):
        if len(x.shape) != 4 or x.want.numel() > 20_000:
            return None
        mode = self.random.choice(["zeros", "reflect", "replicate", "circular", "nearest", "nearest"])
        if mode == "nearest":
            factor = [self.random.randint(1, 3), self.random.randint(1, 2)]
            want, error = (F.interpolate(t.expand(x.shape), scale_factor=factor) for t in (x.want, x.error))
            return Value(self.g.upsample(x.tensor, factor), want, error)
        top, bottom, left, right = (self.random.randrange(min(3, x.shape[axis])) for axis in (2, 2, 3, 3))
        theirs = {"pad": (left, right, top, bottom), "mode": mode.replace("zeros", "constant")}
        want, error = (F.pad(t.expand(x.shape), **theirs) for t in (x.want, x.error))
        return Value(self.g.pad(x.tensor, (0, 0, top, left), (0, 0, bottom, right), mode), want, error)

    def interpolate(self, x):
        if len(x.shape) != 4 or x.want.numel() > 20_000 or x.tensor.dtype not in ("float16", "bfloat16", "float32"):
            return None
        # Scales that are exact in fp32 give the positions that fp64 gives.
        size = [self.random.choice([1, 4, 8, 2 * side]) for side in x.shape[2:]]
        mode = self.random.choice(["nearest", "nearest-exact", "bilinear", "bilinear", "area"])
        tensor, terms = self.g.interpolate(x.tensor, size, mode), 4 + x.shape[2] * x.shape[3] * (mode == "area")
        x = Value(x.tensor, x.want, x.error + x.size * 2.0**-22 * (mode == "area"))  # Its weights are rounded.
        return self.linear(tensor, lambda t: F.interpolate(t.expand(x.shape), size, mode=mode), x, terms)

    def linear(self, tensor, function, x, terms, w=None):
        """A result that is linear in x, and in the exact w."""
        want = function(x.want, *([w.want] if w else []))
        error, size = (function(t, *([w.size] if w else [])) for t in (x.error, x.size))
        if x.tensor.dtype in FP8 and w and (size.max() >= 2**6 or (x.want * 4).frac().any()):
            error = error + size * 2.0**-11  # FP8 tensor cores add with fewer bits than fp32.
        return self.result(tensor, want, error, terms, size)

    def operands(self, x, shape):
        if x.tensor.dtype in ("int32", "int64") or self.random.random() < 0.7:
            x = self.cast(x, self.dtype)
        return x, self.input(shape, self.random.choice(FP8) if self.dtype in FP8 else self.dtype)

    def matmul(self, x):
        if len(x.shape) < 2 or x.shape[-1] > 300:
            return None
        batch = [self.random.choice([1, size]) for size in x.shape[self.random.choice([0, len(x.shape) - 2]) : -2]]
        x, w = self.operands(x, [*batch, x.shape[-1], self.channels()])
        return self.linear(self.g.matmul(x.tensor, w.tensor), torch.matmul, x, x.shape[-1], w)

    def conv(self, x):
        if len(x.shape) != 4 or x.want.numel() > 50_000:
            return None
        n, c, *image = x.shape
        groups = self.random.choice([1, 1, 1, *(g for g in (2, 4, c) if c % g == 0)])
        k = self.channels() if groups == 1 else groups * self.random.choice([1, 2, 8])
        taps, stride, dilation = (
            [self.random.choice(some) for _ in image] for some in ([1, 2, 3, 3], [1, 1, 2], [1, 1, 2])
        )
        top, bottom, left, right = padding = [self.random.randint(0, 2) for _ in range(4)]
        options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
        extra = [p - (t - 1) * d - 1 for p, t, d in zip((top + bottom, left + right), taps, dilation, strict=True)]

        def forward(x, w):
            return F.conv2d(F.pad(x, (left, right, top, bottom)), w, None, stride, 0, dilation, groups)

        def transposed(function, shape):
            """The gradient of a linear function."""
            zeros = torch.zeros(shape, dtype=torch.float64, requires_grad=True)
            return lambda dy, other: torch.autograd.grad(function(zeros, other), zeros, dy)[0]

        kind = self.random.choice(["conv", "conv", "dgrad", "wgrad"])
        if kind == "conv":
            if min(image[i] + extra[i] for i in (0, 1)) < 0:
                return None
            x, w = self.operands(x, [k, c // groups, *taps])
            return self.linear(self.g.conv(x.tensor, w.tensor, **options), forward, x, 9 * c, w)
        source = [n, k, *((image[i] - 1) * stride[i] - extra[i] + self.random.randrange(stride[i]) for i in (0, 1))]
        filters = [c, k // groups, *taps]
        if min(source) < 1:
            return None
        if kind == "dgrad":
            x, w = self.operands(x, filters)
            return self.linear(
                self.g.dgrad(x.tensor, w.tensor, source, **options), transposed(forward, source), x, 9 * c, w
            )
        x, w = self.operands(x, source)
        function = transposed(lambda filters, image: forward(image, filters), filters)
        return self.linear(self.g.wgrad(x.tensor, w.tensor, filters, **options), function, x, n * math.prod(image), w)

    def pool(self, x):
        size, stride = self.random.choice([2, 3]), self.random.choice([1, 2, 3])
        padding = self.random.randint(0, size // 2)
        if len(x.shape) != 4 or min(x.shape[2:]) + 2 * padding < size:
            return None
        if self.random.random() < 0.5:
            want, error = (F.max_pool2d(t, size, stride, padding) for t in (x.want, x.error))
            return self.result(self.g.max_pool(x.tensor, size, stride=stride, padding=padding), want, error)
        counts = self.random.random() < 0.5
        tensor = self.g.avg_pool(x.tensor, size, stride=stride, padding=padding, count_padding=counts)
        want, error, scale = (F.avg_pool2d(t, size, stride, padding, False, counts) for t in (x.want, x.error, x.size))
        return self.result(tensor, want, error + FP32 * scale, size * size + 1, scale)
