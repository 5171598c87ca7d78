"""The state of the process and the thread that decides whether a call is fused, and how."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from spotweld import _buckets, _torch

DISABLED = "SPOTWELD_DISABLE is set"


class _Thread(threading.local):
    def __init__(self) -> None:
        self.is_disabled = False
        self.is_exporting = False


thread = _Thread()


@contextmanager
def disabled() -> Iterator[None]:
    """Inside it, this thread runs fused models as plain ones."""
    before, thread.is_disabled = thread.is_disabled, True
    try:
        yield
    finally:
        thread.is_disabled = before


@contextmanager
def exporting() -> Iterator[None]:
    """Inside it, a plan takes all the ops that it can, whether that pays or not. There will be no gradients."""
    before, thread.is_exporting = thread.is_exporting, True
    try:
        yield
    finally:
        thread.is_exporting = before


def is_disabled() -> bool:
    """For the whole process."""
    return os.environ.get("SPOTWELD_DISABLE", "") not in ("", "0")


def is_intercepted() -> bool:
    """Whether something wants to see each op, which a plan would hide from it."""
    count = _torch.count_function_modes()
    return bool(
        _torch.is_transformed()
        or _torch.is_jit_tracing()
        or _torch.count_dispatch_modes()
        or (count and not all(_torch.is_default_device(_torch.function_mode_at(i)) for i in range(count)))
    )


def autocast() -> tuple[Any, Any]:
    """Its type on a GPU and on the CPU, or False."""
    cuda = torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda")
    return cuda, torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu")


@contextmanager
def autocasting(dtypes: tuple[Any, Any]) -> Iterator[None]:
    """Brings back what `autocast` has returned."""
    with ExitStack() as stack:
        for device, dtype, now in zip(("cuda", "cpu"), dtypes, autocast(), strict=True):
            if dtype != now:
                stack.enter_context(torch.autocast(device, dtype or None, bool(dtype)))
        yield


def allows_tf32(is_convolution: bool) -> bool:
    """Whether PyTorch's switches let a GPU round such an op's fp32 operands."""
    conv, matmul = _torch.fp32_precisions()
    return (conv if is_convolution else matmul) == "tf32" and os.environ.get("NVIDIA_TF32_OVERRIDE") != "0"


def current() -> tuple[object, ...]:
    """The settings that change what every call does. A trace belongs to one state of them."""
    world = _torch.world()
    precisions = _torch.fp32_precisions()
    return torch.is_grad_enabled(), autocast(), precisions, world and weakref.ref(world), _buckets.bucket_bytes()
