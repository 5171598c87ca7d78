"""Keeps Inductor from printing plans in full.

Its text for a call holds that of each operand, so along residual blocks the text doubles with each call. PyTorch 2.11
builds one for every operator that is new to it, even when nothing is logged, and on a deep network never finishes.
"""

from __future__ import annotations

from typing import Any

from torch._inductor.exc import OperatorIssue
from torch._inductor.ir import FallbackKernel


def shorten_descriptions() -> None:
    """Both where a plan is the new operator, and where it is among that one's operands."""
    call_in_full: Any = OperatorIssue.operator_str
    operand_in_full: Any = FallbackKernel.__repr__

    def call(target: Any, *operands: Any) -> Any:
        return str(target) if _is_plan(target) else call_in_full(target, *operands)

    def operand(kernel: Any) -> Any:
        return str(kernel.op_overload) if _is_plan(kernel.op_overload) else operand_in_full(kernel)

    OperatorIssue.operator_str = staticmethod(call)  # type: ignore[assignment]
    FallbackKernel.__repr__ = operand  # type: ignore[assignment]


def _is_plan(operator: object) -> bool:
    return getattr(operator, "namespace", None) == "spotweld"
