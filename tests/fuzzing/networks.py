"""Small networks through `fuse`, against PyTorch in the same types and in fp64."""

import copy
import math
from contextlib import contextmanager
from unittest import mock

import torch
import torch.nn.functional as F
from torch import bfloat16, float16, float32, nn
from torchvision.ops import FrozenBatchNorm2d

import spotweld
from fuzzing.choices import Choices
from spotweld import _core
from spotweld._fuse.lowering import speed
from spotweld._fuse.node import FusedNode
from support.comparison import Net
from support.machine_code import check_machine_code
from support.memory import POISON
from support.modules import disturb

SLACK = 6  # How many times PyTorch's worst error any element's may be.

_FORMULAS = [
    lambda: Net(lambda _, x: x + x.sin() ** 2),
    lambda: Net(lambda _, x: (x.square() + 1).log() - x.tanh().exp()),
]
_KINKED_FORMULAS = [
    lambda: Net(lambda _, x: x.clamp(-1, 2).abs()),
    lambda: Net(lambda _, x: torch.where(x > 0, x, x.tanh()).maximum(x / 4)),
]


def _over_channels(norm: nn.Module) -> nn.Module:
    return Net(lambda m, x: m.norm(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2), norm=norm)


class Drawing:
    def __init__(self, choices: Choices) -> None:
        self.choices, self.pick, self.chance = choices, choices.pick, choices.chance
        # A ReLU that rounds the other way moves some of a gradient's elements as far as a fault would.
        self.is_smooth = self.chance(0.6)
        self.norms = self.pick(
            (nn.BatchNorm2d,),
            (FrozenBatchNorm2d,),
            (nn.BatchNorm2d, lambda c: nn.BatchNorm2d(c).eval()),
            (self.group_norm, self.group_norm, lambda c: _over_channels(nn.LayerNorm(c, 0.1))),
        )

    def group_norm(self, channels: int) -> nn.Module:
        """Its eps keeps a group of few values well conditioned."""
        if ("pixels", "tiny") not in self.choices.features and self.chance(0.3):
            return nn.InstanceNorm2d(channels, 0.1, affine=self.chance(0.7), track_running_stats=self.chance(0.3))
        return nn.GroupNorm(math.gcd(channels, self.pick(1, 4, 32)), channels, 0.1)

    def activation(self) -> nn.Module:
        if self.is_smooth:
            return self.pick(
                nn.SiLU, nn.GELU, nn.Tanh, nn.Sigmoid, nn.Softplus, nn.Mish, nn.ELU, nn.Identity, *_FORMULAS
            )()
        if self.chance(0.2):
            return self.pick(nn.PReLU, nn.SELU, *_KINKED_FORMULAS)()
        return self.pick(nn.ReLU, nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.Hardswish, nn.Hardsigmoid)(
            inplace=self.chance(0.5)
        )

    def unit(self, inputs: int, outputs: int, stride: int = 1) -> nn.Module:
        size, has_norm = self.pick(1, 1, 3), self.chance(0.7)
        kind = nn.ConvTranspose2d if self.chance(0.2) else nn.Conv2d
        groups = inputs if outputs % inputs == 0 and outputs <= 2 * inputs and self.chance(0.2) else 1
        conv = kind(inputs, outputs, size, stride, size // 2, groups=groups, bias=not has_norm)
        return nn.Sequential(conv, self.pick(*self.norms)(outputs) if has_norm else nn.Identity())

    def resizing(self, may_shrink: bool) -> nn.Module:
        factor = self.pick(2, 2, (1.5, 2), (2, 0.75) if may_shrink else 2.5)
        modes = {"mode": "nearest"}, {"mode": "bilinear"}, {"mode": "bilinear", "align_corners": True}, {"mode": "area"}
        return nn.Upsample(scale_factor=factor, **self.pick(*modes))

    def network(self, inputs: int, may_shrink: bool) -> nn.Module:
        width, stride = self.choices.width(), self.pick(1, 1, 2) if may_shrink else 1
        parts = {"stem": nn.Sequential(self.unit(inputs, width, stride), self.activation())}
        if self.chance(0.25):
            # On a GPU, PyTorch 2.11's gradient of a channels-last average forgets its padding.
            average = nn.Sequential(nn.ZeroPad2d(1), nn.AvgPool2d(3, 1))
            parts["stem"].append(average if self.is_smooth else nn.MaxPool2d(3, 1, 1))
        if self.chance(0.2):
            parts["stem"].append(self.resizing(may_shrink))
        parts["body"] = self.unit(width, width)
        parts["side"] = self.unit(width, width) if self.chance(0.6) else nn.Identity()
        kind = self.pick("stem", "residual", "heads", "heads", "halves", "dense", "shuffle")
        parts["tail"] = self.unit(2 * width, width) if kind in ("halves", "dense") else nn.Identity()
        forwards = {
            "stem": lambda m, x: [m.stem(x)],
            "residual": lambda m, x: [m.last(m.body(h := m.stem(x)) + m.side(h))],
            "heads": lambda m, x: [m.last(m.body(h := m.stem(x))), m.side(h).mean((2, 3))],
            "halves": lambda m, x: [m.tail(torch.cat([*(h := m.stem(x)).chunk(2, 1)[::-1], m.last(m.body(h))], 1))],
            "dense": lambda m, x: [torch.cat([h := m.stem(x), g := m.body(h), m.tail(torch.cat([h, g], 1))], 1)],
            "shuffle": lambda m, x: [
                F.pixel_shuffle(torch.cat([m.body(F.pad(m.stem(x), [1] * 4, "replicate"))] * 4, 1), 2)
            ],
        }
        return disturb(Net(forwards[kind], last=self.activation(), **parts))


def at_any_speed():
    """A slow kernel must be right too."""
    return mock.patch.multiple(speed, first_slow_op=lambda *_: None, is_clear_gain=lambda *_: True)


@contextmanager
def filled_memory(byte: int, executables: set[_core.Executable]):
    """Fills all that a plan allocates, and notes what runs."""
    allocate, block, run = FusedNode.allocate, FusedNode._block, FusedNode._run

    def filled(tensor):
        tensor.untyped_storage().fill_(byte)
        return tensor

    with mock.patch.multiple(
        FusedNode,
        allocate=lambda *args: list(map(filled, allocate(*args))),
        _block=lambda *args: filled(block(*args)),
        _run=lambda plan, segment, *args: executables.add(segment.executable) or run(plan, segment, *args),
    ):
        yield


def _step(model, x, autocast, part, is_fused=False):
    """Named results. `part` chooses the one output that gets a seed, and the leaves of a partial backward pass."""
    with torch.autocast(x.device.type, autocast, autocast is not None):
        outputs = model(x)
    results = {f"output {i}": y.detach() for i, y in enumerate(outputs)}
    results |= {f"buffer {name}": buffer.clone() for name, buffer in model.named_buffers()}
    leaves = {name: leaf for name, leaf in [("input", x), *model.named_parameters()] if leaf.requires_grad}
    generator = torch.Generator().manual_seed(0)
    seeds = [(torch.randint(-8, 9, y.shape, generator=generator) / 8).to(y) for y in outputs]
    used, names = part(len(outputs), list(leaves))
    # On the CPU, PyTorch 2.11's channels-last group norm crashes if its operand's gradient is not asked for.
    some = {name: leaves[name] for name in names} if is_fused else leaves
    partial = torch.autograd.grad(outputs[used], list(some.values()), seeds[used], retain_graph=True, allow_unused=True)
    seeds = [seed * (i == used) for i, seed in enumerate(seeds)]
    whole = torch.autograd.grad(outputs, list(leaves.values()), seeds, allow_unused=True)
    results |= {f"partial {name}": g for name, g in zip(some, partial, strict=True) if name in names and g is not None}
    return results | {f"gradient {name}": g for name, g in zip(leaves, whole, strict=True) if g is not None}


def _distance(a, b):
    return (a.double() - b.double()).abs().max().item()


def _compare(ours, theirs, exact, eps, is_smooth):
    assert ours.keys() == theirs.keys(), f"got {list(ours)}, and PyTorch {list(theirs)}"
    # A vector of a few sums may be right in PyTorch by luck, so the parameters share their yardstick.
    sums = [name for name in exact if name.startswith("gradient") and not name.endswith("input")]
    for name, got in ours.items():
        like = theirs[name]
        assert (got.dtype, got.shape) == (like.dtype, like.shape), name
        kind, _, leaf = name.partition(" ")
        if kind == "output":
            strides = [(a, b) for n, a, b in zip(got.shape, got.stride(), like.stride(), strict=True) if n > 1]
            assert all(a == b for a, b in strides), f"{name} has the strides {got.stride()}, not {like.stride()}"
        peers = sums if kind in ("gradient", "partial") and leaf != "input" else [name]
        allowed = max(SLACK * _distance(theirs[n], exact[n]) + 2 * eps * exact[n].abs().max().item() for n in peers)
        if kind == "partial":  # The same forward pass, so also the same side of every kink.
            error = _distance(got, ours[f"gradient {leaf}"])
        elif kind == "gradient" and not is_smooth:
            error = 0 if got.isfinite().all() else torch.inf
        else:
            error = _distance(got, exact[name])
        assert error <= allowed, f"{name} is off by {error:.3g}, and may be by {allowed:.3g}"


@at_any_speed()
def run_network(choices: Choices, device: str) -> list[_core.Executable]:
    torch.manual_seed(choices.seed)
    narrow, has_autocast = choices.pick(bfloat16, bfloat16, float16, float16, float32), choices.chance(0.6)
    autocast = narrow if has_autocast and narrow != float32 else None
    dtype = float32 if autocast else narrow
    drawing, inputs, (batch, *sides) = Drawing(choices), choices.width(), choices.pixels(may_be_large=device != "cpu")
    model = drawing.network(inputs, ("pixels", "tiny") not in choices.features).to(device, dtype)
    x = torch.randn(batch, inputs, *sides).to(device, choices.pick(dtype, narrow))
    if choices.note("layout", choices.pick("dense", "dense", "planar")) == "dense":
        model, x = model.to(memory_format=torch.channels_last), x.to(memory_format=torch.channels_last)
    x.requires_grad_(choices.chance(0.5))
    output, share, switches = choices.pick(0, -1), choices.pick(0.3, 0.6, 1), choices.switches()
    switches |= {"gram": True} if choices.chance(0.3) else {}

    def part(outputs, leaves):
        return output % outputs, leaves[int(len(leaves) * (1 - share)) :]

    with torch.backends.cudnn.flags(enabled=False):  # It takes long to choose its kernels for each new size.
        exact = _step(copy.deepcopy(model).double(), x.detach().double().requires_grad_(x.requires_grad), None, part)
    theirs, runs, executables = _step(copy.deepcopy(model), x, autocast, part), [], set()
    for byte in (POISON, 0):
        with filled_memory(byte, executables):
            runs.append(_step(spotweld.fuse(copy.deepcopy(model), rewrites=switches), x, autocast, part, True))
    _compare(
        runs[0],
        theirs,
        exact,
        torch.finfo(narrow).eps if device == "cpu" else max(torch.finfo(narrow).eps, 2**-10),
        drawing.is_smooth,
    )

    with torch.autocast(device, autocast, autocast is not None):
        report = spotweld.explain(spotweld.fuse(model, rewrites=switches), x)
    if not any(item.op.startswith("conv") for item in report.unfused):  # cuDNN's gradients need not repeat.
        for name, first in runs[0].items():
            assert torch.equal(first, runs[1][name]), f"{name} changed in a second run"
    for plan in report.plans:
        choices.note_rewrites(plan._graph._recording, switches, device != "cpu" and narrow != float32)
    for executable in executables:
        check_machine_code(executable, may_spill=True)
    return list(executables)
