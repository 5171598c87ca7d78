"""A video decoder meets tensors of more than 2^31 elements."""

import copy

import pytest
import torch
from torch import nn

import spotweld


@pytest.mark.gpu
@pytest.mark.xdist_group("large")
@pytest.mark.parametrize("channels", [32, 96])
def test_a_block_on_one_huge_volume(channels):
    """The clip repeats every 4 frames, so PyTorch needs only a short one."""
    layers = [nn.Conv3d(channels, channels, 3, padding=(0, 1, 1)), nn.GroupNorm(8, channels), nn.SiLU()]
    plain = nn.Sequential(*layers).cuda().to(memory_format=torch.channels_last_3d)
    fused = spotweld.fuse(copy.deepcopy(plain).bfloat16(), strict=True)
    plain.bfloat16().float()
    period, seed = torch.randn(2, 1, 4, 256, 256, channels, device="cuda", dtype=torch.bfloat16)
    repeats = 2**31 // period.numel() + 2

    def step(model, count, dtype):
        x = torch.cat([period] * count + [period[:, :2]], 1).movedim(-1, 1).to(dtype).requires_grad_()
        y = model(x)
        dx, dw = torch.autograd.grad(y, [x, model[0].weight], seed.repeat(1, count, 1, 1, 1).movedim(-1, 1).to(dtype))
        return y.detach(), dx[:, :, 4:-2], dw / count  # Fewer windows reach the first frames and the last.

    (y, dx, dw), (want_y, want_dx, want_dw) = step(fused, repeats, torch.bfloat16), step(plain, 2, torch.float32)
    assert min(y.numel(), dx.numel()) > 2**31
    for got, want in ((y, want_y[:, :, :4]), (dx, want_dx)):
        worst = max((frames - want).abs().max() for frames in got.split(4, 2))
        assert worst < 0.02 * want.abs().max()
    assert (dw - want_dw).norm() < 0.01 * want_dw.norm()
