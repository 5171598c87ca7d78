"""Labelled images, held in memory: scikit-learn's digits, Fashion-MNIST, or a folder with a subfolder per class."""

from __future__ import annotations

import gzip
import math
import os
import struct
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageOps
from torch import Tensor
from torchvision.transforms.functional import pil_to_tensor
from tqdm import tqdm

from folders import DataError, class_names, find_splits, labelled_files, unpacked

DEBIAN_FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")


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
    try:
        folder = Path(os.path.expanduser(source))
        if not source or not folder.is_dir():
            raise DataError(f"{source!r} is not a folder, nor 'digits' or 'fashion-mnist'")
        return read_splits(folder, size)
    except OSError as error:
        raise DataError(f"cannot read {error.filename}: {error.strerror}") from error


def read_splits(folder: Path, size: int) -> tuple[Images, Images]:
    if any(folder.glob("*-ubyte.gz")):
        return read_mnist(folder, "train"), read_mnist(folder, "t10k")
    folder = unpacked(folder)
    if splits := find_splits(folder):
        train, test = splits
        classes = class_names(train)
        return read_folder(train, classes, size), read_folder(test, classes, size)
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


def read_folder(folder: Path, classes: list[str], size: int) -> Images:
    labels = labelled_files(folder, classes)
    pixels = [read_image(path, size) for path in tqdm(labels, f"reading {folder}", leave=False, delay=1)]
    return Images(torch.stack(pixels), torch.tensor(list(labels.values())))


def read_image(path: Path, size: int) -> Tensor:
    """As a viewer shows it: upright, and on white where it is transparent."""
    try:
        with Image.open(path) as image:
            image.verify()  # Decoding alone ignores a PNG's checksums.
        with Image.open(path) as image:
            upright = in_8_bits(ImageOps.exif_transpose(image), image.format)
        if upright.has_transparency_data:
            upright = Image.alpha_composite(Image.new("RGBA", upright.size, "white"), upright.convert("RGBA"))
        rgb = upright.convert("RGB")
    except Exception as error:  # Pillow's decoders raise all kinds.
        raise DataError(f"cannot read {path}: {error}") from error
    return pil_to_tensor(ImageOps.fit(rgb, (size, size)))


def in_8_bits(image: Image.Image, file_format: str | None) -> Image.Image:
    """Pillow's own conversion clips deeper values at 255, and does not scale them."""
    if not image.mode.startswith(("I", "F")):
        return image
    values = np.asarray(image, np.float32)
    low, high = values.min(), values.max()
    if image.mode.startswith("I;16") or (image.mode == "I" and file_format in ("PNG", "PPM")):
        white = 65535
    elif image.mode == "F" and low >= 0 and high <= 1:
        white = 1
    elif low >= 0 and high <= 255 and (values % 1 == 0).all():
        white = 255
    else:
        raise ValueError(f"its values run from {low:g} to {high:g}, so white is unknown; save it with 8 or 16 bits")
    return Image.fromarray((values * (255 / white)).round().astype(np.uint8))
