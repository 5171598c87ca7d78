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

_RESERVED = 256  # Sequence numbers. Each wrapper takes its own, so that two wrappers' buckets have an order too.
_numbers = itertools.cycle(range(_RESERVED))
# Each wrapper's number, and the parameters that lack it so far: a frozen one has no node to ask for.
_wrappers: weakref.WeakKeyDictionary[DistributedDataParallel, tuple[int, list[Tensor]]] = weakref.WeakKeyDictionary()
_released_in: int | None = None  # The last backward pass in which a held gradient reached DDP.


def active_ddp() -> DistributedDataParallel | None:
    """The wrapper whose forward is running."""
    return DistributedDataParallel._active_ddp_module


def hold() -> None:
    """Makes the active wrapper's buckets wait from now on. Call it before making a node that talks to other ranks."""
    _reserve_numbers()
    ddp = active_ddp()
    if ddp is None:
        return
    number, weights = _wrappers.get(ddp) or (next(_numbers), list(ddp.parameters()))
    for weight in weights:
        if weight.requires_grad:
            node = _accumulator(weight)
            node._set_sequence_nr(number)
            node.register_prehook(_release)
    _wrappers[ddp] = number, [weight for weight in weights if not weight.requires_grad]


def require_held() -> None:
    """Sequence numbers order only the nodes of one device, whose thread runs a held one when it has no other."""
    if _released_in == torch._C._current_graph_task_id():
        raise RuntimeError(
            "backward: DistributedDataParallel got a gradient before the last norm or halo was exchanged, so the "
            "ranks' collectives may be out of order; keep every op that a gradient passes through on one device"
        )


def _release(_gradients: object) -> None:
    global _released_in
    _released_in = torch._C._current_graph_task_id()


def _accumulator(weight: Tensor) -> Any:
    """The wrapper keeps it alive. Finding it takes a view, which is no op of the model's for a mode to see."""
    with torch.inference_mode(False), torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        return torch.autograd.graph.get_gradient_edge(weight).node


def _reserve_numbers() -> None:
    """Each thread numbers the nodes that it makes, from 0."""
    while torch._C._autograd._get_sequence_nr() < _RESERVED:
        torch._C._functions.UndefinedGrad()


_reserve_numbers()  # Also for the nodes that come before a model's first collective.
