"""Every private name of PyTorch's that Spotweld uses, but for those of the compiler, in `_fuse/dynamo/internals.py`.

Most are bound once, so that a call through this module costs no more than a direct one.
"""

from __future__ import annotations

import sys
from operator import attrgetter, methodcaller
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.distributed import ProcessGroup, distributed_c10d

missing: list[str] = []  # What this PyTorch lacks.


def _find(path: str, fallback: Any = None) -> Any:
    """Without a fallback, only the feature that needs a missing name fails."""

    def fail(*_: object) -> None:
        raise RuntimeError(f"Spotweld needs torch.{path}, which PyTorch {torch.__version__} does not have")

    try:
        return attrgetter(path)(torch)
    except AttributeError:
        missing.append(path)
        return fallback or fail


def _empty_on_gpu(shape: Any, strides: Any, dtype: torch.dtype) -> Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device="cuda")


# Devices and memory. Inductor's way to allocate skips the dispatcher.
current_gpu = _find("_C._cuda_getDevice", torch.cuda.current_device)
current_stream = _find("_C._cuda_getCurrentRawStream", lambda gpu: torch.cuda.current_stream(gpu).cuda_stream)
empty_on_current_gpu = _find("_C._dynamo.guards._empty_strided_cuda", _empty_on_gpu)
has_storage = _find("_C._has_storage")
FakeTensor = _find("_subclasses.FakeTensor")
batch_norm_backend = _find("_C._select_batch_norm_backend")
schemas = _find("_C._jit_get_schemas_for_operator", lambda _: [])
tree_leaves = _find("utils._pytree.tree_leaves")

# Modes and transforms.
is_jit_tracing = _find("_C._is_tracing", lambda: False)
count_function_modes = _find("_C._len_torch_function_stack")
count_dispatch_modes = _find("_C._len_torch_dispatch_stack")
function_mode_at = _find("_C._get_function_stack_at")
without_top_function_mode = _find("overrides._pop_mode_temporarily")
without_torch_function = _find("_C.DisableTorchFunction")
without_torch_dispatch = _find("_C._DisableTorchDispatch")
_is_functorch_active = _find("_C._are_functorch_transforms_active")
_dispatch_mode, _PROXY = _find("_C._get_dispatch_mode"), _find("_C._TorchDispatchModeKey.PROXY")

# Autograd's engine.
keeps_graph = _find("_C._autograd._get_current_graph_task_keep_graph", lambda: True)
wants_all_gradients = _find("autograd._is_checkpoint_valid", lambda: False)  # The pass has named no inputs.
saved_tensor_hooks = _find("_C._autograd._top_saved_tensors_default_hooks")
backward_pass_id = _find("_C._current_graph_task_id")
next_sequence_number = _find("_C._autograd._get_sequence_nr")
use_sequence_number = _find("_C._functions.UndefinedGrad")
_will_execute = _find("_C._will_engine_execute_node")

# Modules.
BatchNorm = nn.modules.batchnorm._BatchNorm
CALL_CODE = _find("nn.Module._call_impl").__code__
HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
GLOBAL_HOOKS = [_find(f"nn.modules.module._global{name}") for name in HOOKS]
PARAMETERS, BUFFERS, CHILDREN, COMPILED_CALL = "_parameters", "_buffers", "_modules", "_compiled_call_impl"
PADDING = "_reversed_padding_repeated_twice"
# No call without hooks reads these.
BOOKKEEPING = {"_forward_hooks_always_called", "_forward_hooks_with_kwargs", "_forward_pre_hooks_with_kwargs"}
BOOKKEEPING |= {"_load_state_dict_post_hooks", "_load_state_dict_pre_hooks", "_non_persistent_buffers_set"}
BOOKKEEPING |= {"_state_dict_hooks", "_state_dict_pre_hooks"}
parameters, buffers, children = map(attrgetter, (PARAMETERS, BUFFERS, CHILDREN))
pre_hooks, device_types, version = map(attrgetter, ("_forward_pre_hooks", "_device_types", "_version"))
convolve = _find("nn.Conv2d._conv_forward")


def is_forward_mode() -> bool:
    return bool(forward_ad._current_level >= 0)


def is_transformed() -> bool:
    return bool(_is_functorch_active() or forward_ad._current_level >= 0)


def is_traced() -> bool:
    return bool(is_jit_tracing() or _dispatch_mode(_PROXY))


def is_default_device(mode: object) -> bool:
    """Whether a function mode is that of `torch.set_default_device`, which imports its class."""
    return type(mode) is getattr(sys.modules.get("torch.utils._device"), "DeviceContext", None)


def top_function_mode() -> object:
    count = count_function_modes()
    return function_mode_at(count - 1) if count else None


def is_wanted(node: torch.autograd.graph.Node) -> bool:
    """Whether the running backward pass has a use for the gradient that goes to a node."""
    try:
        return bool(_will_execute(node))
    except RuntimeError:  # Its answer for a leaf that `autograd.grad` returns.
        return True


def saved_unchecked(ctx: Any) -> list[Any]:
    """A node's saved tensors, overwritten or not. Empty if hooks have packed them."""
    saved = ctx._raw_saved_tensors
    return [] if any(tensor.unpack_hook for tensor in saved) else [tensor.data for tensor in saved]


def set_sequence_number(node: torch.autograd.graph.Node, number: int) -> None:
    methodcaller("_set_sequence_nr", number)(node)


def direct_apply(function: type[torch.autograd.Function]) -> Any:
    """`Function.apply` first walks over every argument in Python, for the transforms of `torch.func`."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def compiled_original(module: nn.Module) -> Any:
    """The module that `torch.compile` made this one from, or None. Importing Dynamo to ask would be slow."""
    kind = getattr(sys.modules.get("torch._dynamo.eval_frame"), "OptimizedModule", ())
    return module._orig_mod if isinstance(module, kind) else None


def world() -> ProcessGroup | None:
    """The default group, if there is one. A traced forward may ask too, since this calls nothing."""
    return distributed_c10d._world._default_pg


def backend(group: ProcessGroup, device: torch.device) -> Any:
    return group._get_backend(device)


def timeout(group: ProcessGroup) -> Any:
    """Not every backend tells."""
    return getattr(getattr(backend(group, torch.device(device_types(group)[0])), "options", None), "_timeout", None)


def active_ddp() -> nn.parallel.DistributedDataParallel | None:
    """The wrapper whose forward is running."""
    return nn.parallel.DistributedDataParallel._active_ddp_module
