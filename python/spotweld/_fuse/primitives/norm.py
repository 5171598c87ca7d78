"""The batch norm that layers call. A trace records it as one op; anywhere else it runs in PyTorch, as written here."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.overrides import handle_torch_function, has_torch_function_unary

from spotweld import _buckets, _ranks, _torch

STATE = ("weight", "bias", "running_mean", "running_var", "num_batches_tracked")


class Options(NamedTuple):
    training: bool  # Whether the statistics are the batch's.
    momentum: float | None
    eps: float
    group: ProcessGroup | None = None
    average_gradients: bool = False
    allow_single: bool = False


def batch_norm(
    module: nn.Module,
    x: Tensor,
    process_group: ProcessGroup | None = None,
    average_gradients: bool = False,
    allow_single: bool = False,
) -> Tensor:
    """Normalises an N,C,... tensor with the state and the settings of a module like `nn.BatchNorm2d`.

    In training mode the statistics are those of all of `process_group`. The parameters' gradients are this rank's sums,
    or with `average_gradients` the mean of the group's. `allow_single` accepts one value per channel.
    """
    state = [getattr(module, name, None) for name in STATE]
    return normalize(x, *operands(module, state, process_group, average_gradients, allow_single))


def operands(module: Any, state: Sequence[Any], group: ProcessGroup | None = None, *flags: bool) -> tuple[Any, ...]:
    """What `normalize` takes after `x`: the part of `state` that the module's mode uses, and the options."""
    weight, bias, mean, variance, batches = state
    if not module.training:
        return weight, bias, mean, variance, None, mean is None and variance is None, 0.0, module.eps, None, *flags
    if not module.track_running_stats:
        mean = variance = batches = None
    return weight, bias, mean, variance, batches, True, module.momentum, module.eps, group, *flags


def sync_group(module: nn.Module) -> ProcessGroup | None:
    """The ranks that an `nn.SyncBatchNorm` takes its statistics from, unless that is this one alone."""
    group: Any = module.process_group or _ranks.world()
    return None if isinstance(group, ProcessGroup) and group.size() == 1 else group


def normalize(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor | None,
    variance: Tensor | None,
    batches: Tensor | None,
    *settings: Any,
) -> Tensor:
    """`settings` are the fields of `Options`. In training it updates whatever running state it is given."""
    if has_torch_function_unary(x):
        y: Tensor = handle_torch_function(normalize, (x,), x, weight, bias, mean, variance, batches, *settings)
        return y
    options = Options(*settings)
    _check(x, (weight, bias, mean, variance), options)
    momentum = options.momentum or 0.0
    if options.training and (options.group is not None or x.numel() == x.shape[1]):
        y, count, *batch = _sync_norm(x, weight, bias, options)
        if mean is not None and variance is not None:
            share = 1 / (batches + 1).to(count) if options.momentum is None and batches is not None else momentum
            for running, value in zip((mean, variance), batch, strict=True):
                running.copy_(torch.where(count > 0, running.to(value) * (1 - share) + value * share, running))
    else:
        if options.momentum is None and batches is not None:
            momentum = 1 / (float(batches) + 1)
        cudnn = torch.backends.cudnn.enabled and options.eps > 0
        y = torch.batch_norm(x, weight, bias, mean, variance, options.training, momentum, options.eps, cudnn)
    if batches is not None:  # Last, so that an error leaves it alone.
        batches.add_(1)
    return y


def _check(x: Tensor, vectors: tuple[Tensor | None, ...], options: Options) -> None:
    group = options.group
    if group is not None and not isinstance(group, ProcessGroup):
        raise TypeError(f"batch_norm: expected a process group that holds this rank, got {group!r}")
    if x.dim() < 2 or not x.is_floating_point():
        raise ValueError(f"batch_norm: expected a floating input of shape (N, C, ...), got {x.dtype} {tuple(x.shape)}")
    for name, vector in zip(STATE, vectors, strict=False):
        if vector is not None and (vector.shape != x.shape[1:2] or vector.device != x.device):
            raise RuntimeError(
                f"batch_norm: the input has {x.shape[1]} channels and is on {x.device}, "
                f"but {name} has shape {tuple(vector.shape)} and is on {vector.device}"
            )
    if options.eps < 0 or (options.eps == 0 and options.training):
        raise ValueError(f"batch_norm: eps must be positive, or 0 with running statistics, got {options.eps}")
    alone = group is None or group.size() == 1
    if options.training and alone and x.numel() == x.shape[1] and not options.allow_single:
        raise ValueError(f"Expected more than 1 value per channel when training, got input size {x.shape}")


def _sync_norm(*args: Any) -> Any:
    """A compiler must neither move the collectives nor replace them."""
    apply: Callable[..., Any] = _SyncNorm.run
    if torch.compiler.is_compiling():
        apply = torch.compiler.disable(apply)  # type: ignore[no-untyped-call]
    return apply(*args)


def _gather(group: ProcessGroup | None, *vectors: Tensor) -> tuple[Tensor, ...]:
    """Each vector as a matrix with a row for each rank. A plan sends the same message (`sync_norm.cpp`)."""
    message = torch.cat(vectors)
    gathered: Tensor = message if group is None or message.is_meta else _Gather.apply(group, message)
    return gathered.view(-1, len(vectors), len(vectors[0])).unbind(1)


class _Gather(torch.autograd.Function):
    """Only second derivatives pass through it."""

    @staticmethod
    def forward(ctx: Any, group: ProcessGroup, message: Tensor) -> Tensor:
        ctx.group, gathered = group, message.new_empty(group.size() * len(message))
        _ranks.all_gather(group, message, gathered)
        return gathered

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[None, Tensor]:
        (everyones,) = _gather(ctx.group, g)
        return None, everyones.sum(0).view(ctx.group.size(), -1)[ctx.group.rank()]


def _statistics(x: Tensor, weight: Tensor | None, options: Options) -> tuple[Tensor, ...]:
    """For each channel, the group's count, mean and sum of squared deviations, then the factors that normalise it."""
    wide, axes = x.to(torch.promote_types(x.dtype, torch.float32)), (0, *range(2, x.dim()))
    variance, mean = torch.var_mean(wide, axes, correction=0) if x.numel() else [wide.sum(axes)] * 2
    counts, means, variances = _gather(options.group, torch.full_like(mean, x.numel() // x.shape[1]), mean, variance)
    count = counts.sum(0)
    mean = (counts * means).sum(0) / count.clamp(min=1)
    squares = (counts * (variances + (means - mean) ** 2)).sum(0)
    inverse_std = (squares / count.clamp(min=1) + options.eps).rsqrt()
    return count, mean, squares, inverse_std, inverse_std if weight is None else weight * inverse_std


def _spread(vector: Tensor, like: Tensor) -> Tensor:
    return vector.view(-1, *[1] * (like.dim() - 2))


class _SyncNorm(torch.autograd.Function):
    """Gives the result, and for each channel the group's count, mean and unbiased variance."""

    @classmethod
    def run(cls, x: Tensor, weight: Tensor | None, bias: Tensor | None, options: Options) -> Any:
        if options.group is not None:
            _buckets.hold()
        return cls.apply(x, weight, bias, options)

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, options: Options
    ) -> tuple[Tensor, ...]:
        ctx.axes, ctx.options = (0, *range(2, x.dim())), options
        count, mean, squares, inverse_std, scale = _statistics(x, weight, options)
        y = (x - _spread(mean, x)).mul_(_spread(scale, x))
        if bias is not None:
            y += _spread(bias, x)
        ctx.weight = weight  # Only second derivatives read it.
        ctx.save_for_backward(x, count, mean, inverse_std, scale)
        batch = count, mean, squares / (count - 1).clamp(min=1)
        ctx.mark_non_differentiable(*batch)
        return y.to(x.dtype), *batch

    @staticmethod
    def backward(ctx: Any, g: Tensor, *_unused: Tensor) -> tuple[Tensor | None, ...]:
        x, count, mean, inverse_std, scale = ctx.saved_tensors
        if torch.is_grad_enabled():  # For second derivatives, these must be functions of `x`.
            count, mean, _, inverse_std, scale = _statistics(x, ctx.weight, ctx.options)
        needed = [ctx.needs_input_grad[0] and _torch.is_wanted(ctx.next_functions[0][0]), *ctx.needs_input_grad[1:]]
        g, normal = g.to(mean.dtype), (x - _spread(mean, x)).mul_(_spread(inverse_std, x))
        dx, dgain, dbias = None, (g * normal).sum(ctx.axes), g.sum(ctx.axes)
        # A plan too leaves the collective out if no gradient needs it.
        if needed[0] or ctx.options.average_gradients:
            dgains, dbiases = _gather(ctx.options.group, dgain, dbias)
            if needed[0]:
                dx = g - _spread(dbiases.sum(0) / count, x) - normal * _spread(dgains.sum(0) / count, x)
                dx *= _spread(scale, x)
            if ctx.options.average_gradients:
                dgain, dbias = dgains.mean(0), dbiases.mean(0)
        return dx, dgain if needed[1] else None, dbias if needed[2] else None, None
