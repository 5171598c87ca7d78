"""What each example computes, in plain PyTorch. The tests run these in fp64, and the benchmark in fp16.

A function takes the example's inputs, and those of its options that are not sizes. It does not round its results.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

Outputs = dict[str, Tensor]
ROWS = (0, 2, 3)


def conv_scale_bias_add_leaky_relu(x: Tensor, w: Tensor, s: Tensor, b: Tensor, z: Tensor, **_: Any) -> Outputs:
    return {"y": F.leaky_relu(torch.addcmul(b, F.conv2d(x, w, padding=1), s) + z, 0.01)}


def conv_bias_scale_relu(x: Tensor, w: Tensor, s: Tensor, b: Tensor, **_: Any) -> Outputs:
    return {"y": F.relu((F.conv2d(x, w, padding=1) + b) * s)}


saved_plan = conv_bias_scale_relu


def conv_index_select(
    x: Tensor, w: Tensor, s: Tensor, b: Tensor, top: int, bottom: int, axis: int = 2, **_: Any
) -> Outputs:
    conv = F.conv2d(x, w, padding=1)
    i = torch.arange(conv.shape[axis], device=x.device).view(-1, *[1] * (3 - axis))
    return {"y": torch.where((i < top) | (i > bottom), conv, F.relu(torch.addcmul(b, conv, s)))}


def conv_scale_bias_relu_int8(x: Tensor, w: Tensor, s: Tensor, b: Tensor, **_: Any) -> Outputs:
    return {"y": F.relu(torch.addcmul(b, F.conv2d(x, w), s))}


def pool_scale_bias_relu_int8(x: Tensor, s: Tensor, b: Tensor, **_: Any) -> Outputs:
    return {"y": F.relu(torch.addcmul(b, F.avg_pool2d(x, 2), s))}


def matmul_bias_gelu(a: Tensor, w: Tensor, b: Tensor, tanh: bool = False, **_: Any) -> Outputs:
    z = torch.baddbmm(b, a, w)
    return {"z": z, "y": F.gelu(z, approximate="tanh" if tanh else "none")}


def matmul_dgelu_dbias(dy: Tensor, w: Tensor, x: Tensor, **_: Any) -> Outputs:
    dx = torch.ops.aten.gelu_backward(dy @ w, x)
    return {"dx": dx, "dbias": _sum(dx, (0, 1))}


def conv_drelu(x: Tensor, w: Tensor, gate: Tensor, **_: Any) -> Outputs:
    return {"y": _where_positive(gate, F.conv2d(x, w, padding=1))}


def dgrad_drelu(
    dy: Tensor, w: Tensor, gate: Tensor, s: Tensor | None = None, z: Tensor | None = None, **_: Any
) -> Outputs:
    dx = F.conv_transpose2d(dy, w)
    dx = dx if s is None else dx * s
    return {"dx": _where_positive(gate, dx if z is None else dx + z)}


def conv_reduction(x: Tensor, w: Tensor, **_: Any) -> Outputs:
    return {"sum": _sum(F.conv2d(x, w))}


def bn_conv_stats(x: Tensor, w: Tensor, s: Tensor, b: Tensor, **_: Any) -> Outputs:
    y = F.conv2d(F.leaky_relu(torch.addcmul(b, x, s), 0.25), w, padding=w.shape[2] // 2)
    stored = y.half().to(y.dtype)
    return {"y": y, "sum": _sum(stored), "squares": _sum(stored * stored)}


def bn_finalize(
    sum: Tensor,
    squares: Tensor,
    gain: Tensor,
    bias: Tensor,
    running_mean: Tensor,
    running_variance: Tensor,
    eps: float,
    momentum: float,
    count: float,
    **_: Any,
) -> Outputs:
    mean = sum / count
    deviations = squares - sum * mean
    inverse_std = (deviations / count + eps).rsqrt()
    scale = gain * inverse_std
    return {
        "mean": mean,
        "inverse_std": inverse_std,
        "scale": scale,
        "shift": bias - mean * scale,
        "new_mean": running_mean.lerp(mean, momentum),
        "new_variance": running_variance.lerp(deviations / (count - 1), momentum),
    }


def dual_scale_bias_add_relu(
    x1: Tensor, x2: Tensor, s1: Tensor, b1: Tensor, s2: Tensor, b2: Tensor, **_: Any
) -> Outputs:
    return {"y": F.relu(torch.addcmul(torch.addcmul(b1 + b2, x1, s1), x2, s2))}


def conv_two_global_scales(x: Tensor, w: Tensor, s1: Tensor, s2: Tensor, **_: Any) -> Outputs:
    conv = F.conv2d(x, w)
    return {"conv": conv, "y": conv * (s1 * s2)}


def max_pool_with_index(x: Tensor, propagate_nan: bool = True, **_: Any) -> Outputs:
    """The index is PyTorch's, which counts through the whole image."""
    x = x if propagate_nan else x.masked_fill(x.isnan(), -torch.inf)
    y, index = F.max_pool2d(x, 3, 2, 1, return_indices=True)
    return {"y": y, "index": index}


def avg_pool_backward(dy: Tensor, padding: int = 0, count_padding: bool = True, **_: Any) -> Outputs:
    x = _image(dy, 2 * (dy.shape[2] - padding))
    if padding:  # On a GPU, PyTorch 2.11's channels-last kernel leaves the padding out.
        dy, x = dy.contiguous(), x.contiguous()
    return {"dx": torch.ops.aten.avg_pool2d_backward(dy, x, [2, 2], [2, 2], [padding] * 2, False, count_padding, None)}


def max_pool_backward(dy: Tensor, index: Tensor, taps: int = 2, **_: Any) -> Outputs:
    """The index is PyTorch's: see `image_index`."""
    window = [taps] * 2, [2, 2], [(taps - 1) // 2] * 2, [1, 1]
    return {
        "dx": torch.ops.aten.max_pool2d_with_indices_backward(dy, _image(dy, 2 * dy.shape[2]), *window, False, index)
    }


def dgrad_drelu_bn_weights(
    dy: Tensor, w: Tensor, x: Tensor, mean: Tensor, inverse_std: Tensor, gain: Tensor, bias: Tensor, **_: Any
) -> Outputs:
    normal = (x - mean) * inverse_std
    g = _where_positive(torch.addcmul(bias, normal, gain), F.conv_transpose2d(dy, w, padding=1))
    dgain, dbias = _sum(g * normal), _sum(g)
    a = gain * inverse_std
    per_row = a.to(dgain.dtype) / (x.numel() // x.shape[1])
    b, c = -per_row * inverse_std * dgain, per_row * (mean * inverse_std * dgain - dbias)
    return {"g": g, "dgain": dgain, "dbias": dbias, "a": a, "b": b, "c": c}


def fp8_conv_scale(x: Tensor, w: Tensor, s: Tensor, **_: Any) -> Outputs:
    return {"y": F.conv2d(x, w, padding=1) * s}


def fp8_conv_amax(x: Tensor, w: Tensor, d1: Tensor, d2: Tensor, s: Tensor, **_: Any) -> Outputs:
    t = F.conv2d(x, w, padding=1) * (d1 * d2)
    return {"y": t * s, "amax": _absmax(t)}


def fp8_quantize_transpose(x: Tensor, s: Tensor, **_: Any) -> Outputs:
    return {"y": x * s, "amax": _absmax(x)}


def fp8_dgrad_amax(dy: Tensor, w: Tensor, d1: Tensor, d2: Tensor, s: Tensor, **_: Any) -> Outputs:
    t = F.conv_transpose2d(dy, w, padding=1) * (d1 * d2)
    return {"dx": t * s, "amax": _absmax(t)}


def image_index(position: Tensor, taps: int) -> Tensor:
    """From a position in a window of stride 2 to PyTorch's index in the image."""
    size = position.shape[2]
    corner = 2 * torch.arange(size, device=position.device) - (taps - 1) // 2
    return (corner[:, None] + position.long() // taps) * 2 * size + corner + position.long() % taps


def _sum(x: Tensor, axes: tuple[int, ...] = ROWS) -> Tensor:
    return x.sum(axes, keepdim=True, dtype=torch.promote_types(x.dtype, torch.float32))


def _absmax(x: Tensor) -> Tensor:
    result: Tensor = torch.linalg.vector_norm(x, torch.inf, keepdim=True)
    return result


def _where_positive(gate: Tensor, x: Tensor) -> Tensor:
    result: Tensor = torch.ops.aten.threshold_backward(x, gate, 0)
    return result


def _image(dy: Tensor, size: int) -> Tensor:
    shape = (*dy.shape[:2], size, size)
    return torch.empty(shape, dtype=dy.dtype, device=dy.device, memory_format=torch.channels_last)
