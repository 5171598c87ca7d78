"""Runs the code of docs/recipes.md, with Spotweld and without."""

import os
from unittest import mock

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import spotweld
from spotweld._fuse.node import FusedNode
from support.pages import ROOT, examples

PAGE = "docs/recipes.md"

# Autocast leaves fp64 alone, so the CPU's results are exact. A GPU fuses convolutions only in 16 bits.
DTYPES = {"cpu": torch.float64, "cuda": torch.float32}
BF16, FP16, FP32 = (torch.finfo(dtype).eps ** 0.5 for dtype in (torch.bfloat16, torch.float16, torch.float32))
TOLERANCES = {"cpu": 1e-9, "cuda": BF16}


def follow(section, number=0, /, **names):
    """Runs one example of a section, given the names that it takes for granted. Returns all its names."""
    names |= {"spotweld": spotweld, "torch": torch}
    exec(compile(examples(PAGE, section=section)[number], ROOT / PAGE, "exec"), names)
    return names


def with_and_without(job, device, convolutions=None):
    """The results of `job`, fused and plain. Plans must run this many convolutions, by default all of the plain run."""
    with _spy(FusedNode, "forward") as plans:
        got = _run(job, is_disabled=False)
        fused = sum(op.name == "conv2d" for call in plans.call_args_list for op in call.args[0].replay._ops)
        plans.reset_mock()
        with _spy(nn.Conv2d, "_conv_forward") as layers:
            want = _run(job, is_disabled=True)
        plans.assert_not_called()
    convolutions = convolutions or layers.call_count
    share = 1 if device == "cpu" else 0.5  # A GPU leaves to PyTorch the layers that it runs faster.
    assert 0 < share * convolutions <= fused
    return got, want


def _spy(kind, method):
    return mock.patch.object(kind, method, autospec=True, side_effect=getattr(kind, method))


def _run(job, is_disabled):
    torch.manual_seed(0)
    with mock.patch.dict(os.environ, SPOTWELD_DISABLE=str(int(is_disabled))):
        return job()


def assert_close(got, want, tolerance):
    """Each entry of a dictionary counts as one vector, since some of its tensors may hold only rounding noise."""
    assert got.keys() == want.keys()
    for name in want:
        ours, theirs = (torch.cat([_flat(x) for x in tree_leaves(side[name])]) for side in (got, want))
        assert (ours - theirs).norm() < tolerance * theirs.norm(), name


def _flat(x):
    return torch.as_tensor(x, dtype=torch.float64).detach().cpu().flatten()


def snapshot(model):
    return {name: x.to("cpu", torch.float64, copy=True) for name, x in model.state_dict().items()}


def progress(before, after):
    """What training has added to a snapshot. The weights themselves would agree even if it had done nothing."""
    assert before.keys() == after.keys()
    changes = {name: after[name] - x for name, x in before.items()}
    kinds = "weight", "bias", "running_mean", "running_var", "num_batches_tracked"
    return {kind: [x for name, x in changes.items() if name.endswith(kind)] for kind in kinds}


def unit(inputs, outputs):
    """SiLU, because a ReLU that rounds the other way changes its gradient entirely."""
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.SiLU())


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(*[nn.Sequential(unit(inputs, 16), unit(16, 16)) for inputs in (3, 16)])
        self.head = nn.Linear(16, 4)

    def forward(self, x):
        return self.head(self.blocks(x).mean((2, 3)))


def labelled_images(count, dtype):
    """Each class has its own brightness, so there is something to learn."""
    return [(torch.randn(3, 16, 16, dtype=dtype) + i % 4 - 1.5, i % 4) for i in range(count)]
