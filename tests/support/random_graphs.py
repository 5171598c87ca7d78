"""Seeded random graphs of images: layers in any order, on any earlier value, with tied weights and odd layouts."""

import math
import random

from support.case import Case, Value
from support.oracle import SAMPLING_MODES, Window


class RandomGraph:
    def __init__(self, seed: int) -> None:
        self.case = Case(seed=seed)
        self.random = random.Random(seed)
        self.filters: list[Value] = []
        self.values = [self.data([self.random.randint(1, 3), self.side(), self.side(), self.width()])]
        moves = {
            self.conv: 5,
            self.block: 3,
            self.norm: 3,
            self.frozen_norm: 2,
            self.group_norm: 2,
            self.softmax: 1,
            Value.relu: 4,
            self.join: 4,
            self.arithmetic: 2,
            self.pool: 2,
            self.resize: 1,
            self.pad: 1,
            self.shuffle: 1,
            self.concat: 3,
            self.split: 2,
            self.enlarge: 2,
            self.gate: 1,
            self.overwrite: 1,
        }
        for move in self.random.choices(list(moves), list(moves.values()), k=self.random.randint(2, 12)):
            self.values.append(move(self.values[-1] if self.chance(0.7) else self.random.choice(self.values)))
        self.finish()

    def chance(self, probability: float) -> bool:
        return self.random.random() < probability

    def side(self) -> int:
        return self.random.randint(3, 13)

    def width(self) -> int:
        return self.random.choice([1, 2, 3, 5, 8, 8, 16, 19])

    def name(self) -> str:
        return f"t{len(self.case.memory)}"

    def layout(self) -> str:
        return self.random.choice(["planar", "sliced", "misaligned"]) if self.chance(0.25) else "dense"

    def data(self, shape: list[int], scale: float = 1) -> Value:
        return self.case.input(self.name(), self.case.randn(shape) * scale, layout=self.layout())

    def vector(self, x: Value) -> Value | None:
        return self.data(x.shape[-1:]) if self.chance(0.8) else None

    def window(self, x: Value) -> Window:
        if self.chance(0.3):
            return Window.square(1, self.random.choice([1, 1, 2]))
        axes = []
        for extent in x.shape[1:3]:
            size = self.random.choice([1, 2, 3, 3, 5])
            stride, dilation = self.random.choices([1, 1, 2, 3], k=2)
            before, after = self.random.choices(range(size + 1), k=2)
            axes.append((size, stride, dilation, before, max(after, (size - 1) * dilation + 1 - extent - before)))
        return Window(*zip(*axes, strict=True))

    def conv(self, x: Value, window: Window | None = None, filters: int | None = None) -> Value:
        window = window or self.window(x)
        shape = [*window.size, x.shape[-1]]
        tied = [w for w in self.filters if w.shape[1:] == shape and filters in (None, w.shape[0])]
        if not tied or self.chance(0.3):
            tied = [self.data([filters or self.width(), *shape], math.prod(shape) ** -0.5)]
            self.filters += tied
        y = x.conv(self.random.choice(tied), window)
        return y + self.data(y.shape[-1:]) if self.chance(0.3) else y

    def norm(self, x: Value) -> Value:
        if math.prod(x.shape[:-1]) < 4:  # With fewer rows the result is so ill-conditioned that 1e-9 means nothing.
            return self.frozen_norm(x)
        y, *statistics = x.batch_norm(self.vector(x), self.vector(x), self.random.choice([1e-3, 0.1]))
        for statistic in statistics if self.chance(0.6) else []:
            running = self.case.buffer(self.name(), self.case.randn(statistic.shape))
            self.case.update(running, running * 0.9 + statistic * 0.1)
        return y

    def group_norm(self, x: Value) -> Value:
        gain, bias, width = self.data(x.shape[-1:]), self.data(x.shape[-1:]), x.shape[-1]
        groups = self.random.choice([0, *(n for n in range(1, width + 1) if width % n == 0)])
        return x.group_norm(groups, gain, bias, 0.1) if groups else x.layer_norm(gain, bias, 0.1)

    def softmax(self, x: Value) -> Value:
        return x.softmax(self.random.randrange(4))

    def frozen_norm(self, x: Value) -> Value:
        variance = self.case.input(self.name(), self.case.randn(x.shape[-1:]).abs() + 0.5)
        return x.frozen_norm(self.vector(x), self.vector(x), self.data(x.shape[-1:]), variance, 1e-5)

    def block(self, x: Value) -> Value:
        """Two branches that meet, as the rewrites look for."""
        stride, filters = self.random.choice([1, 1, 2]), self.width()
        norm = self.random.choice([self.norm, self.norm, self.frozen_norm, lambda y: y])
        main = self.conv(x, Window.square(3, stride)).relu()
        return norm(self.conv(main, Window(), filters)) + norm(self.conv(x, Window.square(1, stride), filters))

    def join(self, x: Value) -> Value:
        """Perhaps with itself."""
        other = self.random.choice([value for value in self.values if value.shape == x.shape])
        return x + other if self.chance(0.8) else x * other * 0.25

    def arithmetic(self, x: Value) -> Value:
        shape = [size if self.chance(0.5) else 1 for size in x.shape]
        other = self.data(shape[self.random.randint(0, 4) :])
        match self.random.choice(["add", "sub", "mul", "div", "fma", "rsqrt", "neg"]):
            case "div":
                return self.case.pointwise("div", x, other * other + 1.0)
            case "fma":
                return self.case.pointwise("fma", other, x, x)
            case "rsqrt":
                return x * self.case.pointwise("rsqrt", x * x + 1.0)
            case "neg":
                return self.case.pointwise("neg", x)
            case op:
                return self.case.pointwise(op, *self.random.sample([x, other], 2))

    def pool(self, x: Value) -> Value:
        size = tuple(self.random.randint(1, min(3, extent)) for extent in x.shape[1:3])
        padding = tuple(self.random.randint(0, taps // 2) for taps in size)
        window = Window(size, tuple(self.random.choices([1, 2, 3], k=2)), before=padding, after=padding)
        if self.chance(0.5):
            return x.max_pool(window, self.chance(0.3))
        return x.avg_pool(window, self.chance(0.3), self.chance(0.5))

    def resize(self, x: Value) -> Value:
        size = self.random.randint(1, 9), self.random.randint(1, 9)
        return x.interpolate(size, self.random.choice(SAMPLING_MODES))

    def pad(self, x: Value) -> Value:
        def amounts() -> list[int]:
            return [self.random.randint(-(size > 2), 2) if self.chance(0.4) else 0 for size in x.shape]

        return x.pad(amounts(), amounts())

    def concat(self, x: Value) -> Value:
        axis = self.random.choice([3, 3, 3, 0, 1, 2])
        fits = [
            y
            for y in self.values
            if all(a == b or i == axis for i, (a, b) in enumerate(zip(x.shape, y.shape, strict=True)))
        ]
        pieces = [x, *self.random.choices([*fits, x.relu()], k=self.random.randint(1, 2))]
        if sum(math.prod(piece.shape) for piece in pieces) > 20_000:
            return x
        # The same order each time, so that one extends another.
        return Value.concat(*(pieces if self.chance(0.5) else pieces[::-1]), axis=axis)

    def split(self, x: Value) -> Value:
        axis = self.random.choice([3, 3, 0, 1, 2])
        if (size := x.shape[axis]) < 2:
            return x
        cut = self.random.randrange(1, size)
        first, second = x.slice(axis, 0, cut), x.slice(axis, cut, size, self.random.choice([1, 1, 2]))
        self.values.append(first)
        return self.random.choice([second, first.concat(second, second.relu(), axis=axis)])

    def enlarge(self, x: Value) -> Value:
        if math.prod(x.shape) > 4000:
            return x
        if self.chance(0.4):
            amounts = (self.random.randrange(min(3, x.shape[axis])) for axis in (1, 1, 2, 2))
            return x.extend(self.random.choice(["reflect", "replicate", "circular"]), *amounts)
        y = x.upsample(*self.random.choices([1, 2, 2, 3], k=2))
        skip = self.data([*y.shape[:3], self.width()])
        y = self.random.choice([y, y.concat(skip), skip.concat(y)])
        return self.conv(y, Window.square(self.random.choice([1, 2, 3]))) if self.chance(0.7) else y

    def shuffle(self, x: Value) -> Value:
        y = x.transpose(*self.random.sample(range(4), 4))
        return y.reshape(*x.shape) if self.chance(0.5) else y

    def axes(self) -> list[int]:
        return sorted(self.random.sample(range(5), 2))

    def gate(self, x: Value) -> Value:
        """A reduction that feeds back, as in squeeze-and-excitation."""
        return x + x.mean(*self.axes()) * self.data(x.shape[-1:])

    def overwrite(self, x: Value) -> Value:
        """Every reader of the state, forward and backward, must see its old value."""
        state = self.case.normal(self.name(), x.shape)
        self.case.update(state, state * 0.5 + x)
        return x * state

    def head(self, x: Value) -> Value:
        match self.random.choice(["none", "none", "sum", "linear"]):
            case "sum":
                return x.sum(*self.axes())
            case "linear":
                rows = x.reshape(x.shape[0], *self.random.choice([[math.prod(x.shape[1:])], x.shape[1:]]))
                return rows.conv(self.data([self.width(), rows.shape[-1]], rows.shape[-1] ** -0.5))
        return x

    def finish(self) -> None:
        outputs = [
            self.head(x) for x in [self.values[-1], *self.random.choices(self.values, k=self.random.randint(0, 2))]
        ]
        for y in outputs:
            self.case.output(**{self.name(): y})
        share = self.random.choice([0, 0.3, 0.7, 1, 1])
        inputs = [x for x in self.case.inputs if self.chance(share)]
        outputs = outputs[: self.random.randint(1, len(outputs))]
        layouts = ["expanded" if self.chance(0.1) else self.layout() for _ in outputs]
        seeds = [self.case.normal(self.name(), y.shape, layout=at) for y, at in zip(outputs, layouts, strict=True)]
        self.case.backward(outputs, seeds, inputs)
