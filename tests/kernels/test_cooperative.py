"""A lone norm as one cooperative launch in each direction."""

import pytest
import torch
from torch import bfloat16, float16, float32, nn

import spotweld
from support import Case
from support.layers import add_relu, norm
from support.marks import named, sanitized


@pytest.mark.parametrize(
    ("shape", "dtype"),
    named(
        ragged=sanitized((5, 13, 17, 72), bfloat16),
        eight_channels=((9, 31, 33, 8), float16),
        fp32=((7, 19, 21, 24), float32),
        all_on_chip=((128, 14, 14, 256), bfloat16),
        partly_on_chip=((67, 55, 57, 136), float16),
        many_channels=((33, 7, 7, 4104), bfloat16),
    ),
)
@pytest.mark.parametrize("residual", [False, True])
def test_a_norm_is_one_launch_each_way(device: str, shape: tuple[int, ...], dtype: torch.dtype, residual: bool) -> None:
    case = Case(device, dtype)
    y = norm("norm", case.integers("x", (case.batch(shape[0]), *shape[1:])), running=True)
    count = case.input("count", case.randint((1,)), torch.int64)
    case.update(case.inputs.pop(), count + 1)
    case.train(add_relu("residual", y) if residual else y.relu())
    executable = case.check()
    if device != "cpu":
        assert [step["name"].rsplit("_", 1)[0] for step in executable.steps()] == ["spotweld_cooperative"] * 2
    if not residual:
        assert executable.saved_bytes <= 5 * (4 * shape[-1] + 256), "the mask was saved, not computed again"


@pytest.mark.gpu
def test_norms_run_side_by_side_and_in_a_cuda_graph() -> None:
    torch.manual_seed(0)
    model = spotweld.fuse(nn.Sequential(nn.BatchNorm2d(64, track_running_stats=False), nn.ReLU()).cuda())
    inputs = [torch.randn(64, 28, 28, 64, device="cuda").half().movedim(3, 1) + i for i in range(3)]
    streams = [torch.cuda.Stream() for _ in inputs]
    busy = torch.randn(2048, 2048, device="cuda")
    with torch.no_grad():
        expected = [model(x) for x in inputs]
        (kernel,) = spotweld.explain(model, inputs[0]).plans[0].kernels
        assert kernel.name.startswith("spotweld_cooperative")
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            replayed = model(inputs[0])
        torch.cuda.synchronize()
        found = []
        for _ in range(30):
            torch.mm(busy, busy)
            graph.replay()
            for stream, x in zip(streams, inputs, strict=True):
                with torch.cuda.stream(stream):
                    found.append(model(x))
        torch.cuda.synchronize()
    assert all(map(torch.equal, [*found, replayed], [*expected * 30, expected[0]]))
