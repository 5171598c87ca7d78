"""Every private name of PyTorch's that Spotweld uses, but for those of the compiler, in `_fuse/dynamo/internals.py`.

Most are bound once, so that a call through this module costs no more than a direct one.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial
from operator import attrgetter, methodcaller
from types import FrameType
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
conv_backend = _find("_C._select_conv_backend")
schemas = _find("_C._jit_get_schemas_for_operator", lambda _: [])
pad = _find("_C._nn.pad")  # What the compiler records for `functional.pad`.
tree_leaves = _find("utils._pytree.tree_leaves")
check, LOG_USAGE = _find("_assert"), "_log_api_usage_once"

# Tensors as Python objects.
TensorBase = _find("_C.TensorBase")
make_subclass, swap_tensors = _find("Tensor._make_subclass"), _find("_C._swap_tensor_impl")
storage_id, is_view = _find("_C._storage_id"), _find("Tensor._is_view")
_TensorGuards = _find("_C._dynamo.guards.TensorGuards")
NO_TORCH_FUNCTION = _find("_C._disabled_torch_function_impl")
are_modes_asked = _find("_C._is_torch_function_mode_enabled")
are_subclasses_asked = _find("_C._is_torch_function_enabled")

# Modes and transforms.
is_jit_tracing = _find("_C._is_tracing", lambda: False)
count_function_modes = _find("_C._len_torch_function_stack")
count_dispatch_modes = _find("_C._len_torch_dispatch_stack")
function_mode_at = _find("_C._get_function_stack_at")
without_top_function_mode = _find("overrides._pop_mode_temporarily")
without_torch_function = _find("_C.DisableTorchFunction")
without_torch_dispatch = _find("_C._DisableTorchDispatch")
_is_functorch_active = _find("_C._are_functorch_transforms_active")
_has_kernel = _find("_C._dispatch_has_kernel_for_dispatch_key")
_dispatch_mode, _PROXY = _find("_C._get_dispatch_mode"), _find("_C._TorchDispatchModeKey.PROXY")

# The switches of `torch.backends` that choose the kernel of an op in PyTorch, as getters and setters.
_FLAGS = ("cudnn_enabled", "cudnn_deterministic", "mkldnn_enabled", "sdp_priority_order")
_BACKENDS = [(_find(f"_C._get_{name}"), _find(f"_C._set_{name}")) for name in _FLAGS]
for _name in ("cudnn", "flash", "math", "mem_efficient"):
    _BACKENDS += [(_find(f"_C._get_{_name}_sdp_enabled"), _find(f"_C._set_sdp_use_{_name}"))]
_PRECISION = _find("_C._get_fp32_precision_getter"), _find("_C._set_fp32_precision_setter")
_PRECISIONS = [(partial(_PRECISION[0], "cuda", op), partial(_PRECISION[1], "cuda", op)) for op in ("conv", "matmul")]
_BACKENDS += _PRECISIONS

# Autograd's engine.
keeps_graph = _find("_C._autograd._get_current_graph_task_keep_graph", lambda: True)
wants_all_gradients = _find("autograd._is_checkpoint_valid", lambda: False)  # The pass has named no inputs.
saved_tensor_hooks = _find("_C._autograd._top_saved_tensors_default_hooks")
backward_pass_id = _find("_C._current_graph_task_id")
next_sequence_number = _find("_C._autograd._get_sequence_nr")
use_sequence_number = _find("_C._functions.UndefinedGrad")
_push_hooks = _find("_C._autograd._push_saved_tensors_default_hooks")
_pop_hooks = _find("_C._autograd._pop_saved_tensors_default_hooks")
_will_execute = _find("_C._will_engine_execute_node")
# Its first call makes a type under a C++ guard. If a collection there lets go of the GIL, a second thread deadlocks.
with suppress(RuntimeError):
    _will_execute(None)

# Modules.
BatchNorm = nn.modules.batchnorm._BatchNorm
CALL_IMPL, MODULE_CALL = _find("nn.Module._call_impl"), _find("nn.Module._wrapped_call_impl")
MODULE_GETATTR = nn.Module.__getattr__
HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
GLOBAL_HOOKS = [f"_global{name}" for name in HOOKS]
PARAMETERS, BUFFERS, CHILDREN, COMPILED_CALL = "_parameters", "_buffers", "_modules", "_compiled_call_impl"
parameters, buffers, children = map(attrgetter, (PARAMETERS, BUFFERS, CHILDREN))
pre_hooks, device_types, version = map(attrgetter, ("_forward_pre_hooks", "_device_types", "_version"))
convolve = _find("nn.Conv2d._conv_forward")


class TensorLayout(type(Tensor)):  # type: ignore[misc]
    """The metaclass of a class whose objects can become tensors, but are none."""

    def __init__(cls, *args: Any) -> None:
        with suppress(RuntimeError):  # Its last step is to object to such a class.
            super().__init__(*args)


@contextmanager
def undisturbed(hooks: Any) -> Iterator[None]:
    """Without dispatch modes and transforms, and with only these hooks for saved tensors."""
    from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack

    with ExitStack() as stack:
        while top := saved_tensor_hooks(False):
            _pop_hooks()
            stack.callback(_push_hooks, *top)
        if hooks:
            _push_hooks(*hooks)
            stack.callback(_pop_hooks)
        stack.enter_context(without_torch_dispatch())
        stack.enter_context(temporarily_clear_interpreter_stack())
        yield


def backends() -> tuple[Any, ...]:
    return tuple([get() for get, _ in _BACKENDS])


def using_backends(values: tuple[Any, ...]) -> AbstractContextManager[None]:
    return _switched(_BACKENDS, values)


def fp32_precisions() -> tuple[str, str]:
    """Of convolutions and of matrix products on a GPU."""
    return _PRECISION[0]("cuda", "conv"), _PRECISION[0]("cuda", "matmul")


def using_fp32_precisions(values: tuple[str, str]) -> AbstractContextManager[None]:
    return _switched(_PRECISIONS, values)


@contextmanager
def _switched(switches: Sequence[tuple[Any, Any]], values: tuple[Any, ...]) -> Iterator[None]:
    with ExitStack() as stack:
        for (get, put), value in zip(switches, values, strict=True):
            if get() != value:
                stack.callback(put, get())
                put(value)
        yield


def has_node_hook(module: nn.Module) -> bool:
    """Whether `register_backward_hook`, or its global form, has put a hook on the node that makes its result."""
    shared = nn.modules.module
    return bool(
        (module._backward_hooks and not module._is_full_backward_hook)
        or (shared._global_backward_hooks and not shared._global_is_full_backward_hook)
    )


def script_methods(module: Any) -> list[Any]:
    return list(map(module._c._get_method, module._c._method_names()))


def autocasts(operator: str, device_type: str) -> bool:
    """Whether autocast changes the types of an operator's operands. Its lists differ by device and by version."""
    return bool(_has_kernel(operator, f"Autocast{device_type.upper()}"))


def is_checkpointing() -> bool:
    hooks = saved_tensor_hooks(False)
    return bool(hooks) and getattr(hooks[0], "__module__", None) == "torch.utils.checkpoint"


def hide_from_compiler(*functions: Any) -> None:
    """Dynamo compiles neither these nor what they call. Unlike the public way, this need not import it."""
    with suppress(AttributeError):
        frames = torch._C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        for function in functions:
            frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


def likeness(tensors: list[Tensor]) -> Any:
    """A function that tells whether its arguments have these sizes, strides, types and devices. It holds none."""
    return _TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def is_compilers(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith(("torch._dynamo", "torch._inductor", "torch._subclasses"))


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


def is_compiled_function(function: object) -> bool:
    return hasattr(function, "_torchdynamo_orig_callable")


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
