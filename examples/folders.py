"""Tells from a folder's names which subfolders are splits, which are classes, and which files are images."""

from __future__ import annotations

import itertools
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from torchvision.datasets.folder import IMG_EXTENSIONS

TRAIN_WORDS = ("train", "training")
TEST_WORDS = ("val", "valid", "validation", "test", "testing")
LITTER = {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "lost+found", "thumbs.db", "desktop.ini"}
IMAGE_SUFFIXES = {*IMG_EXTENSIONS, ".avif", ".gif", ".jfif", ".jp2", ".jpe", ".pbm", ".pnm", ".tga"}
# Pillow cannot read these, or reads only a preview.
REFUSED_SUFFIXES = {".arw", ".cr2", ".cr3", ".dcm", ".dng", ".exr", ".heic", ".heif", ".jxl", ".nef", ".svg"}


class DataError(Exception):
    """The message says which file is wrong, and how."""


def entries(folder: Path) -> list[Path]:
    """Without what systems and tools leave behind."""
    return sorted(path for path in folder.iterdir() if path.name[0] != "." and path.name.lower() not in LITTER)


def subfolders(folder: Path) -> list[Path]:
    return [path for path in entries(folder) if path.is_dir()]


def is_image(path: Path) -> bool:
    return path.suffix.lower() in IMAGE_SUFFIXES | REFUSED_SUFFIXES and not path.is_dir()


def enter(folder: Path, subfolder: Path) -> Path:
    if subfolder.is_symlink() and subfolder.resolve() in [path.resolve() for path in (folder, *folder.parents)]:
        raise DataError(f"{subfolder} is a link to a folder that holds it")
    return subfolder


def unpacked(folder: Path) -> Path:
    """An archive often unpacks into one more folder, such as `train/train/`."""
    inner = subfolders(folder)
    is_wrapper = len(inner) == 1 and subfolders(inner[0]) and not any(map(is_image, entries(inner[0])))
    return unpacked(enter(folder, inner[0])) if is_wrapper else folder


def letters(folder: Path) -> str:
    return re.sub(r"[\W\d_]", "", folder.name.lower())


def is_pair(train: Path, test: Path, word: str) -> bool:
    """Whether their names differ in nothing but the word for the split, as `seg_train` and `seg_test` do."""
    return any(old in letters(train) and letters(train).replace(old, word) == letters(test) for old in TRAIN_WORDS)


def find_splits(folder: Path) -> tuple[Path, Path] | None:
    """The training set's folder and the test set's, or nothing if the subfolders are classes."""
    inner = subfolders(folder)
    trains = [path for path in inner if "train" in letters(path)]
    for word in TEST_WORDS:
        pairs = [(train, test) for train in trains for test in inner if is_pair(train, test, word)]
        if len(pairs) > 1:
            names = sorted({path.name for pair in pairs for path in pair})
            raise DataError(f"{folder} has more than one training or test set: {', '.join(names)}")
        if pairs:
            return unpacked(pairs[0][0]), unpacked(pairs[0][1])
    for train in trains:
        if letters(train) in TRAIN_WORDS and subfolders(train):  # Without subfolders it may be the class of trains.
            raise DataError(f"{folder} has {train.name}/, so it needs one of {', '.join(TEST_WORDS)} too")
    refuse_unnamed_splits(inner)
    return None


def refuse_unnamed_splits(folders: list[Path]) -> None:
    """Folders that hold only subfolders, and the same ones, are more likely splits than classes."""
    nested = [folder for folder in folders if not any(map(is_image, entries(folder)))]
    names = {folder: {path.name for path in subfolders(unpacked(folder))} for folder in nested}
    for first, second in itertools.combinations(nested, 2):
        if len(shared := sorted(names[first] & names[second])) > 1:
            raise DataError(
                f"{first} and {second} both hold {shared[0]}/ and {shared[1]}/. If they are splits, name them train "
                "and val; if they are classes, put them under train/ and val/"
            )


def class_names(folder: Path) -> list[str]:
    names = [path.name for path in subfolders(folder)]
    if len(names) < 2:
        raise DataError(f"{folder} needs a subfolder for each of at least two classes, but has {len(names)}")
    return names


def files_under(folder: Path) -> Iterator[Path]:
    for path in entries(folder):
        yield from files_under(enter(folder, path)) if path.is_dir() else [path]


def labelled_files(folder: Path, classes: list[str]) -> dict[Path, int]:
    """Each image's class. It says what it leaves out."""
    labels: dict[Path, int] = {}
    for subfolder in subfolders(folder):
        if subfolder.name not in classes:
            raise DataError(f"{subfolder} is not a class of the training set")
        images = list(filter(is_image, files_under(subfolder)))
        if not images:
            raise DataError(f"{subfolder} holds no images")
        if refused := [path for path in images if path.suffix.lower() in REFUSED_SUFFIXES]:
            raise DataError(f"cannot read {refused[0]}: convert it to PNG or JPEG")
        labels |= dict.fromkeys(images, classes.index(subfolder.name))
    if not labels:
        raise DataError(f"{folder} has no subfolders with images")
    left_out: dict[str, list[Path]] = {}
    for path in files_under(folder):
        if path not in labels:
            left_out.setdefault("in no class" if is_image(path) else "without an image's suffix", []).append(path)
    for reason, paths in left_out.items():
        print(f"leaving out {len(paths)} file(s) {reason}, such as {paths[0]}", file=sys.stderr)
    return labels
