"""What `quantize` leaves on a layer. Whoever records one of the layer's calls puts it on that op."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import nn

# It holds a plain tuple. Saved models have both, so neither may change.
ATTRIBUTE = "_spotweld_calibration"
LAYERS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d, nn.Linear)


class Calibration(NamedTuple):
    dtype: str
    limit: float  # The largest input that the type is to hold.
    error: float | None  # Of the model's results, if this layer alone is rounded.
    objection: str  # Why it keeps its own type, if it does.


def in_effect(stored: Any, training: bool) -> Calibration:
    """From a layer's attributes."""
    calibration = Calibration(*stored)
    return calibration._replace(objection="it is in training mode") if training else calibration


def calibration_of(module: nn.Module | None) -> Calibration | None:
    return (
        in_effect(stored, module.training) if module is not None and (stored := vars(module).get(ATTRIBUTE)) else None
    )


def forget(model: nn.Module) -> None:
    for module in model.modules():
        vars(module).pop(ATTRIBUTE, None)
