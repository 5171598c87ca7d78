"""What a trace sees in place of a module's attributes that could change between calls."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, NoReturn

from spotweld._fuse.program import Refusal, is_constant
from spotweld._fuse.tracing.guard import ABSENT, Guard
from spotweld._fuse.tracing.purity import Purity, changeable


class Sealed:
    """Takes the place of something that a trace must not use."""

    def __init__(self, reason: str) -> None:
        self.reason = reason

    def _refuse(self, *_args: object, **_kwargs: object) -> NoReturn:
        raise Refusal(object.__getattribute__(self, "reason"))

    __bool__ = __call__ = __contains__ = __eq__ = __format__ = __getattribute__ = __getitem__ = _refuse
    __hash__ = __iter__ = __len__ = __repr__ = _refuse


class _Readable(Sealed):
    """Allows one use: reading an attribute, which `read` answers."""

    def __init__(self, reason: str, read: Callable[[str], object]) -> None:
        Sealed.__init__(self, reason)
        self.read = read

    def __getattribute__(self, name: str) -> Any:  # type: ignore[override]
        return object.__getattribute__(self, "read")(name)


class Settings:
    """An object such as a configuration. A trace may read the constants in it, which the guard then watches."""

    def __init__(self, owner: object, path: str, guard: Guard, purity: Purity, watch_owner: Callable[[], None]) -> None:
        """`watch_owner` makes the guard notice another object in its place. Most are never read, and need none."""
        self._owner = owner
        self._path = path
        self._guard = guard
        self._purity = purity
        self._watch_owner = watch_owner
        self._seen: dict[str, object] = {}

    def stand_in(self) -> Sealed:
        return _Readable(changeable(self._path, self._owner), self._read)

    def _read(self, name: str) -> object:
        if name not in self._seen:
            if not self._seen:
                self._watch_owner()
            with self._purity.suspended():
                self._seen[name] = self._look_up(name)
        value = self._seen[name]
        if value is ABSENT:
            raise AttributeError(f"{type(self._owner).__name__!r} object has no attribute {name!r}")
        return value.__get__(self.stand_in()) if type(value) is property else value

    def _look_up(self, name: str) -> object:
        owner, path = self._owner, f"{self._path}.{name}"
        stored = inspect.getattr_static(owner, name, ABSENT)
        if type(stored) is property and stored is getattr(type(owner), name, None):
            self._purity.admit_inherited(type(owner), name)
            return stored
        # The guard will look it up at every call, which must not run code that computes it.
        computed = hasattr(type(owner), "__getattr__") if stored is ABSENT else hasattr(type(stored), "__get__")
        if computed or getattr(owner, name, ABSENT) is not stored:
            raise Refusal(changeable(self._path, owner))
        if stored is ABSENT or is_constant(stored):
            self._guard.watch_attribute(owner, name, stored)
            return stored
        watch = functools.partial(self._guard.watch_attribute, owner, name, stored)
        return Settings(stored, path, self._guard, self._purity, watch).stand_in()
