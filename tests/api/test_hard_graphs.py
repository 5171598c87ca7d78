"""Sizes, numbers and faults that have broken other engines, through the public interface. Integers keep sums exact."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader

import spotweld


def integers(*shape):
    return torch.randint(-2, 3, shape).half()


def compile_for(device, function, *tensors):
    """Returns a function of tensors like these. Its results are fp32, where a long sum of integers is exact."""
    g = spotweld.Graph()
    for i, y in enumerate(function(g, *(g.input(f"x{i}", x.shape, x.dtype) for i, x in enumerate(tensors)))):
        g.output(f"y{i}", y, "float32")
    plan = g.compile(device)
    return lambda *tensors: list(plan(**{f"x{i}": x.to(device) for i, x in enumerate(tensors)}).values())


def evaluate(device, function, *tensors):
    return compile_for(device, function, *tensors)(*tensors)


def assert_exact(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True, check_device=False, check_dtype=False)


def conv(g, x, w):
    return [g.relu(g.conv(x, w, padding=1))]


def exact_conv(x, w):
    return [F.conv2d(x.cpu().double(), w.cpu().double(), padding=1).relu()]


@pytest.mark.parametrize(("batch", "channels", "size"), [(1, 1, 9), (3, 3, 9), (3, 7, 7), (2, 35, 5), (65_537, 2, 1)])
def test_channels_and_batches_under_stride_2(device, batch, channels, size):
    def passes(g, x, w, dy):
        window = {"stride": 2, "padding": 1}
        return g.conv(x, w, **window), g.dgrad(dy, w, x.shape, **window), g.wgrad(dy, x, w.shape, **window)

    x, w = integers(batch, channels, size, size), integers(channels, channels, 3, 3)
    leaves = [x.double().requires_grad_(), w.double().requires_grad_()]
    y = F.conv2d(*leaves, stride=2, padding=1)
    dy = integers(*y.shape)
    assert_exact(evaluate(device, passes, x, w, dy), [y, *torch.autograd.grad(y, leaves, dy.double())])


@pytest.mark.parametrize("width", [666, 16_384])
def test_a_wide_mlp(device, width):
    x, first, second = integers(2, 5, 7), integers(7, width), integers(width, 3) * (torch.rand(width, 3) < 64 / width)
    got = evaluate(device, lambda g, x, a, b: [g.matmul(g.relu(g.matmul(x, a)), b)], x, first, second)
    assert_exact(got, [(x.double() @ first.double()).relu() @ second.double()])


def test_an_empty_batch_is_refused():
    with pytest.raises(spotweld.Error, match=r"input x: .*\[0, 8\]"):
        spotweld.Graph().input("x", (0, 8), "float16")


def test_one_array_in_two_roles(device):
    x, w = integers(2, 16, 5, 6).to(device, memory_format=torch.channels_last), integers(16, 16, 3, 3)
    got = evaluate(device, lambda g, x, w, skip: [conv(g, x, w)[0] + skip], x, w, x)
    assert_exact(got, [exact_conv(x, w)[0] + x.cpu()])


@pytest.mark.parametrize(
    ("device", "shape"),
    [
        ("cpu", (5, 64, 8, 8)),
        pytest.param("cuda", (2049, 64, 128, 128), marks=[pytest.mark.gpu, pytest.mark.xdist_group("large")]),
    ],
)
def test_more_than_two_billion_elements(device, shape):
    """All samples but the last are equal, so two of them give every result. The CPU takes a small batch."""
    g, pair, w = spotweld.Graph(), integers(2, *shape[1:]), integers(64, 64, 3, 3)
    g.output("y", *conv(g, g.input("x", shape, "float16"), g.input("w", w.shape, "float16")))
    x = torch.empty(shape, dtype=torch.float16, device=device, memory_format=torch.channels_last)
    x[:-1], x[-1] = pair.to(device)
    y = g.compile(device)(x=x, w=w.to(device))["y"]
    assert_exact([y[0], y[-1]], list(exact_conv(pair, w)[0]))
    assert [i for i in range(1, len(y) - 1) if not torch.equal(y[i], y[0])] == []


@pytest.mark.parametrize(("dtype", "mean"), [(torch.float32, 1e5), (torch.float16, 200)])
def test_a_large_mean(device, dtype, mean):
    def normalize(g, x):
        centred = x - g.mean(x, (0, 2, 3))
        return [centred * g.rsqrt(g.mean(centred * centred, (0, 2, 3)))]

    (y,) = evaluate(device, normalize, (mean + torch.randn(16, 8, 16, 16)).to(dtype))
    assert (y.std((0, 2, 3)) - 1).abs().max() < 0.01


def test_sums_beyond_the_range_of_fp16(device):
    x = 32 + integers(4, 8, 32, 32)
    got = evaluate(device, lambda g, x: [g.sum(x, (0, 2, 3)), g.wgrad(x, x, (8, 8, 1, 1))], x)
    rows = x.double().transpose(0, 1).flatten(1)
    assert_exact(got, [rows.sum(1).view(1, 8, 1, 1), (rows @ rows.T).view(8, 8, 1, 1)])


def test_nan_and_infinity_go_where_pytorch_sends_them_and_leave_no_trace(device):
    clean, w = integers(2, 16, 7, 7), integers(16, 16, 3, 3)
    spoilt, call = clean.clone(), compile_for(device, conv, clean, w)
    spoilt[0, 1, 1, 1], spoilt[0, 2, 5, 5], spoilt[1, 3, 3, 3] = torch.nan, torch.inf, -torch.inf
    for x in (spoilt, clean):
        assert_exact(call(x, w), exact_conv(x, w))


def test_two_plans_give_the_same_bits(device):
    def sums(g, x, dy):
        return g.wgrad(dy, x, (16, 16, 3, 3), padding=1), g.sum(x * dy, (0, 2, 3))

    x, dy = torch.randn(2, 16, 16, 40, 40).bfloat16()
    assert_exact(evaluate(device, sums, x, dy), evaluate(device, sums, x, dy))


def test_a_result_follows_a_write_to_the_weights(device):
    x, w = integers(2, 16, 5, 6).to(device), integers(16, 16, 3, 3).to(device)
    call = compile_for(device, conv, x, w)
    for _ in range(5):
        w.data.copy_(integers(*w.shape))
        assert_exact(call(x, w), exact_conv(x, w))


def test_two_threads_compile_and_run_on_two_streams(device):
    backend, together = torch.get_device_module(device), threading.Barrier(2)
    xs, w = [integers(2, 16, 5 + i, 6) for i in range(2)], integers(16, 16, 3, 3)

    def work(x):
        together.wait(60)
        with backend.stream(backend.Stream()):
            return [y.cpu() for y in evaluate(device, conv, x, w)]

    with ThreadPoolExecutor(2) as pool:
        assert_exact(list(pool.map(work, xs)), [exact_conv(x, w) for x in xs])


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_data_loader_forks_after_use(device):
    """Its worker runs a CPU plan of the parent's and a new one, while the parent goes on with its own device."""
    xs, w = [integers(2, 16, 7, 7) for _ in range(2)], integers(16, 16, 3, 3)
    inherited, own = (compile_for(where, conv, xs[0], w) for where in ("cpu", device))
    inherited(xs[0], w), own(xs[0], w)

    def work(x):
        return inherited(x, w), evaluate("cpu", conv, x, w)

    gc.collect()  # The worker must not be the one to free other tests' CUDA objects.
    loader = DataLoader(xs, None, num_workers=1, collate_fn=work, timeout=60, multiprocessing_context="fork")
    for x, results in zip(xs, loader, strict=True):
        assert_exact([*results, own(x, w)], [exact_conv(x, w)] * 3)


def test_a_smaller_graph_after_running_out_of_memory(device):
    def outer(g, column, row):
        return [column * row]

    one = torch.ones(1, 1, device=device)
    rows = {"cpu": 2**28, "cuda": 2**18}[device]  # Beyond the address space; a terabyte.
    with pytest.raises(RuntimeError, match="allocate"):
        evaluate(device, outer, one.expand(rows, 1), one.expand(1, 2**20))
    column, row = integers(5, 1), integers(1, 3)
    assert_exact(evaluate(device, outer, column, row), [column * row])


@pytest.mark.parametrize("depth", [20, 2000])
def test_nested_gradients_meet_the_limit_on_ops(depth):
    g = spotweld.Graph()
    y = g.gelu(x := g.input("x", (2, 8, 4, 4), "float32"))
    for _ in range(depth):
        y = g.gradient(y, x, x)
    g.output("y", y)
    with pytest.raises(spotweld.Error, match="reached its limit of"):
        g.compile("cpu")
