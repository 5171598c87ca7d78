"""What the graph and kernel tests share. A test describes its graph once, to a `Case`."""

from support.case import Case, Value, Window

__all__ = ["Case", "Value", "Window"]
