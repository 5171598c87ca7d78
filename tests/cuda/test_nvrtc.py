"""What a request for GPU kernels says when there is no NVRTC."""

import os
import subprocess
import sys

from spotweld import _core

PROGRAM = """
import spotweld
spotweld._core.set_nvrtc_folders([])  # Hides the one that PyTorch brought.
g = spotweld.Graph()
g.output("y", g.relu(g.input("x", (64, 64), "float32")))
try:
    g.compile("sm_90")
except spotweld.Error as error:
    print(error)
g.compile("cpu")
"""
MODELS = """
import copy, sys, torch, spotweld
from spotweld import _core
from spotweld.apex.contrib.cudnn_gbn import GroupBatchNorm2d
device, folder = sys.argv[1:]
_core.set_nvrtc_folders([folder])
models = [spotweld.fuse(torch.nn.BatchNorm2d(4)), spotweld.nn.BatchNorm2d(4), GroupBatchNorm2d(4, 1)]
x, initial = torch.randn(2, 4, 3, 3), torch.nn.BatchNorm2d(4).state_dict()
for model in copy.deepcopy(models):
    y = model(x)
    assert "Fused" in y.grad_fn.name()
    torch.testing.assert_close(y, torch.nn.BatchNorm2d(4)(x))

if device == "cpu":  # Kernels can be asked for without a GPU.
    plain = _core.Recording.compile
    _core.Recording.compile = lambda records, _, **options: plain(records, "sm_90", **options)
for model in models:
    try:
        model.to(device)(x.to(device))
    except spotweld.Error as error:
        print(error)
    torch.testing.assert_close(model.state_dict(), initial, rtol=0, atol=0, check_device=False)
"""


def test_no_nvrtc(tmp_path):
    for version in (12, 13):
        (tmp_path / f"libnvrtc.so.{version}").touch()  # The loader gives up here, before it finds the system's.
    variables = os.environ | {"SPOTWELD_CACHE_DIR": str(tmp_path), "LD_LIBRARY_PATH": str(tmp_path)}
    output = subprocess.check_output([sys.executable, "-c", PROGRAM], env=variables, text=True)
    assert "found neither libnvrtc.so.13 nor libnvrtc.so.12" in output and "pip install" in output


def test_models_without_nvrtc_run_on_the_cpu_and_name_it_on_a_gpu(tmp_path, device):
    """PyTorch loads its own NVRTC, which cannot be hidden then. So a library without its functions takes its name."""
    (tmp_path / "libnvrtc.so.13").symlink_to(_core.__file__)
    variables = os.environ | ({"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {})  # No driver starts then.
    output = subprocess.check_output([sys.executable, "-c", MODELS, device, tmp_path], env=variables, text=True)
    assert output.count("libnvrtc.so.13 lacks nvrtcVersion") == 3
