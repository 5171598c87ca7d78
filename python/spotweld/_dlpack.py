"""Wrappers that adapt an array's DLPack export to the library that imports it."""

from __future__ import annotations

import ctypes
from typing import Any

# DLPack's kinds of device. The host's pinned memory and managed memory have no device number.
HOST, CUDA, PINNED, MANAGED = 1, 2, 3, 13

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("dtype", ctypes.c_uint32),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
    )


def tensor_in(capsule: Any) -> DLTensor:
    name = _capsule_name(capsule)
    header = 32 if name == b"dltensor_versioned" else 0  # A version, a context, a deleter and flags.
    return DLTensor.from_address(_capsule_pointer(capsule, name) + header)


class OnDevice:
    """Exports an array as the plain memory of a device that can read it. PyTorch imports no other kind."""

    def __init__(self, x: Any, kind: int, number: int) -> None:
        self._x = x
        self._device = kind, number

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._device

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self._x.__dlpack__(**options)
        tensor_in(capsule).device = self._device
        return capsule


class ForwardStrides:
    """Exports an array unless it has a negative stride, at which PyTorch would abort the process."""

    def __init__(self, x: Any) -> None:
        self._x = x

    def __dlpack_device__(self) -> Any:
        return self._x.__dlpack_device__()

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self._x.__dlpack__(**options)
        tensor = tensor_in(capsule)
        if tensor.strides and any(stride < 0 for stride in tensor.strides[: tensor.ndim]):
            raise BufferError("PyTorch takes no negative strides; copy it")
        return capsule
