"""The planner, the engine and `fuse` must agree on what a chip has."""

import re

import pytest
import torch

import spotweld
from spotweld import _core
from spotweld._fuse.lowering import ops
from spotweld._fuse.program import Refusal
from support import Window, records


def steps(device, dtype="bfloat16", channels=3):
    graph = records.Graph()
    x, w = graph.input("x", (8, 32, 32, channels), dtype), graph.input("w", (64, 3, 3, channels), dtype)
    graph.output("y", records.conv(x, w, Window.square(3)))
    return graph.compile(device, load=False).steps()


def test_the_portable_switch_gives_every_gpu_one_plan(monkeypatch):
    """Three channels are packed and padded for tensor cores, and for nothing else."""
    assert len(steps("sm_90")) > 1
    monkeypatch.setenv("SPOTWELD_PORTABLE", "1")
    assert steps("sm_90") == steps("sm_100")
    assert [step["name"] for step in steps("sm_90")] == ["spotweld_portable_conv"]


@pytest.mark.parametrize(("chip", "limit"), [("sm_80", 163), ("sm_86", 99), ("sm_120", 99)])
def test_planning_as_another_chip_keeps_within_it(monkeypatch, chip, limit):
    monkeypatch.setenv("SPOTWELD_PLAN_AS", chip)
    graph = spotweld.Graph()
    x, w = graph.input("x", (64, 256, 14, 14), "float16"), graph.input("w", (256, 256, 3, 3), "float16")
    graph.output("y", graph.conv(x, w))
    ((name, source, log, *_),) = graph.compile("sm_90")._compiled.executable.kernels()
    size, blocks = (int(re.search(pattern, source)[1]) for pattern in (r"Shared\) <= (\d+)", r"bounds__\(\d+, (\d+)"))
    assert name.startswith("spotweld_mma_conv") and "for 'sm_90'" in log
    assert limit / 2 < blocks * (size / 1024 + 1) <= limit + 1


@pytest.mark.parametrize(
    ("chip", "error"),
    [
        ("A100", "must be sm_80 or later"),
        ("sm_75", "must be sm_80 or later"),
        ("sm_89", "sm_86 lacks"),
        ("sm_90", "sm_86 lacks"),
    ],
)
def test_planning_as_a_chip_that_cannot_be(monkeypatch, chip, error):
    monkeypatch.setenv("SPOTWELD_PLAN_AS", chip)
    with pytest.raises(spotweld.Error, match=f"SPOTWELD_PLAN_AS .*{error}"):
        steps("sm_86")


@pytest.mark.parametrize("device", ["sm_80", "sm_89", "sm_90", "sm_100"])
@pytest.mark.parametrize("dtype", ["int8", "float8_e4m3fn", "float16", "bfloat16", "float32", "float64"])
def test_a_type_is_called_fast_where_it_runs_on_tensor_cores(device, dtype):
    is_portable = "portable" in steps(device, dtype, channels=64)[0]["name"]
    assert (dtype in _core.tensor_core_types(device)) != is_portable


def test_fuse_refuses_a_gpu_that_the_engine_calls_too_old(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5))
    with pytest.raises(Refusal, match=r"^Spotweld needs sm_80 or later, got sm_75$"):
        ops.tensor_core_types.__wrapped__(torch.device("cuda"))
