"""Other drivers and GPUs, and what a request says if they will not do. A stand-in plays the driver."""

import contextlib
import ctypes
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import spotweld
from spotweld import _core
from support import records

PROGRAM = """
import spotweld
g = spotweld.Graph()
g.output("y", g.relu(g.input("x", (64, 64), "float32")))
try:
    g.compile("cuda:{ordinal}")
except spotweld.Error as error:
    print(error)
assert "kernel" in str(g.compile("cpu"))
"""
ANSWERS = {
    "cuInit": "() { return INIT; }",
    "cuDriverGetVersion": "(int* version) { *version = VERSION; return 0; }",
    "cuGetErrorName": '(int, const char** text) { *text = "CUDA_ERROR_NO_DEVICE"; return 0; }',
    "cuGetErrorString": '(int, const char** text) { *text = "no device"; return 0; }',
    "cuDeviceGetCount": "(int* count) { *count = 1; return 0; }",
    "cuDeviceGetAttribute": """(int* value, int attribute) {
        *value = attribute == 75 ? CAPABILITY / 10 : attribute == 76 ? CAPABILITY % 10 : attribute == 16 ? SMS : 232448;
        return 0;
    }""",
    "cuLibraryGetKernel": "(void** kernel) { *kernel = kernel; return 0; }",
    "cuLaunchKernelEx": """(const int* config) { __builtin_printf("attributes: %d\\n", config[12]); return 0; }""",
}
IMPORTS = re.findall(r"SPOTWELD_IMPORT\((\w+)", (Path(__file__).parents[2] / "src/cuda/runtime/driver.hpp").read_text())


def refusal(ordinal=0, **variables):
    return output(PROGRAM.format(ordinal=ordinal), **variables)


def output(program, **variables):
    command = [sys.executable, "-c", program]
    return subprocess.run(command, env=os.environ | variables, stdout=subprocess.PIPE, text=True, check=True).stdout


def stand_in(folder, init=0, version=13000, capability=75, sms=132, without=None, answers=ANSWERS):
    names = {*IMPORTS, *answers, *["cuGraphAddDependencies_v2"] * (version >= 12030)}
    functions = [f"int {name}{answers.get(name, '() { return 0; }')}" for name in names if name != without]
    macros = [f"-DINIT={init}", f"-DVERSION={version}", f"-DCAPABILITY={capability}", f"-DSMS={sms}"]
    command = ["c++", "-shared", "-fPIC", *macros, "-xc++", "-", "-o", "libcuda.so.1"]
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


def test_a_driver_for_cuda_12_gets_no_nvrtc_13(tmp_path):
    (tmp_path / "libnvrtc.so.12").touch()  # The loader gives up here, before it finds the system's.
    program = "from spotweld import _core; _core.set_nvrtc_folders([p for p in {} if 'cu13' in p])".format(
        [os.path.join(root, "nvidia", "cu13", "lib") for root in sys.path]
    )
    driver = stand_in(tmp_path, version=12080, capability=90)
    message = output(program + PROGRAM.format(ordinal=0), LD_LIBRARY_PATH=driver)
    assert "found no libnvrtc.so.12" in message and "pip install nvidia-cuda-nvrtc-cu12" in message


def test_a_gpu_that_is_newer_than_nvrtc():
    graph = records.Graph()
    graph.output("y", records.pointwise("relu", [graph.input("x", (64, 64), "float32")]))
    ((_, _, log, *_),) = graph.compile("sm_95").kernels()
    assert "for 'sm_90'" in log and _core.nvrtc_knows("sm_95") and not _core.nvrtc_knows("sm_990")
    with pytest.raises(spotweld.Error, match="is too old for sm_990"):
        graph.compile("sm_990")


SAVE = """
import spotweld
g = spotweld.Graph()
x, w = g.input("x", (8, 64, 28, 28), "float16"), g.input("w", (256, 64, 3, 3), "float16")
g.output("y", g.relu(g.conv(g.conv(x, w, padding=1), g.input("v", (64, 256, 1, 1), "float16"))))
"""


@pytest.fixture
def saved_plan(tmp_path):
    output(SAVE + f"g.compile('sm_90').save('{tmp_path}/plan.json')")
    return tmp_path / "plan.json"


@pytest.mark.parametrize("sms", [114, 78])
def test_a_plan_for_an_architecture_keeps_its_kernels_on_any_gpu_of_it(tmp_path, saved_plan, sms):
    variables = {"SPOTWELD_CACHE_DIR": str(cache := tmp_path / "cache")}
    variables["LD_LIBRARY_PATH"] = stand_in(tmp_path, capability=90, sms=sms)
    assert "plan for cuda:0" in output(f"import spotweld; print(spotweld.load('{saved_plan}'))", **variables)
    assert not list(cache.glob("*.kernel")), "it compiled"


@pytest.mark.parametrize(("version", "attributes"), [(12020, 1), (12030, 2)])
def test_launches_overlap_only_where_graphs_can_hold_that(tmp_path, saved_plan, version, attributes):
    run = f"import spotweld; e = spotweld.load('{saved_plan}')._compiled.executable; e.run(0, [256] * 4, 0, 256)"
    printed = output(run, LD_LIBRARY_PATH=stand_in(tmp_path, version=version, capability=90))
    assert set(printed.splitlines()) == {f"attributes: {attributes}"}


def test_weights_are_uploaded_and_prepared_once(tmp_path):
    def logged(word, parameters="", body=""):
        return f'({parameters}) {{ {body}; __builtin_printf("{word} "); return 0; }}'

    answers = ANSWERS | {
        "cuMemAlloc_v2": logged("allocate", "void** p, long n", "*p = __builtin_aligned_alloc(256, n)"),
        "cuMemcpyHtoD_v2": logged("copy", "void* to, void* from, long n", "__builtin_memcpy(to, from, n)"),
        "cuMemFree_v2": logged("free", "void* p", "__builtin_free(p)"),
        "cuLaunchKernelEx": logged("launch"),
        "cuEventSynchronize": logged("wait"),
    }
    with torch.autocast("cpu", torch.float16):
        spotweld.export(torch.nn.Linear(64, 64).eval(), torch.ones(8, 64).half()).save(path := tmp_path / "model.json")
    spotweld.load(path, "sm_90").save(path)
    program = f"""
import spotweld
plan = spotweld.load('{path}')._compiled
for _ in range(2):
    plan.run([1 << 20, 2 << 20], [], 0, 0, 0)
del plan
"""
    variables = {"SPOTWELD_CACHE_DIR": str(cache := tmp_path / "cache")}
    variables["LD_LIBRARY_PATH"] = stand_in(tmp_path, capability=90, answers=answers)
    assert output(program, **variables) == "allocate allocate copy copy launch wait free launch launch free "
    assert not list(cache.glob("*.kernel")), "it compiled"
