"""Two ranks that share a GPU over gloo, and one over NCCL, in fp16. A test's ranks run the function above it."""

import copy
import functools

import pytest
import torch
from ordering import Log, assert_buckets_come_last
from splitting import Block, Frozen, Residual, Shared, disturb, gathers, rows_after, share, step, total
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel

import spotweld
from spotweld import _ranks
from spotweld.apex.contrib import bottleneck
from spotweld.nn import SpatialBottleneck
from support.pool import TIMEOUT, Pool

pytestmark = [pytest.mark.gpu, pytest.mark.xdist_group("gpu_ranks")]

DEVICE = "cuda"
CHANNELS = 64


@pytest.fixture(scope="module")
def two():
    ranks = Pool(2, gpu=True)
    yield ranks
    ranks.close()


def prepared(model, reference):
    """Each channel's ReLU is always open or always shut. Rounding flips none, so gradients compare one by one."""
    for name, tensor in disturb(reference).state_dict().items():
        if name.endswith("bias"):
            tensor += 8 - 16 * (torch.arange(CHANNELS) % 4 == 0)
        elif name.endswith("running_var"):
            tensor *= 25
    model.load_state_dict(reference.state_dict())
    return spotweld.fuse(model.to(DEVICE, memory_format=torch.channels_last)), reference.double()


def image(*shape):
    return torch.randn(shape).half().double()


def on_gpu(x):
    return x.to(DEVICE, torch.half).contiguous(memory_format=torch.channels_last)


def autocast():
    return torch.autocast(DEVICE, torch.half, cache_enabled=False)


def assert_close(got, want, name):
    """fp16 rounds at 0.05%, and a norm's input here has a mean of several times its spread."""
    tolerance = 0.04 * float(want.std()) if want.numel() > 1 else 0
    torch.testing.assert_close(got.to(want), want, rtol=0.005, atol=tolerance, msg=lambda text: f"{name}: {text}")


def assert_same_gradients(got, want):
    # A bias before a training norm has next to no gradient, so the vectors are judged together.
    vectors = [name for name in want if want[name].dim() == 1]
    for names in [[name] for name in want if name not in vectors] + ([vectors] if vectors else []):
        assert_close(*(torch.cat([grads[name].flatten() for name in names]) for grads in (got, want)), names)


def assert_matches_whole(model, reference, x, group, sizes, axis=0, outputs=None):
    outputs, seed = outputs or sizes, image(*copy.deepcopy(reference)(x).shape)
    want_y, want_dx, want_grads, want_buffers = step(reference, x, seed)
    with autocast():
        y, dx, grads, buffers = step(
            model, *map(on_gpu, (share(x, sizes, group, axis), share(seed, outputs, group, axis)))
        )
    assert_same_gradients({name: total(grad, group) for name, grad in grads.items()}, want_grads)
    assert_close(y, share(want_y, outputs, group, axis), "y")
    assert_close(dx, share(want_dx, sizes, group, axis), "dx")
    for name, buffer in buffers.items():
        assert_close(buffer, want_buffers[name], name)


def residuals(make_norm):
    return prepared(Residual(CHANNELS, make_norm), Residual(CHANNELS, nn.BatchNorm2d))


def sync_norm():
    model, reference = residuals(nn.SyncBatchNorm)
    with autocast():
        report = spotweld.explain(model, on_gpu(image(3, CHANNELS, 8, 8)).requires_grad_())
    assert len(report.plans) == 1 and not report.unfused, report
    for sizes in ((3, 1), (3, 0)):
        with gathers() as lengths:
            assert_matches_whole(model, reference, image(sum(sizes), CHANNELS, 8, 8), _ranks.world(), sizes)
        assert lengths == [3 * CHANNELS] * 3 + [2 * CHANNELS] * 3


def test_sync_norm_over_gloo(two):
    two.run(sync_norm)


def ddp():
    model, reference = residuals(nn.SyncBatchNorm)
    x, seed = image(4, CHANNELS, 8, 8), image(4, CHANNELS, 8, 8)
    x_here, seed_here = (on_gpu(share(tensor, (3, 1), _ranks.world())) for tensor in (x, seed))
    wrapped = DistributedDataParallel(model)
    with autocast():
        y = wrapped(x_here.requires_grad_())
    y.backward(2 * seed_here)
    assert_same_gradients({name: w.grad for name, w in model.named_parameters()}, step(reference, x, seed)[2])


def test_ddp_over_gloo(two):
    two.run(ddp)


def ordered():
    log, world = Log(), _ranks.world()
    wrapped = log.wrap(residuals(nn.SyncBatchNorm)[0], world)
    for _ in range(2):
        with log.step():
            with autocast():
                y = wrapped(on_gpu(share(image(3, CHANNELS, 8, 8), (0, 3), world)))
            y.backward(torch.ones_like(y))
    return log


def test_buckets_come_last_on_autograds_gpu_thread(two):
    assert_buckets_come_last(two.run(ordered), ["norm"] * 6)


def spatial():
    model, reference = prepared(SpatialBottleneck(*[CHANNELS] * 3, 2), Block(*[CHANNELS] * 3, 2))
    assert_matches_whole(model, reference, image(2, CHANNELS, 13, 16), _ranks.world(), (5, 8), 2, rows_after((5, 8), 2))


def test_spatial_bottleneck_over_gloo(two):
    two.run(spatial)


def apex_spatial():
    world = _ranks.world()
    args = 2, world.rank(), None, bottleneck.HaloExchangerAllGather([0, 1], world.rank(), world), 1, False
    model = bottleneck.SpatialBottleneck(*[CHANNELS] * 3, spatial_parallel_args=args)
    reference = Block(*[CHANNELS] * 3, make_norm=functools.partial(Frozen, eps=0))
    assert_matches_whole(*prepared(model, reference), image(2, CHANNELS, 13, 16), world, (5, 8), 2)


def test_apex_spatial_bottleneck_over_gloo(two):
    two.run(apex_spatial)


@functools.cache
def nccl():
    """A group of rank 0, and None on the other. NCCL refuses two ranks on one GPU."""
    group = distributed.new_group([0], TIMEOUT, "nccl")
    return group if distributed.get_rank() == 0 else None


def captured():
    if (group := nccl()) is None:
        return
    model, reference = residuals(functools.partial(Shared, group=group))
    x, seed = image(3, CHANNELS, 8, 8), image(3, CHANNELS, 8, 8)
    static_x, static_seed = on_gpu(x).requires_grad_(), on_gpu(seed)

    def run():
        with autocast():
            y = model(static_x)
        return y.detach(), *torch.autograd.grad(y, [static_x, *model.parameters()], static_seed)

    run()
    torch.cuda.set_sync_debug_mode("error")
    try:
        with gathers() as lengths:
            run()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert lengths == [3 * CHANNELS] * 3 + [2 * CHANNELS] * 3

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        y, dx, *grads = run()
    for _ in range(2):
        reference(x)
    for _ in range(2):
        x = image(*x.shape)
        static_x.detach().copy_(x)
        graph.replay()
        want_y, want_dx, want_grads, want_buffers = step(reference, x, seed)
        assert_close(y, want_y, "y")
        assert_close(dx, want_dx, "dx")
        assert_same_gradients(dict(zip(want_grads, grads, strict=True)), want_grads)
        for name, buffer in model.named_buffers():
            assert_close(buffer, want_buffers[name], name)


def test_nccl_needs_no_synchronisation_and_is_captured(two):
    two.run(captured)


def halos_to_itself():
    if (group := nccl()) is not None:
        up, down = (on_gpu(image(2, CHANNELS, 1, 16)) for _ in range(2))
        from_above, from_below = _ranks.send_halos(group, (0, None), up, down)()
        assert torch.equal(from_above, up) and not from_below.any()


def test_nccl_carries_halos(two):
    two.run(halos_to_itself)
