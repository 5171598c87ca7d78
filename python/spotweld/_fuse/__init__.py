"""The PyTorch front end.

A `Region` stands in for a module's `forward`, and gets a `Program` from it: by `tracing` a plain forward once, or by
`deferral` of any other's ops at every call. The `Interpreter` runs the program: each stretch of ops that has a
`lowering` as one `FusedNode`, and the other ops in PyTorch.
`inspection` has `explain`, `verify`, `export` and `quantize`.
"""

from spotweld._fuse.inspection.explanation import explain
from spotweld._fuse.inspection.export import export
from spotweld._fuse.inspection.quantization import quantize
from spotweld._fuse.inspection.verification import verify
from spotweld._fuse.install import fuse, unfuse
from spotweld._fuse.modes import disabled

__all__ = ["disabled", "explain", "export", "fuse", "quantize", "unfuse", "verify"]
