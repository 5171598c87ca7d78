"""Apex's classes that work over several ranks. A test's ranks run the function above it."""

import functools

import pytest
import torch
from splitting import EXACT, Block, Frozen, alike, assert_matches_whole, randn, rows_after, share, step, total
from torch import distributed, nn

import spotweld
from spotweld import _ranks
from spotweld.apex.contrib import bottleneck
from spotweld.apex.contrib.bottleneck.bottleneck import spatial_bottleneck_function
from spotweld.apex.contrib.bottleneck.halo_exchangers import HaloExchanger, HaloPadder
from spotweld.apex.contrib.cudnn_gbn import GroupBatchNorm2d
from spotweld.apex.contrib.groupbn import BatchNorm2d_NHWC
from spotweld.apex.contrib.peer_memory import PeerMemoryPool

pytestmark = pytest.mark.xdist_group("ranks")

EXCHANGERS = ["AllGather", "SendRecv", "Peer"]


def group_norms(size):
    torch.manual_seed(distributed.get_rank() // size)
    nhwc, nchw = BatchNorm2d_NHWC(3, bn_group=size), GroupBatchNorm2d(3, size)
    group, sizes = _ranks.aligned_group(size), range(1, size + 1)
    x, seed = randn(sum(sizes), 3, 2, 2), randn(sum(sizes), 3, 2, 2)
    for model, axis in ((nhwc, 3), (nchw, 1)):
        y, dx, grads, buffers = step(alike(model, nn.BatchNorm2d(3))[1], x, seed)
        mine = [share(tensor, sizes, group).movedim(1, axis).contiguous() for tensor in (x, seed, y, dx)]
        averages = {name: grad / size for name, grad in grads.items()}
        torch.testing.assert_close(step(model, *mine[:2]), (*mine[2:], averages, buffers), **EXACT)


@pytest.mark.parametrize("size", [2, 4, 8])
def test_group_norms(pool, size):
    pool.run(group_norms, size)


class OwnExchanger(HaloExchanger):
    def __init__(self, ranks, rank_in_group):
        super().__init__(ranks, rank_in_group)
        self.inner = bottleneck.HaloExchangerSendRecv(ranks, rank_in_group)

    def left_right_halo_exchange(self, left, right):
        return self.inner.left_right_halo_exchange(left, right)


def exchanger(kind, group):
    place = distributed.get_process_group_ranks(group), group.rank()
    if kind == "Own":
        return OwnExchanger(*place)
    more = {"AllGather": (group,), "Peer": (PeerMemoryPool(0, 1024, place[0]), True)}.get(kind, ())
    return getattr(bottleneck, f"HaloExchanger{kind}")(*place, *more)


def exchange(kind):
    group, rank = _ranks.aligned_group(4), distributed.get_rank()
    image = torch.arange(8 * 2 * 3 * 2 * 4.0).view(8, 2, 3, 2, 4)
    slab = image[rank].contiguous(memory_format=torch.channels_last) if rank % 2 else image[rank]
    above = image[rank - 1, :, :, 1:] if rank % 4 > 0 else torch.zeros(2, 3, 1, 4)
    below = image[rank + 1, :, :, :1] if rank % 4 < 3 else torch.zeros(2, 3, 1, 4)
    swap = exchanger(kind, group).left_right_halo_exchange
    torch.testing.assert_close(swap(slab[:, :, :1], slab[:, :, 1:]), (above, below), **EXACT)
    padded = torch.full((2, 3, 2, 4), torch.nan)
    assert swap(slab[:, :, :1], slab[:, :, 1:], padded[:, :, :1], padded[:, :, 1:]) is None
    torch.testing.assert_close(padded, torch.cat((above, below), 2), **EXACT)


@pytest.mark.parametrize("kind", EXCHANGERS)
def test_exchangers(pool, kind):
    pool.run(exchange, kind)


def test_the_exchanger_without_communication():
    swapper = bottleneck.HaloExchangerNoComm([4, 5, 6], 0)
    assert (swapper.left_rank, swapper.right_rank, swapper.left_zero, swapper.right_zero) == (-1, 5, True, False)
    assert (swapper.wrap_around_left_rank_in_group, swapper.wrap_around_right_rank_in_group) == (2, 1)
    left, right = randn(1, 1, 2, 3), randn(1, 1, 2, 3)
    torch.testing.assert_close(swapper.left_right_halo_exchange(left, right), (right, left), **EXACT)


def pad(group, nhwc, by_rows):
    axis, sizes = 2 - nhwc + (not by_rows), (2, 3, 2, 4)
    whole = randn(*[sum(sizes) if i == axis else 2 for i in range(4)]).requires_grad_()
    padded = nn.functional.pad(whole, (0, 0) * (3 - axis) + (2, 2))
    windows = [padded.narrow(axis, sum(sizes[:rank]), size + 4) for rank, size in enumerate(sizes)]
    seeds = [torch.randn_like(window) for window in windows]
    (want,) = torch.autograd.grad(windows, whole, seeds)

    padder, slab = HaloPadder(exchanger("SendRecv", group)), share(whole.detach(), sizes, group, axis).requires_grad_()
    got = padder(slab, 2, nhwc, by_rows)
    padder.wait()
    got.backward(seeds[group.rank()])
    torch.testing.assert_close((got, slab.grad), (windows[group.rank()], share(want, sizes, group, axis)), **EXACT)


@pytest.mark.parametrize(("nhwc", "by_rows"), [(False, True), (True, False)])
def test_padder(among, nhwc, by_rows):
    among(4, pad, nhwc, by_rows)


def reference_block(stride):
    return Block(4, 3, 4, stride, True, functools.partial(Frozen, eps=0))


def spatial(group, kind, heights, stride):
    args = group.size(), group.rank(), None, exchanger(kind, group), 1 + stride, False
    model = bottleneck.SpatialBottleneck(4, 3, 4, stride, spatial_parallel_args=args).double()
    x = randn(2, 4, sum(heights), 5)
    assert len(spotweld.explain(model, share(x, heights, group, 2)).plans) == 4  # One more makes the norms' scales.
    assert_matches_whole(*alike(model, reference_block(stride)), x, group, heights, 2, rows_after(heights, stride))


@pytest.mark.parametrize(
    ("kind", "heights", "stride"),
    [("Own", (3, 1), 1), ("AllGather", (2, 4, 2, 3), 2), ("Peer", (1, 2, 1, 3, 1, 1, 2, 1), 1)],
    ids=str,
)
def test_spatial_bottleneck(among, kind, heights, stride):
    among(len(heights), spatial, kind, heights, stride)


def nhwc_function(group):
    plain, reference = alike(bottleneck.Bottleneck(4, 3, 4, 2), reference_block(2))
    x, seed = randn(2, 4, 7, 5), randn(2, 4, 4, 3)
    y, dx, grads, _ = step(reference, x, seed)
    plain.get_scale_bias_callable()()
    weights = [weight.detach().movedim(1, 3).contiguous().requires_grad_() for weight in plain.w_conv]
    place = 2, group.rank(), None, exchanger("SendRecv", group), 1, False

    def mine(tensor, heights):
        return share(tensor, heights, group, 2).movedim(1, 3).contiguous()

    slab = mine(x, (4, 3)).requires_grad_()
    got = spatial_bottleneck_function(*place, True, 2, plain.w_scale, plain.w_bias, None, None, slab, *weights)
    got.backward(mine(seed, (2, 2)))
    assert got.is_contiguous()
    torch.testing.assert_close((got, slab.grad), (mine(y, (2, 2)), mine(dx, (4, 3))), **EXACT)
    for weight, name in zip(weights, ("conv1", "conv2", "conv3", "downsample.0"), strict=True):
        torch.testing.assert_close(total(weight.grad, group), grads[f"{name}.weight"].movedim(1, 3), **EXACT)


def test_the_function_with_explicit_nhwc(among):
    among(2, nhwc_function)


def test_a_group_of_one_is_the_plain_block():
    (model, reference), x = alike(bottleneck.SpatialBottleneck(4, 3, 4, 2), reference_block(2)), randn(2, 4, 5, 5)
    torch.testing.assert_close(model(x), reference(x), **EXACT)


def test_misuse():
    swapper = bottleneck.HaloExchangerNoComm([0, 1], 0)

    def block(*args):
        return bottleneck.SpatialBottleneck(4, 3, 4, 2, spatial_parallel_args=args)

    with pytest.raises(AssertionError, match="spatial_method must be 1, 2 or 3, got 0"):
        block(2, 0, None, swapper, 0, False)
    with pytest.raises(TypeError, match="needs a halo exchanger"):
        block(2, 0, None, None, 1, False)
    with pytest.raises(ValueError, match="a multiple of the stride 2; rank 0 has 3"):
        block(2, 0, None, swapper, 1, False)(torch.zeros(1, 4, 3, 4))
    with pytest.raises(ValueError, match="all halos must be like the first"):
        swapper.left_right_halo_exchange(torch.zeros(2), torch.zeros(3))
    with pytest.raises(RuntimeError, match="init_process_group"):
        bottleneck.HaloExchangerSendRecv([0, 1], 0)
    with pytest.raises(NotImplementedError, match="no memory to share"):
        PeerMemoryPool(0, 0).allocate_peer_tensors([1], torch.half, False, True)
