"""Labelled images, held in memory: scikit-learn's digits, Fashion-MNIST, or a folder with a subfolder per class."""

from __future__ import annotations

import gzip
import math
import struct
import zlib
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from PIL import Image, ImageOps
from torch import Tensor
from torchvision.datasets.folder import IMG_EXTENSIONS
from torchvision.transforms.functional import pil_to_tensor
from tqdm import tqdm

DEBIAN_FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")
TEST_FOLDERS = ("val", "valid", "validation", "test")


class DataError(Exception):
    """The message says which file is wrong, and how."""


@dataclass(frozen=True)
class Images:
    pixels: Tensor  # N,C,H,W bytes, with one channel or three
    labels: Tensor

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: Tensor | slice) -> Images:
        return Images(self.pixels[index], self.labels[index])

    def to(self, device: torch.device) -> Images:
        return Images(self.pixels.to(device), self.labels.to(device))

    def as_input(self, size: int) -> Tensor:
        """What a network takes: centred, three channels, channels-last."""
        x = F.interpolate(self.pixels / 64 - 2, (size, size), mode="bilinear")
        return x.expand(-1, 3, -1, -1).contiguous(memory_format=torch.channels_last)


def load(source: str, size: int) -> tuple[Images, Images]:
    """The training set and the test set."""
    if source == "digits":
        return hold_out(read_digits())
    if source == "fashion-mnist" and not Path(source).is_dir():
        if not DEBIAN_FASHION_MNIST.is_dir():
            raise DataError("install the package dataset-fashion-mnist, or name a folder with its four .gz files")
        source = str(DEBIAN_FASHION_MNIST)
    folder = Path(source)
    if not source or not folder.is_dir():
        raise DataError(f"{source!r} is not a folder, nor 'digits' or 'fashion-mnist'")
    if any(folder.glob("*-ubyte.gz")):
        return read_mnist(folder, "train"), read_mnist(folder, "t10k")
    train = folder / "train"
    for test in (folder / name for name in TEST_FOLDERS):
        if train.is_dir() and test.is_dir():
            classes = class_names(train)
            return read_folder(train, classes, size), read_folder(test, classes, size)
    if train.is_dir() and subfolders(train):  # Without subfolders it may be the class of trains.
        raise DataError(f"{folder} has train/, so it needs one of {', '.join(TEST_FOLDERS)} too")
    return hold_out(read_folder(folder, class_names(folder), size))


def hold_out(images: Images) -> tuple[Images, Images]:
    """Sets a fifth aside for testing, the same fifth whatever the seed."""
    if len(images) < 5:
        raise DataError(f"found {len(images)} images; it takes 5 to train and test")
    order = torch.randperm(len(images), generator=torch.Generator().manual_seed(0))
    return images[order[len(images) // 5 :]], images[order[: len(images) // 5]]


def read_digits() -> Images:
    from sklearn.datasets import load_digits  # Takes a second, so only when it is needed.

    digits = load_digits()
    return Images(torch.from_numpy(digits.images * (255 / 16)).byte().unsqueeze(1), torch.from_numpy(digits.target))


def read_mnist(folder: Path, part: str) -> Images:
    pixels = read_idx(folder / f"{part}-images-idx3-ubyte.gz", rank=3)
    labels = read_idx(folder / f"{part}-labels-idx1-ubyte.gz", rank=1)
    if len(pixels) != len(labels):
        raise DataError(f"the {part} files in {folder} hold {len(pixels)} images but {len(labels)} labels")
    return Images(pixels.unsqueeze(1), labels.long())


def read_idx(path: Path, rank: int) -> Tensor:
    """MNIST's format: a magic number and the sizes, as big-endian words, then the bytes."""
    try:
        data = bytearray(gzip.decompress(path.read_bytes()))
        magic, *shape = struct.unpack_from(f">{1 + rank}I", data)
    except (OSError, EOFError, zlib.error, struct.error) as error:
        raise DataError(f"cannot read {path}: {error}") from error
    start = 4 + 4 * rank
    if magic != 0x800 + rank or len(data) - start != math.prod(shape) or 0 in shape:
        raise DataError(f"{path} is not a whole IDX file of bytes with {rank} axes")
    return torch.frombuffer(data, dtype=torch.uint8, offset=start).view(shape)


def subfolders(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if path.is_dir() and not path.name.startswith("."))


def class_names(folder: Path) -> list[str]:
    names = [path.name for path in subfolders(folder)]
    if len(names) < 2:
        raise DataError(f"{folder} needs a subfolder for each of at least two classes, but has {len(names)}")
    return names


def read_folder(folder: Path, classes: list[str], size: int) -> Images:
    labels: dict[Path, int] = {}
    for subfolder in subfolders(folder):
        if subfolder.name not in classes:
            raise DataError(f"{subfolder} is not a class of the training set")
        files = [path for path in sorted(subfolder.rglob("[!.]*")) if path.suffix.lower() in IMG_EXTENSIONS]
        if not files:
            raise DataError(f"{subfolder} holds no images")
        labels |= dict.fromkeys(files, classes.index(subfolder.name))
    if not labels:
        raise DataError(f"{folder} has no subfolders with images")
    pixels = [read_image(path, size) for path in tqdm(labels, f"reading {folder}", leave=False, delay=1)]
    return Images(torch.stack(pixels), torch.tensor(list(labels.values())))


def read_image(path: Path, size: int) -> Tensor:
    try:
        with Image.open(path) as image:
            return pil_to_tensor(ImageOps.fit(image.convert("RGB"), (size, size)))
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise DataError(f"cannot read {path}: {error}") from error
