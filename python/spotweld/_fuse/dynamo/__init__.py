"""Plans inside `torch.compile`. Only Dynamo's trace of a fused module imports this, since importing Dynamo is slow.

Dynamo traces and guards the plain forward. `marking` notes which nodes of its graph a fused module made, `runs` turns
each unbroken run of those into a program, and `operators` shows that program's plans to the backend as opaque ops.
"""

from spotweld._fuse.dynamo.inductor import shorten_descriptions
from spotweld._fuse.dynamo.marking import traced_forward

__all__ = ["traced_forward"]

shorten_descriptions()
