"""Folders and images as people have them, read by examples/images.py."""

import importlib
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image

CLASSES = ("cat", "dog", "fox")
RAMP = np.tile(np.linspace(0, 1, 64), (64, 1))


@pytest.fixture
def images(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    return importlib.import_module("images")


def write_image(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (8, 8)).save(path)


def write_split(folder, count):
    for name in CLASSES:
        for i in range(count):
            write_image(folder / name / f"{i}.png")


def counts(images, folder):
    return [part.labels.bincount().tolist() for part in images.load(str(folder), 8)]


@pytest.mark.parametrize(
    "names",
    [
        "Train Test",
        "TRAIN VAL",
        "Training Testing",
        "training validation",
        "train val test",
        "Train Valid Test extra",
        "seg_train seg_test",
        "seg_train/seg_train seg_test/seg_test seg_pred/seg_pred",
        "TrainingSet TestSet",
        "train2017 val2017",
        "archive/data/train archive/data/test",
    ],
)
def test_splits(images, tmp_path, names):
    for name, count in zip(names.split(), (4, 2, 1, 1), strict=False):
        write_split(tmp_path / name, count)
    assert counts(images, tmp_path) == [[4, 4, 4], [2, 2, 2]]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("fold_a fold_b", "fold_a and .*fold_b both hold cat/ and dog/"),
        ("a/a b/b", "a and .*b both hold cat/ and dog/"),
        ("val test", "test and .*val both hold"),
        ("Train holdout", "has Train/, so it needs one of val"),
        ("train1 train2 val", "more than one training or test set: train1, train2, val"),
    ],
)
def test_unclear_splits(images, tmp_path, names, message):
    for name in names.split():
        write_split(tmp_path / name, 2)
    with pytest.raises(images.DataError, match=message):
        images.load(str(tmp_path), 8)


def test_splits_without_classes(images, tmp_path):
    for name in ("train/cat.0.jpg", "train/dog.0.jpg", "test1/0.jpg"):
        write_image(tmp_path / name)
    with pytest.raises(images.DataError, match="train needs a subfolder for each of at least two classes"):
        images.load(str(tmp_path), 8)


@pytest.mark.parametrize("names", ["train car", "bullet_train test_tube", "cat/images dog/images"])
def test_classes_that_look_like_splits(images, tmp_path, names):
    for name in names.split():
        for i in range(5):
            write_image(tmp_path / name / f"{i}.png")
    train, test = images.load(str(tmp_path), 8)
    assert sorted(train.labels.tolist() + test.labels.tolist()) == [0] * 5 + [1] * 5


@pytest.fixture
def data(tmp_path):
    write_split(tmp_path / "train", 1)
    write_split(tmp_path / "val", 1)
    return tmp_path


def test_litter_is_ignored(images, data, capsys):
    for name in ("__MACOSX/train/cat", "train/__MACOSX", "train/.cache", "train/cat/.ipynb_checkpoints", "val/@eaDir"):
        write_image(data / name / "0.png")
    for name in ("._0.png", ".DS_Store", "Thumbs.db"):
        (data / "train/cat" / name).write_bytes(b"\0")
    assert counts(images, data) == [[1, 1, 1], [1, 1, 1]]
    assert not capsys.readouterr().err


def test_every_image_of_a_class_counts(images, data):
    for name in ("1.JPG", "2.gif", "3.jfif", "4.TIF", "5.webp", "album.jpg/6.bmp"):
        write_image(data / "train/cat" / name)
    (data / "train/dog/more").symlink_to(data / "val/dog")
    assert counts(images, data)[0] == [7, 2, 1]


def test_what_is_left_out_is_named(images, data, capsys):
    write_image(data / "train/stray.png")
    for name in ("download", "notes.txt"):
        (data / "train/cat" / name).touch()
    assert counts(images, data)[0] == [1, 1, 1]
    assert capsys.readouterr().err.splitlines() == [
        f"leaving out 2 file(s) without an image's suffix, such as {data}/train/cat/download",
        f"leaving out 1 file(s) in no class, such as {data}/train/stray.png",
    ]


@pytest.mark.parametrize(
    ("name", "create"),
    [
        ("photo.HEIC", Path.touch),
        ("empty.jpg", Path.touch),
        ("gone.png", lambda path: path.symlink_to("nowhere")),
        ("loop", lambda path: path.symlink_to("..")),
    ],
)
def test_what_cannot_be_read_is_named(images, data, name, create):
    create(data / "train/cat" / name)
    with pytest.raises(images.DataError, match=f"cat/{name}"):
        images.load(str(data), 8)


@pytest.mark.parametrize(
    ("suffix", "dtype", "white"),
    [
        ("png", "uint16", 65535),
        ("tif", "uint16", 65535),
        ("tif", ">u2", 65535),
        ("pgm", "int32", 65535),
        ("tif", "float32", 1),
        ("tif", "float32", 255),
        ("tif", "int32", 255),
    ],
)
def test_deep_images(images, tmp_path, suffix, dtype, white):
    levels = (RAMP * 255).round()
    Image.fromarray((levels * white / 255).astype(dtype)).save(path := tmp_path / f"ramp.{suffix}")
    assert (images.read_image(path, 64).numpy() == levels).all()


def test_a_dark_16_bit_image_stays_dark(images, tmp_path):
    Image.fromarray(np.full((8, 8), 255, np.uint16)).save(tmp_path / "dark.png")
    assert images.read_image(tmp_path / "dark.png", 8).unique().tolist() == [1]


@pytest.mark.parametrize(
    "values", [np.float32(RAMP * 1.5), np.float32(RAMP - 0.5), np.float32(RAMP * np.nan), np.int32(RAMP * 1e6)]
)
def test_an_unknown_range(images, tmp_path, values):
    Image.fromarray(values).save(tmp_path / "scan.tif")
    with pytest.raises(images.DataError, match=r"scan\.tif: its values run from"):
        images.read_image(tmp_path / "scan.tif", 8)


@pytest.mark.parametrize(
    ("name", "image", "options", "colour"),
    [
        ("bits.png", Image.new("1", (8, 8), 1), {}, [255, 255, 255]),
        ("palette.gif", Image.new("P", (8, 8), (10, 20, 30)), {}, [10, 20, 30]),
        ("keyed.png", Image.new("P", (8, 8), (10, 20, 30)), {"transparency": 0}, [255, 255, 255]),
        ("alpha.png", Image.new("RGBA", (8, 8), (255, 0, 0, 51)), {}, [255, 204, 204]),
        ("grey.png", Image.new("LA", (8, 8), (0, 0)), {}, [255, 255, 255]),
        ("print.jpg", Image.new("CMYK", (8, 8), (0, 255, 255, 0)), {}, [255, 0, 0]),
    ],
)
def test_colours(images, tmp_path, name, image, options, colour):
    image.save(tmp_path / name, **options)
    assert images.read_image(tmp_path / name, 1).flatten().tolist() == colour


@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_exif_orientation(images, tmp_path, suffix):
    upright, exif = np.uint8(RAMP * 255), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6  # To be turned clockwise.
    Image.fromarray(np.rot90(upright)).save(path := tmp_path / f"phone.{suffix}", exif=exif)
    assert (images.read_image(path, 64).numpy() == upright).all()


def cut(data):
    return data[: len(data) // 2]


def zero_last_chunks(data):
    return data[: data.index(b"IDAT", 1000) - 4].ljust(len(data), b"\0")


def flip_a_bit(data):
    return data[:-100] + bytes([data[-100] ^ 1]) + data[-99:]


@pytest.mark.filterwarnings("ignore::UserWarning")  # Pillow's, on the damage.
@pytest.mark.parametrize(
    ("suffix", "damage"),
    [
        *((suffix, cut) for suffix in ("png", "jpg", "gif", "bmp", "tif", "webp")),
        ("png", zero_last_chunks),
        ("png", flip_a_bit),
        ("jpg", lambda data: b"<html>Not found</html>"),
    ],
)
def test_a_damaged_image(images, tmp_path, suffix, damage):
    path = tmp_path / f"broken.{suffix}"
    Image.fromarray(np.random.default_rng(0).integers(0, 255, (200, 200, 3), dtype=np.uint8)).save(path)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(images.DataError, match=f"cannot read .*{path.name}"):
        images.read_image(path, 8)
