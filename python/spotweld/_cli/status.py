"""`spotweld info` and `spotweld cache`. Both work without PyTorch."""

from __future__ import annotations

import functools
import importlib.util
import os
import platform
from collections.abc import Callable

import spotweld
from spotweld import _core


def info() -> None:
    rows: dict[str, Callable[[], str]] = {
        "Spotweld": lambda: spotweld.__version__,
        "Python": platform.python_version,
        "PyTorch": _pytorch,
        "NVRTC": lambda: "{}.{}".format(*_core.nvrtc_version()),
        "Driver": lambda: "for CUDA {}.{}".format(*_core.driver_version()),
    }
    rows |= {f"GPU {ordinal}": functools.partial(_gpu, ordinal) for ordinal in range(_gpu_count())}
    rows["Cache"] = _cache_size
    for name, describe in rows.items():
        try:
            print(f"{name:10}{describe()}")
        except (_core.Error, ValueError) as error:
            print(f"{name:10}unusable: {error}")
    for name, value in sorted(os.environ.items()):
        if name.startswith("SPOTWELD_"):
            print(f"{name}={value}")


def cache(action: str) -> None:
    if action == "clear":
        _core.clear_cache()
    print(_cache_size())


def _pytorch() -> str:
    if importlib.util.find_spec("torch") is None:
        raise _core.Error("it is not installed; `fuse` needs it, and `Graph` does not")
    import torch

    return f"{torch.__version__}, " + (f"for CUDA {torch.version.cuda}" if torch.version.cuda else "without CUDA")


def _gpu_count() -> int:
    try:
        return _core.gpu_count()
    except _core.Error:  # The driver's row says why.
        return 0


def _gpu(ordinal: int) -> str:
    capability = _core.gpu_capability(ordinal)
    if not _core.nvrtc_knows(f"sm_{capability}"):
        raise _core.Error(f"sm_{capability} is newer than NVRTC, so `fuse` leaves everything to PyTorch")
    return "\n".join([f"sm_{capability}", *(f"{'':10}{line}" for line in _verdicts(ordinal))])


def _verdicts(ordinal: int) -> list[str]:
    """Who runs `fuse`'s convolutions. It starts no trial."""
    if importlib.util.find_spec("torch") is None:
        return []
    import torch

    from spotweld._fuse.lowering import verdict

    if not torch.cuda.is_available():
        return []
    types: dict[str, list[str]] = {}
    for name, dtype in {"bf16": torch.bfloat16, "fp16": torch.float16, "TF32": torch.float32}.items():
        found = verdict.known(torch.device("cuda", ordinal), dtype)
        runner = found and f"run in {'Spotweld' if found.takes else 'PyTorch'}: {found.reason}"
        types.setdefault(runner or "await a trial at their first use", []).append(name)
    return [f"convolutions in {', '.join(names)} {text}" for text, names in types.items()]


def _cache_size() -> str:
    folder, entries, size, limit = _core.cache_usage()
    if folder is None:
        raise _core.Error("cache: there is no folder for it; set SPOTWELD_CACHE_DIR")
    return f"{entries} entries, {size / 1e6:.1f} of {limit / 1e6:.0f} MB, in {folder}"
