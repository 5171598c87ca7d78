"""The graphs of examples/graphs against PyTorch in fp64.

Their inputs are quarters and small integers, so most results are exact in fp32, and must be correctly rounded.
"""

import importlib
import runpy
import subprocess
import sys
from pathlib import Path

import _reference
import pytest
import torch
import torch.nn.functional as F
from _demo import random_inputs
from rounding import check

import spotweld
from support.case import planned_chip
from support.machine_code import local_bytes

FOLDER = Path(_reference.__file__).parent
NAMES = sorted(path.stem for path in FOLDER.glob("[a-z]*.py"))
VARIANTS = {
    "conv_scale_bias_add_leaky_relu": [{"dtype": "float32"}],
    "conv_index_select": [{"axis": 3}, {"axis": 1}],
    "matmul_bias_gelu": [{"tanh": True}, {"dtype": "float32"}, {"batch": 3}],
    "dgrad_drelu": [{"scale": True}, {"add": True}],
    "bn_conv_stats": [{"taps": 3}],
    "dual_scale_bias_add_relu": [{"dtype": "float32"}],
    "max_pool_with_index": [{"propagate_nan": False}],
    "avg_pool_backward": [{"padding": 1}, {"padding": 1, "count_padding": False}],
    "max_pool_backward": [{"c": 64, "size": 56, "taps": 3}],
    "fp8_dgrad_amax": [{"dtype": "float8_e5m2"}, {"transposed": True}],
}
ON_THE_CPU = {
    "conv_bias_scale_relu": {"size": 70},
    "saved_plan": {"size": 70},
    "conv_index_select": {"height": 30, "width": 36},
    "matmul_dgelu_dbias": {"m": 130, "n": 520},
    "fp8_conv_scale": {"n": 2, "size": 12},
    "fp8_conv_amax": {"n": 2, "size": 12},
    "fp8_dgrad_amax": {"n": 2, "size": 10},
}
SCALARS = {"top": 4, "bottom": 20, "eps": 1e-5, "momentum": 0.1, "count": 1568}
# The outputs that fp32 cannot give exactly.
INEXACT = {
    "conv_scale_bias_add_leaky_relu": {"y"},
    "matmul_bias_gelu": {"y"},
    "matmul_dgelu_dbias": {"dx", "dbias"},
    "bn_conv_stats": {"sum", "squares"},
    "bn_finalize": {"mean", "inverse_std", "scale", "shift", "new_mean", "new_variance"},
    "dgrad_drelu_bn_weights": {"b", "c"},
}
CASES = [
    pytest.param(name, options, id="-".join([name, *(f"{key}={value}" for key, value in options.items())]))
    for name in NAMES
    for options in [{}, *VARIANTS.get(name, [])]
]


def build(name, **options):
    return importlib.import_module(name).build(**options)


def make_inputs(name, plan, options):
    inputs = random_inputs(plan)
    if name == "conv_scale_bias_relu_int8":  # Sums of the whole range, scaled so that only some saturate.
        inputs = {**inputs, "x": inputs["x"] * 31, "s": inputs["s"] / 16}
    if name == "pool_scale_bias_relu_int8":
        inputs = {**inputs, "x": inputs["x"] * 31, "s": inputs["s"] * 3}
    if name.startswith("fp8"):  # So that some saturate.
        inputs["s"] = inputs["s"] * (2048 if name == "fp8_quantize_transpose" else 64)
    if name == "bn_finalize":
        inputs = {**inputs, "sum": inputs["sum"] * 1000, "squares": inputs["squares"] * 500 + 2000}
    if name == "max_pool_with_index":
        inputs["x"][:, ::3, ::5, ::7] = torch.nan
        inputs["x"][:, 1] -= 5  # Padding with zeros would win here.
    if name == "max_pool_backward":
        n, c, size, _ = inputs["dy"].shape
        taps = options.get("taps", 2)
        image = torch.rand(n, c, 2 * size, 2 * size, generator=torch.Generator().manual_seed(0)).to(plan.device)
        index = F.max_pool2d(image, taps, 2, (taps - 1) // 2, return_indices=True)[1]
        for position in range(taps * taps):
            chosen = _reference.image_index(torch.full_like(index, position), taps) == index
            inputs["index"].masked_fill_(chosen, position)
    return inputs


def run_and_check(name, options, device, tmp_path):
    plan = build(name, **options, **(ON_THE_CPU.get(name, {}) if device == "cpu" else {})).compile(device)
    if name == "saved_plan":
        plan.save(tmp_path / "plan.json")
        plan = spotweld.load(tmp_path / "plan.json")
    inputs = make_inputs(name, plan, options)
    scalars = {x.name: SCALARS[x.name] for x in plan.inputs if x.is_scalar}
    outputs = plan(**inputs, **scalars)

    exact = {key: x.double() for key, x in inputs.items()}
    if name == "max_pool_backward":
        exact["index"] = _reference.image_index(inputs["index"], options.get("taps", 2))
    if name == "max_pool_with_index":
        outputs["index"] = _reference.image_index(outputs["index"], 3)
    expected = getattr(_reference, name)(**options, **exact, **scalars)
    assert outputs.keys() == expected.keys()
    for key, want in expected.items():
        # Some tens of fp32's roundings, at the scale of the terms.
        error = 2.0**-19 * want.abs().max() if key in INEXACT.get(name, ()) else 0
        # An exact result is a multiple of 2^-24, which PyTorch misses slightly if it convolves by a transform.
        check(key, outputs[key], want if error else (want * 2**24).round() / 2**24, error)
    return plan


def assert_fused(name, plan):
    """Beside the one main kernel: the weights' preparation before it, and arithmetic on vectors."""
    steps = plan._compiled.executable.steps()
    tensors = {x.name: x for x in plan.inputs + plan.outputs}
    main = max(range(len(steps)), key=lambda i: (steps[i]["flops"], steps[i]["bytes"]))
    assert sum(step["flops"] > 0 for step in steps) == ("w" in tensors), str(plan)
    vectors = 64 * max(x.shape[1 if len(x.shape) == 4 else -1] for x in tensors.values() if x.shape)
    prepared = [tensors[key] for key in ("w", "x" if name == "bn_conv_stats" else "") if key in tensors]
    assert sum(step["bytes"] for step in steps[:main]) <= vectors + 2 * sum(x.bytes for x in prepared), str(plan)
    assert sum(step["bytes"] for step in steps[main + 1 :]) <= vectors, str(plan)
    assert len(steps) - main <= 2, str(plan)


def assert_skeleton(plan, portable):
    steps = plan._compiled.executable.steps()
    assert all(("portable" in step["name"]) == portable for step in steps if step["flops"]), str(plan)


def test_there_are_23():
    assert len(NAMES) == 23


@pytest.mark.parametrize(("name", "options"), CASES)
def test_example(name, options, device, tmp_path):
    plan = run_and_check(name, options, device, tmp_path)
    if options.get("count_padding", True):  # Otherwise dy is first divided by each window's size.
        assert_fused(name, plan)
    if planned_chip(device) == "sm_90":
        assert_skeleton(plan, portable=options.get("dtype") == "float32")


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "options"), CASES)
def test_example_on_the_portable_skeleton(name, options, tmp_path, monkeypatch):
    monkeypatch.setenv("SPOTWELD_PORTABLE", "1")
    assert_skeleton(run_and_check(name, options, "cuda", tmp_path), portable=True)


@pytest.mark.parametrize("architecture", ["sm_80", "sm_86", "sm_87", "sm_89", "sm_90", "sm_100", "sm_120"])
@pytest.mark.parametrize("name", ["dgrad_drelu_bn_weights", "conv_scale_bias_relu_int8", "fp8_conv_amax"])
def test_compiles_without_spills(name, architecture):
    plan = build(name).compile(architecture)
    assert set(local_bytes(plan._compiled.executable).values()) == {0}
    assert_skeleton(plan, portable="fp8" in name and int(architecture[3:]) < 89)
    if architecture == "sm_90":
        assert_fused(name, plan)


def test_the_norms_weights_give_autograds_gradient():
    plan = build("dgrad_drelu_bn_weights", size=9).compile("cpu")
    inputs = random_inputs(plan)
    x = inputs["x"].double().requires_grad_()
    variance, mean = torch.var_mean(x.detach(), (0, 2, 3), correction=0, keepdim=True)
    out = plan(**inputs | {"mean": mean.float(), "inverse_std": (variance + 1e-5).rsqrt().float()})

    normal = F.batch_norm(x, None, None, inputs["gain"].double().flatten(), inputs["bias"].double().flatten(), True)
    F.conv2d(normal.relu(), inputs["w"].double(), padding=1).backward(inputs["dy"].double())
    torch.testing.assert_close(out["a"] * out["g"] + out["b"] * x.detach() + out["c"], x.grad, atol=1e-5, rtol=0)


@pytest.mark.parametrize("name", [name for name in NAMES if name not in ON_THE_CPU])
def test_runs_as_a_script(name, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [name, "cpu"])
    runpy.run_path(str(FOLDER / f"{name}.py"), run_name="__main__")
    assert capsys.readouterr().out.count(", from ") == len(build(name).compile("cpu").outputs)


@pytest.mark.gpu
def test_the_saved_plan_runs_in_a_new_process():
    result = subprocess.run([sys.executable, FOLDER / "saved_plan.py"], stdout=subprocess.PIPE, text=True, check=True)
    assert "plan for cuda:0" in result.stdout
    assert "y: torch.float16 (1, 64, 512, 512), from " in result.stdout
