"""No change may make a model's plans for an H100 worse. `pytest tests/zoo/test_plans.py --record` accepts new ones."""

import json
from functools import partial
from pathlib import Path

import pytest
import torch
from families import FAMILIES, Family, from_timm, images
from torch import nn
from torch.utils._pytree import tree_map_only
from torchvision import models, ops

import spotweld
from spotweld._fuse.node import FusedNode
from support.h100 import plan_for_h100

SNAPSHOT = Path(__file__).with_suffix(".jsonl")


def batch(*shape):
    order = torch.channels_last if len(shape) == 4 else torch.contiguous_format
    return lambda: (torch.empty(shape, dtype=torch.bfloat16, memory_format=order),)


# The zoo's models are too narrow for the rewrites and skeletons that a cost model chooses.
MODELS = FAMILIES | {
    "ResNet-50": Family(models.resnet50, batch(128, 3, 224, 224)),
    "ResNet-18 on one image": Family(models.resnet18, partial(images, 224, 1)),
    "frozen ResNet-18": Family(partial(models.resnet18, norm_layer=ops.FrozenBatchNorm2d), batch(8, 3, 800, 1344)),
    "EfficientNet-B0": Family(from_timm("efficientnet_b0").make, batch(128, 3, 224, 224)),
    "RegNetY-3.2GF": Family(from_timm("regnety_032").make, batch(128, 3, 224, 224)),
    "MLP": Family(partial(ops.MLP, 64, [128, 128, 128, 16]), batch(65536, 64)),
    "lone norm": Family(lambda: nn.Sequential(nn.BatchNorm2d(256), nn.ReLU()), batch(128, 256, 14, 14)),
}
MODES = {"training": torch.bfloat16, "training in fp16": torch.float16, "inference": torch.bfloat16}


def costs(model, inputs, mode):
    with torch.autocast("cpu", MODES[mode]), torch.set_grad_enabled(mode != "inference"):
        report = spotweld.explain(model.train(mode != "inference"), *inputs)
    steps = [step for plan in report.plans for step in plan._graph._recording.compile("sm_90").executable.steps()]
    totals = {key: sum(step[key] for step in steps) for key in ("bytes", "flops")}
    return {"unfused": len(report.unfused), "plans": len(report.plans), "launches": len(steps)} | totals


def narrowed(inputs):
    """Autocast leaves fp64 alone."""
    return tree_map_only(torch.Tensor, lambda x: x.float() if x.dtype == torch.float64 else x, inputs)


@pytest.mark.xdist_group("snapshot")
@pytest.mark.parametrize("name", MODELS)
def test_plans_are_no_worse(name, monkeypatch, request):
    monkeypatch.setattr(FusedNode, "forward", lambda node, _: ([y.zero_() for y in node.allocate(node.outputs)], None))
    model, inputs = MODELS[name].make(), narrowed(MODELS[name].inputs())
    if name not in FAMILIES:
        model.to(memory_format=torch.channels_last)
        plan_for_h100(monkeypatch)  # So that a layer which the estimates leave to PyTorch counts too.
    now = {
        f"{name}, {mode}": costs(model, inputs, mode) for mode in MODES if "fp16" not in mode or name not in FAMILIES
    }

    recorded = dict(map(json.loads, SNAPSHOT.read_text().splitlines()))
    if request.config.getoption("--record"):
        recorded |= now
        SNAPSHOT.write_text("".join(f"{json.dumps(row)}\n" for row in sorted(recorded.items())))
    worse = {
        (case, key): (recorded[case][key], n) for case in now for key, n in now[case].items() if n > recorded[case][key]
    }
    assert not worse
