"""Tables of named test parameters."""

from typing import Any

import pytest


class sanitized(tuple):
    """Parameters that also run under compute-sanitizer."""

    def __new__(cls, *values: Any) -> "sanitized":
        return super().__new__(cls, values)


def named(**rows: tuple[Any, ...]) -> list[Any]:
    return [
        pytest.param(*row, id=name, marks=[pytest.mark.sanitize] if isinstance(row, sanitized) else [])
        for name, row in rows.items()
    ]
