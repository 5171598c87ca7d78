import gc
import os
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image

from spotweld import _core
from spotweld._fuse.node import FusedNode

pytest.register_assert_rewrite("support")

NEEDS_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "gpu: needs an NVIDIA GPU, and is skipped without one")
    config.addinivalue_line("markers", "sanitize: small enough to run under compute-sanitizer")
    if folder := config.getoption("--nvrtc"):
        _core.set_nvrtc_folders([folder])
        assert any(Path(folder).glob("libnvrtc-builtins.so.{}.{}".format(*_core.nvrtc_version())))


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--compile-all", action="store_true", help="compile every kernel test for sm_90, not a sample")
    parser.addoption("--record", action="store_true", help="write the snapshot of the zoo's plans anew")
    parser.addoption("--nvrtc", metavar="FOLDER", help="compile with the NVRTC in this folder")


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    for item in items:
        if item.get_closest_marker("gpu"):
            item.add_marker(NEEDS_GPU)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request: pytest.FixtureRequest) -> str:
    return request.param


@pytest.fixture
def one_rank(tmp_path):
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


@pytest.fixture
def monai():
    if not hasattr(torch.jit, "interface"):
        pytest.skip("MONAI's import needs torch.jit.interface, which this PyTorch has dropped")
    return pytest.importorskip("monai")


@pytest.fixture(scope="module")
def ultralytics(tmp_path_factory):
    """Keeps the library off the network, and afterwards undoes what its import does to others."""
    folder = tmp_path_factory.getbasetemp() / "ultralytics"
    folder.mkdir(exist_ok=True)
    with (
        mock.patch.dict(os.environ, YOLO_OFFLINE="1", YOLO_AUTOINSTALL="0", YOLO_CONFIG_DIR=str(folder)),
        mock.patch.object(torch, "save", torch.save),
        mock.patch.object(Image, "open", Image.open),
        np.printoptions(),
    ):
        library = pytest.importorskip("ultralytics")
        library.settings.update({name: False for name, value in library.settings.items() if value is True})
        yield library
    torch.set_printoptions(profile="default")


@pytest.fixture
def plans(monkeypatch):
    """Grows by one for each plan's forward pass."""
    log, forward = [], FusedNode.forward
    monkeypatch.setattr(FusedNode, "forward", lambda plan, *args: log.append(plan) or forward(plan, *args))
    return log


@pytest.fixture
def any_speed(monkeypatch):
    """Keeps a plan on a GPU even if PyTorch is faster."""
    monkeypatch.setattr("spotweld._fuse.lowering.speed.first_slow_op", lambda *_: None)
    monkeypatch.setattr("spotweld._fuse.lowering.speed.is_clear_gain", lambda *_: True)


@pytest.fixture(autouse=True)
def seed_pytorch() -> None:
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def exact_fp32(monkeypatch) -> None:
    """PyTorch allows TF32 in convolutions by default. A test of that says so."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.fixture(autouse=True)
def release_gpu_memory() -> Iterator[None]:
    """A large case takes gigabytes, and several workers share the GPU."""
    yield
    if torch.cuda.is_initialized() and torch.cuda.memory_reserved() > 2**30:
        gc.collect()
        torch.cuda.empty_cache()
