"""Plans inside `torch.compile`. Only Dynamo's trace of a fused module imports this, since importing Dynamo is slow.

Dynamo traces and guards the plain forward. `marking` notes which nodes of its graph a fused module made, `runs` turns
each unbroken run of those into a program, and `operators` shows that program's plans to the backend as opaque ops.
"""

import warnings
from typing import Any

from spotweld._fuse import calls

__all__ = ["traced_forward"]

try:
    from spotweld._fuse.dynamo.marking import traced_forward
except (AttributeError, ImportError) as error:
    warnings.warn(f"Spotweld cannot fuse under this torch.compile, which gets the plain model: {error}", stacklevel=1)

    def traced_forward(module: Any, inner: Any, *rest: Any) -> Any:  # type: ignore[misc]
        *_, args, kwargs = rest
        return calls.as_written(module, inner)(*args, **kwargs)
