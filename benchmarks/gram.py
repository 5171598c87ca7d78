#!/usr/bin/env python3
"""Checks the Gram rewrite against the ordinary path on trained weights and real photographs.

    gram.py layers                  each 1x1 convolution with its training norm, on its real input and gradient
    gram.py network                 the whole network, on the CPU
    gram.py export few.pt           a few layers' data in one small file ...
    gram.py layers --file few.pt    ... to check on a machine without a network

The weights are timm's resnet50.a1_in1k; the photographs ship with scikit-image and scikit-learn. An error is the
relative L2 distance from PyTorch in fp64. Layers run in bf16, on the GPU if there is one, and the exit status is 1 if
the rewrite makes an error both twice as large as the ordinary path's and larger than one rounding to bf16, or if
it changes nothing in some layer.
"""

from __future__ import annotations

import argparse
import copy
import itertools
import statistics
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.transforms import v2

import spotweld

EXPORTED = ["layer1.0.conv3", "layer2.0.downsample.0", "layer3.2.conv3", "layer4.2.conv3"]
EXPORT_BYTES = 19_500_000
BF16_ROUNDING = 2**-8


@dataclass(frozen=True)
class Pair:
    """A convolution and its norm, with the input and the output's gradient that they met inside the network."""

    name: str
    stride: int
    weight: Tensor
    gain: Tensor
    bias: Tensor
    x: Tensor
    dy: Tensor

    def module(self) -> nn.Module:
        outputs, inputs = self.weight.shape[:2]
        conv, norm = nn.Conv2d(inputs, outputs, 1, self.stride, bias=False), nn.BatchNorm2d(outputs)
        for parameter, value in ((conv.weight, self.weight), (norm.weight, self.gain), (norm.bias, self.bias)):
            parameter.data.copy_(value)
        return nn.Sequential(conv, norm)

    def within(self, budget: int) -> Pair:
        """The same on as many images as fit in so many bytes."""
        count = (budget - self.weight.nbytes) // (self.x[0].nbytes + self.dy[0].nbytes)
        if count < 1:
            raise SystemExit(f"error: not one image of {self.name} fits in {budget} bytes; export fewer layers")
        return replace(self, x=self.x[:count].clone(), dy=self.dy[:count].clone())


def photographs(count: int) -> Tensor:
    from skimage import data
    from sklearn.datasets import load_sample_images

    colour = [data.astronaut(), data.chelsea(), data.coffee(), data.rocket(), data.stereo_motorcycle()[0]]
    photos = [*colour, *load_sample_images().images, data.camera()]
    crop = v2.Compose([v2.ToImage(), v2.RGB(), v2.RandomResizedCrop(224, (0.3, 1)), v2.ToDtype(torch.float64, True)])
    torch.manual_seed(0)
    x = torch.stack([crop(photo.copy()) for photo in itertools.islice(itertools.cycle(photos), count)])
    return v2.functional.normalize(x, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225])


def trained(images: int) -> tuple[nn.Module, Tensor, Tensor]:
    """The network in training mode, a batch, and as its labels the network's own guesses."""
    import timm

    model, x = timm.create_model("resnet50.a1_in1k", pretrained=True), photographs(images)
    with torch.no_grad():
        labels = model.eval()(x.float()).argmax(1)
    return model.train(), x, labels


def record_pairs(images: int) -> Iterator[Pair]:
    model, x, labels = trained(images)
    # In a ResNet, each convolution is registered just before its norm, and all but the stem's follow a norm.
    neighbours = itertools.pairwise(model.named_modules())
    pairs = [(name, conv, norm) for (name, conv), (_, norm) in neighbours if getattr(conv, "kernel_size", 0) == (1, 1)]
    seen: dict[nn.Module, Tensor] = {}

    def keep_input(conv: nn.Module, args: tuple[Tensor]) -> None:
        seen[conv] = args[0].detach().bfloat16()

    def keep_gradient(norm: nn.Module, _: object, y: Tensor) -> Tensor:
        y.register_hook(lambda dy: seen.update({norm: dy.bfloat16()}))
        return y.clone()  # The add and the ReLU that follow work in place.

    for _, conv, norm in pairs:
        conv.register_forward_pre_hook(keep_input)
        norm.register_forward_hook(keep_gradient)
    F.cross_entropy(model(x.float()), labels).backward()
    for name, conv, norm in pairs:
        weight = conv.weight.data.bfloat16()
        yield Pair(name, conv.stride[0], weight, norm.weight.data, norm.bias.data, seen[conv], seen[norm])


def distance(got: Tensor, want: Tensor) -> float:
    return float((got.double() - want).norm() / want.norm())


def run_pair(module: nn.Module, x: Tensor, dy: Tensor) -> list[Tensor]:
    """The output, and the gradients of the input, the weight and the gain."""
    x = x.detach().contiguous(memory_format=torch.channels_last).requires_grad_()
    with torch.autocast(x.device.type, torch.bfloat16, enabled=x.dtype == torch.bfloat16):
        y = module(x)
    return [y.detach(), *torch.autograd.grad(y, [x, module[0].weight, module[1].weight], dy)]


def pair_errors(pair: Pair, device: str) -> list[list[float]]:
    """The ordinary path's errors, then the rewrite's."""
    want = run_pair(pair.module().double(), pair.x.double(), pair.dy.double())
    errors = []
    for gram in (False, True):
        module = spotweld.fuse(pair.module().to(device), rewrites={"gram": gram})
        got = [t.cpu() for t in run_pair(module, pair.x.to(device), pair.dy.to(device))]
        # One figure for the whole output would hide a single channel whose variance came out wrong.
        channel = max(map(distance, got[0].unbind(1), want[0].unbind(1)))
        errors.append([channel, *map(distance, got, want)])
    return errors


def check_layers(pairs: list[Pair]) -> int:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    columns = ("worst channel", "output", "input gradient", "weight gradient", "gain gradient")
    print(f"{f'ordinary, Gram on {device}':34}", *(f"{column:>17}" for column in columns))
    rows, failed = [], 0
    for pair in pairs:
        ordinary, gram = pair_errors(pair, device)
        rows.append(row := list(zip(ordinary, gram, strict=True)))
        worse = not all(new <= max(2 * old, BF16_ROUNDING) for old, new in row)
        verdict = ["WORSE"] if worse else ["NOT REWRITTEN"] if ordinary == gram else []
        failed += bool(verdict)
        label = f"{pair.name} {pair.weight.shape[1]}>{pair.weight.shape[0]}"
        print(f"{label:34}", *(f"  {old:.1e} {new:.1e}" for old, new in row), *verdict, flush=True)
    for label, summary in (("median", statistics.median), ("largest", max)):
        totals = ([summary(side) for side in zip(*column, strict=True)] for column in zip(*rows, strict=True))
        print(f"{label:34}", *(f"  {old:.1e} {new:.1e}" for old, new in totals))
    return 1 if failed else 0


def run_network(model: nn.Module, x: Tensor, labels: Tensor, bf16: bool = False) -> list[Tensor]:
    """The logits, all running variances as one tensor, and each parameter's gradient."""
    with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
        y = model(x.contiguous(memory_format=torch.channels_last))
    gradients = torch.autograd.grad(F.cross_entropy(y.to(x.dtype), labels), list(model.parameters()))
    variances = [buffer for name, buffer in model.named_buffers() if name.endswith("running_var")]
    return [y.detach(), torch.cat(variances), *gradients]


def check_network(images: int) -> None:
    model, x, labels = trained(images)
    want = run_network(copy.deepcopy(model).double(), x, labels)
    # Flipped ReLUs make the gradients' errors large and erratic for everyone: read them beside PyTorch's.
    print(f"{'':14}", *(f"{column:>15}" for column in ("logits", "variances", "median gradient", "worst gradient")))
    for bf16 in (False, True):
        for name, gram in (("PyTorch", None), ("ordinary", False), ("Gram", True)):
            net = copy.deepcopy(model)
            if gram is not None:
                spotweld.fuse(net, rewrites={"gram": gram})
            logits, variances, *gradients = map(distance, run_network(net, x.float(), labels, bf16), want)
            errors = logits, variances, statistics.median(gradients), max(gradients)
            print(f"{'bf16' if bf16 else 'fp32'} {name:9}", *(f"{error:15.1e}" for error in errors), flush=True)


def export(path: Path, names: list[str], images: int) -> None:
    pairs = {pair.name: pair for pair in record_pairs(images)}
    if unknown := set(names) - set(pairs):
        raise SystemExit(f"error: no layer {', '.join(unknown)}; there are {', '.join(pairs)}")
    torch.save([vars(pairs[name].within(EXPORT_BYTES // len(names))) for name in names], path)
    print(f"wrote {path}, {path.stat().st_size / 1e6:.1f} MB")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--images", type=int, default=16, help="the batch size")
    modes = parser.add_subparsers(dest="mode", required=True)
    modes.add_parser("layers").add_argument("--file", type=Path, help="written by export")
    modes.add_parser("network")
    exporting = modes.add_parser("export")
    exporting.add_argument("file", type=Path)
    exporting.add_argument("--layers", nargs="+", default=EXPORTED)
    args = parser.parse_args()
    if args.mode == "layers":
        pairs = (Pair(**fields) for fields in torch.load(args.file)) if args.file else record_pairs(args.images)
        return check_layers(list(pairs))
    if args.mode == "network":
        check_network(args.images)
    else:
        export(args.file, args.layers, args.images)
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
