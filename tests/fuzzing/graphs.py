"""Small graphs in low precision, against the oracle. Their data are small integers, which keeps its bounds tight."""

import math

import torch
from torch import bfloat16, float16, float32, float64

from fuzzing.choices import Choices
from spotweld import _core
from support import Case, Window, layers
from support.case import Value
from support.gram import Branch
from support.oracle import SAMPLING_MODES

QUANTIZED = (torch.int8, torch.float8_e4m3fn, torch.float8_e5m2)


class _Drawing:
    def __init__(self, choices: Choices, device: str) -> None:
        self.choices, self.pick, self.chance = choices, choices.pick, choices.chance
        self.case = Case(device, self.pick(*[bfloat16] * 5, *[float16] * 6, float32, float64), choices.seed)
        self.pixels = choices.pixels(may_be_large=device != "cpu")
        # These round in other places, so each has a kind of graph that allows for that.
        self.switches = choices.switches() | {"gram": False, "fold_upsampling": False}
        if self.case.dtype == float32 and choices.allows_tf32:
            self.case.tf32, self.switches["fold_scale"] = True, False
        self.is_exact = True  # Nothing has rounded yet, so the oracle knows which element a maximum takes.
        self.has_constants = self.has_norm = False  # From a frozen norm's gain of 0; and a training norm since.

    def name(self) -> str:
        return f"t{len(self.case.memory)}"

    def layout(self) -> str:
        return self.choices.note("layout", self.pick(*["dense"] * 7, "planar", "sliced", "misaligned"))

    def image(self, width: int | None = None, dtype: torch.dtype | None = None) -> Value:
        return self.case.integers(self.name(), [*self.pixels, width or self.choices.width()], dtype, self.layout())

    def window(self, x: Value) -> Window:
        if self.chance(0.8):
            size, stride, dilation = self.pick(
                *[(1, 1, 1), (3, 1, 1)] * 4, (1, 2, 1), (3, 2, 1), (3, 2, 1), (3, 1, 2), (5, 1, 1), (7, 2, 1), (7, 1, 3)
            )
            return Window.square(size, stride, dilation=dilation, axes=len(x.shape) - 2)
        axes = []
        for extent in x.shape[1:-1]:
            size, stride, dilation = self.pick(1, 2, 3, 4), self.pick(1, 1, 2, 3, 9), self.pick(1, 1, 2, 5)
            before, after = self.pick(*range(size + 1)), self.pick(*range(size + 1))
            axes.append((size, stride, dilation, before, max(after, (size - 1) * dilation + 1 - extent - before)))
        return Window(*zip(*axes, strict=True))

    def conv(self, x: Value) -> Value:
        window = self.window(x)
        if x.shape[-1] % 8 == 0 and self.chance(0.06):
            w = self.case.input(
                self.name(), self.case.randint((8 * self.pick(1, 3), *window.size, x.shape[-1] // 8), 1)
            )
            return x.conv(w, window, self.choices.note("groups", 8))
        return layers.conv(self.name(), x, self.choices.width(), window)

    def pool(self, x: Value) -> Value:
        size, stride = self.pick((2, 2), (3, 2), (3, 1))
        window = Window.square(size, stride, padding=1, axes=len(x.shape) - 2)
        if self.chance(0.6) and self.is_exact:
            return x.max_pool(window)
        if len(x.shape) == 5 and min(x.shape[1:-1]) < size:  # The oracle's PyTorch refuses that.
            return x
        self.is_exact = False
        return x.avg_pool(window, count_padding=self.chance(0.5))

    def norm(self, x: Value) -> Value:
        self.is_exact, running = False, self.chance(0.5)
        # The statistics of a few integers may be degenerate. Two norms of a constant channel overflow fp16's gradients.
        if math.prod(x.shape[:-1]) < 16 or (self.has_constants and self.has_norm and self.case.dtype == float16):
            return x
        self.has_norm = self.has_constants
        return layers.norm(self.name(), x, running)

    def frozen_norm(self, x: Value) -> Value:
        self.is_exact, self.has_constants = False, True
        return layers.frozen_norm(self.name(), x)

    def side_result(self, x: Value) -> Value:
        kind = self.pick("value", "wide", "sum", "sum", "image sum", "total")
        rank = len(x.shape)
        axes = {"sum": (0, rank - 1), "image sum": (1, rank - 1), "total": (0, rank)}.get(kind)
        self.case.output(**{self.name(): x.sum(*axes) if axes else x.cast(float32) if kind == "wide" else x})
        return x

    def epilogue(self, x: Value) -> Value:
        def operand(shape: list[int], dtype: torch.dtype | None = None) -> Value:
            return self.case.integers(self.name(), shape, dtype, self.layout())

        moves = [
            lambda y: y + layers.channel_vector(self.name(), y),
            lambda y: y + operand(y.shape),
            lambda y: y + operand(y.shape, self.case.real),
            lambda y: y + operand([y.shape[0], *[1] * (len(y.shape) - 2), y.shape[-1]]),
            lambda y: layers.add_relu(self.name(), y),
            self.frozen_norm,
            Value.relu,
            Value.relu,
            self.norm,
            self.norm,
            self.side_result,
        ]
        for _ in range(self.pick(0, 1, 1, 2, 2, 3)):
            x = self.pick(*moves)(x)
        return x

    def finish(self, y: Value) -> None:
        share, layout = self.pick(0, 0, 0.5, 1, 1), self.pick(self.layout(), self.layout(), "expanded")
        if inputs := [x for x in self.case.inputs if self.chance(share)]:
            self.case.train(y, inputs, layout)
        else:
            self.case.output(y=y)

    # The kinds of graph.

    def sequence(self) -> None:
        x = self.image()
        for _ in range(self.pick(1, 1, 2)):
            x = self.epilogue(self.pick(self.conv, self.conv, self.conv, self.conv, self.pool)(x))
            if self.chance(0.2):
                x = self.pool(x)
            self.is_exact = False
        self.finish(x)

    def resizing(self) -> None:
        """With programs on both sides, which forward and backward take as epilogues."""
        x = self.epilogue(self.image())
        factors = [1, 2, 0.5, 0.3, 0.04] if math.prod(x.shape) > 1 << 21 else [1, 2, 2, 4, 1.5, 2.3, 0.5, 0.3, 0.04]
        size = [max(1, int(side * self.pick(*factors))) for side in x.shape[1:-1]]
        self.is_exact = False
        self.finish(self.epilogue(x.interpolate(size, self.choices.note("sampling", self.pick(*SAMPLING_MODES)))))

    def raw_sums(self) -> None:
        """Two uses of the accumulator itself, with the least possible between them and the tensor cores."""
        x, filters = self.image(), self.choices.width()
        y = layers.conv("w", x, filters, Window.square(3) if self.chance(0.6) else self.window(x))
        layout = self.choices.note("layout", self.pick("dense", "planar", "planar", "sliced"))
        uses = [self.norm, lambda y: y.sum(0, 3), Value.relu, lambda y: y.cast(float32)]
        self.case.output(layout=layout, y=y, z=self.pick(*uses)(y))

    def lone_norm(self) -> None:
        y = self.norm(self.image())
        self.finish(self.pick(lambda: y, y.relu, lambda: layers.add_relu(self.name(), y))())

    def within_images(self) -> None:
        """A group, instance or layer norm, or a softmax, with or without a core on either side."""
        x = self.pick(self.conv, self.conv, lambda y: y)(self.image())
        width, pixels = x.shape[3], x.shape[1] * x.shape[2]
        # As in `norm`, each mean needs enough values.
        groups = [n for n in range(1, width + 1) if width % n == 0 and pixels * width >= 16 * n]
        kind = self.choices.note("statistics", self.pick("group", "group", "group", "instance", "layer", "softmax"))
        if kind == "softmax":
            y = (x * 0.125).softmax(self.pick(1, 3, 3))
        elif kind == "layer":
            y = layers.group_norm("norm", x, None) if width >= 16 else x
        else:
            y = layers.group_norm("norm", x, self.pick(*groups[-(kind == "instance") :])) if groups else x
        y = self.pick(lambda: y, y.relu, lambda: layers.add_relu(self.name(), y))()
        self.finish(self.conv(y) if self.chance(0.6) else y)

    def branches(self) -> None:
        """Two that meet, and a residual behind them."""
        x, width, stride = self.image(), self.choices.width(), self.pick(1, 1, 2)
        norm = self.pick(layers.frozen_norm, layers.frozen_norm, lambda _, y: y)
        windows = Window.square(self.pick(1, 3), stride), Window.square(1, stride)
        a, b = (norm(f"norm{i}", layers.conv(f"w{i}", x, width, window)) for i, window in enumerate(windows))
        self.finish(self.epilogue(a + b))

    def layers(self) -> None:
        """Narrow products, for the chain and for a weight gradient as a second stage."""
        x = self.image(self.pick(24, 64, 128, 256))
        for _ in range(self.pick(2, 2, 3)):
            x = layers.conv(self.name(), x, self.pick(16, 40, 64, 128, 128, 256))
            x = x + layers.channel_vector(self.name(), x) if self.chance(0.6) else x
            x = x.relu() if self.chance(0.7) else x
        self.finish(x)

    def computed_operands(self) -> None:
        """Programs on both sides of a 1x1, which may become prologues of its three products."""
        x = self.epilogue(self.image(self.pick(16, 24, 64, 72, 136, 256)))
        scale, shift = (layers.channel_vector(self.name(), x) + 1.0 for _ in range(2))
        x = self.case.pointwise("fma", x, scale, shift, dtype=self.case.dtype).relu()
        y = layers.conv("w", x, self.pick(16, 40, 64, 128, 200))
        self.case.train(self.pick(self.epilogue, self.norm)(y))

    def pieces(self) -> None:
        """Results of any kernels side by side, and any kernels on slices of that."""
        self.pixels[0] = min(self.pixels[0], 8)  # The oracle would need tens of gigabytes.
        x, axis = self.image(), self.choices.note("concat", self.pick(3, 3, 3, 3, 0, 1, 2))
        pieces, width = [], self.choices.width()
        for _ in range(self.pick(2, 2, 3)):
            source = self.pick(x, *pieces)
            filters = self.choices.width() if axis == 3 else width
            piece = layers.conv(self.name(), source, filters, Window.square(self.pick(1, 1, 3)))
            pieces.append(self.pick(self.epilogue, self.epilogue, lambda y: self.image(y.shape[3]))(piece))
        self.is_exact = False
        y = Value.concat(*pieces, axis=axis)
        start = self.pick(0, pieces[0].shape[3] if axis == 3 else 0, y.shape[3] // 2)
        y = self.pick(y, y, y.slice(3, start, y.shape[3]), y.slice(3, 0, pieces[0].shape[3]))
        self.finish(self.epilogue(self.pick(self.conv, self.conv, self.pool, self.norm, lambda y: y)(y)))

    def stage(self) -> None:
        x, width = self.image(), self.pick(8, 12, 16, 32, 64, 72)
        if self.chance(0.3) and math.prod(self.pixels) >= 16:
            return self.finish(layers.dense_block("b", x, width, 2))
        layer = self.pick(lambda _, y: self.norm(y), lambda _, y: y.relu(), lambda _, y: y)
        self.finish(layers.split_stage("s", x, width, layer))

    def border(self) -> None:
        mode = self.choices.note("padding", self.pick("reflect", "replicate", "circular"))
        x = self.pick(lambda y: layers.conv("w", y, self.choices.width()), self.epilogue)(self.image())
        self.finish(self.conv(x.extend(mode, *(self.pick(0, 1, 1, 2) for _ in range(4)))))

    def upsampled(self) -> None:
        """All sums are exact, in whatever order."""
        self.switches["fold_upsampling"] = self.chance(0.7)
        self.pixels[0] = min(self.pixels[0], 12)
        self.pixels[1:] = [(side + 1) // 2 for side in self.pixels[1:]]
        y = self.pick(Value.relu, lambda y: y)(self.image()).upsample(*self.pick((2, 2), (2, 2), (1, 2), (3, 2)))
        self.pixels = y.shape[:3]
        skip, width = self.image(), y.shape[3]
        if self.chance(0.3):
            y = layers.conv("w", skip, width, Window.square(self.pick(1, 3))) + y
        else:
            y = self.pick(y, y.concat(skip), skip.concat(y))
            y = layers.conv("w", y, self.choices.width(), Window.square(self.pick(1, 3, 3)))
        self.finish(y.relu() if self.chance(0.5) else y)

    def transposed(self) -> None:
        self.pixels[1:] = [(side + 1) // 2 for side in self.pixels[1:]]
        size, stride, padding = self.pick((2, 2, 0), (4, 2, 1), (3, 2, 1), (3, 1, 1), (1, 2, 0), (2, 3, 0))
        window = Window.square(size, stride, padding=padding, axes=len(self.pixels) - 1)
        self.finish(self.epilogue(layers.transposed_conv("w", self.image(), self.choices.width(), window)))

    def depthwise(self) -> None:
        """With programs on both sides. In backward, a norm behind it becomes its prologue."""
        x = self.epilogue(self.image())
        multiplier = self.choices.note("multiplier", self.pick(1, 1, 1, 1, 1, 2))
        self.finish(self.epilogue(layers.depthwise("w", x, self.window(x), multiplier)))

    def grouped(self) -> None:
        inputs, outputs = self.choices.note("group", self.pick((4, 4), (8, 8), (24, 24), (32, 32), (2, 16), (12, 6)))
        groups = self.pick(2, 3, 7) * (8 // math.gcd(inputs, outputs, 8) if self.chance(0.8) else 1)
        x = self.epilogue(self.image(groups * inputs))
        self.finish(self.epilogue(layers.conv("w", x, groups * outputs, self.window(x), groups=groups)))

    def other_axes(self) -> None:
        """Some of the other kinds, on rows or on volumes with about as many pixels."""
        batch, height, width = self.pixels
        axes = self.choices.note("axes", self.pick(1, 3, 3))
        self.pixels = [batch, height * width] if axes == 1 else [batch, 3 + height % 4, max(3, height // 4), width]
        self.pick(self.sequence, self.sequence, self.sequence, self.transposed, self.resizing, self.depthwise)()

    def gram(self) -> None:
        self.switches["gram"] = True
        shape = (*self.pixels, self.pick(24, 35, 64, 128))
        branch = Branch(
            self.case, "x", shape, self.pick(35, 72, 256), self.pick(1, 1, 2) if math.prod(self.pixels) > 200 else 1
        )
        y = layers.add_relu("residual", branch.y)
        self.case.train(y)
        branch.allow_backward(self.case.expected["dx"], self.case.inputs[-1].node.ball.value * (y.node.ball.value > 0))

    def quantized(self) -> None:
        dtype, self.case.tf32 = self.pick(*QUANTIZED), False
        x = self.image(dtype=dtype)
        y = layers.conv("w", x, self.choices.width(), self.window(x), dtype).cast(float32) * 0.125
        y = y + self.case.integers("residual", y.shape, dtype, self.layout()).cast(float32) if self.chance(0.5) else y
        y = self.side_result(y) if self.chance(0.3) else y.relu()
        self.case.output(y=y.cast(self.pick(dtype, dtype, self.case.dtype)))


def run_graph(choices: Choices, device: str) -> list[_core.Executable]:
    drawing = _Drawing(choices, device)
    kinds = {"sequence": 8, "raw_sums": 5, "lone_norm": 2, "branches": 3, "layers": 2, "gram": 1, "quantized": 2}
    kinds |= {"pieces": 4, "stage": 2, "border": 1, "upsampled": 2, "transposed": 3, "resizing": 3}
    kinds |= {"other_axes": 7, "within_images": 4, "depthwise": 6, "grouped": 5, "computed_operands": 5}
    getattr(drawing, choices.pick(*[kind for kind, weight in kinds.items() for _ in range(weight)]))()
    choices.note_rewrites(
        drawing.case.graph.recording,
        drawing.switches,
        device != "cpu" and (drawing.case.dtype.itemsize == 2 or drawing.case.tf32),
    )
    return [drawing.case.check(drawing.switches, may_spill=True, portable=None)]
