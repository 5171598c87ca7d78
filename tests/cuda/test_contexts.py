"""Plans beside other streams' kernels, in green contexts, and beside a thread that synchronizes the device."""

import copy
import faulthandler
import functools
import multiprocessing
import threading
import time
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
from torch import nn

import spotweld

pytestmark = pytest.mark.gpu
CYCLES = 200_000_000  # A tenth of a second.


def in_its_own_process(check, *args):
    """Contexts outlast a test."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(within_a_minute, check, *args).result()


def within_a_minute(check, *args):
    faulthandler.enable()
    faulthandler.dump_traceback_later(60, exit=True)
    check(*args)


def lone_norm():
    """A fused norm of a size that suits the cooperative kernel, and its input."""
    model = spotweld.fuse(nn.Sequential(nn.BatchNorm2d(64), nn.ReLU()).cuda())
    return model, torch.randn(64, 28, 28, 64, device="cuda").half().movedim(3, 1).requires_grad_()


def kernel_names(model, x):
    return " ".join(kernel.name for plan in spotweld.explain(model, x).plans for kernel in plan.kernels)


@functools.cache
def green_context():
    """It must outlive the streams, graphs and tensors that were made in it."""
    from torch.cuda.green_contexts import GreenContext

    return GreenContext.create(num_sms=16, device_id=0)


@torch.no_grad()
def waits_for_earlier_work(depth):
    model = spotweld.fuse(nn.Sequential(*[nn.BatchNorm2d(8).eval(), nn.AvgPool2d(1, 1)] * depth).cuda())
    x = torch.zeros(4, 8, 16, 16, device="cuda")
    for _ in range(4):  # Loading a kernel may wait for the device, and a segment that is replayed must be so by now.
        (model(x.fill_(0)) > 0.5).all().item()
    torch.cuda._sleep(1)
    torch.cuda.synchronize()
    context = green_context()
    context.set_context()
    for _ in range(4):
        x.zero_()
        time.sleep(0.05)
        torch.cuda._sleep(CYCLES // 2)
        y = model(x.fill_(1))
        time.sleep(0.1)
        assert (y > 0.5).all().item()


@pytest.mark.parametrize("depth", [1, 4])
def test_in_a_green_context_a_plan_waits_for_earlier_work(depth):
    in_its_own_process(waits_for_earlier_work, depth)


def same_bits_on_few_multiprocessors():
    def step(model):
        y = model(x)
        return [
            y.detach(),
            *torch.autograd.grad(y, [x, *model.parameters()], y.detach()),
            *map(torch.clone, model.buffers()),
        ]

    whole, x = lone_norm()
    assert "cooperative" in kernel_names(whole, x)
    green, wanted = copy.deepcopy(whole), [step(whole) for _ in range(5)]
    torch.cuda.synchronize()
    context, graph = green_context(), torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream := context.Stream()):
        x = x.detach().requires_grad_()
        for want in wanted[:-1]:
            torch.testing.assert_close(step(green), want, rtol=0, atol=0)
        with torch.cuda.graph(graph, stream=stream):
            got = step(green)
        graph.replay()
        torch.testing.assert_close(got, wanted[-1], rtol=0, atol=0)


def test_a_grid_barrier_on_a_green_contexts_stream():
    in_its_own_process(same_bits_on_few_multiprocessors)


@torch.no_grad()
def milliseconds_beside(streams):
    """Of a norm, while each of so many other streams keeps a block running."""
    (model, x), own, others = lone_norm(), torch.cuda.Stream(priority=-1), occupiers(streams)
    want, times = model(x), []
    for _ in range(4):  # The first loads kernels and takes memory, and other processes may get in the way.
        torch.cuda.synchronize()
        others()
        with torch.cuda.stream(own):
            start = time.perf_counter()
            got = model(x)
            own.synchronize()
            times.append(1e3 * (time.perf_counter() - start))
    torch.cuda.synchronize()
    assert torch.equal(got, want)
    return min(times)


def occupiers(blocks):
    """Launches a kernel whose blocks each fill a multiprocessor's shared memory, on a stream of its own."""
    source = 'extern "C" __global__ void spin(int cycles) { for (auto end = clock64() + cycles; clock64() < end;) {} }'
    kernel, stream, room = torch.cuda._compile_kernel(source, "spin"), torch.cuda.Stream(), 160 * 1024
    kernel.set_shared_memory_config(room)
    return lambda: kernel((blocks, 1, 1), (1024, 1, 1), [CYCLES], room, stream)


def half_of_the_gpu():
    return torch.cuda.get_device_properties().multi_processor_count // 2


def test_a_norm_does_not_wait_for_a_small_kernel():
    assert milliseconds_beside(1) < 50


def test_a_norm_is_right_with_half_of_the_gpu_busy():
    assert milliseconds_beside(half_of_the_gpu()) < 5000


def test_where_collectives_may_run_a_norm_does_not_wait_for_half_of_the_gpu(one_rank):
    assert "cooperative" not in kernel_names(*lone_norm())
    assert milliseconds_beside(half_of_the_gpu()) < 50


@torch.no_grad()
def test_another_thread_may_synchronize_while_a_plan_builds_its_graphs():
    model, errors, done = nn.Sequential(*[nn.BatchNorm2d(8), nn.AvgPool2d(3, 1, 1)] * 20).cuda(), [], threading.Event()
    x = torch.randn(2, 8, 8, 8, device="cuda")

    def synchronize():
        while not done.is_set() and not errors:
            try:
                torch.cuda.synchronize()
            except RuntimeError as error:
                errors.append(error)

    thread = threading.Thread(target=synchronize)
    thread.start()
    try:
        for _ in range(5):
            fused = spotweld.fuse(copy.deepcopy(model))
            sums = [fused(x).square().sum().item() for _ in range(6)]
            assert len(set(sums)) == 1
    finally:
        done.set()
        thread.join()
    assert not errors
