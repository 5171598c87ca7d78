"""Every private name of Dynamo's and Inductor's that Spotweld uses. Importing this fails if one is missing."""

from __future__ import annotations

from operator import attrgetter
from typing import Any

import torch
from torch._dynamo.comptime import ComptimeContext, comptime
from torch._dynamo.config import assume_static_by_default, recompile_limit  # noqa: F401
from torch._dynamo.eval_frame import skip_code
from torch._functorch._aot_autograd.autograd_cache import should_bundle_autograd_cache as is_precompiling
from torch._guards import CompileContext
from torch._inductor import ir
from torch._inductor.lowering import constrain_to_fake_tensors, make_fallback, register_lowering
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.utils._pytree import tree_map_only

__all__ = ["ComptimeContext", "FunctionalTensor", "comptime", "is_precompiling", "skip_code"]

ENTER_DUAL_LEVEL = "_enter_dual_level"  # The name of a node's target, whose module varies.
config = torch._dynamo.config
translator: Any = ComptimeContext._i_will_not_complain_if_bc_breaks_InstructionTranslator
storage_id = attrgetter("_cdata")


def earlier_compilations() -> int:
    """Of the frame that is being compiled."""
    compilation = CompileContext.current_compile_id()
    return (compilation and compilation.frame_compile_id) or 0


def is_marked_dynamic(tensor: object) -> bool:
    return bool(getattr(tensor, "_dynamo_dynamic_indices", None))


class _PlanKernel(ir.FallbackKernel):
    """Inductor's text for a call holds that of each operand, so along residual blocks it would double with each call.

    PyTorch 2.11 builds one for every operator that is new to it, even when nothing is logged.
    """

    def __repr__(self) -> str:
        return str(self.op_overload)


def show_to_inductor(operator: Any) -> None:
    """Makes it call an operator as it is, with the strides that were traced."""
    make_fallback(operator, constrain_to_fake_tensors)  # type: ignore[no-untyped-call]
    register_lowering(operator, type_promotion_kind=None)(
        lambda *args: tree_map_only(ir.IRNode, ir.TensorBox.create, _PlanKernel.create(operator, *args))
    )
