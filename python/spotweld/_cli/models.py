"""torchvision's and timm's models by name, with random weights and inputs."""

from __future__ import annotations

import difflib
import functools
import importlib.util
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from spotweld import _core


class Found(NamedTuple):
    name: str
    model: nn.Module
    size: int
    inputs: Callable[[int, int, str], tuple[Any, ...]]  # From the batch, the size and the device.


def find_model(name: str) -> Callable[[], Found]:
    """Returns what builds it. `name` may start with its library and a slash."""
    library, _, short = name.rpartition("/")
    if library and library not in _LIBRARIES:
        raise _core.Error(f"bench: expected torchvision or timm before the slash, got {library!r}")
    wanted = [library] if library else list(_LIBRARIES)
    installed = [library for library in wanted if importlib.util.find_spec(library)]
    known: list[str] = []
    for library in installed:
        names = importlib.import_module(f"{library}.models").list_models()
        if (short.partition(".")[0] if library == "timm" else short) in names:  # A dot starts the name of the weights.
            return functools.partial(_LIBRARIES[library], short)
        known += names
    hints = [f"{library} is not installed" for library in wanted if library not in installed]
    hints += [f"did you mean {close}?" for close in difflib.get_close_matches(short, known, 1)]
    raise _core.Error("; ".join([f"bench: there is no model {name!r}", *hints]))


def _images(batch: int, size: int, device: str, channels: int = 3) -> Tensor:
    return torch.rand(batch, channels, size, size, device=device).contiguous(memory_format=torch.channels_last)


def _channels_last(model: nn.Module) -> nn.Module:
    """`Module.to` would reject a video model's filters."""
    for weight in model.parameters():
        if weight.dim() == 4:
            weight.data = weight.data.contiguous(memory_format=torch.channels_last)
    return model


def _from_torchvision(name: str) -> Found:
    from torchvision import models

    builder = models.get_model_builder(name)
    task = builder.__module__.split(".")[2]
    offline = {"weights_backbone": None} if "weights_backbone" in inspect.signature(builder).parameters else {}
    crops = [getattr(weights.transforms(), "crop_size", [224])[0] for weights in models.get_model_weights(name)]

    def inputs(batch: int, size: int, device: str) -> tuple[Any, ...]:
        if task == "video":
            return (torch.rand(batch, 3, 16, size, size, device=device),)
        images = _images(batch, size, device)
        if task == "detection":
            return list(images), [_target(size, device)] * batch
        return (images, images.flip(-1)) if task == "optical_flow" else (images,)

    return Found(f"torchvision/{name}", _channels_last(builder(**offline)), crops[0] if crops else 224, inputs)


def _target(size: int, device: str) -> dict[str, Tensor]:
    """One object, with all that any detector asks for."""
    return {
        "boxes": torch.tensor([[1, 1, 3, 3]], device=device) * size / 4,
        "labels": torch.ones(1, dtype=torch.int64, device=device),
        "masks": torch.ones(1, size, size, dtype=torch.uint8, device=device),
        "keypoints": torch.tensor([size / 2, size / 2, 1], device=device).repeat(1, 17, 1),
    }


def _from_timm(name: str) -> Found:
    import timm

    model: Any = timm.create_model(name)
    channels, size, _ = model.pretrained_cfg.get("input_size", (3, 224, 224))

    def inputs(batch: int, size: int, device: str) -> tuple[Any, ...]:
        return (_images(batch, size, device, channels),)

    return Found(f"timm/{name}", _channels_last(model), size, inputs)


_LIBRARIES = {"torchvision": _from_torchvision, "timm": _from_timm}
