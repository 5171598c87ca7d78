"""The PyTorch front end.

A `Region` stands in for a module's `forward`. It traces that forward into a `Program`, which is valid while its `Guard`
holds. The `Interpreter` runs the program: each stretch of ops that the `Builder` can lower as one plan, and the
other ops in PyTorch. Where a forward does not trace, it runs as written and the regions of its children take over.
`explain`, `verify` and strict mode follow a call as its `Observer`.
"""

from spotweld._fuse.inspection.explanation import explain
from spotweld._fuse.inspection.verification import verify
from spotweld._fuse.install import fuse, unfuse

__all__ = ["explain", "fuse", "unfuse", "verify"]
