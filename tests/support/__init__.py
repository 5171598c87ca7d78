"""What the tests share.

A test of the planner or a kernel describes its graph once, to a `Case`, which checks it against the `oracle`. A test of
a PyTorch layer uses `modules`, and one of `fuse` uses `comparison`.
"""

from support.case import Case, Value, Window

__all__ = ["Case", "Value", "Window"]
