"""Apex's bottleneck block: frozen norms, and the stride on the first 1x1."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from spotweld import _torch
from spotweld.nn import _batch_norm
from spotweld.nn._arguments import require_image, require_positive
from spotweld.nn._layer import Layer, call_fused

# Takes a convolution's place in `w_conv`, and an N,C,H,W-shaped tensor. Applies that convolution and its norm.
Stage = Callable[[int, Tensor], Tensor]


def conv1x1(in_planes: int, out_planes: int, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(in_planes, out_planes, 1, stride, bias=False)


def conv3x3(in_planes: int, out_planes: int, stride: int = 1, groups: int = 1, dilation: int = 1) -> nn.Conv2d:
    return nn.Conv2d(in_planes, out_planes, 3, stride, dilation, dilation, groups, bias=False)


class FrozenBatchNorm2d(_batch_norm.FrozenBatchNorm2d):
    """`x * scale + bias`, from four buffers. Apex's has no `eps`."""

    def __init__(self, n: int, eps: float = 0.0) -> None:
        require_positive("FrozenBatchNorm2d", n=n)
        super().__init__(n, eps)

    def get_scale_bias(self, nhwc: bool = False) -> tuple[Tensor, Tensor]:
        scale = self.weight * (self.running_var + self.eps).rsqrt()
        shape = (1, 1, 1, -1) if nhwc else (1, -1, 1, 1)
        return scale.reshape(shape), (self.bias - self.running_mean * scale).reshape(shape)

    def forward(self, x: Tensor) -> Tensor:
        scale, bias = self.get_scale_bias()
        return x * scale + bias


def _block(stage: Stage, x: Tensor, nhwc: bool, projects: bool) -> Tensor:
    require_image("Bottleneck", x, "N, H, W, C" if nhwc else "N, C, H, W")
    x = as_nchw(x, nhwc)
    y = stage(2, stage(1, stage(0, x).relu()).relu())
    return add_shortcut(y, stage(3, x) if projects else x, nhwc)


def add_shortcut(y: Tensor, shortcut: Tensor, nhwc: bool) -> Tensor:
    """The block's result, in the caller's layout, from two N,C,H,W-shaped tensors."""
    y = (y + shortcut).type_as(y).relu()
    return y.permute(0, 2, 3, 1).contiguous() if nhwc else y


def as_nchw(x: Tensor, nhwc: bool) -> Tensor:
    return x.permute(0, 3, 1, 2) if nhwc else x


def current_weight(conv: nn.Conv2d) -> Tensor:
    """For a convolution whose module is not called. Pruning and the older weight norms renew theirs in a hook."""
    for hook in _torch.pre_hooks(conv).values():
        if isinstance(hook, (BasePruningMethod, SpectralNorm, WeightNorm)):
            hook(conv, ())
    return conv.weight


def affine(y: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    return (y * scale.reshape(-1, 1, 1) + bias.reshape(-1, 1, 1)).type_as(y)


def _bottleneck(nhwc: bool, stride: int, x: Tensor, *tensors: Tensor) -> Tensor:
    """`tensors` are the weights, the scales, then the biases."""
    count = len(tensors) // 3
    frozen = [vector.detach() for vector in tensors[count:]]

    def stage(i: int, x: Tensor) -> Tensor:
        y = torch.conv2d(x, as_nchw(tensors[i], nhwc), None, stride if i in (0, 3) else 1, int(i == 1))
        return affine(y, frozen[i], frozen[count + i])

    return _block(stage, x, nhwc, count == 4)


def require_stages(caller: str, conv: Sequence[Tensor], scale: Sequence[Tensor], bias: Sequence[Tensor]) -> None:
    if len(conv) not in (3, 4) or not len(scale) == len(bias) == len(conv):
        raise TypeError(
            f"{caller}: expected 3 or 4 weights and as many scales and biases, "
            f"got {len(conv)}, {len(scale)} and {len(bias)}"
        )


def bottleneck_function(
    nhwc: bool, stride_1x1: int, scale: Sequence[Tensor], bias: Sequence[Tensor], x: Tensor, *conv: Tensor
) -> Tensor:
    """`scale`, `bias` and the weights `conv` each have three tensors, and a fourth for a projection."""
    require_stages("bottleneck_function", conv, scale, bias)
    return call_fused(_bottleneck, nhwc, stride_1x1, x, *conv, *scale, *bias)


class Bottleneck(Layer):
    """With `explicit_nhwc`, images have the shape (N, H, W, C) and weights (K, R, S, C). `use_cudnn` has no effect."""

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
    ) -> None:
        super().__init__()
        name, width = type(self).__name__, bottleneck_channels
        require_positive(name, in_channels=in_channels, bottleneck_channels=width, out_channels=out_channels)
        require_positive(name, stride=stride)
        if groups != 1 or dilation != 1:
            raise RuntimeError(f"{name}: groups and dilation must be 1, got {groups} and {dilation}")
        if norm_func is not None:
            raise RuntimeError(f"{name}: norm_func must be None, since the norms are frozen; got {norm_func!r}")
        self.stride, self.use_cudnn, self.explicit_nhwc = stride, use_cudnn, explicit_nhwc
        self._has_scales = False

        # This order fixes that of the parameters, and the random numbers that each gets.
        self.downsample: nn.Sequential | None = None
        if stride != 1 or in_channels != out_channels:
            self.downsample = nn.Sequential(conv1x1(in_channels, out_channels, stride), FrozenBatchNorm2d(out_channels))
        self.conv1 = conv1x1(in_channels, width, stride)
        self.conv2 = conv3x3(width, width)
        self.conv3 = conv1x1(width, out_channels)
        self.relu = nn.ReLU(inplace=True)
        self.bn1, self.bn2, self.bn3 = map(FrozenBatchNorm2d, (width, width, out_channels))
        for weight in self.w_conv:
            nn.init.kaiming_uniform_(weight, a=1)
            if explicit_nhwc:
                weight.data = weight.data.permute(0, 2, 3, 1).clone(memory_format=torch.contiguous_format)

    @property
    def _stages(self) -> list[tuple[Any, Any]]:
        """Each convolution with its norm."""
        projection = [] if self.downsample is None else [(self.downsample[0], self.downsample[1])]
        return [(self.conv1, self.bn1), (self.conv2, self.bn2), (self.conv3, self.bn3), *projection]

    @property
    def w_conv(self) -> list[Tensor]:
        return [conv.weight for conv, _ in self._stages]

    @property
    def w_scale(self) -> list[Tensor] | None:
        return self._kept("scale")

    @property
    def w_bias(self) -> list[Tensor] | None:
        return self._kept("bias")

    def get_scale_bias_callable(self) -> Callable[[], None]:
        """From now on `forward` reads `w_scale` and `w_bias`, not the norms. The result refills them, in place."""
        if not self._has_scales:
            for name, vector in self._scales_and_biases().items():
                self.register_buffer(name, vector, persistent=False)
            self._has_scales = True
        return self._refill

    def forward(self, x: Tensor) -> Tensor:
        return _block(self._stage, x, self.explicit_nhwc, self.downsample is not None)

    def _stage(self, i: int, x: Tensor) -> Tensor:
        conv, norm = self._stages[i]
        y: Tensor = (
            _torch.convolve(conv, x, as_nchw(current_weight(conv), True), None) if self.explicit_nhwc else conv(x)
        )
        if self._has_scales:
            return affine(y, getattr(self, f"_scale{i}"), getattr(self, f"_bias{i}"))
        normalized: Tensor = norm(y)
        return normalized.type_as(y)

    def _kept(self, kind: str) -> list[Tensor] | None:
        return [getattr(self, f"_{kind}{i}") for i in range(len(self._stages))] if self._has_scales else None

    def _scales_and_biases(self) -> dict[str, Tensor]:
        pairs = (norm.get_scale_bias(self.explicit_nhwc) for _, norm in self._stages)
        return {f"_{k}{i}": v for i, pair in enumerate(pairs) for k, v in zip(("scale", "bias"), pair, strict=True)}

    def _refill(self) -> None:
        for name, vector in self._scales_and_biases().items():
            getattr(self, name).copy_(vector)
