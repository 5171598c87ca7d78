"""What a forward may switch between the time when it calls an op and the time when that op runs."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch

from spotweld import _torch
from spotweld._fuse import modes


class Context(NamedTuple):
    """The ops of a batch share one."""

    grad: bool
    inference: bool
    autocast: tuple[Any, Any]
    precisions: tuple[str, str]


def context() -> tuple[Any, ...]:
    """It equals a `Context`, and is quicker to make."""
    return torch.is_grad_enabled(), torch.is_inference_mode_enabled(), modes.autocast(), _torch.fp32_precisions()


def surroundings() -> tuple[object, ...]:
    """Where these differ from a call's own, nothing waits: a checkpoint, say, runs its part again without the rest."""
    hooks, is_watched = _torch.saved_tensor_hooks(False), _torch.count_dispatch_modes() or _torch.is_transformed()
    return hooks, is_watched, modes.thread.is_disabled, _torch.active_ddp()


@contextmanager
def restored(then: Context, hooks: Any, backends: tuple[Any, ...] | None) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(_torch.undisturbed(hooks))
        stack.enter_context(torch.inference_mode(then.inference))
        stack.enter_context(torch.set_grad_enabled(then.grad))
        stack.enter_context(modes.autocasting(then.autocast))
        stack.enter_context(_torch.using_fp32_precisions(then.precisions))
        if backends:
            stack.enter_context(_torch.using_backends(backends))
        yield


@functools.lru_cache(256)
def _current_stream(gpu: int, _handle: int) -> torch.cuda.Stream:
    """PyTorch is slow to make the object."""
    return torch.cuda.current_stream(gpu)


class Stream:
    """The one on which a call's batches run."""

    def __init__(self, gpu: int) -> None:
        self.gpu = gpu
        self._handle = _torch.current_stream(gpu)
        self._stream = _current_stream(gpu, self._handle)
        self._waiting: set[int] = set()  # The other streams that are behind all batches so far.

    def is_current(self) -> bool:
        return bool(_torch.current_stream(self.gpu) == self._handle)

    def precede_current(self) -> None:
        """The forward may have made its stream wait for this one before the ops that it meant were launched."""
        current = torch.cuda.current_stream(self.gpu)
        if current.cuda_stream not in self._waiting:
            self._waiting.add(current.cuda_stream)
            current.wait_stream(self._stream)

    def launching(self) -> AbstractContextManager[None]:
        self._waiting.clear()
        return nullcontext() if self.is_current() else self._returning()

    @contextmanager
    def _returning(self) -> Iterator[None]:
        with torch.cuda.stream(self._stream):
            yield
        self.precede_current()
