"""Containers with named fields that a forward may build, read and return: named tuples and transformers' outputs."""

from __future__ import annotations

import functools
import sys
from collections import OrderedDict
from collections.abc import Callable
from types import FrameType
from typing import Any

_TRANSFORMERS = "transformers.utils.generic"


def is_container(kind: type) -> bool:
    return _is_named_tuple(kind) or _is_model_output(kind)


def is_plumbing(frame: FrameType) -> bool:
    """Whether a frame only fills or reads a container. Such code sets attributes, so it would not pass for pure."""
    code, module = frame.f_code, frame.f_globals.get("__name__", "")
    if module.startswith("namedtuple_"):
        return True
    inherited_or_generated = module == _TRANSFORMERS or code.co_filename == "<string>"
    return inherited_or_generated and _is_model_output(type(frame.f_locals.get("self")))


def take_apart(container: Any) -> tuple[Callable[[Any], Any], Any]:
    """A function and the plain containers from which it makes an equal container, without running the class's code."""
    if isinstance(container, tuple):
        return functools.partial(tuple.__new__, type(container)), tuple(container)
    return functools.partial(_model_output, type(container)), (
        dict(OrderedDict.items(container)),
        dict(vars(container)),
    )


def _model_output(kind: type[OrderedDict[str, Any]], parts: tuple[dict[str, Any], dict[str, Any]]) -> Any:
    container = OrderedDict.__new__(kind)
    for key, value in parts[0].items():
        OrderedDict.__setitem__(container, key, value)
    vars(container).update(parts[1])
    return container


def _is_named_tuple(kind: type) -> bool:
    return kind.__bases__ == (tuple,) and "_fields" in vars(kind)


def _is_model_output(kind: type) -> bool:
    base: Any = getattr(sys.modules.get(_TRANSFORMERS), "ModelOutput", None)
    return base is not None and issubclass(kind, base) and kind.__post_init__ is base.__post_init__  # type: ignore[attr-defined]
