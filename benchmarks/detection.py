#!/usr/bin/env python3
"""Trains a small YOLO through Ultralytics' own trainer from several seeds, fused and unfused, and compares the mAP50.

The images are generated: discs, squares and triangles of any colour, on noise. The runs go side by side. The exit
status is 1 if the means differ by more than the spread between seeds, or if either is below 0.8.
"""

from __future__ import annotations

import argparse
import json
import multiprocessing
import os
import shutil
import statistics
import tempfile
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from pathlib import Path

import matplotlib
import numpy as np
import torch
from PIL import Image, ImageDraw

import spotweld

CORNERS = {"disc": 32, "square": 4, "triangle": 3}
CONTENDERS = ("pytorch", "spotweld")


def draw(folder: Path, count: int, side: int, seed: int) -> None:
    """Each quarter of an image may have a shape, so that none hides another."""
    random = np.random.default_rng(seed)
    folder.mkdir()
    for number in range(count):
        image, labels = Image.fromarray(random.integers(0, 96, (side, side, 3), np.uint8)), []
        for quarter in random.permutation(4)[: random.integers(1, 5)]:
            kind, radius = random.integers(len(CORNERS)), random.uniform(0.1, 0.2)
            centre = np.array(divmod(quarter, 2)) / 2 + random.uniform(radius, 0.5 - radius, 2)
            angles = np.linspace(0, 2 * np.pi, list(CORNERS.values())[kind], endpoint=False) + random.uniform(0, 7)
            points = centre + radius * np.stack([np.cos(angles), np.sin(angles)], 1)
            ImageDraw.Draw(image).polygon((side * points).ravel().tolist(), tuple(random.integers(128, 256, 3)))
            low, high = points.min(0), points.max(0)
            labels.append(" ".join(map(str, [kind, *(low + high) / 2, *(high - low)])))
        image.save(folder / f"{number}.png")
        (folder / f"{number}.txt").write_text("\n".join(labels))


def train(folder: Path, contender: str, seed: int, args: argparse.Namespace) -> float:
    own = folder / f"{contender}{seed}"
    own.mkdir()
    os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="0", YOLO_VERBOSE="0", YOLO_CONFIG_DIR=str(own))
    import ultralytics

    ultralytics.settings.update({name: False for name, value in ultralytics.settings.items() if value is True})
    font = Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf")
    shutil.copy(font, ultralytics.utils.USER_CONFIG_DIR / "Arial.ttf")  # It would download one.

    yolo, has_gpu = ultralytics.YOLO(f"{args.model}.yaml"), torch.cuda.is_available()
    if contender == "spotweld":
        yolo.add_callback("on_train_start", lambda trainer: spotweld.fuse(trainer.model, strict=True))
    data = {"data": str(folder / "data.yaml"), "imgsz": args.side, "batch": args.batch, "cache": True, "mosaic": 0}
    machine = {"amp": has_gpu and "bf16", "workers": 2 * has_gpu, "deterministic": False, "project": str(own)}
    metrics = yolo.train(epochs=args.epochs, seed=seed, nbs=args.batch, val=False, plots=False, **data, **machine)
    return float(metrics.box.map50)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="yolov8n")
    parser.add_argument("--seeds", default=3, type=int)
    parser.add_argument("--epochs", default=15, type=int)
    parser.add_argument("--images", default=1024, type=int, help="for training; validation gets a quarter as many")
    parser.add_argument("--side", default=128, type=int)
    parser.add_argument("--batch", default=32, type=int)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name, ProcessPoolExecutor(None, multiprocessing.get_context("spawn")) as pool:
        folder = Path(name)
        draw(folder / "train", args.images, args.side, 0)
        draw(folder / "val", args.images // 4, args.side, 1)
        (folder / "data.yaml").write_text(json.dumps({"train": "train", "val": "val", "names": list(CORNERS)}))
        runs = {key: pool.submit(train, folder, *key, args) for key in product(CONTENDERS, range(args.seeds))}
        results = [[runs[contender, seed].result() for seed in range(args.seeds)] for contender in CONTENDERS]
    means, spread = list(map(statistics.mean, results)), max(max(each) - min(each) for each in results)
    for contender, each, mean in zip(CONTENDERS, results, means, strict=True):
        print(f"{contender:9}", *(f"{value:.3f}" for value in each), f" mean {mean:.3f}")
    return 0 if abs(means[0] - means[1]) <= spread and min(means) >= 0.8 else 1


if __name__ == "__main__":
    raise SystemExit(main())
