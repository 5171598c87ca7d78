"""What a traced forward holds in place of an object, and of its globals. Each use goes to the sandbox."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn, Protocol

from spotweld._fuse.program import Refusal


class Keeper(Protocol):
    def attribute(self, target: Any, name: str, path: str) -> Any: ...
    def call(self, target: Any, path: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...
    def special(self, proxy: Proxy, name: str, args: tuple[Any, ...]) -> Any: ...


class Proxy:
    def __init__(self, sandbox: Keeper, target: object, path: str) -> None:
        object.__setattr__(self, "state", (sandbox, target, path))

    def __getattribute__(self, name: str) -> Any:
        sandbox, target, path = state_of(self)
        return sandbox.attribute(target, name, path)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        sandbox, target, path = state_of(self)
        return sandbox.call(target, path, args, kwargs)

    def _refuse(self, *_: object) -> NoReturn:
        raise Refusal(f"it changes or prints a {type(state_of(self)[1]).__name__}")

    __delattr__ = __repr__ = __setattr__ = _refuse


def state_of(proxy: Proxy) -> tuple[Keeper, Any, str]:
    return object.__getattribute__(proxy, "state")  # type: ignore[no-any-return]


def _special(name: str) -> Callable[..., Any]:
    return lambda proxy, *args: state_of(proxy)[0].special(proxy, name, args)


for _name in ("bool", "contains", "eq", "getitem", "hash", "iter", "len", "ne", "reversed"):
    setattr(Proxy, f"__{_name}__", _special(f"__{_name}__"))


def unwrap(value: Any) -> Any:
    return state_of(value)[1] if type(value) is Proxy else value


class Globals(dict[str, Any]):
    def __init__(self, look_up: Callable[[str], Any]) -> None:
        super().__init__(__builtins__={"__import__": _refuse_import})
        self._look_up = look_up

    def __missing__(self, name: str) -> Any:
        return self._look_up(name)


def _refuse_import(*_: object) -> NoReturn:
    raise Refusal("it imports")
