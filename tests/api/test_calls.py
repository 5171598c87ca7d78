"""Calling a plan: array libraries, layouts, streams, and what a wrong argument says."""

import copy
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

import spotweld
from support.marks import NEEDS_TORCHSCRIPT


def make_graph(dtype="float16"):
    g = spotweld.Graph()
    y = g.conv(g.input("x", (2, 16, 6, 5), dtype), g.input("w", (8, 16, 3, 3), dtype), padding=1) + g.scalar(
        "b", "int32"
    )
    g.output("y", y)
    g.output("top", g.max(y, (0, 2, 3)))
    return g


def data(device="cpu", seed=0):
    generator = torch.Generator().manual_seed(seed)
    shapes = (2, 16, 6, 5), (8, 16, 3, 3)
    return [torch.randint(-2, 3, shape, generator=generator).half().to(device) for shape in shapes]


def assert_right(outputs, x, w, b=3):
    want = F.conv2d(x.cpu().double(), w.cpu().double(), padding=1) + b
    assert outputs["y"].tolist() == want.tolist()
    assert outputs["top"].tolist() == want.amax((0, 2, 3), True).tolist()


def unaligned(x):
    return torch.empty(x.numel() + 1, dtype=x.dtype, device=x.device)[1:].view(2, 6, 5, 16).permute(0, 3, 1, 2).copy_(x)


LAYOUTS = {
    "declared": lambda x: x.contiguous(memory_format=torch.channels_last),
    "nchw": lambda x: x,
    "sliced": lambda x: x.repeat(1, 2, 2, 2)[:, 3:19, ::2, 1:6],
    "expanded": lambda x: x[:1, :, :1].expand_as(x),
    "unaligned": unaligned,
    "negated": lambda x: torch._neg_view(x),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout(layout, device):
    x, w = data(device)
    x = LAYOUTS[layout](x)
    outputs = make_graph().compile(device)(x=x, w=w, b=3)
    assert_right(outputs, x, w)
    assert (outputs["y"].device.type, outputs["y"].stride()) == (device, (240, 1, 40, 8))


def test_a_second_call_leaves_the_first_result_alone(device):
    plan = make_graph().compile(device)
    calls = [(plan(x=x, w=w, b=b), x, w, b) for b in range(3) for x, w in [data(device, b)]]
    for call in calls:
        assert_right(*call)


def test_a_scalar_may_change_while_the_addresses_repeat(device):
    plan, (x, w) = make_graph().compile(device), data(device)
    for b in (1, 1, 1, 1, 2, 3, 1):
        assert_right(plan(x=x, w=w, b=b), x, w, b)


def test_threads_share_a_plan(device):
    plan = make_graph().compile(device)

    def work(seed):
        x, w = data(device, seed)
        x = LAYOUTS[["declared", "nchw"][seed % 2]](x)
        stream = torch.cuda.Stream() if device == "cuda" else None
        if stream:
            torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            assert_right(plan(x=x, w=w, b=seed), x, w, seed)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(24)))


def test_numpy():
    x, w = data()
    plan = make_graph().compile("cpu")
    backwards = x.flip(3).numpy()[..., ::-1]
    odd = np.frombuffer(b"\0" + x.numpy().tobytes(), np.float16, offset=1).reshape(x.shape)
    for array in (x.numpy(), backwards, odd):
        outputs = plan(x=array, w=w, b=np.int64(3))
        assert type(outputs["y"]) is np.ndarray
        assert_right(outputs, x, w)
    with pytest.raises(spotweld.Error, match="x must be float16, got >f2"):
        plan(x=x.numpy().astype(">f2"), w=w, b=3)


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_numpy_with_ml_dtypes(dtype):
    kind = getattr(pytest.importorskip("ml_dtypes"), dtype)
    g = spotweld.Graph()
    g.output("y", g.input("x", (3,), kind) * 2, dtype)
    y = g.compile("cpu")(x=np.array([1, -1.5, 3], kind))["y"]
    assert (y.dtype, y.tolist()) == (kind, [2, -3, 6])


def test_without_pytorch_and_ml_dtypes():
    program = """
import sys
sys.modules["torch"] = sys.modules["ml_dtypes"] = None
import numpy, spotweld
g = spotweld.Graph()
y = g.relu(g.input("x", (3,), "float32"))
g.output("y", y)
x = numpy.float32([-1, 0, 2])
print(g.compile("cpu")(x=x)["y"])
g.output("z", y, "bfloat16")
g.compile("cpu")(x=x)
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.stdout == "[0. 0. 2.]\n"
    assert "numpy needs the package ml_dtypes for bfloat16" in result.stderr


class Foreign:
    """An array of a library that Spotweld knows only through DLPack."""

    def __init__(self, x):
        self.x = x

    def __dlpack__(self, **options):
        return self.x.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.x.__dlpack_device__()

    def __array_namespace__(self):
        return Foreign

    @staticmethod
    def from_dlpack(x):
        return Foreign(torch.from_dlpack(x))


def test_any_array_with_dlpack(device):
    x, w = data(device)
    outputs = make_graph().compile(device)(x=Foreign(x), w=Foreign(w), b=3)
    assert_right({name: y.x for name, y in outputs.items()}, x, w)


class Unversioned(Foreign):
    def __dlpack__(self, stream=None):
        return self.x.__dlpack__(stream=stream)


@pytest.mark.parametrize("foreign", [Foreign, Unversioned])
@pytest.mark.parametrize("first", [torch.ones(1), np.ones(1, np.float32)], ids=["torch", "numpy"])
def test_dlpack_beside_another_library(first, foreign):
    def call(dtype, x):
        g = spotweld.Graph()
        g.output("y", g.input("first", (1,), "float32") * g.input("x", (3,), dtype))
        return g.compile("cpu")(first=first, x=foreign(x))["y"].tolist()

    for dtype in ("bfloat16", "float8_e4m3fn", "float8_e5m2", "int8"):
        assert call(dtype, torch.arange(6).to(getattr(torch, dtype))[::2]) == [0, 2, 4]
    backwards = np.arange(3, dtype=np.int8)[::-1]
    assert call("int8", backwards) == [2, 1, 0]
    with pytest.raises(spotweld.Error, match="x must be bfloat16, got int8"):
        call("bfloat16", backwards)


def test_a_graph_of_scalars(device):
    g = spotweld.Graph()
    g.output("y", g.scalar("a") * g.scalar("self", "float64"))
    assert g.compile(device)(a=3, self=0.5)["y"].item() == 1.5


def test_a_plan_copies():
    x, w = data()
    assert_right(copy.deepcopy(make_graph().compile("cpu"))(x=x, w=w, b=3), x, w)


MISTAKES = [
    (lambda x: {"x": x[:1]}, "x must have shape (2, 16, 6, 5), got (1, 16, 6, 5)"),
    (lambda x: {"x": x.float()}, "x must be float16, got float32"),
    (lambda x: {"x": x.to("meta")}, "x must be on {device}, got another kind of device"),
    (lambda x: {"x": x.to_sparse()}, "x must be strided"),
    (lambda x: {"x": x.requires_grad_()}, "x requires a gradient"),
    (lambda x: {"w": [1.0]}, "w must be an array with DLPack, got list"),
    (lambda x: {"x": Foreign(x.to("meta"))}, "x does not pass through DLPack"),
    (lambda x: {"x": Foreign(x.to(torch.complex64))}, "x must be float16, got complex64"),
    (lambda x: {"w": np.ndarray}, "w does not pass through DLPack"),
    (lambda x: {"b": x}, "b must be a number, got torch.Tensor"),
    (lambda x: {"b": 10**400}, "b is beyond the range of float64"),
    (lambda x: {"b": 1.5}, "b must be"),
    (lambda x: {"bias": 1}, "expected the inputs ['b', 'w', 'x'], got ['b', 'bias', 'w', 'x']"),
]


def test_a_wrong_argument_is_named(device):
    plan = make_graph().compile(device)
    for mistake, message in MISTAKES:
        x, w = data(device)
        with pytest.raises(spotweld.Error, match=re.escape(message.format(device=plan.device))):
            plan(**{"x": x, "w": w, "b": 3} | mistake(x))


def test_a_bad_or_used_capsule_is_named():
    plan, (x, w) = make_graph().compile("cpu"), data("cpu")
    capsule = x.__dlpack__()
    torch.from_dlpack(capsule)
    for given, cause in [(capsule, "used_dltensor"), (None, "None")]:
        foreign = Foreign(x)
        foreign.__dlpack__ = lambda given=given, **_: given
        with pytest.raises(spotweld.Error, match=f"x does not pass .* expected an unused DLPack capsule .*{cause}"):
            plan(x=foreign, w=w, b=3)


def with_a_tangent(call, x):
    with forward_ad.dual_level():
        call(forward_ad.make_dual(x, x))


@pytest.mark.filterwarnings("ignore")  # PyTorch's own, on its deprecated and experimental parts.
@pytest.mark.parametrize(
    ("use", "message"),
    [
        pytest.param(
            lambda call, x: torch.jit.trace(call, x),
            "x is being traced",
            marks=NEEDS_TORCHSCRIPT,
        ),
        (lambda call, x: make_fx(call)(x), "x is being traced"),
        (lambda call, x: torch.vmap(call)(x[None]), "x has no memory of its own"),
        (lambda call, x: call(FakeTensorMode().from_tensor(x)), "x has no memory of its own"),
        (with_a_tangent, "x has a tangent"),
        (lambda call, x: call(torch.nested.nested_tensor([x])), "x must be strided, got a nested tensor"),
        (lambda call, x: call(np.ma.masked_less(x.numpy(), 0)), "x has a mask"),
    ],
)
def test_what_memory_does_not_hold_is_refused(use, message):
    plan, (x, w) = make_graph().compile("cpu"), data()
    with pytest.raises(spotweld.Error, match=message):
        use(lambda x: plan(x=x, w=w, b=3)["y"], x)


def test_a_tensor_at_an_odd_address():
    x, w = data()
    odd = torch.frombuffer(bytearray(b"\0" + x.numpy().tobytes()), dtype=x.dtype, offset=1).view(x.shape)
    assert_right(make_graph().compile("cpu")(x=odd, w=w, b=3), x, w)


def test_the_workspace_limit(device):
    g = spotweld.Graph()
    x = g.input("x", (64, 512), "float32")
    g.output("y", g.matmul(g.exp(x), g.input("w", (512, 8), "float32")) / g.sum(x))
    needed = g.compile(device).workspace_bytes
    assert 0 < g.compile(device, workspace_limit=needed).workspace_bytes <= needed
    with pytest.raises(spotweld.Error, match=f"needs a workspace of {needed} bytes, above the limit of 0"):
        g.compile(device, workspace_limit=0)


def test_the_printed_forms():
    g = make_graph()
    assert "%2: float16[2, 8, 6, 5] = conv(%0, %1, dilation=[1], groups=1, padding=[1], stride=[1])" in str(g)
    lines = str(g.compile("cpu")).splitlines()
    assert lines[1] == "  input x: float16[2, 16, 6, 5], strides [480, 1, 80, 16]"
    assert sum(line.startswith("  kernel") and "conv, add" in line for line in lines) == 1


@pytest.mark.gpu
def test_the_wrong_device():
    x, w = data()
    with pytest.raises(spotweld.Error, match="w must be on cuda:0, got cpu"):
        make_graph().compile("cuda")(x=x.cuda(), w=w.numpy(), b=3)
    with pytest.raises(spotweld.Error, match="x must be on cpu, got cuda:0"):
        make_graph().compile("cpu")(x=x.cuda(), w=w, b=3)


@pytest.mark.gpu
def test_it_runs_on_the_callers_stream():
    plan, (x, w) = make_graph().compile("cuda"), data("cuda")
    late = torch.zeros_like(x)
    plan(x=late, w=w, b=3)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)  # On any other stream the plan would read zeros.
        assert_right(plan(x=late.copy_(x), w=w, b=3), x, w)


@pytest.mark.gpu
def test_capture_and_replay():
    plan, (x, w) = make_graph().compile("cuda"), data("cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # With no call before, and in a layout that has yet to be planned.
        outputs = plan(x=x, w=w, b=3)
    for seed in (1, 2):
        x.copy_(data("cuda", seed)[0])
        graph.replay()
        assert_right(outputs, x, w)


@pytest.mark.gpu
def test_cupy():
    cupy = pytest.importorskip("cupy")
    plan, (x, w) = make_graph().compile("cuda"), data()
    with cupy.cuda.Stream(non_blocking=True):
        array = cupy.asarray(x.numpy())
        for weights in (cupy.asarray(w.numpy()), w.cuda()):
            outputs = plan(x=array, w=weights, b=3)
            assert type(outputs["y"]) is cupy.ndarray
            assert_right({name: y.get() for name, y in outputs.items()}, x, w)
        assert_right(plan(x=x.cuda(), w=cupy.asarray(w.numpy()), b=3), x, w)
