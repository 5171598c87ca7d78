"""Who runs the convolutions on a GPU that is not Hopper. Without one, the GPU and its trial are made up."""

import copy
from types import SimpleNamespace

import pytest
import torch
from torch import bfloat16, float16, float32, nn

import spotweld
from spotweld import _core
from spotweld._cli import status
from spotweld._fuse.lowering import trial, verdict
from spotweld._fuse.lowering.ops import contractions

GPU = torch.device("cuda", 0)


@pytest.fixture(autouse=True)
def fresh(monkeypatch, tmp_path):
    monkeypatch.setenv("SPOTWELD_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("SPOTWELD_CONVOLUTIONS", raising=False)
    monkeypatch.setattr(verdict, "_outcomes", {})
    monkeypatch.setattr(verdict, "_failures", {})


@pytest.fixture
def gpu(monkeypatch):
    """An A100, until a test changes it. `trials` has the type of each trial so far."""
    gpu = SimpleNamespace(capability=(8, 0), name="A100", captures=False, outcome=trial.Outcome(True, 1.25), trials=[])

    def run(_device, dtype):
        assert not torch.is_autocast_enabled("cpu") and not torch.is_inference_mode_enabled()
        gpu.trials.append(dtype)
        if isinstance(gpu.outcome, Exception):
            raise gpu.outcome
        return gpu.outcome

    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: gpu.capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: gpu.name)
    monkeypatch.setattr(torch.backends.cudnn, "version", lambda: 9)
    monkeypatch.setattr(_core, "gpu_stamp", lambda _: "stamp")
    monkeypatch.setattr(verdict, "_is_capturing", lambda _: gpu.captures)
    monkeypatch.setattr(verdict, "_try", run)
    return gpu


def takes(dtype=bfloat16):
    return verdict.decide(GPU, dtype).takes


@pytest.mark.parametrize(
    ("is_right", "speedup", "expected"), [(True, 1.25, True), (True, 0.9, False), (False, 3.0, False)]
)
def test_a_trial_decides_once_for_all_processes(gpu, is_right, speedup, expected):
    gpu.outcome = trial.Outcome(is_right, speedup)
    with torch.autocast("cpu"), torch.inference_mode():
        assert takes() == expected
    verdict._outcomes.clear()
    assert takes() == expected and gpu.trials == [bfloat16]


def test_each_type_and_each_gpu_has_its_own_trial(gpu):
    takes(), takes(float32)
    gpu.name = "A30"
    takes()
    assert gpu.trials == [bfloat16, float32, bfloat16]


@pytest.mark.parametrize("damage", [b"", b"\xff\x00", b"[" * 10**5, b'["other", true, 2.0]', b'{"a": 1}'], ids=len)
def test_a_damaged_entry_means_another_trial(gpu, tmp_path, damage):
    takes()
    (entry,) = tmp_path.iterdir()
    entry.write_bytes(damage)
    verdict._outcomes.clear()
    assert takes() and len(gpu.trials) == 2
    _core.clear_cache()
    assert not entry.exists()


def test_without_a_cache_a_process_still_tries_once(gpu, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("SPOTWELD_CACHE_DIR", str(tmp_path / "file" / "cache"))
    assert takes() and takes() and len(gpu.trials) == 1


@pytest.mark.parametrize(("capability", "expected"), [((9, 0), True), ((10, 0), False), ((10, 3), False)])
def test_some_chips_need_no_trial(gpu, capability, expected):
    gpu.capability = capability
    assert takes() == expected and not gpu.trials


def test_a_capture_uses_a_verdict_but_makes_none(gpu):
    gpu.captures = True
    assert not takes() and not gpu.trials
    gpu.captures = False
    assert takes()
    gpu.captures = True
    assert takes()


def test_deterministic_results_depend_on_no_timing(gpu, monkeypatch):
    assert takes()
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    assert not takes() and not takes(float16) and gpu.trials == [bfloat16]


def test_a_trial_without_memory_is_not_remembered(gpu):
    wins, gpu.outcome = gpu.outcome, torch.OutOfMemoryError()
    assert not takes()
    gpu.outcome = wins
    assert takes()


@pytest.mark.parametrize("error", [spotweld.Error("NVRTC failed"), RuntimeError("cuDNN failed")], ids=str)
def test_a_trial_that_raises_is_lost_for_this_process(gpu, error):
    wins, gpu.outcome = gpu.outcome, error
    with pytest.warns(UserWarning, match=f"in torch.bfloat16 to PyTorch, since its trial failed: {error}"):
        assert not takes()
    gpu.outcome = wins
    assert not takes() and len(gpu.trials) == 1
    verdict._failures.clear()
    assert takes()


def test_the_variable_overrides_it(gpu, monkeypatch):
    for choice, gpu.capability in {"spotweld": (10, 0), "pytorch": (9, 0)}.items():
        monkeypatch.setenv("SPOTWELD_CONVOLUTIONS", choice)
        assert takes() == (choice == "spotweld") and not gpu.trials
    monkeypatch.setenv("SPOTWELD_CONVOLUTIONS", "1")
    with pytest.raises(ValueError, match=r'SPOTWELD_CONVOLUTIONS must be .* got "1"'):
        takes()


def test_info_shows_it_and_starts_no_trial(gpu, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    takes()
    assert status._verdicts(0) == [
        "convolutions in bf16 run in Spotweld: it ran at 1.25 times PyTorch's speed in a trial",
        "convolutions in fp16, TF32 await a trial at their first use",
    ]
    assert gpu.trials == [bfloat16]


def test_a_lost_trial_never_trips_strict(gpu, monkeypatch):
    """The tensors are on the CPU, and only the check of the contractions is told otherwise."""
    require = contractions.require_tensor_cores
    monkeypatch.setattr(
        contractions, "require_tensor_cores", lambda _, dtype: require(SimpleNamespace(device=GPU), dtype)
    )
    monkeypatch.setattr(contractions, "tensor_core_types", contractions.tensor_core_types.__wrapped__)
    gpu.outcome = trial.Outcome(True, 0.5)
    model = spotweld.fuse(nn.Sequential(nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8), nn.ReLU()).bfloat16(), strict=True)
    x = torch.randn(2, 8, 6, 6).bfloat16()
    model(x)
    report = spotweld.explain(model, x)
    assert [(item.op, item.reason) for item in report.unfused] == [("conv2d", verdict.DECLINED)] and report.plans


@pytest.mark.parametrize("is_broken", [False, True])
def test_a_trial_tells_right_from_wrong(monkeypatch, is_broken):
    """On the CPU, with smaller layers."""
    monkeypatch.setattr(trial, "LAYERS", [layer._replace(batch=1, side=7) for layer in trial.LAYERS[1:]])
    monkeypatch.setattr(trial, "_time", lambda _: 1.0)
    if is_broken:
        dgrad = spotweld.Graph.dgrad
        monkeypatch.setattr(spotweld.Graph, "dgrad", lambda g, dy, *args, **kw: dgrad(g, g.relu(dy), *args, **kw))
    state = torch.get_rng_state()
    assert trial.run(torch.device("cpu"), float32).is_right != is_broken
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [bfloat16, float32], ids=str)
def test_a_real_trial(monkeypatch, any_speed, dtype):
    monkeypatch.setenv("SPOTWELD_CONVOLUTIONS", "trial")
    monkeypatch.setenv("SPOTWELD_PLAN_AS", "sm_86")
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    plain = nn.Sequential(nn.Conv2d(16, 16, 3), nn.ReLU()).cuda()
    x, state = torch.randn(2, 16, 9, 9, device="cuda"), torch.cuda.get_rng_state()
    with torch.autocast("cuda", bfloat16, dtype == bfloat16):
        report = spotweld.explain(spotweld.fuse(copy.deepcopy(plain)), x)
    (outcome,) = verdict._outcomes.values()
    assert outcome.is_right and bool(report.plans) == (outcome.speedup > 1)
    assert torch.equal(state, torch.cuda.get_rng_state())
