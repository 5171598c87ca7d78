"""What a request for the GPU says when the driver or the GPU will not do. A stand-in plays the driver."""

import contextlib
import ctypes
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

PROGRAM = """
from spotweld import _core
g = _core.Graph()
g.output("y", _core.pointwise("relu", [g.input("x", (64, 64), "float32")]))
try:
    _core.Executable(g, "cuda:{ordinal}")
except _core.Error as error:
    print(error)
assert _core.Executable(g, "cpu").steps()
"""
ANSWERS = {
    "cuInit": "() { return INIT; }",
    "cuDriverGetVersion": "(int* version) { *version = VERSION; return 0; }",
    "cuGetErrorName": '(int, const char** text) { *text = "CUDA_ERROR_NO_DEVICE"; return 0; }',
    "cuGetErrorString": '(int, const char** text) { *text = "no device"; return 0; }',
    "cuDeviceGetCount": "(int* count) { *count = 1; return 0; }",
    "cuDeviceGetAttribute": "(int* value, int attribute) { *value = attribute == 75 ? 7 : 5; return 0; }",  # sm_75
}
IMPORTS = re.findall(r"SPOTWELD_IMPORT\((\w+)", (Path(__file__).parents[2] / "src/cuda/driver.hpp").read_text())


def refusal(ordinal=0, **variables):
    command = [sys.executable, "-c", PROGRAM.format(ordinal=ordinal)]
    return subprocess.run(command, env=os.environ | variables, stdout=subprocess.PIPE, text=True, check=True).stdout


def stand_in(folder, init=0, version=13000, without=None):
    functions = [f"int {name}{ANSWERS.get(name, '() { return 0; }')}" for name in IMPORTS if name != without]
    command = ["c++", "-shared", "-fPIC", f"-DINIT={init}", f"-DVERSION={version}", "-xc++", "-", "-o", "libcuda.so.1"]
    subprocess.run(command, cwd=folder, input='extern "C" {' + "\n".join(functions) + "}", text=True, check=True)
    return str(folder)


def test_no_driver():
    with contextlib.suppress(OSError):
        ctypes.CDLL("libcuda.so.1")
        pytest.skip("a driver is installed")
    assert "no NVIDIA driver is installed" in refusal()


@pytest.mark.parametrize(
    ("driver", "ordinal", "message"),
    [
        ({"init": 100}, 0, "cannot start the NVIDIA driver: no device (CUDA_ERROR_NO_DEVICE)"),
        ({"without": "cuTensorMapEncodeTiled"}, 0, "lacks cuTensorMapEncodeTiled; Spotweld needs CUDA 12.1"),
        ({"version": 12000}, 0, "the driver supports CUDA 12.0; Spotweld needs 12.1"),
        ({}, 1, "there is no GPU 1; the driver sees 1"),
        ({}, 0, "GPU 0 is sm_75; Spotweld needs sm_80"),
    ],
)
def test_a_refusal_names_its_cause(tmp_path, driver, ordinal, message):
    assert message in refusal(ordinal, LD_LIBRARY_PATH=stand_in(tmp_path, **driver))
