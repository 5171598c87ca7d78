"""Its trainer has no fp64, so the CPU runs in fp32."""

import copy
import gc
import json
import shutil
from pathlib import Path
from unittest import mock

import matplotlib
import numpy as np
import pytest
import torch
from following import BF16, FP16, FP32, assert_close, follow, progress, snapshot, with_and_without
from PIL import Image
from torch import nn
from torch.utils._pytree import tree_leaves

import spotweld

pytestmark = pytest.mark.xdist_group("ultralytics")

# In bf16, PyTorch's own updates of this network are up to 6% off those in fp32, and both runs have such an error.
TOLERANCES = {"cpu": FP32, "cuda": 2 * BF16}
SIDE, IMAGES, BATCH = 64, 8, 4
NETWORK = {  # Like YOLO11. YOLO26 also trains on the one best anchor of a box, which rounding may change.
    "nc": 2,
    "backbone": [
        [-1, 1, "Conv", [16, 3, 2]],
        [-1, 1, "Conv", [16, 3, 2]],
        [-1, 1, "Conv", [32, 3, 2]],
        [-1, 1, "Conv", [32, 3, 2]],
        [-1, 1, "C3k2", [32, False]],
    ],
    "head": [
        [-1, 1, "nn.Upsample", [None, 2, "nearest"]],
        [[-1, 2], 1, "Concat", [1]],
        [-1, 1, "Conv", [32, 1, 1]],
        [[7, 4], 1, "Detect", ["nc"]],
    ],
}


@pytest.fixture(scope="module")
def YOLO(ultralytics):
    font = Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf")
    shutil.copy(font, ultralytics.utils.USER_CONFIG_DIR / "Arial.ttf")  # It would download one.
    # Only this needs polars, to copy the log into each checkpoint.
    with mock.patch("ultralytics.engine.trainer.BaseTrainer.read_results_csv", return_value={}):
        gc.freeze()  # The trainer collects garbage twice an epoch.
        yield ultralytics.YOLO
    gc.unfreeze()


@pytest.fixture
def options(device, tmp_path):
    """Writes the network, and images with a bright or a dark square on noise."""
    random = np.random.default_rng(0)
    Path("images").mkdir()
    Path("labels").mkdir()
    for i in range(IMAGES):
        pixels, (x, y) = random.integers(64, 192, (SIDE, SIDE, 3), np.uint8), random.integers(16, SIDE - 16, 2)
        pixels[y - 8 : y + 8, x - 8 : x + 8] = 255 * (i % 2)
        Image.fromarray(pixels).save(f"images/{i}.png")
        Path(f"labels/{i}.txt").write_text(f"{i % 2} {x / SIDE} {y / SIDE} {16 / SIDE} {16 / SIDE}")
    Path("data.yaml").write_text(json.dumps({"path": str(tmp_path), "train": "images", "val": "images", "nc": 2}))
    Path("network.yaml").write_text(json.dumps(NETWORK))
    return {"data": "data.yaml", "imgsz": SIDE, "batch": BATCH, "device": device, "workers": 0, "plots": False}


@pytest.fixture
def training(options, device, tmp_path):
    """With `amp=True` it would download a model, to check fp16 on."""
    schedule = {"epochs": 2, "optimizer": "SGD", "nbs": BATCH, "warmup_epochs": 0, "lr0": 1e-3, "mosaic": 0, "scale": 0}
    return options | schedule | {"amp": device == "cuda" and "bf16", "project": str(tmp_path)}


def convolutions(yolo):
    """Those of a training step, which does not decode the boxes."""
    layers = [module for name, module in yolo.model.named_modules() if "dfl" not in name]
    return sum(isinstance(layer, nn.Conv2d) for layer in layers)


def train(yolo, options):
    """What the network and its EMA have learnt, and the losses in training and in validation."""
    start, losses = {}, []
    yolo.add_callback("on_train_start", lambda trainer: start.update(snapshot(trainer.model)))
    yolo.add_callback("on_train_batch_end", lambda trainer: losses.append(trainer.loss.item()))
    follow("Ultralytics", yolo=yolo, options=options)
    trainer = yolo.trainer
    for file in trainer.wdir.iterdir():
        assert not [name for name in torch.serialization.get_unsafe_globals_in_checkpoint(file) if "spotweld" in name]
    assert trainer.best.exists()
    average = {f"EMA's {kind}": x for kind, x in progress(start, snapshot(trainer.ema.ema)).items()}
    del average["EMA's num_batches_tracked"]  # It averages no integers.
    checks = list(trainer.validator.loss.values())
    return progress(start, snapshot(trainer.model)) | average | {"losses": losses, "validation": checks}


def test_training(YOLO, training, device):
    count = 2 * IMAGES // BATCH * convolutions(YOLO("network.yaml", "detect"))
    results = with_and_without(lambda: train(YOLO("network.yaml", "detect"), training), device, count)
    assert_close(*results, TOLERANCES[device])


def test_resuming(YOLO, training, device):
    first = YOLO("network.yaml", "detect")
    train(first, training | {"save_period": 1})
    shutil.copy(first.trainer.wdir / "epoch0.pt", "last.pt")
    count = IMAGES // BATCH * convolutions(first)
    results = with_and_without(lambda: train(YOLO("last.pt"), {"resume": True}), device, count)
    assert_close(*results, TOLERANCES[device])


@pytest.mark.parametrize("device", ["cpu"])
def test_checkpoints_stay_plain_after_a_nan_loss(YOLO, training):
    def spoil(trainer):
        if trainer.epoch == 1 and not averages:
            trainer.loss = torch.tensor(torch.nan)
            averages.append(trainer.ema)

    yolo, averages = YOLO("network.yaml", "detect"), []
    yolo.add_callback("on_train_epoch_end", spoil)
    train(yolo, training)
    assert yolo.trainer.ema is not averages[0]


def calibrated(YOLO):
    """With the statistics that a new network has, its activations fade to nothing."""
    yolo = YOLO("network.yaml", "detect")
    for module in yolo.model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1
    yolo.model.train()(torch.rand(BATCH, 3, SIDE, SIDE))
    yolo.model.eval()
    return yolo


@pytest.mark.parametrize("folded", [False, True])
def test_validating_and_predicting(YOLO, options, folded, device, tmp_path):
    original = calibrated(YOLO)
    if folded:
        original.fuse()

    def infer():
        yolo, outputs = copy.deepcopy(original), []
        # Boxes are chosen by rank, which rounding may change, so this compares what they are chosen from.
        yolo.model.register_forward_hook(lambda _, x, y: outputs.append(copy.deepcopy(y)))
        arguments = options | {"quantize": 16 if device == "cuda" else None, "project": str(tmp_path)}
        names = follow("Ultralytics", 1, yolo=yolo, images="images", options=arguments)
        assert len(names["results"]) == names["metrics"].nt_per_class.sum() == IMAGES
        batches = [y for y in outputs if len(y[0]) == BATCH]  # Not the warm-up, which runs on unwritten memory.
        # Anchors and biases make up most of an output, and are the same for each image.
        varying = [y.double() - y.double().mean(0) for y in tree_leaves([raw for _, raw in batches])]
        return {"decoded": [decoded for decoded, _ in batches], "raw": varying}

    count = 2 * IMAGES // BATCH * convolutions(original)
    assert_close(*with_and_without(infer, device, count), FP32 if device == "cpu" else FP16)


@pytest.mark.parametrize("device", ["cpu"])
def test_exporting_and_saving(YOLO, options):
    onnx = pytest.importorskip("onnx")
    yolo, x = calibrated(YOLO), torch.rand(1, 3, SIDE, SIDE)

    def exported():
        return onnx.load(yolo.export(format="onnx", imgsz=SIDE, simplify=False)).graph

    want = exported()
    spotweld.fuse(yolo.model)(x)
    assert exported() == want
    spotweld.unfuse(yolo.model)
    yolo.save("saved.pt")
    assert b"spotweld" not in Path("saved.pt").read_bytes()
