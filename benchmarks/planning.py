"""What a new image size costs: time on the host, compiled kernels and memory.

Steps are forward and backward, under bf16 autocast. Without a GPU it plans and compiles for an H100 but launches
nothing.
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
from torch.utils._pytree import tree_leaves
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone

import spotweld
from spotweld import _core
from spotweld._fuse.node import FusedNode

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@contextmanager
def pretended_h100() -> Iterator[None]:
    """The tensors are on the CPU, and the plans' results stay unwritten."""
    plain = _core.Recording.compile
    with (
        mock.patch.object(_core.Recording, "compile", lambda records, _, **options: plain(records, "sm_90", **options)),
        mock.patch.object(FusedNode, "_run", lambda *_: None),
        mock.patch.object(FusedNode, "_block", lambda *_: torch.empty(0)),
        torch.autocast("cpu", torch.bfloat16),
    ):
        yield


def resnet(depths: list[int]) -> nn.Module:
    """Its weights are left as they are found, so that on the CPU they take no memory."""
    with torch.device("meta"):
        model = torchvision.models.ResNet(torchvision.models.resnet.Bottleneck, depths)
    return model.to(memory_format=torch.channels_last).to_empty(device=DEVICE)


def step_ms(model: nn.Module, shape: tuple[int, ...]) -> float:
    """The forward call, which plans both passes. It counts this thread's own time, which others do not disturb."""
    x = torch.empty(shape, device=DEVICE, memory_format=torch.channels_last)
    start = time.thread_time()
    y = model(x)
    milliseconds = 1e3 * (time.thread_time() - start)
    ends = [end for end in tree_leaves(y) if end.requires_grad]
    leaves = [weight for weight in model.parameters() if weight.requires_grad]
    torch.autograd.grad(ends, leaves, list(map(torch.empty_like, ends)))
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return milliseconds


def memory() -> str:
    """The GPU's is all that the driver has given out, so nothing else may be running."""
    gc.collect()
    host = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    free, total = torch.cuda.mem_get_info() if DEVICE == "cuda" else (0, 0)
    return f"{host / 1e6:.0f} MB on the host" + (f" and {(total - free) / 1e6:.0f} MB on the GPU" if total else "")


def stream(name: str, model: nn.Module, count: int) -> None:
    """A detector's batches: the short side is 640 to 800 and the long one up to 1344, in steps of 32."""
    sizes = [(a, b) for a in range(640, 801, 32) for b in range(a, 1345, 32)]
    sizes = list(dict.fromkeys([*sizes, *(size[::-1] for size in sizes)]))
    sizes = random.Random(0).sample(sizes, count)
    before = _core.cache_usage()[1]
    step_ms(spotweld.fuse(model), (2, 3, *sizes[0]))
    first = _core.cache_usage()[1] - before
    times = []
    for seen, size in enumerate(sizes[1:], 2):
        kernels = _core.cache_usage()[1]
        milliseconds = step_ms(model, (2, 3, *size))
        if _core.cache_usage()[1] == kernels:
            times.append(milliseconds)
        if seen % max(1, count // 4) == 0:
            print(f"{name}, after {seen} sizes: {memory()}")
    print(
        f"{name}: {first} kernels for the first size and {_core.cache_usage()[1] - before} for all; "
        f"a size that compiles nothing takes {statistics.median(times):.0f} ms, at most {max(times):.0f}"
    )


def depth() -> None:
    def second_size_ms(factor: int) -> float:
        model = spotweld.fuse(resnet([factor * blocks for blocks in (3, 4, 6, 3)]))
        step_ms(model, (64, 3, 224, 224))
        return step_ms(model, (63, 3, 224, 224))

    for factor in (1, 10):
        milliseconds = min(second_size_ms(factor) for _ in range(4))  # Only the first compiles.
        print(f"ResNet-50's blocks x{factor}: a new batch size takes {milliseconds:.0f} ms")


def steps(count: int) -> None:
    model = spotweld.fuse(resnet([3, 4, 6, 3]))
    for step in range(1, count + 1):
        step_ms(model, (32, 3, 224, 224))
        if step in (count // 10, count):
            print(f"ResNet-50, after {step} steps: {memory()}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, default=200)
    parser.add_argument("--steps", type=int, default=2000)
    options = parser.parse_args()
    machine = torch.autocast("cuda", torch.bfloat16) if DEVICE == "cuda" else pretended_h100()
    with tempfile.TemporaryDirectory() as os.environ["SPOTWELD_CACHE_DIR"], machine:
        backbone = resnet_fpn_backbone(backbone_name="resnet50", weights=None).body
        stream("A detector's ResNet-50", backbone.to(DEVICE, memory_format=torch.channels_last), options.sizes)
        steps(options.steps)
        depth()


if __name__ == "__main__":
    main()
