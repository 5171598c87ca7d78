"""Undoes what a call has done to buffers."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import nn

from spotweld import _torch


class Backup:
    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._entries = [
            (module, name, buffer, buffer.detach().clone())
            for module in modules
            for name, buffer in module.named_buffers(recurse=False)
            if not nn.parameter.is_lazy(buffer) and buffer.layout == torch.strided and not buffer.is_meta
        ]

    def restore(self) -> None:
        for module, name, buffer, before in self._entries:
            _torch.buffers(module)[name] = buffer
            if buffer.shape != before.shape:
                buffer.data = before
            elif not torch.equal(buffer, before):
                buffer.data.copy_(before)  # In place, since a CUDA graph may hold its address.
