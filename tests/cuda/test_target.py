"""The planner, the engine and `fuse` must agree on what a chip has."""

import pytest
import torch

from spotweld import _core
from spotweld._fuse.lowering import ops
from spotweld._fuse.program import Refusal
from support import Window, records


def steps(device, dtype="bfloat16", channels=3):
    graph = records.Graph()
    x, w = graph.input("x", (8, 32, 32, channels), dtype), graph.input("w", (64, 3, 3, channels), dtype)
    graph.output("y", records.conv(x, w, Window.square(3)))
    return graph.compile(device, load=False).steps()


def test_the_portable_switch_gives_the_plan_of_other_gpus(monkeypatch):
    """Three channels are packed and padded for tensor cores, and for nothing else."""
    assert len(steps("sm_90")) > 1
    monkeypatch.setenv("SPOTWELD_PORTABLE", "1")
    assert steps("sm_90") == steps("sm_100")
    assert [step["name"] for step in steps("sm_90")] == ["spotweld_portable_conv"]


@pytest.mark.parametrize("device", ["sm_80", "sm_89", "sm_90", "sm_100"])
@pytest.mark.parametrize("dtype", ["int8", "float8_e4m3fn", "float16", "bfloat16", "float32", "float64"])
def test_a_type_is_called_fast_where_it_runs_on_tensor_cores(device, dtype):
    is_portable = "portable" in steps(device, dtype, channels=64)[0]["name"]
    assert (dtype in _core.tensor_core_types(device)) != is_portable


def test_fuse_refuses_a_gpu_that_the_engine_calls_too_old(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5))
    with pytest.raises(Refusal, match=r"^Spotweld needs sm_80 or later, got sm_75$"):
        ops.tensor_core_types.__wrapped__(torch.device("cuda"))
