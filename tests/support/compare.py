"""Element-by-element comparison, with a report that says where the wrong elements are."""

import torch
from torch import Tensor

SHOWN = 8


def mismatches(name: str, got: Tensor, want: Tensor, low: Tensor, high: Tensor) -> str | None:
    """None if every element is in its range, or NaN where NaN is wanted."""
    got = got.double()
    wrong = ~torch.where(want.isnan(), got.isnan(), (low <= got) & (got <= high))
    if not wrong.any():
        return None
    indices = wrong.nonzero()
    lines = [f"{name} {list(got.shape)}: {len(indices)} of {got.numel()} wrong, {int(got[wrong].isnan().sum())} NaN"]
    for axis, column in enumerate(indices.T):
        hit = column.unique().tolist()
        more = f" ... {hit[-1]}" if len(hit) > 2 * SHOWN else ""
        lines.append(f"  axis {axis}: {len(hit)} positions: {' '.join(map(str, hit[: 2 * SHOWN]))}{more}")
    for at in map(tuple, indices[:SHOWN].tolist()):
        lines.append(f"  {list(at)}: got {got[at]:.12g}, want {want[at]:.12g} in [{low[at]:.12g}, {high[at]:.12g}]")
    return "\n".join(lines)
