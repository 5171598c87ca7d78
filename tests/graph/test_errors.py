"""A wrong graph or call is refused with a message that names the op and the cause, and changes nothing."""

import re
from collections.abc import Callable

import pytest
import torch

from spotweld import _core
from spotweld._core import Window
from support import Case
from support.memory import Block


class Operands:
    def __init__(self) -> None:
        self.graph = _core.Graph()
        self.x = self.graph.input("x", (2, 5, 6, 3), "float32")
        self.w = self.graph.input("w", (4, 3, 3, 3), "float32")
        self.vector = self.graph.input("vector", (4,), "float32")
        self.half = self.graph.input("half", (4, 3), "float16")
        self.count = self.graph.input("count", (2, 5, 6, 3), "int64")
        self.strided = self.graph.input("strided", (4,), "float32", (2,))
        self.foreign = _core.Graph().input("foreign", (3,), "float32")


def twice(f: Callable[[], None]) -> None:
    f()
    f()


# The message, where "..." stands for any text, and the call.
REFUSED: dict[str, Callable[[Operands], object]] = {
    'graph: the name "x" is already taken': lambda o: o.graph.input("x", (1,), "float32"),
    'dtype: expected one of ...bfloat16... got "complex64"': lambda o: o.graph.input("y", (1,), "complex64"),
    "input y: every size must be positive, got [2, -1]": lambda o: o.graph.input("y", (2, -1), "float32"),
    "input y: rank 9 is above the limit of 8": lambda o: o.graph.input("y", (1,) * 9, "float32"),
    "input y: ... too many elements": lambda o: o.graph.input("y", (2**32, 2**32), "float32"),
    "input y: shape [2, 3] and strides [1] differ": lambda o: o.graph.input("y", (2, 3), "float32", (1,)),
    "input y: strides must not be negative": lambda o: o.graph.input("y", (2,), "float32", (-1,)),
    'pointwise: there is no op named "conv"': lambda o: _core.pointwise("conv", [o.x]),
    "add: expected 2 operands, got 0": lambda o: _core.pointwise("add", []),
    "add: shapes [2, 5, 6, 3] and [4] do not broadcast": lambda o: _core.pointwise("add", [o.x, o.vector]),
    "mul: its operands belong to different graphs": lambda o: _core.pointwise("mul", [o.x, o.foreign]),
    "reshape: [4] and [5] differ": lambda o: _core.reshape(o.vector, (5,)),
    "reshape: every size must be positive": lambda o: _core.reshape(o.vector, (-2, -2)),
    "transpose: [0, 0] is not an order of 2 axes": lambda o: _core.transpose(o.half, (0, 0)),
    "pad: expected 2 amounts": lambda o: _core.pad(o.half, (1,), (1, 1)),
    "pad: ... leave nothing of shape [4]": lambda o: _core.pad(o.vector, (-2,), (-2,)),
    "sum: shape [4] has no axes [0, 2)": lambda o: _core.sum(o.vector, 0, 2),
    "conv: ... got float32 and float16": lambda o: _core.conv(o.x, o.half),
    "conv: the filter has shape [4, 3, 3, 3] but the window is 1x1": lambda o: _core.conv(o.x, o.w),
    "conv: expected a K,R,S,C filter, got shape [4]": lambda o: _core.conv(o.x, o.vector),
    "conv: ... differ in their channels": lambda o: _core.conv(o.vector, o.w, Window((3, 3))),
    "conv: a window that spans 7 does not fit 5": lambda o: _core.conv(o.x, o.w, Window((3, 3), dilation=(3, 1))),
    "conv: size, stride and dilation must be positive": lambda o: _core.conv(o.x, o.w, Window((3, 3), (0, 1))),
    "conv: ... must be at most": lambda o: _core.conv(o.x, o.w, Window((3, 3), after=(2**62, 0))),
    "max_pool: expected an N,H,W,C tensor, got shape [4, 3]": lambda o: _core.max_pool(o.half, Window()),
    "max_pool: ... must be positive": lambda o: _core.max_pool(o.x, Window(stride=(0, 0)), True),
    "avg_pool: padding of 2 and 0 leaves ... empty": lambda o: _core.avg_pool(o.x, Window((2, 2), before=(2, 0))),
    "batch_norm: ... each of 3 channels, got shape [4]": lambda o: _core.batch_norm(o.x, o.vector, None, 1e-5),
    "batch_norm: ... got int64": lambda o: _core.batch_norm(o.count, None, None, 1e-5),
    "frozen_norm: ... different graphs": lambda o: _core.frozen_norm(o.x, None, None, o.foreign, o.foreign, 1e-5),
    "gradient: expected a floating type, got int64": lambda o: _core.gradient(o.count, [o.x], [o.x]),
    "gradient: got 1 outputs but 0 seeds": lambda o: _core.gradient(o.x, [o.x], []),
    "gradient: seed 0 must have shape [2, 5, 6, 3], got [4]": lambda o: _core.gradient(o.x, [o.x], [o.vector]),
    "output y: the tensor belongs to another graph": lambda o: o.graph.output("y", o.foreign),
    "output y: the segment must be": lambda o: o.graph.output("y", o.x, -1),
    "update: only an input": lambda o: o.graph.update(_core.pointwise("neg", [o.x]), o.x),
    "update x: expected shape [2, 5, 6, 3], got [4]": lambda o: o.graph.update(o.x, o.vector),
    "update strided: it must be dense": lambda o: o.graph.update(o.strided, o.vector),
    "update vector: it already has a new value": lambda o: twice(lambda: o.graph.update(o.vector, o.strided)),
    "planner: the graph has no output": lambda o: _core.Executable(o.graph, "cpu"),
    'planner: there is no rewrite named "grim"...gram': lambda o: _core.Executable(o.graph, "cpu", {"grim": True}),
    'device: ... got "tpu"': lambda o: _core.Executable(o.graph, "tpu"),
    "device: Spotweld needs sm_80 or later, got sm_75": lambda o: _core.Executable(o.graph, "sm_75"),
    "set_threads: expected at least 1 thread, got 0": lambda o: _core.set_cpu_threads(0),
}


def refused(message: str) -> pytest.RaisesExc:
    return pytest.raises(_core.Error, match="^" + ".*".join(re.escape(part.strip()) for part in message.split("...")))


@pytest.mark.parametrize("message", REFUSED)
def test_bad_graph(message: str) -> None:
    operands = Operands()
    with refused(message):
        REFUSED[message](operands)
    operands.graph.output("y", _core.pointwise("neg", [operands.w]))
    assert any("neg" in step["ops"] for step in _core.Executable(operands.graph, "cpu").steps())


@pytest.mark.parametrize(
    ("message", "fault"),
    [
        ("run: expected 4 pointers, got 3", lambda call: call["pointers"].pop()),
        ("run: the pointer to x is null", lambda call: call["pointers"].__setitem__(0, 0)),
        ("run: y must be aligned to 16 bytes", lambda call: call["pointers"].append(call["pointers"].pop() + 4)),
        ("run: the workspace block must be", lambda call: call.update(workspace=0)),
        (
            "run: the workspace block must be ... multiple of 256",
            lambda call: call.update(workspace=call["workspace"] + 16),
        ),
        ("run: the plan has 1 segments, so none numbered 1", lambda call: call.update(segment=1)),
        ("run: ... none numbered -1", lambda call: call.update(segment=-1)),
    ],
)
def test_bad_call_runs_nothing(device: str, message: str, fault: Callable[[dict], object]) -> None:
    case = Case(device, torch.float32)
    x, running, scale = case.normal("x", (6, 4)), case.normal("running", (4,)), case.normal("scale", (4,))
    y, mean, _ = x.batch_norm(scale, None)
    case.update(running, running + mean)
    case.output(y=y)
    executable = case.compile()
    workspace = Block(executable.workspace_bytes(0), device)
    blocks = [case.memory[executable.externals[i]][0] for i in executable.uses(0)]
    before = [block.bytes.clone() for block in blocks]

    call = {"segment": 0, "pointers": [block.pointer for block in blocks], "saved": 0, "workspace": workspace.pointer}
    fault(call)
    with refused(message):
        executable.run(**call)
    assert all(torch.equal(block.bytes, old) for block, old in zip(blocks, before, strict=True))


def test_a_depth_beyond_the_gpus_limit_is_refused() -> None:
    graph = _core.Graph()
    graph.output("y", _core.conv(graph.input("x", (8, 2**32), "float16"), graph.input("w", (8, 2**32), "float16")))
    with pytest.raises(_core.Error, match="4294967296 rows or channels; the limit is"):
        _core.Executable(graph, "sm_90")


@pytest.mark.parametrize("rank", ["-1", "two", "1.5", str(2**31)])
def test_a_bad_tile_rank_is_refused(rank: str, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("SPOTWELD_TILE_RANK", rank)
    operands = Operands()
    operands.graph.output("y", _core.pointwise("neg", [operands.w]))
    with refused(f'cuda: SPOTWELD_TILE_RANK must be a whole number, got "{rank}"'):
        _core.Executable(operands.graph, "sm_90")
