"""A compiled graph, called with arrays."""

from __future__ import annotations

import numbers
import os
from collections.abc import Iterable
from typing import Any

from spotweld import _arrays, _core
from spotweld._arrays import CPU, MANAGED, Library, TensorInfo, View, kind_of, library_of, to_float
from spotweld._core import Error

__all__ = ["Plan", "TensorInfo", "load"]


def _infos(rows: Iterable[tuple[str, list[int], str, list[int], int, bool]]) -> tuple[TensorInfo, ...]:
    return tuple(
        TensorInfo(name, tuple(shape), dtype, tuple(strides), size, is_scalar)
        for name, shape, dtype, strides, size, is_scalar in rows
    )


class Plan:
    """Made by `Graph.compile`, `export`, `explain` or `load`. Any number of threads may call it at once."""

    def __init__(self, compiled: _core.Compiled) -> None:
        self._compiled = compiled
        self._inputs = _infos(compiled.inputs)
        self._outputs = _infos(compiled.outputs)
        self._updated = compiled.updated
        self._names = {info.name for info in self._inputs}
        self._tensors = [info for info in self._inputs if not info.is_scalar]
        self._scalars = [info.name for info in self._inputs if info.is_scalar]
        self._device = int(compiled.device[5:]) if compiled.device.startswith("cuda:") else CPU

    @property
    def device(self) -> str:
        return self._compiled.device

    @property
    def inputs(self) -> tuple[TensorInfo, ...]:
        return self._inputs

    @property
    def outputs(self) -> tuple[TensorInfo, ...]:
        return self._outputs

    @property
    def workspace_bytes(self) -> int:
        return self._compiled.workspace_bytes

    def __call__(self, /, **arguments: Any) -> dict[str, Any]:
        """Takes an array for each input and a number for each scalar, and returns new arrays of the first one's kind.

        On a GPU it only queues kernels, on that library's current stream. A new layout is planned at its first call.
        """
        if arguments.keys() != self._names:
            raise Error(f"run: expected the inputs {sorted(self._names)}, got {sorted(arguments)}")
        first = arguments[self._tensors[0].name] if self._tensors else None
        own = library_of(first)
        home = own or _arrays.fallback_library(self._device, {info.dtype for info in self._inputs + self._outputs})

        # The lists hold on to copies and to the workspace until the kernels are queued.
        views = [self._view(info, arguments[info.name], home) for info in self._tensors]
        for index in self._updated:
            name, x = self._tensors[index].name, views[index][0]
            if x is not arguments[name] or not getattr(getattr(x, "flags", None), "writeable", True):
                raise Error(f"run: {name} is overwritten, so it must be a writable array of the first input's library")
        scalars = [_number(name, arguments[name]) for name in self._scalars]
        addresses = [view[1] for view in views]
        compiled = self._compiled.variant(addresses, [view[2] for view in views])
        results = [home.empty(info, self._device) for info in self._outputs]
        size = compiled.workspace_bytes
        workspace = home.empty(TensorInfo("", (size,), "int8", (1,), size, False), self._device) if size else (None, 0)
        addresses += [result[1] for result in results]
        compiled.run(addresses, scalars, workspace[1], size, home.stream(self._device))

        outputs = {info.name: result[0] for info, result in zip(self._outputs, results, strict=True)}
        if own is None and (namespace := getattr(first, "__array_namespace__", None)):
            return {name: namespace().from_dlpack(x) for name, x in outputs.items()}
        return outputs

    def autotune(self) -> Plan:
        """Times the candidates for each kernel, keeps the fastest and remembers them on disk. Returns this plan."""
        self._compiled = self._compiled.autotuned()
        return self

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the graph and its kernels as JSON, and any weights into a safetensors file beside that."""
        self._compiled.save(path)

    def __str__(self) -> str:
        return str(self._compiled)

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (self._compiled.to_json(), self.device, self._compiled.to_safetensors())

    def __copy__(self) -> Plan:
        return Plan(self._compiled)  # That never changes, so copies share it and its weights.

    def __deepcopy__(self, _memo: object) -> Plan:
        return self.__copy__()

    def _view(self, info: TensorInfo, x: Any, home: Library) -> View:
        library = library_of(x)
        if library is None and not hasattr(x, "__dlpack_device__"):
            raise Error(f"run: {info.name} must be an array with DLPack, got {kind_of(x)}")
        device = library.device(x) if library else _arrays.dlpack_device(info.name, x)
        if device != self._device and (device != MANAGED or self._device == CPU):
            raise Error(f"run: {info.name} must be on {self.device}, got {_arrays.device_name(device)}")
        if library is not None:
            library.check(info.name, x)
        if library is None or (library is not home and device != CPU):
            # Its own library would free a copy without waiting for the plan's stream.
            if library is not None and library.view(x)[0] is not x:
                raise Error(f"run: {info.name} does not pass through DLPack as it lies; copy it")
            return _arrays.dlpack_view(info, x, home, self._device)
        if x.shape != info.shape or x.dtype != library.dtype(info.dtype):
            _arrays.check_like(info, x.shape, str(x.dtype).removeprefix("torch."))
        return library.view(x)


def _number(name: str, value: object) -> float:
    if not isinstance(value, (float, int, numbers.Real)):
        raise Error(f"run: {name} must be a number, got {kind_of(value)}")
    return value if type(value) is float else to_float(f"run: {name}", value)


def _unpickle(json: str, device: str, safetensors: bytes = b"") -> Plan:
    return Plan(_core.Compiled.from_json(json, device, safetensors))


def load(path: str | os.PathLike[str], device: object = None) -> Plan:
    """Reads a plan, for the device that it was compiled for unless another is given.

    Any weights are read and prepared before it returns. The file holds machine code, so load only your own.
    """
    return Plan(_core.Compiled.load(path, "" if device is None else str(device)))
