import importlib.util
import re
import subprocess
import sys

import pytest
import torch

import spotweld
from spotweld._cli import main


@pytest.fixture
def command(capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("SPOTWELD_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)

    def run(line):
        main(line.split())
        return capsys.readouterr().out

    return run


def test_info(command, tmp_path):
    rows = {line[:10].strip(): line[10:] for line in command("info").splitlines()}
    assert rows["Spotweld"] == spotweld.__version__
    assert rows["PyTorch"].startswith(torch.__version__)
    assert re.fullmatch(r"1[23]\.\d+", rows["NVRTC"])
    assert rows["Cache"].endswith(str(tmp_path))
    if torch.cuda.is_available():
        assert rows["GPU 0"].startswith("sm_{}{}".format(*torch.cuda.get_device_capability(0)))
    else:
        assert rows["Driver"].startswith("unusable: cuda: ") and "GPU 0" not in rows


def test_without_pytorch():
    def run(*arguments):
        script = "import runpy, sys; sys.modules['torch'] = None; runpy.run_module('spotweld', run_name='__main__')"
        return subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True)

    assert "PyTorch   unusable: it is not installed" in run("info").stdout
    bench = run("bench", "resnet18")
    assert (bench.returncode, bench.stderr) == (1, "spotweld: bench: it needs torch, which is not installed\n")


def test_cache_counts_and_clears_only_its_entries(command, monkeypatch, tmp_path):
    for name in (f"{1:016x}.kernel", f"{2:016x}.tuning", "notes.kernel", f"{3:016x}.txt"):
        (tmp_path / name).write_bytes(bytes(100_000))
    assert command("cache") == f"2 entries, 0.2 of 1000 MB, in {tmp_path}\n"
    monkeypatch.setenv("SPOTWELD_CACHE_MB", "5")
    assert command("cache clear") == f"0 entries, 0.0 of 5 MB, in {tmp_path}\n"
    assert sorted(path.name for path in tmp_path.iterdir()) == [f"{3:016x}.txt", "notes.kernel"]


@pytest.mark.parametrize("limit", ["1GB", "-1", "0.5", "9" * 30])
def test_a_bad_limit(command, monkeypatch, limit):
    monkeypatch.setenv("SPOTWELD_CACHE_MB", limit)
    with pytest.raises(SystemExit, match=f'SPOTWELD_CACHE_MB must be a whole number of megabytes, got "{limit}"'):
        command("cache")


@pytest.mark.parametrize(
    ("arguments", "title"),
    [
        ("squeezenet1_1", "torchvision/squeezenet1_1, training"),
        ("test_resnet --eval", "timm/test_resnet, inference"),
        ("timm/test_resnet.r160_in1k", "timm/test_resnet.r160_in1k, training"),
    ],
)
def test_bench(command, arguments, title):
    lines = command(f"bench {arguments} --device cpu --batch 2 --size 32 --steps 1").splitlines()
    assert lines[0].startswith(f"{title}, batch 2, 32x32, float32, on the CPU")
    plain, fused = (line.split() for line in lines[2:])
    assert (plain[0], fused[0]) == ("PyTorch", "Spotweld")
    assert float(fused[3].rstrip("x")) == pytest.approx(float(plain[2]) / float(fused[2]), rel=0.02, abs=0.01)


@pytest.mark.parametrize("dtype", ["int8", "float8_e4m3"])
def test_bench_in_8_bits(command, dtype):
    title, _, *rows, count = command(f"bench test_resnet --device cpu --size 32 --steps 1 --dtype {dtype}").splitlines()
    assert "inference" in title and [row.split()[0] for row in rows] == ["PyTorch", "Spotweld", dtype]
    assert re.fullmatch(rf"[1-9]\d* of \d+ fused layers run in {dtype}", count)


@pytest.mark.gpu
def test_bench_on_a_gpu(command):
    fused = command("bench test_resnet --batch 2 --size 32 --steps 1 --eval").splitlines()[-1].split()
    assert fused[0] == "Spotweld" and len(fused) == 5


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("resnet_50", "there is no model 'resnet_50'; did you mean resnet50"),
        ("keras/resnet50", "expected torchvision or timm before the slash, got 'keras'"),
        ("squeezenet1_1 --size 2 --device cpu", "torchvision/squeezenet1_1 fails in PyTorch: "),
        ("timm/test_resnet.nothing", "cannot build timm/test_resnet.nothing: .*nothing"),
        ("timm/test_resnet.a:b", "cannot build timm/test_resnet.a:b"),
        ("test_resnet --batch 2000000000 --size 2000000000", "cannot make a batch of 2000000000 inputs of size"),
    ],
)
def test_bench_says_what_is_wrong(command, arguments, message):
    with pytest.raises(SystemExit, match=message):
        command(f"bench {arguments}")


@pytest.mark.parametrize("option", ["--batch", "--size", "--steps"])
@pytest.mark.parametrize("count", ["0", "1.5", "9" * 30])
def test_bench_refuses_a_count(command, capsys, option, count):
    with pytest.raises(SystemExit):
        command(f"bench resnet18 {option} {count}")
    assert f"argument {option}: expected" in capsys.readouterr().err


def test_bench_says_which_library_is_missing(command, monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None if name == "timm" else find(name))
    with pytest.raises(SystemExit, match="no model 'resnet26d'; timm is not installed"):
        command("bench resnet26d")
