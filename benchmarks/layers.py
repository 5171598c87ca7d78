#!/usr/bin/env python3
"""Times single layers with their usual followers, fused and in eager PyTorch, over widths, windows and batches.

    layers.py --count 600 --json out.jsonl

Both are replayed as CUDA graphs, in bf16. A layer is too slow if it takes over 10% and 5 us longer fused; the exit
status is then 1. The layers are drawn from a seed, behind a few fixed ones.
"""

from __future__ import annotations

import argparse
import copy
import json
import multiprocessing
import os
import random
import statistics
import traceback
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
from torch import nn

import spotweld

STEPS_PER_REPLAY = 4
MOST_ELEMENTS, MOST_PRODUCTS = 2**26, 2**36
WIDTHS = (1, 3, 4, 8, 12, 16, 24, 32, 35, 48, 64, 64, 96, 128, 128, 192, 256, 256, 512, 768, 1024, 2048)
GROUP_WIDTHS = (1, 1, 1, 1, 4, 8, 16, 24, 32, 56)
FEATURES = (1, 10, 16, 64, 100, 256, 512, 666, 768, 1000, 1024, 2048, 3072, 4096, 11008, 25088)
ROWS = (1, 1, 2, 8, 32, 128, 256, 1024, 4096, 16384, 131072)
# Size, stride and dilation.
WINDOWS = [(1, 1, 1), (3, 1, 1)] * 4 + [(1, 2, 1), (3, 2, 1), (3, 2, 1), (3, 1, 2), (3, 1, 12), (5, 1, 1), (5, 2, 1)]
WINDOWS += [(7, 1, 1), (7, 2, 1), (9, 1, 1), (11, 4, 1), (2, 2, 1), (4, 2, 1), (4, 4, 1), (8, 8, 1), (16, 16, 1)]


@dataclass(frozen=True)
class Layer:
    inputs: int
    outputs: int
    batch: int
    image: int = 0  # Its height and width; 0 for a linear layer.
    size: int = 1  # 0 for no layer before the follower.
    stride: int = 1
    dilation: int = 1
    follower: str = "none"  # Or relu, gelu, norm. All but a norm follow a bias.
    train: bool = True  # Forward and backward, or forward alone in eval mode.
    input_grad: bool = True
    autocast: bool = False  # With fp32 parameters.
    channels_last: bool = True
    groups: int = 1

    def __str__(self) -> str:
        window = f"{self.size}x{self.size}/{self.stride} dilation {self.dilation} on {self.batch}x{self.image}^2"
        words = [
            f"conv {self.inputs}->{self.outputs}{f' in {self.groups} groups' * (self.groups > 1)} {window}"
            if self.image
            else f"linear {self.inputs}->{self.outputs} on {self.batch}"
        ]
        words += [self.follower, ("train" if self.input_grad else "train weights") if self.train else "infer"]
        words[0] = words[0] if self.size else f"{self.outputs} channels on {self.batch}x{self.image}^2"
        return ", ".join(words + ["autocast"] * self.autocast + ["NCHW"] * (not self.channels_last))

    @property
    def is_reasonable(self) -> bool:
        pixels = self.batch * max(self.image, 1) ** 2
        rows, weights = pixels // self.stride**2, self.inputs * self.outputs // self.groups * self.size**2
        fits = (
            max(pixels * self.inputs, rows * self.outputs, weights) <= MOST_ELEMENTS and rows * weights <= MOST_PRODUCTS
        )
        return fits and (not self.image or self.image >= self.size) and (self.follower != "norm" or rows > 3)

    def build(self) -> tuple[nn.Module, torch.Tensor]:
        options: dict[str, Any] = {"bias": self.follower != "norm", "device": "cuda"}
        if not self.size:
            first: nn.Module = nn.Identity()
        elif self.image:
            padding = 0 if self.size == self.stride else (self.size - 1) // 2 * self.dilation
            first = nn.Conv2d(
                self.inputs, self.outputs, self.size, self.stride, padding, self.dilation, self.groups, **options
            )
        else:
            first = nn.Linear(self.inputs, self.outputs, **options)
        norm = (nn.BatchNorm2d if self.image else nn.BatchNorm1d)(self.outputs, device="cuda")
        rest = {"none": [], "relu": [nn.ReLU(True)], "gelu": [nn.GELU()], "norm": [norm, nn.ReLU(True)]}[self.follower]
        model = nn.Sequential(first, *rest).train(self.train).to(torch.float32 if self.autocast else torch.bfloat16)
        x = torch.randn(self.batch, self.inputs, *[self.image] * 2 * bool(self.image), device="cuda").bfloat16()
        if self.image and self.channels_last:
            model, x = model.to(memory_format=torch.channels_last), x.to(memory_format=torch.channels_last)
        return model, x.requires_grad_(self.train and self.input_grad)


FIXED = [Layer(16, 768, 4, 224, 16, 16), Layer(3, 768, 64, 224, 16, 16, input_grad=False), Layer(4096, 4096, 1)]
FIXED += [replace(layer, autocast=True) for layer in FIXED]


def draw(count: int, seed: int, grouped: bool) -> list[Layer]:
    pick, layers = random.Random(seed).choice, dict.fromkeys([] if grouped else FIXED)
    while len(layers) < count:
        if pick(range(4)):
            batch, image = pick((1, 1, 2, 8, 32, 64, 256)), pick((1, 4, 7, 14, 14, 28, 32, 56, 64, 112, 224, 512))
            layer = Layer(pick(WIDTHS), pick(WIDTHS), batch, image, *pick(WINDOWS), channels_last=pick(range(3)) > 0)
        else:
            layer = Layer(pick(FEATURES), pick(FEATURES), pick(ROWS))
        follower, train = pick(("none", "none", "relu", "gelu", "norm")), pick(range(3)) > 0
        layer = replace(
            layer, follower=follower, train=train, input_grad=pick(range(4)) > 0, autocast=pick((False, True))
        )
        if not pick(range(8)):
            layer = replace(layer, inputs=layer.outputs, size=0, stride=1, dilation=1, follower="norm")
        if grouped:
            width = pick(GROUP_WIDTHS)
            groups = max(2, layer.inputs // width)
            layer = replace(layer, inputs=groups * width, outputs=groups * width, groups=groups)
        if layer.is_reasonable and (not grouped or (layer.image and layer.size)):
            layers[layer] = None
    return list(layers)[:count]


def prepare(layer: Layer) -> tuple[Callable[[], None], Callable[[], None]]:
    """A step in PyTorch and a fused one, both warm."""
    plain, x = layer.build()
    seeds: list[torch.Tensor] = []

    def step_of(model: nn.Module) -> Callable[[], None]:
        def step() -> None:
            with torch.autocast("cuda", torch.bfloat16, layer.autocast, False), torch.set_grad_enabled(layer.train):
                y = model(x)
            if layer.train:
                seeds[:] = seeds or [torch.randn_like(y)]
                torch.autograd.grad(y, [leaf for leaf in (x, *model.parameters()) if leaf.requires_grad], seeds)

        step()
        return step

    return step_of(plain), step_of(spotweld.fuse(copy.deepcopy(plain)))


def is_left_to_pytorch(layer: Layer) -> bool:
    with torch.autocast("cuda", torch.bfloat16, layer.autocast), torch.set_grad_enabled(layer.train):
        return any(
            item.op.startswith(("conv2d", "linear", "BatchNorm")) for item in spotweld.explain(*layer.build()).unfused
        )


def microseconds(step: Callable[[], None]) -> float:
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    for _ in range(STEPS_PER_REPLAY):
        step()
    graph.capture_end()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(6)]
    for event in events:
        graph.replay()
        event.record()
    events[-1].synchronize()
    return 1000 * min(map(torch.cuda.Event.elapsed_time, events, events[1:])) / STEPS_PER_REPLAY


def kernels(step: Callable[[], None]) -> list[tuple[str, float]]:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        step()
        torch.cuda.synchronize()
    return [(event.name[:48], event.device_time) for event in profile.events() if event.device_time]


def is_too_slow(row: dict[str, Any]) -> bool:
    return row["spotweld_us"] > max(1.1 * row["eager_us"], row["eager_us"] + 5)


def work(layers: list[Layer], warm: Any, clock: Any, rows: Any, profile: bool) -> None:
    """All processes compile side by side, and then take turns on the GPU."""
    torch.cuda.set_stream(torch.cuda.Stream())
    left = {layer: prepare(layer) and is_left_to_pytorch(layer) for layer in layers}
    if profile:
        kernels(prepare(layers[0])[1])
    torch.cuda.empty_cache()
    warm.wait()
    with clock:
        for layer in layers:
            eager, fused = prepare(layer)
            row = asdict(layer) | {
                "eager_us": microseconds(eager),
                "spotweld_us": microseconds(fused),
                "left": left[layer],
            }
            if is_too_slow(row):
                print(f"{row['spotweld_us']:9.1f} us for {row['eager_us']:8.1f}: {layer}", flush=True)
                row |= {"eager_kernels": kernels(eager), "kernels": kernels(fused)} if profile else {}
            rows.put(row)
        torch.cuda.empty_cache()


def report_errors(*args: Any) -> None:
    try:
        work(*args)
    except Exception:
        args[3].put(traceback.format_exc())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--count", type=int, default=600)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--grouped", action="store_true", help="draw depthwise and grouped convolutions instead")
    parser.add_argument("--jobs", type=int, default=min(os.cpu_count() or 1, 12), help="processes that compile")
    parser.add_argument("--profile", action="store_true", help="record the kernels of each layer that is too slow")
    parser.add_argument("--json", default=os.devnull, help="write one line per layer to this file")
    args = parser.parse_args()
    layers, forks = draw(args.count, args.seed, args.grouped), multiprocessing.get_context("fork")
    shared = forks.Barrier(args.jobs), forks.Lock(), (results := forks.Queue()), args.profile
    for job in range(args.jobs):
        forks.Process(target=report_errors, args=(layers[job :: args.jobs], *shared), daemon=True).start()
    rows = []
    with open(args.json, "w") as out:
        while len(rows) < len(layers):
            if isinstance(row := results.get(), str):
                raise SystemExit(row)
            print(json.dumps(row), file=out, flush=True)
            rows.append(row)
    slow, left = sum(map(is_too_slow, rows)), sum(bool(row["left"]) for row in rows)
    gain = statistics.geometric_mean(row["eager_us"] / row["spotweld_us"] for row in rows)
    print(f"{len(rows)} layers: {slow} too slow, {left} left to PyTorch, geometric mean {gain:.2f}x")
    return 1 if slow else 0


if __name__ == "__main__":
    raise SystemExit(main())
