"""The state of the process and the thread that decides whether a call is fused, and how."""

from __future__ import annotations

import os
import weakref

import torch

from spotweld import _buckets, _torch

DISABLED = "SPOTWELD_DISABLE is set"


def is_disabled() -> bool:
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


def current() -> tuple[object, ...]:
    """The settings that change what every call does. A trace belongs to one state of them."""
    cuda = torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda")
    cpu = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu")
    world = _torch.world()
    return torch.is_grad_enabled(), cuda, cpu, world and weakref.ref(world), _buckets.bucket_bytes()
