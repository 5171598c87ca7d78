"""Keeps DDP's buckets behind the collectives of norms and halos.

Every rank must issue its collectives in one order, and those of two groups must not be in flight together. But DDP
starts a bucket as soon as it has the gradients, which PyTorch gives it layer by layer, and a plan all at once.

Of the nodes that are ready, autograd runs the one with the highest sequence number. DDP gets a gradient from the node
that accumulates it, which normally has the highest of all. With one of the lowest it runs last, however a rank ran.
"""

from __future__ import annotations

import itertools
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from spotweld import _torch

_RESERVED = 256  # Sequence numbers. Each wrapper takes its own, so that two wrappers' buckets have an order too.
_numbers = itertools.cycle(range(_RESERVED))
# Each wrapper's number, and the parameters that lack it so far: a frozen one has no node to ask for.
_wrappers: weakref.WeakKeyDictionary[DistributedDataParallel, tuple[int, list[Tensor]]] = weakref.WeakKeyDictionary()
_released_in: int | None = None  # The last backward pass in which a held gradient reached DDP.


def bucket_bytes() -> int:
    """The size of DDP's buckets while its forward is running, and otherwise 0."""
    ddp = _torch.active_ddp()
    # Checkpointing runs a forward again outside DDP's, and expects it to save the same tensors.
    if ddp is None or not torch.is_grad_enabled() or _torch.saved_tensor_hooks(False):
        return 0
    return max(int(ddp.bucket_bytes_cap), 1)


def hold() -> None:
    """Makes the active wrapper's buckets wait from now on. Call it before making a node that talks to other ranks."""
    _reserve_numbers()
    ddp = _torch.active_ddp()
    if ddp is None:
        return
    number, weights = _wrappers.get(ddp) or (next(_numbers), list(ddp.parameters()))
    for weight in weights:
        if weight.requires_grad:
            node = _accumulator(weight)
            _torch.set_sequence_number(node, number)
            node.register_prehook(_release)
    _wrappers[ddp] = number, [weight for weight in weights if not weight.requires_grad]


def require_held() -> None:
    """Sequence numbers order only the nodes of one device, whose thread runs a held one when it has no other."""
    if _released_in == _torch.backward_pass_id():
        raise RuntimeError(
            "backward: DistributedDataParallel got a gradient before the last norm or halo was exchanged, so the "
            "ranks' collectives may be out of order; keep every op that a gradient passes through on one device"
        )


def _release(_gradients: object) -> None:
    global _released_in
    _released_in = _torch.backward_pass_id()


def _accumulator(weight: Tensor) -> Any:
    """The wrapper keeps it alive. Finding it takes a view, which is no op of the model's for a mode to see."""
    with torch.inference_mode(False), _torch.without_torch_function(), _torch.without_torch_dispatch():
        return torch.autograd.graph.get_gradient_edge(weight).node


def _reserve_numbers() -> None:
    """Each thread numbers the nodes that it makes, from 0."""
    while _torch.next_sequence_number() < _RESERVED:
        _torch.use_sequence_number()


_reserve_numbers()  # Also for the nodes that come before a model's first collective.
