"""Decides whether `fuse` takes convolutions and matrix products on a GPU whose speed nobody has measured."""

from __future__ import annotations

import json
import os
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, NamedTuple

import torch

from spotweld import _core
from spotweld._fuse import modes
from spotweld._fuse.lowering import trial

DECLINED = "on this GPU, convolutions and matrix products stay in PyTorch; `spotweld info` says why"

_VARIABLE = "SPOTWELD_CONVOLUTIONS"
_lock = threading.Lock()
_outcomes: dict[str, trial.Outcome] = {}  # The cache may be read-only.
_failures: dict[str, str] = {}  # The errors of trials. Their cause may pass, so the cache does not get them.


class Verdict(NamedTuple):
    takes: bool
    reason: str


def decide(device: torch.device, dtype: torch.dtype) -> Verdict:
    """Runs a trial if none is remembered, and if one may run now."""
    with _lock:
        if verdict := known(device, dtype):
            return verdict
        if _is_capturing(device):
            return Verdict(False, "nothing is timed during a capture")
        key = _key(device, dtype)
        # A new thread is free of the caller's autocast, grad mode, hooks and tracers.
        with ThreadPoolExecutor(1) as thread:
            try:
                outcome = thread.submit(_try, device, dtype).result()
            except torch.OutOfMemoryError:
                return Verdict(False, "there is no memory for a trial")
            except RuntimeError as error:  # Spotweld's or cuDNN's. The user's own layers may well work in PyTorch.
                reason = _failures[key] = f"its trial failed: {error}"
                warnings.warn(f"Spotweld leaves convolutions in {dtype} to PyTorch, since {reason}", stacklevel=1)
                return Verdict(False, reason)
        _outcomes[key] = outcome
        _core.write_verdict(key, json.dumps([key, *outcome]))
        return _judge(outcome)


def known(device: torch.device, dtype: torch.dtype) -> Verdict | None:
    """None if it would take a trial."""
    choice = os.environ.get(_VARIABLE, "")
    if choice in ("spotweld", "pytorch"):
        return Verdict(choice == "spotweld", f"{_VARIABLE} is set")
    if choice not in ("", "trial"):
        raise ValueError(f'{_VARIABLE} must be "spotweld", "pytorch" or "trial", got "{choice}"')
    major, minor = torch.cuda.get_device_capability(device)
    if not choice and _core.is_measured(10 * major + minor):
        return Verdict(True, "Spotweld has been measured on such a GPU")
    if not choice and not _core.peaks_with_mma(10 * major + minor):
        return Verdict(False, "Spotweld lacks this GPU's fastest instructions")
    if torch.are_deterministic_algorithms_enabled():  # Even a remembered one would make the bits depend on a timing.
        return Verdict(False, "deterministic algorithms are on")
    if (key := _key(device, dtype)) in _failures:
        return Verdict(False, _failures[key])
    outcome = _recall(key)
    return None if outcome is None else _judge(outcome)


def _judge(outcome: trial.Outcome) -> Verdict:
    if not outcome.is_right:
        return Verdict(False, "its results differed from PyTorch's in a trial")
    return Verdict(outcome.speedup > 1, f"it ran at {outcome.speedup:.2f} times PyTorch's speed in a trial")


def _key(device: torch.device, dtype: torch.dtype) -> str:
    cudnn: Any = torch.backends.cudnn
    rounds = dtype == torch.float32 and modes.allows_tf32(is_convolution=True)  # In the layers that PyTorch runs.
    library = f"cuDNN {cudnn.version()}" if cudnn.enabled else "no cuDNN"
    gpu = f"{torch.cuda.get_device_name(device)}, {_core.gpu_stamp(device.index)}"
    return f"spotweld verdict 1; {gpu}; PyTorch {torch.__version__}, {library}; {dtype}, TF32 {rounds}"


def _recall(key: str) -> trial.Outcome | None:
    """A damaged entry counts as none."""
    if key not in _outcomes:
        with suppress(ValueError, RecursionError):
            match json.loads(_core.read_verdict(key)):
                case [own, bool(is_right), float(speedup)] if own == key:
                    _outcomes[key] = trial.Outcome(is_right, speedup)
    return _outcomes.get(key)


def _is_capturing(device: torch.device) -> bool:
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def _try(device: torch.device, dtype: torch.dtype) -> trial.Outcome:
    with torch.cuda.device(device):
        torch.cuda.synchronize()  # The caller's kernels would run beside the trial's.
        return trial.run(device, dtype)
