"""What a slab of an image needs: its edge rows, and its neighbours' share of them."""

from __future__ import annotations

from spotweld._fuse.lowering.builder import Builder, Value
from spotweld._fuse.lowering.ops.common import lowers, require, require_float
from spotweld._fuse.lowering.ops.formats import image_format
from spotweld._fuse.primitives import rows


@lowers(rows.take_rows)
def take_rows(b: Builder, x: Value, start: int | None, stop: int | None) -> Value:
    require_float(x, 4)
    start, stop, _ = slice(start, stop).indices(x.shape[2])
    y = b.add("pad", x, before=(0, 0, -start, 0), after=(0, 0, stop - x.shape[2], 0))
    return b.result(y, image_format(x), x)


@lowers(rows.add_row)
def add_row(b: Builder, x: Value, row: Value, index: int) -> Value:
    require_float(x, 4)
    require(row.shape == (*x.shape[:2], 1, x.shape[3]) and row.dtype == x.dtype)
    above = index % x.shape[2]
    spread = b.add("pad", row, before=(0, 0, above, 0), after=(0, 0, x.shape[2] - 1 - above, 0))
    return b.result(b.add("add", x, spread), image_format(x), x, row)
