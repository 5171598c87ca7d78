"""Apex's bottleneck block for images that are split by rows over ranks."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from spotweld.apex.contrib.bottleneck._block import (
    Bottleneck,
    add_shortcut,
    affine,
    as_nchw,
    bottleneck_function,
    current_weight,
    require_stages,
)
from spotweld.apex.contrib.bottleneck.halo_exchangers import HaloExchanger, start_exchange
from spotweld.nn import _halo
from spotweld.nn._arguments import require_image
from spotweld.nn._layer import call_fused

_fused: Callable[..., Any] = call_fused  # These formulas return several tensors.


def spatial_bottleneck_function(
    spatial_group_size: int,
    spatial_group_rank: int,
    spatial_communicator: object,
    spatial_halo_exchanger: HaloExchanger | None,
    spatial_method: int,
    use_delay_kernel: bool,
    explicit_nhwc: bool,
    stride_1x1: int,
    scale: Sequence[Tensor],
    bias: Sequence[Tensor],
    thresholdTop: object,
    thresholdBottom: object,
    x: Tensor,
    *conv: Tensor,
) -> Tensor:
    """`bottleneck_function` on a slab. All three methods run the same way, which needs no delay and no thresholds."""
    place = spatial_group_size, spatial_group_rank, spatial_halo_exchanger
    _check_place(*place, spatial_method)
    if spatial_group_size == 1:
        return bottleneck_function(explicit_nhwc, stride_1x1, scale, bias, x, *conv)
    require_stages("spatial_bottleneck_function", conv, scale, bias)
    stages = list(zip(conv, scale, bias, strict=True))
    return _halo.outside_traces(_split_block, *place, explicit_nhwc, stride_1x1, x, stages)


class SpatialBottleneck(Bottleneck):
    """`spatial_parallel_args` are the first six arguments of `spatial_bottleneck_function`."""

    def __init__(
        self,
        in_channels: int,
        bottleneck_channels: int,
        out_channels: int,
        stride: int = 1,
        groups: int = 1,
        dilation: int = 1,
        norm_func: None = None,
        use_cudnn: bool = False,
        explicit_nhwc: bool = False,
        spatial_parallel_args: Sequence[Any] | None = None,
    ) -> None:
        args = (1, 0, None, None, 0, False) if spatial_parallel_args is None else spatial_parallel_args
        if len(args) != 6:
            raise ValueError(f"SpatialBottleneck: spatial_parallel_args must have 6 items, got {len(args)}")
        _check_place(args[0], args[1], args[3], args[4])
        channels = in_channels, bottleneck_channels, out_channels
        super().__init__(*channels, stride, groups, dilation, norm_func, use_cudnn, explicit_nhwc)
        self.spatial_parallel_args = args

    def forward(self, x: Tensor) -> Tensor:
        if self.spatial_parallel_args[0] == 1:
            return super().forward(x)
        return _halo.outside_traces(self._forward_slab, x)

    def _forward_slab(self, x: Tensor) -> Tensor:
        scale, bias = self.w_scale, self.w_bias
        if scale is None or bias is None:
            norms = [norm for _, norm in self._stages]
            buffers = [v for norm in norms for v in (norm.weight, norm.bias, norm.running_mean, norm.running_var)]
            scale, bias = _fused(_scales_and_biases, tuple(norm.eps for norm in norms), *buffers)
        size, rank, _, exchanger, _, _ = self.spatial_parallel_args
        stages = list(zip([current_weight(conv) for conv, _ in self._stages], scale, bias, strict=True))
        return _split_block(size, rank, exchanger, self.explicit_nhwc, self.stride, x, stages)


def _check_place(size: int, rank: int, exchanger: object, method: int) -> None:
    if not 0 <= rank < size:
        raise ValueError(f"SpatialBottleneck: a group of {size} has no rank {rank}")
    if size > 1 and method not in (1, 2, 3):
        raise AssertionError(f"SpatialBottleneck: spatial_method must be 1, 2 or 3, got {method!r}")
    if size > 1 and not hasattr(exchanger, "left_right_halo_exchange"):
        raise TypeError(f"SpatialBottleneck: a group of {size} needs a halo exchanger, got {exchanger!r}")


def _split_block(
    size: int,
    rank: int,
    exchanger: object,
    nhwc: bool,
    stride: int,
    x: Tensor,
    stages: Sequence[Sequence[Tensor]],
) -> Tensor:
    """Each of `stages` is a weight, a scale and a bias."""
    require_image("SpatialBottleneck", x, "N, H, W, C" if nhwc else "N, C, H, W")
    height, is_last = x.shape[1 if nhwc else 2], rank == size - 1
    if height == 0 or (height % stride and not is_last):
        raise ValueError(
            f"SpatialBottleneck: a slab needs rows, and all but the last a multiple of the stride {stride}; "
            f"rank {rank} has {height}"
        )
    y, above, below = _halo.convolve(
        functools.partial(start_exchange, exchanger),
        lambda slab: call_fused(_interior, nhwc, slab, stages[1][0]),
        *_fused(_head, nhwc, stride, x, *stages[0]),
    )
    rest = [tensor for stage in stages[1:] for tensor in stage]
    return call_fused(_tail, nhwc, stride, x, y, above if rank else None, None if is_last else below, *rest)


def _scales_and_biases(eps: tuple[float, ...], *buffers: Tensor) -> tuple[list[Tensor], list[Tensor]]:
    weights, biases, means, variances = (buffers[i::4] for i in range(4))

    def scales() -> list[Tensor]:
        return [weight * (variance + e).rsqrt() for weight, variance, e in zip(weights, variances, eps, strict=True)]

    # Written twice and computed once: a plan would end at an op that reads one of its results.
    return scales(), [bias - mean * scale for bias, mean, scale in zip(biases, means, scales(), strict=True)]


def _one_by_one(nhwc: bool, stride: int, x: Tensor, weight: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    return affine(torch.conv2d(x, as_nchw(weight, nhwc), None, stride), scale.detach(), bias.detach())


def _head(nhwc: bool, stride: int, x: Tensor, *stage: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return _halo.with_edges(_one_by_one(nhwc, stride, as_nchw(x, nhwc), *stage).relu())


def _interior(nhwc: bool, slab: Tensor, weight: Tensor) -> Tensor:
    return torch.conv2d(slab, as_nchw(weight, nhwc), None, 1, 1)


def _tail(
    nhwc: bool, stride: int, x: Tensor, y: Tensor, above: Tensor | None, below: Tensor | None, *rest: Tensor
) -> Tensor:
    (weight, scale, bias), last, projection = rest[:3], rest[3:6], rest[6:]
    y = affine(_halo.mend_seams(y, as_nchw(weight, nhwc), 1, above, below), scale.detach(), bias.detach())
    y, x = _one_by_one(nhwc, 1, y.relu(), *last), as_nchw(x, nhwc)
    return add_shortcut(y, _one_by_one(nhwc, stride, x, *projection) if projection else x, nhwc)
