"""A wrong graph or call is refused with a message that names the op and the cause, and changes nothing."""

import re
from collections.abc import Callable

import pytest
import torch

from spotweld import _core
from support import Case, Window, records
from support.memory import Block


class Operands:
    def __init__(self) -> None:
        self.graph = records.Graph()
        self.x = self.graph.input("x", (2, 5, 6, 3), "float32")
        self.w = self.graph.input("w", (4, 3, 3, 3), "float32")
        self.vector = self.graph.input("vector", (4,), "float32")
        self.half = self.graph.input("half", (4, 3), "float16")
        self.count = self.graph.input("count", (2, 5, 6, 3), "int64")
        self.strided = self.graph.input("strided", (4,), "float32", (2,))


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
    'graph: there is no op named "convolve"': lambda o: o.x.add("convolve"),
    "add: expected 2 operands, got 0": lambda o: o.graph.add("add"),
    "add: shapes [2, 5, 6, 3] and [4] do not broadcast": lambda o: o.x.add("add", o.vector),
    "graph: operand 99 is not an earlier tensor": lambda o: o.x.add("mul", records.Tensor(o.graph, 99)),
    "reshape: shape [4] does not fit [5]": lambda o: records.reshape(o.vector, (5,)),
    "reshape: every size must be positive": lambda o: records.reshape(o.vector, (-2, -2)),
    "transpose: axis 0 is given twice": lambda o: records.transpose(o.half, (0, 0)),
    "transpose: expected 2 axes": lambda o: records.transpose(o.half, (0,)),
    "pad: expected 2 amounts": lambda o: records.pad(o.half, (1,), (1, 1)),
    "pad: ... leave nothing of shape [4]": lambda o: records.pad(o.vector, (-2,), (-2,)),
    "sum: shape [4] has no axis 1": lambda o: records.reduce("sum", o.vector, [0, 1]),
    "index: shape [4] has no axis 1": lambda o: o.vector.add("index", axis=1),
    "linear: cast the int64 operand": lambda o: records.conv(o.count, o.half),
    "linear: expected shapes ...,C and K,C": lambda o: o.x.add("linear", o.vector),
    "linear: ... got [4] and [4, 3]": lambda o: records.conv(o.vector, o.half),
    "conv: x must have rank 3, 4 or 5, got shape [4]": lambda o: o.vector.add("conv", o.w),
    "conv: the 4 filters do not fall into 3 groups": lambda o: records.conv(o.x, o.w, Window((3, 3)), 3),
    "conv: ... differ in their channels, with groups=2": lambda o: records.conv(o.x, o.w, Window((3, 3)), 2),
    "conv: a window that spans 7 does not fit 5": lambda o: records.conv(o.x, o.w, Window((3, 3), dilation=(3, 1))),
    "conv: size, stride and dilation must be positive": lambda o: records.conv(o.x, o.w, Window((3, 3), (0, 1))),
    "conv: ... must be at most": lambda o: records.conv(o.x, o.w, Window((3, 3), after=(2**62, 0))),
    "dgrad: dy must have shape [2, 4, 3, 4]": lambda o: records.dgrad(o.x, o.w, Window((3, 3)), o.x.shape),
    "max_pool: x must have rank 3, 4 or 5, got shape [4, 3]": lambda o: records.max_pool(o.half, Window()),
    "max_pool: ... must be positive": lambda o: records.max_pool(o.x, Window(stride=(0, 0)), True),
    "avg_pool: padding of 2 and 0 leaves ... empty": lambda o: records.avg_pool(o.x, Window((2, 2), before=(2, 0))),
    "batch_norm: ... each of 3 channels, ... [4]": lambda o: records.norm("batch_norm", o.x, o.vector, None, eps=0),
    "batch_norm: ... got int64": lambda o: records.norm("batch_norm", o.count, None, None, eps=0),
    "gradient: expected a floating type, got int64": lambda o: records.gradient(o.count, [o.x], [o.x]),
    "gradient: the last y has no dy": lambda o: o.x.add("gradient", o.x, o.x, o.x),
    "gradient: dy must have shape [2, 5, 6, 3], got [4]": lambda o: records.gradient(o.x, [o.x], [o.vector]),
    "update: only an input": lambda o: o.graph.update(o.x.add("neg"), o.x),
    "update: expected shape [4, 3], got [4]": lambda o: o.graph.update(o.half, o.vector),
    "update strided: it must be dense": lambda o: o.graph.update(o.strided, o.vector),
    "update vector: it already has a new value": lambda o: twice(lambda: o.graph.update(o.vector, o.strided)),
    "compile: the graph has no output": lambda o: o.graph.compile("cpu"),
    'planner: there is no rewrite named "grim"...gram': lambda o: (
        o.graph.output("x2", o.x) or o.graph.compile("cpu", {"grim": True})
    ),
    'device: ... got "tpu"': lambda o: o.graph.compile("tpu"),
    "device: Spotweld needs sm_80 or later, got sm_75": lambda o: o.graph.compile("sm_75"),
    "set_threads: expected at least 1 thread, got 0": lambda o: _core.set_cpu_threads(0),
}


def refused(message: str) -> pytest.RaisesExc:
    return pytest.raises(_core.Error, match="^" + ".*".join(re.escape(part.strip()) for part in message.split("...")))


@pytest.mark.parametrize("message", REFUSED)
def test_bad_graph(message: str) -> None:
    operands = Operands()
    with refused(message):
        REFUSED[message](operands)
    operands.graph.output("y", records.pointwise("neg", [operands.w]))
    assert any("neg" in step["ops"] for step in operands.graph.compile("cpu").steps())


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
    blocks = [case.memory[case.graph.externals[i]][0] for i in executable.uses(0)]
    before = [block.bytes.clone() for block in blocks]

    call = {"segment": 0, "pointers": [block.pointer for block in blocks], "saved": 0, "workspace": workspace.pointer}
    fault(call)
    with refused(message):
        executable.run(**call)
    assert all(torch.equal(block.bytes, old) for block, old in zip(blocks, before, strict=True))


def test_a_depth_beyond_the_gpus_limit_is_refused() -> None:
    graph = records.Graph()
    graph.output("y", records.conv(graph.input("x", (8, 2**32), "float16"), graph.input("w", (8, 2**32), "float16")))
    with pytest.raises(_core.Error, match="4294967296 rows or channels; the limit is"):
        graph.compile("sm_90")


@pytest.mark.parametrize("rank", ["-1", "two", "1.5", str(2**31)])
def test_a_bad_tile_rank_is_refused(rank: str, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("SPOTWELD_TILE_RANK", rank)
    operands = Operands()
    operands.graph.output("y", records.pointwise("neg", [operands.w]))
    with refused(f'cuda: SPOTWELD_TILE_RANK must be a whole number, got "{rank}"'):
        operands.graph.compile("sm_90")
