"""`spotweld bench`."""

from __future__ import annotations

import copy
import functools
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

import spotweld
from spotweld._cli.models import find_model
from spotweld._torch import tree_leaves

_WARM_UP = 4  # Spotweld records a CUDA graph at a plan's third call.


def bench(
    name: str,
    batch: int | None,
    size: int | None,
    device: str | None,
    dtype: str | None,
    steps: int,
    training: bool,
    compile: bool,
) -> None:
    device = device or ("cuda" if torch.cuda.is_available() else "cpu")
    on_gpu = device == "cuda"
    if on_gpu and not torch.cuda.is_available():
        raise spotweld.Error("bench: PyTorch sees no GPU; `spotweld info` says what is missing")
    narrow = dtype if dtype in ("int8", "float8_e4m3") else None
    training &= not narrow
    batch = batch or (64 if on_gpu else 8)
    dtype = dtype if dtype and not narrow else "bfloat16" if on_gpu else "float32"
    build = find_model(name)
    with _failing_as(f"cannot build {name}"):
        found = build()
        model = found.model.to(device).train(training)
    size = size or found.size
    with _failing_as(f"cannot make a batch of {batch} inputs of size {size}"):
        inputs = found.inputs(batch, size, device)
    torch.backends.cudnn.benchmark = True

    def step(subject: Callable[..., Any]) -> None:
        with torch.autocast(device, getattr(torch, dtype), dtype != "float32"), torch.set_grad_enabled(training):
            outputs = tree_leaves(subject(*inputs))
        if training:
            torch.autograd.backward([y.float().mean() for y in outputs if isinstance(y, Tensor) and y.requires_grad])

    contenders: dict[str, Callable[[nn.Module], Any]] = {"PyTorch": lambda plain: plain}
    contenders |= {"torch.compile": torch.compile} if compile else {}
    contenders["Spotweld"] = spotweld.fuse
    if narrow:
        contenders[narrow] = lambda plain: spotweld.quantize(plain, [found.inputs(min(batch, 8), size, device)], narrow)

    where = torch.cuda.get_device_name() if on_gpu else f"the CPU, {torch.get_num_threads()} threads"
    print(f"{found.name}, {'training' if training else 'inference'}, batch {batch}, {size}x{size}, {dtype}, on {where}")
    print(f"{'':14}{'first step, s':>14}{'step, ms':>12}{'speed':>8}" + (f"{'memory, MB':>13}" if on_gpu else ""))
    times: list[float] = []
    for contender, prepare in contenders.items():
        with _failing_as(f"{found.name} fails in {contender}"):
            twin = copy.deepcopy(model)
            first, later, peak = _measure(functools.partial(step, prepare(twin)), twin, steps, on_gpu)
        times.append(later)
        memory = f"{peak / 1e6:13.0f}" if on_gpu else ""
        print(f"{contender:14}{first:14.2f}{later * 1e3:12.2f}{times[0] / later:7.2f}x{memory}", flush=True)
    if narrow:
        with torch.autocast(device, getattr(torch, dtype), dtype != "float32"), torch.no_grad():
            layers = spotweld.explain(twin, *inputs).layers
        print(f"{sum(not layer.reason for layer in layers)} of {len(layers)} fused layers run in {narrow}")


@contextmanager
def _failing_as(what: str) -> Iterator[None]:
    """A model's own code may raise anything at a name or a size that it does not expect."""
    try:
        yield
    except Exception as error:
        raise spotweld.Error(f"bench: {what}: {str(error) or type(error).__name__}") from error


def _measure(step: Callable[[], None], model: nn.Module, steps: int, on_gpu: bool) -> tuple[float, float, int]:
    """The seconds of the first step and of a later one, and the bytes of GPU memory that a later one adds."""

    def seconds(count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            step()
            model.zero_grad()
        if on_gpu:
            torch.cuda.synchronize()
        return (time.perf_counter() - start) / count

    first = seconds(1)
    if not on_gpu:
        return first, statistics.median(seconds(1) for _ in range(steps)), 0
    seconds(_WARM_UP)
    torch.cuda.reset_peak_memory_stats()
    resting = torch.cuda.memory_allocated()
    # Waiting after every step would keep the host from running ahead, as it does in training.
    return first, seconds(steps), torch.cuda.max_memory_allocated() - resting
