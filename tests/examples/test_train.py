"""examples/train.py, as a user runs it, and its readers on good and bad data."""

import gzip
import re
import runpy
import struct
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import spotweld

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def train(monkeypatch, capsys):
    """Runs the script, and returns what it wrote to standard output and standard error."""
    monkeypatch.syspath_prepend(EXAMPLES)

    def run(*args, status=0):
        monkeypatch.setattr(sys, "argv", ["train.py", *map(str, args)])
        try:
            runpy.run_path(str(EXAMPLES / "train.py"), run_name="__main__")
            assert status == 0
        except SystemExit as stop:
            assert stop.code == status
        return capsys.readouterr()

    return run


def result(out):
    percent, count = re.search(r"test accuracy ([\d.]+)% on (\d+) images", out).groups()
    return float(percent), int(count)


def write_folder(root, count):
    """Noisy red images and noisy blue ones, in several sizes and formats."""
    random = np.random.default_rng(count)
    for channel, name in ((0, "red"), (2, "blue")):
        (root / name).mkdir(parents=True)
        (root / name / "notes.txt").write_text("not an image")
        for i in range(count):
            pixels = random.integers(0, 60, (20 + i, 30, 3), dtype=np.uint8)
            pixels[..., channel] += 180
            Image.fromarray(pixels).save(root / name / f"{i}.{'png' if i % 2 else 'JPG'}")


def write_idx(path, array):
    path.write_bytes(
        gzip.compress(struct.pack(f">{1 + array.ndim}I", 0x800 + array.ndim, *array.shape) + array.tobytes())
    )


def write_mnist(root, train=48):
    """Dark images of class 0, and bright ones of class 1."""
    for part, count in (("train", train), ("t10k", 10)):
        labels = np.arange(count, dtype=np.uint8) % 2
        noise = np.random.default_rng(count).integers(0, 60, (count, 28, 28), dtype=np.uint8)
        write_idx(root / f"{part}-images-idx3-ubyte.gz", noise + 180 * labels[:, None, None])
        write_idx(root / f"{part}-labels-idx1-ubyte.gz", labels)


def test_a_fused_model_learns_the_digits(train, monkeypatch):
    fused, fuse = [], spotweld.fuse
    monkeypatch.setattr(spotweld, "fuse", lambda model: fused.append(model) or fuse(model))
    out, errors = train("--epochs", 2)
    percent, count = result(out)
    assert percent > 90
    assert count == 359
    assert len(fused) == 1
    assert "44/44" in errors  # the progress bar


def test_an_image_folder(train, tmp_path):
    write_folder(tmp_path / "train", 24)
    write_folder(tmp_path / "val", 3)
    assert result(train("--data", tmp_path, "--batch", 16, "--epochs", 6, "--unfused").out) == (100, 6)


def test_a_folder_without_a_test_set_and_smaller_than_a_batch(train, tmp_path):
    write_folder(tmp_path, 5)
    out = train("--data", tmp_path, "--epochs", 1, "--image-size", 17).out
    assert result(out)[1] == 2


def test_files_in_the_format_of_mnist(train, tmp_path):
    write_mnist(tmp_path)
    assert result(train("--data", tmp_path, "--batch", 16, "--epochs", 6, "--unfused").out) == (100, 10)


def cut(path):
    path.write_bytes(path.read_bytes()[:100])


LABELS = "t10k-labels-idx1-ubyte.gz"


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda root: cut(root / "train-images-idx3-ubyte.gz"), "cannot read .*train-images"),
        (lambda root: (root / LABELS).unlink(), "cannot read .*t10k-labels"),
        (lambda root: write_idx(root / LABELS, np.zeros(9, np.uint8)), "10 images but 9 labels"),
        (lambda root: write_mnist(root, train=1), "at least two training images"),
        (lambda root: write_idx(root / LABELS, np.zeros((5, 2), np.uint8)), "t10k-labels.* is not a whole IDX file"),
    ],
)
def test_bad_mnist_files(train, tmp_path, damage, message):
    write_mnist(tmp_path)
    damage(tmp_path)
    assert re.search(message, train("--data", tmp_path, status=1).err)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda root: cut(root / "train/red/1.png"), "cannot read .*red/1.png"),
        (lambda root: (root / "train/green").mkdir(), "green holds no images"),
        (lambda root: (root / "val/red").rename(root / "val/pink"), "pink is not a class of the training set"),
        (lambda root: (root / "train/red").rename(root / "red"), "at least two classes, but has 1"),
        (lambda root: (root / "val").rename(root / "dev"), "has train/, so it needs one of val, valid"),
        (lambda root: root.rename(root.with_name("moved")), "is not a folder"),
    ],
)
def test_a_bad_folder(train, tmp_path, damage, message):
    write_folder(tmp_path / "data/train", 3)
    write_folder(tmp_path / "data/val", 1)
    damage(tmp_path / "data")
    assert re.search(message, train("--data", tmp_path / "data", status=1).err)


@pytest.mark.parametrize(
    ("option", "value", "status", "message"),
    [
        ("--batch", 1, 2, "--batch: must be at least 2"),
        ("--image-size", 10**6, 2, "--image-size: must be at least 1, and at most 4096"),
        ("--epochs", 2**62, 2, "--epochs: must be at least 1, and at most"),
        ("--data", "x" * 5000, 1, "xxx"),
        ("--data", "~nobody-at-all/photos", 1, "is not a folder"),
    ],
    ids=["batch", "size", "epochs", "long name", "no such user"],
)
def test_a_bad_argument(train, option, value, status, message):
    assert message in train(option, value, status=status).err


@pytest.mark.parametrize("allocate", [lambda: torch.empty(2**60, dtype=torch.uint8), lambda: bytearray(2**60)])
def test_running_out_of_memory(train, monkeypatch, allocate):
    monkeypatch.setattr(spotweld, "fuse", lambda model: allocate())
    assert re.match("error: .*memory", train(status=1).err)
