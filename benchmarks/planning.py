"""What a new image size costs on the host: time, compiled kernels and memory.

It plans and compiles for an H100 but launches nothing, so it needs no GPU.
"""

from __future__ import annotations

import argparse
import gc
import os
import random
import statistics
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import torch
import torchvision
from torch import nn
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone

import spotweld
from spotweld import _core
from spotweld._fuse.plan import Plan


@contextmanager
def pretended_h100() -> Iterator[None]:
    """The tensors are on the CPU, and the plans' results stay unwritten."""
    executable = _core.Executable
    with (
        mock.patch.object(_core, "Executable", lambda graph, _, rewrites: executable(graph, "sm_90", rewrites)),
        mock.patch.object(Plan, "_run", lambda *_: None),
        mock.patch.object(Plan, "_block", lambda *_: torch.empty(0)),
        torch.autocast("cpu", torch.bfloat16),
    ):
        yield


def resnet(depths: list[int]) -> nn.Module:
    """Its weights are never touched, so they take no memory."""
    with torch.device("meta"):
        model = torchvision.models.ResNet(torchvision.models.resnet.Bottleneck, depths)
    return model.to(memory_format=torch.channels_last).to_empty(device="cpu")


def call_ms(model: nn.Module, shape: tuple[int, ...]) -> float:
    """Of this thread's own time, which other processes do not disturb."""
    x = torch.empty(shape, memory_format=torch.channels_last)
    start = time.thread_time()
    model(x)
    return 1e3 * (time.thread_time() - start)


def resident_megabytes() -> float:
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


def stream(name: str, model: nn.Module, count: int) -> None:
    """A detector's batches: the short side is 640 to 800 and the long one up to 1344, in steps of 32."""
    sizes = [(a, b) for a in range(640, 801, 32) for b in range(a, 1345, 32)]
    sizes = list(dict.fromkeys([*sizes, *(size[::-1] for size in sizes)]))
    sizes = random.Random(0).sample(sizes, count)
    before = _core.cache_usage()[1]
    call_ms(spotweld.fuse(model), (2, 3, *sizes[0]))
    first = _core.cache_usage()[1] - before
    times, memory = [], []
    for size in sizes[1:]:
        kernels = _core.cache_usage()[1]
        milliseconds = call_ms(model, (2, 3, *size))
        if _core.cache_usage()[1] == kernels:
            times.append(milliseconds)
        memory.append(resident_megabytes())
    print(
        f"{name}, {count} sizes: {first} kernels for the first and {_core.cache_usage()[1] - before} for all; "
        f"a size that compiles nothing takes {statistics.median(times):.0f} ms, at most {max(times):.0f}; "
        f"{memory[len(memory) // 2]:.0f} MB half way and {memory[-1]:.0f} MB at the end"
    )


def depth() -> None:
    def second_size_ms(factor: int) -> float:
        model = spotweld.fuse(resnet([factor * blocks for blocks in (3, 4, 6, 3)]))
        call_ms(model, (256, 3, 224, 224))
        return call_ms(model, (255, 3, 224, 224))

    for factor in (1, 10):
        milliseconds = min(second_size_ms(factor) for _ in range(4))  # Only the first compiles.
        print(f"ResNet-50's blocks x{factor}: a new batch size takes {milliseconds:.0f} ms")


def steps(count: int) -> None:
    model, memory = spotweld.fuse(resnet([3, 4, 6, 3])), []
    x = torch.empty((256, 3, 224, 224), memory_format=torch.channels_last)
    for step in range(1, count + 1):
        torch.autograd.grad(model(x).sum(), list(model.parameters()))
        if step in (count // 10, count):
            memory.append(f"{resident_megabytes():.0f} MB after {step} steps")
    print("ResNet-50:", ", ".join(memory))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, default=200)
    parser.add_argument("--steps", type=int, default=2000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as os.environ["SPOTWELD_CACHE_DIR"], pretended_h100():
        backbone = resnet_fpn_backbone(backbone_name="resnet50", weights=None).to(memory_format=torch.channels_last)
        stream("A detector's frozen-norm ResNet-50", backbone.body, options.sizes)
        depth()
        steps(options.steps)


if __name__ == "__main__":
    main()
