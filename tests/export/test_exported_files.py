"""An exported plan's two files."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import spotweld
from support.comparison import block
from support.modules import disturb

X = torch.linspace(-2, 2, 200).view(2, 4, 5, 5)


def exported():
    model = disturb(block()).eval().to(memory_format=torch.channels_last)
    return model, spotweld.export(model, X)


def answer(plan):
    return plan(input=X)["output"]


@pytest.fixture
def saved(tmp_path):
    model, plan = exported()
    plan.save(path := tmp_path / "model.json")
    (weights,) = tmp_path.glob("*.safetensors")
    return model, plan, path, weights


def edit(path, **members):
    file = json.loads(path.read_text())
    file["weights"] = {key: value for key, value in (file["weights"] | members).items() if value is not None}
    path.write_text(json.dumps(file))


def python(program, folder, **variables):
    return subprocess.run(
        [sys.executable, "-c", program], cwd=folder, env=os.environ | variables, stdout=subprocess.PIPE
    )


def shared_library(source, path):
    subprocess.run(["c++", "-shared", "-fPIC", "-xc++", "-", "-o", path], input=source, text=True, check=True)


def test_it_runs_without_pytorch_from_any_folder(saved, tmp_path):
    model, plan, path, weights = saved
    (tmp_path / "shipped").mkdir()
    path.rename(tmp_path / "shipped/renamed.json")
    weights.rename(tmp_path / "shipped" / weights.name)
    np.save(tmp_path / "x.npy", X.numpy())
    program = """
import sys; sys.modules["torch"] = None
import pickle, numpy, spotweld
plan = pickle.loads(pickle.dumps(spotweld.load("shipped/renamed.json")))
y = plan(input=numpy.load("x.npy"))["output"]
assert type(y) is numpy.ndarray
numpy.save("y.npy", y)
"""
    python(program, tmp_path).check_returncode()
    assert np.array_equal(np.load(tmp_path / "y.npy"), answer(plan))
    torch.testing.assert_close(answer(plan), model(X))


def test_versions_and_the_graph_alone(saved, tmp_path):
    _, plan, path, weights = saved
    assert json.loads(path.read_text())["version"] == 2
    tensors = load_file(weights)
    weights.unlink()
    assert torch.equal(spotweld.Graph.load(path).compile("cpu")(input=X, **tensors)["output"], answer(plan))

    spotweld.export(torch.nn.ReLU().eval(), X).save(path)
    assert json.loads(path.read_text())["version"] == 1 and list(tmp_path.iterdir()) == [path]


def test_safetensors_reads_our_file_and_we_read_its(saved, tmp_path):
    model, _, path, weights = saved
    state = {name: x for name, x in model.state_dict().items() if "num_batches" not in name}
    torch.testing.assert_close(load_file(weights), state, rtol=0, atol=0)

    save_file(load_file(weights) | {"more": torch.ones(3, dtype=torch.int16)}, tmp_path / "theirs", {"format": "pt"})
    edit(path, file="theirs")
    torch.testing.assert_close(answer(spotweld.load(path)), model(X))
    later = disturb(block()).eval()
    save_file(later.state_dict(), tmp_path / "theirs")
    edit(path, checksum=None)
    torch.testing.assert_close(answer(spotweld.load(path)), later(X))
    spotweld.load(path).save(path)
    assert (tmp_path / "theirs").exists()


def test_every_type_of_weight(tmp_path):
    names = ["bool", "uint8", "int8", "int32", "int64", "float16", "bfloat16", "float32", "float64"]
    names += ["float8_e4m3fn", "float8_e5m2"]
    tensors, g = {name: torch.tensor([0, 1, 3]).to(getattr(torch, name)) for name in names}, spotweld.Graph()
    for name in names:
        g.output(f"{name}!", g.input(name, (3,), name), "float64")
    g.compile("cpu").save(path := tmp_path / "plan.json")
    save_file(tensors, tmp_path / "theirs")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"weights": {"file": "theirs", "inputs": names}}))
    assert [y.tolist() for y in spotweld.load(path)().values()] == [x.double().tolist() for x in tensors.values()]
    spotweld.load(path).save(path)
    ours = load_file(next(tmp_path.glob("*.safetensors")))
    assert {n: (x.dtype, x.tolist()) for n, x in ours.items()} == {n: (x.dtype, x.tolist()) for n, x in tensors.items()}


def rewrite(change):
    return lambda weights: weights.write_bytes(change(weights.read_bytes()))


def replace(**tensors):
    def damage(weights):
        changed = load_file(weights) | {f"0.{name}": x for name, x in tensors.items()}
        save_file({name: x.clone() for name, x in changed.items() if x is not None}, weights)

    return damage


DAMAGE = [
    (Path.unlink, "cannot read it: No such file"),
    (lambda weights: weights.unlink() or weights.mkdir(), "cannot read it: Is a directory"),
    (rewrite(lambda data: b""), "it is cut off after 0 bytes"),
    (rewrite(lambda data: data[:40]), "it is cut off after 40 bytes"),
    (rewrite(lambda data: data[:-3]), "it is cut off: its tensors need 3 more bytes"),
    (rewrite(lambda data: data + b"\0"), "it is damaged: 1 bytes follow"),
    (rewrite(lambda data: data[:-1] + bytes([data[-1] ^ 1])), "they do not match the plan's checksum"),
    (rewrite(lambda data: b"version https://git-lfs"), "it is not a safetensors file"),
    (rewrite(lambda data: data.replace(b"[0, ", b"[4, ")), "it is damaged: its tensors overlap or leave a gap"),
    (rewrite(lambda data: data.replace(b"[6]", b"[7]", 1)), "0.bias must have 28 bytes as float32[7], got 24"),
    (replace(bias=None), "it has no tensor named 0.bias"),
    (replace(bias=torch.ones(7)), "0.bias must be float32[6], got float32[7]"),
    (replace(bias=torch.ones(6).half()), "0.bias must be float32[6], got float16[6]"),
    (replace(bias=torch.ones(6).short()), "0.bias has the type I16, which Spotweld lacks"),
    (replace(bias=torch.ones(6)), "they do not match the plan's checksum: they are damaged, or another plan's"),
]


@pytest.mark.parametrize(("damage", "message"), DAMAGE)
def test_bad_weights_are_an_error_that_names_them(saved, damage, message):
    *_, path, weights = saved
    damage(weights)
    with pytest.raises(spotweld.Error, match=re.escape(f"load {path}: its weights, {weights}: {message}")):
        spotweld.load(path)


def test_weights_lie_beside_the_plan(saved):
    *_, path, weights = saved
    edit(path, file=str(weights))
    with pytest.raises(spotweld.Error, match='"file" must be a name without a folder'):
        spotweld.load(path)


def test_saving_again_removes_only_its_own_old_weights(saved, tmp_path):
    _, old, path, weights = saved
    _, new = exported()
    old.save(path)
    shutil.copy(path, other := tmp_path / "other.json")
    new.save(other)
    assert torch.equal(answer(spotweld.load(path)), answer(old))
    new.save(path)
    assert torch.equal(answer(spotweld.load(path)), answer(new)) and not weights.exists()
    assert len(list(tmp_path.iterdir())) == 4


def test_a_failed_save_leaves_nothing(tmp_path):
    (tmp_path / "folder").mkdir()
    _, plan = exported()
    for path, message in [("folder", "Is a directory"), ("none/model.json", "No such file")]:
        with pytest.raises(spotweld.Error, match=f"save .*{path}.*: {message}"):
            plan.save(tmp_path / path)
    assert list(tmp_path.iterdir()) == [tmp_path / "folder"]


def test_a_weight_cannot_have_the_name_of_the_formats_metadata(tmp_path):
    class Scaling(torch.nn.Module):
        def forward(self, x):
            return x * self.__metadata__

    model = Scaling()
    model.register_buffer("__metadata__", torch.ones(3))
    with pytest.raises(spotweld.Error, match="no weight can have it"):
        spotweld.export(model.eval(), torch.ones(2, 3)).save(tmp_path / "model.json")
    assert not list(tmp_path.iterdir())


# Ends the process at one of the calls through which a save changes the disk.
CRASH = r"""
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/uio.h>
#include <unistd.h>
static void count(const char* name) {
  static int calls;
  if (!getenv("CRASH_AT")) return;
  if (calls++ == atoi(getenv("CRASH_AT"))) _exit(9);
  dprintf(1, "%s ", name);
}
#define COUNTED(name, ...) (count(#name), ((decltype(&name))dlsym(RTLD_NEXT, #name))(__VA_ARGS__))
ssize_t write(int file, const void* data, size_t size) { return COUNTED(write, file, data, size); }
ssize_t writev(int file, const iovec* parts, int size) { return COUNTED(writev, file, parts, size); }
int fsync(int file) { return COUNTED(fsync, file); }
int rename(const char* from, const char* to) noexcept { return COUNTED(rename, from, to); }
int remove(const char* path) noexcept { return COUNTED(remove, path); }
"""


def test_a_crash_at_any_point_leaves_a_pair(saved, tmp_path):
    (_, old, path, _), (_, new) = saved, exported()
    new.save(tmp_path / "new.json")
    shared_library(CRASH, tmp_path / "crash.so")
    program = "import os, spotweld; p = spotweld.load('new.json'); os.putenv('CRASH_AT', '{}'); p.save('model.json')"
    found = []
    for point in range(20):
        old.save(path)
        result = python(program.format(point), tmp_path, LD_PRELOAD=str(tmp_path / "crash.so"))
        found.append([torch.equal(answer(spotweld.load(path)), answer(plan)) for plan in (old, new)].index(True))
        if result.returncode == 0:
            break
    assert re.fullmatch(r"((writev? )+fsync rename fsync ){2}remove ", result.stdout.decode())
    assert found == [0] * (len(found) - 3) + [1] * 3
