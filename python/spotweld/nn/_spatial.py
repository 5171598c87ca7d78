"""A bottleneck block for images that are split by rows over ranks."""

from __future__ import annotations

import functools
from collections.abc import Callable
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.distributed import ProcessGroup
from torch.nn import functional
from torch.types import Device

from spotweld import _ranks, _torch
from spotweld._fuse.primitives import norm
from spotweld._fuse.primitives.rows import take_rows
from spotweld.nn import _halo
from spotweld.nn._arguments import require_group, require_image
from spotweld.nn._batch_norm import BatchNorm2d
from spotweld.nn._bottleneck import Bottleneck
from spotweld.nn._layer import Layer


class SpatialBottleneck(Bottleneck):
    """A `Bottleneck` of which each rank of `process_group` has some rows, the first rank the top ones.

    Without a group it takes the default one, if there is one. The slabs may differ in height. Training norms take their
    statistics from the whole image, and the parameters' gradients are this rank's share of the sum.
    """

    def __init__(
        self,
        in_channels: int,
        bottleneck_channels: int,
        out_channels: int,
        stride: int = 1,
        *,
        stride_in_1x1: bool = False,
        frozen_norm: bool = False,
        projection: bool | None = None,
        process_group: ProcessGroup | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        require_group("SpatialBottleneck", process_group)
        super().__init__(
            in_channels,
            bottleneck_channels,
            out_channels,
            stride,
            stride_in_1x1=stride_in_1x1,
            frozen_norm=frozen_norm,
            projection=projection,
            device=device,
            dtype=dtype,
        )
        self.process_group = process_group
        for parent in list(self.modules()):
            for name, child in list(parent.named_children()):
                if type(child) is nn.BatchNorm2d:
                    synced = _Norm(child.num_features, device=device, dtype=dtype, process_group=process_group)
                    setattr(parent, name, synced)
        self._parts = tuple(_Part(self, formula) for formula in (_head, _interior, _tail))

    def forward(self, x: Tensor, first_row: int | None = None) -> Tensor:
        """With a stride, a rank must know the image's row at which its slab begins.

        Without `first_row` the ranks ask each other, for which the host waits.
        """
        require_image("SpatialBottleneck", x)
        group = self.process_group or _ranks.world()
        if group is None or group.size() == 1:
            return super().forward(x)
        return _halo.outside_traces(self._forward_slab, x, first_row, group)

    def _forward_slab(self, x: Tensor, first_row: int | None, group: ProcessGroup) -> Tensor:
        self._check_windows()
        early, late = self.conv1.stride[0], self.conv2.stride[0]
        if first_row is None and early * late > 1:
            first_row = _find_first_row(x, early * late, group)
        skip = _rows_to_skip(group.rank(), 0 if first_row is None else first_row, x.shape[2], early * late)
        early_skip, late_skip = (skip, 0) if early > 1 else (0, skip)

        head, interior, tail = (part.forward for part in self._parts)
        above, below = _ranks.neighbours(distributed.get_process_group_ranks(group), group.rank())
        slab, *edges = head(x, early_skip)
        send = functools.partial(_ranks.send_halos, group, (above, below))
        y, top, bottom = _halo.convolve(send, lambda slab: interior(slab, late_skip), slab, *edges)
        # A halo counts only if a window is centred on the row beside it.
        has_top = above is not None and late_skip == 0
        has_bottom = below is not None and (slab.shape[2] - 1 - late_skip) % late == 0
        result: Tensor = tail(x, y, top if has_top else None, bottom if has_bottom else None, skip, late_skip > 0)
        return result

    def _check_windows(self) -> None:
        """A convolution that was swapped for one with another window would be wrong at the seams."""
        for name, conv in self.named_modules():
            if isinstance(conv, nn.Conv2d):
                size, padding = (3, 1) if name == "conv2" else (1, 0)
                fits = conv.kernel_size == (size, size) and conv.padding == (padding, padding)
                plain = (conv.dilation, conv.groups, conv.padding_mode) == ((1, 1), 1, "zeros")
                if not fits or (size > 1 and not plain):
                    raise ValueError(
                        f"SpatialBottleneck: {name} must stay a plain {size}x{size} convolution "
                        f"with a padding of {padding}, got {conv}"
                    )


def _rows_to_skip(rank: int, first_row: int, height: int, stride: int) -> int:
    """How many of a slab's rows come before the first on which the stride lands."""
    if type(first_row) is not int or first_row < 0 or (rank == 0 and first_row):
        raise ValueError(f"SpatialBottleneck: the slab of rank {rank} cannot begin at row {first_row!r}")
    skip = -first_row % stride
    if height <= skip:
        raise ValueError(
            f"SpatialBottleneck: every rank needs a row of the result, but at stride {stride} "
            f"rank {rank} gets none from its {height} rows, which begin at row {first_row}"
        )
    return skip


def _find_first_row(x: Tensor, stride: int, group: ProcessGroup) -> int:
    """Also checks every rank's slab, so that all ranks raise the same error."""
    if x.is_cuda and torch.cuda.is_current_stream_capturing():
        raise RuntimeError("SpatialBottleneck: with a stride, a CUDA graph's capture needs the argument first_row")
    shapes = _ranks.all_gather_integers(group, x.shape, x.device)
    if len({(batch, channels, width) for batch, channels, _, width in shapes}) > 1:
        raise ValueError(f"SpatialBottleneck: the slabs may differ only in height, got shapes {shapes}")
    starts = [0, *accumulate(shape[2] for shape in shapes)]
    for rank, shape in enumerate(shapes):
        _rows_to_skip(rank, starts[rank], shape[2], stride)
    return starts[group.rank()]


class _Norm(BatchNorm2d):
    """Like the block, it takes the default group if it has none."""

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        return norm.batch_norm(self, x, norm.sync_group(self))


class _Part(Layer):
    """One of a block's three plans. It shares the block's children, and is not one of them."""

    def __init__(self, block: nn.Module, formula: Callable[..., Any]) -> None:
        super().__init__()
        vars(self)[_torch.CHILDREN] = _torch.children(block)
        self.formula = formula

    def forward(self, *args: Any) -> Any:
        return self.formula(self, *args)


def _head(block: Any, x: Tensor, skip: int) -> tuple[Tensor, Tensor, Tensor]:
    return _halo.with_edges(block.bn1(block.conv1(take_rows(x, skip) if skip else x)).relu())


def _interior(block: Any, slab: Tensor, skip: int) -> Any:
    """Rows of zeros put the stride in step with the image's. They cost one more row of results, which `_tail` drops."""
    return block.conv2(functional.pad(slab, (0, 0, block.conv2.stride[0] - skip, 0)) if skip else slab)


def _tail(block: Any, x: Tensor, y: Tensor, above: Tensor | None, below: Tensor | None, skip: int, drop: bool) -> Any:
    y = _halo.mend_seams(take_rows(y, 1) if drop else y, block.conv2.weight, block.conv2.stride[1], above, below)
    y = block.bn3(block.conv3(block.bn2(y).relu()))
    downsample = _torch.children(block).get("downsample")
    return (y + (x if downsample is None else downsample(take_rows(x, skip) if skip else x))).relu()
