"""The array libraries that a plan reads from and allocates with. None is imported before its arrays arrive.

Their own attributes cost a fraction of a DLPack exchange, and also cover the types that NumPy cannot export. DLPack
carries every other array, and those of a second library on a GPU, where it also orders the two streams.
"""

from __future__ import annotations

import functools
import importlib
import importlib.util
import sys
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

from spotweld._core import Error, read_dlpack

CPU = -1  # A device is this, or a GPU's number.
UNKNOWN = -2
MANAGED = -3  # Any GPU can read it. The CPU could too, but it has no stream on which to wait for their writes.
View = tuple[Any, int, Sequence[int]]  # What keeps some memory alive, its address and its strides.
EXTRA_TYPES = {"bfloat16", "float8_e4m3fn", "float8_e5m2"}  # NumPy lacks these.
_EXPORT_ERRORS = (AttributeError, BufferError, RuntimeError, TypeError, ValueError)  # Libraries differ.
_DLPACK_TYPES = {
    0: "int{}",
    1: "uint{}",
    2: "float{}",
    4: "bfloat{}",
    5: "complex{}",
    6: "bool",
    10: "float8_e4m3fn",
    12: "float8_e5m2",
}


class TensorInfo(NamedTuple):
    """An input or an output of a plan."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    strides: tuple[int, ...]
    bytes: int
    """From the first element to the end of the last."""
    is_scalar: bool
    """Passed by value."""


class Library(ABC):
    def __init__(self, name: str) -> None:
        self.module: Any = importlib.import_module(name)
        self.dtype = functools.cache(self._dtype)

    @abstractmethod
    def _dtype(self, name: str) -> Any: ...

    @abstractmethod
    def device(self, x: Any) -> int: ...

    @abstractmethod
    def check(self, name: str, x: Any) -> None:
        """Refuses an array that means more than its memory holds."""

    @abstractmethod
    def view(self, x: Any) -> View:
        """The array, or a copy if an address and strides cannot describe it."""

    @abstractmethod
    def empty(self, info: TensorInfo, device: int) -> tuple[Any, int]:
        """A new array and its address."""

    def from_dlpack(self, x: Any) -> Any:
        """For an array that `view` must copy."""
        return self.module.from_dlpack(x)

    def stream(self, device: int) -> int:
        return 0


class Torch(Library):
    def _dtype(self, name: str) -> Any:
        return getattr(self.module, name)

    def device(self, x: Any) -> int:
        return int(x.get_device()) if x.is_cuda else CPU if x.is_cpu else UNKNOWN

    @functools.cached_property
    def _private(self) -> Any:
        return importlib.import_module("spotweld._torch")

    def check(self, name: str, x: Any) -> None:
        torch, private = self.module, self._private
        if x.requires_grad and torch.is_grad_enabled():
            raise Error(f"run: {name} requires a gradient, which a plan does not record; detach it, or use no_grad")
        if x.layout is not torch.strided or x.is_nested:
            raise Error(f"run: {name} must be strided, got {'a nested tensor' if x.is_nested else x.layout}")
        # A trace would hold the outputs' allocation and none of the kernels.
        if private.is_traced():
            raise Error(f"run: {name} is being traced, and a trace cannot hold a plan")
        if not private.has_storage(x) or isinstance(x, private.FakeTensor):
            raise Error(f"run: {name} has no memory of its own; it is fake, or inside a transform of torch.func")
        if private.is_forward_mode() and torch.autograd.forward_ad.unpack_dual(x).tangent is not None:
            raise Error(f"run: {name} has a tangent, which a plan does not carry; detach it")

    def view(self, x: Any) -> View:
        if x.is_neg():
            x = x.resolve_neg()
        address = x.data_ptr()
        return self.view(x.clone()) if address % x.itemsize else (x, address, x.stride())

    def empty(self, info: TensorInfo, device: int) -> tuple[Any, int]:
        place = "cpu" if device == CPU else device
        x = self.module.empty_strided(info.shape, info.strides, dtype=self.dtype(info.dtype), device=place)
        return x, x.data_ptr()

    def from_dlpack(self, x: Any) -> Any:
        raise BufferError("PyTorch takes no negative strides or misaligned elements; copy it")  # It would abort.

    def stream(self, device: int) -> int:
        return 0 if device == CPU else int(self._private.current_stream(device))


class NumPy(Library):
    def _dtype(self, name: str) -> Any:
        if name not in EXTRA_TYPES:
            return self.module.dtype(name)
        try:
            return self.module.dtype(getattr(importlib.import_module("ml_dtypes"), name))
        except ImportError:
            raise Error(f"run: {self.module.__name__} needs the package ml_dtypes for {name}") from None

    def device(self, x: Any) -> int:
        return CPU

    def check(self, name: str, x: Any) -> None:
        if isinstance(x, getattr(sys.modules.get("numpy.ma"), "MaskedArray", ())):
            raise Error(f"run: {name} has a mask, which a plan does not read; fill it")

    def address(self, x: Any) -> int:
        return int(x.ctypes.data)

    def view(self, x: Any) -> View:
        size, address = x.itemsize, self.address(x)
        if address % size or any(stride < 0 or stride % size for stride in x.strides):
            return self.view(x.copy(order="C"))
        return x, address, [stride // size for stride in x.strides]

    def empty(self, info: TensorInfo, device: int) -> tuple[Any, int]:
        dtype = self.dtype(info.dtype)
        block = self.module.empty(info.bytes + 15, "uint8")  # NumPy does not promise 16-byte alignment.
        address = self.address(block)
        strides = [stride * dtype.itemsize for stride in info.strides]
        return self.module.ndarray(info.shape, dtype, block, -address % 16, strides), address + -address % 16


class CuPy(NumPy):
    def device(self, x: Any) -> int:
        return int(x.device.id)

    def address(self, x: Any) -> int:
        return int(x.data.ptr)

    def empty(self, info: TensorInfo, device: int) -> tuple[Any, int]:
        dtype = self.dtype(info.dtype)
        strides = tuple(stride * dtype.itemsize for stride in info.strides)
        with self.module.cuda.Device(device):
            block = self.module.cuda.alloc(info.bytes)
            try:
                return self.module.ndarray(info.shape, dtype, block, strides), block.ptr
            except (TypeError, ValueError) as error:
                raise Error(f"run: this CuPy cannot hold {info.name}, of type {info.dtype}: {error}") from None

    def stream(self, device: int) -> int:
        return int(self.module.cuda.get_current_stream(device).ptr)


_LIBRARIES = {"torch": (Torch, "Tensor"), "numpy": (NumPy, "ndarray"), "cupy": (CuPy, "ndarray")}


@functools.cache
def _library(name: str) -> Library:
    return _LIBRARIES[name][0](name)


def library_of(x: object) -> Library | None:
    for name, (_, array) in _LIBRARIES.items():
        if isinstance(x, getattr(sys.modules.get(name), array, ())):
            return _library(name)
    return None


def fallback_library(device: int, dtypes: set[str]) -> Library:
    """A library for a call that brings no array of a known one."""
    names = ["numpy" if device == CPU else "cupy", "torch"]
    for name in reversed(names) if dtypes & EXTRA_TYPES else names:
        if importlib.util.find_spec(name):
            return _library(name)
    raise Error(f"run: {' or '.join(names)} must be installed to allocate the outputs")


def dlpack_device(name: str, x: Any) -> int:
    try:
        kind, number = x.__dlpack_device__()
    except _EXPORT_ERRORS as error:
        raise Error(f"run: {name} does not pass through DLPack: {error}") from error
    return {1: CPU, 2: int(number), 3: CPU, 13: MANAGED}.get(int(kind), UNKNOWN)  # 3 is the host's pinned memory.


def dlpack_view(info: TensorInfo, x: Any, home: Library, device: int) -> View:
    """As `Library.view`. The array's producer makes the stream of `home` wait for it."""
    stream = None if device == CPU else home.stream(device) or 1  # DLPack's number for the default stream.
    try:
        try:
            capsule = x.__dlpack__(stream=stream, max_version=(1, 1))
        except TypeError:  # The protocol's way to find an older producer.
            capsule = x.__dlpack__(stream=stream)
        owner, address, shape, strides, code, bits = read_dlpack(capsule)
    except _EXPORT_ERRORS as error:
        raise Error(f"run: {info.name} does not pass through DLPack: {error}") from error
    check_like(info, tuple(shape), _DLPACK_TYPES.get(code, "an unknown type of {} bits").format(bits))
    if min(strides, default=0) >= 0 and address % (bits // 8) == 0:
        return owner, address, strides
    library = fallback_library(CPU, {info.dtype}) if device == CPU else home
    try:
        return library.view(library.from_dlpack(x))
    except _EXPORT_ERRORS as error:
        raise Error(f"run: {info.name} does not pass through DLPack: {error}") from error


def check_like(info: TensorInfo, shape: tuple[int, ...], dtype: str) -> None:
    if shape != info.shape:
        raise Error(f"run: {info.name} must have shape {info.shape}, got {tuple(shape)}")
    if dtype != info.dtype:
        raise Error(f"run: {info.name} must be {info.dtype}, got {dtype}")


def device_name(device: int) -> str:
    names = {CPU: "cpu", MANAGED: "CUDA's managed memory", UNKNOWN: "another kind of device"}
    return names.get(device, f"cuda:{device}")


def kind_of(x: object) -> str:
    """With its library, since PyTorch has a `Tensor` too, and NumPy a `bool`."""
    return f"{type(x).__module__.partition('.')[0]}.{type(x).__name__}".removeprefix("builtins.")


def to_float(what: str, number: Any) -> float:
    try:
        return float(number)
    except OverflowError:
        raise Error(f"{what} is beyond the range of float64") from None
