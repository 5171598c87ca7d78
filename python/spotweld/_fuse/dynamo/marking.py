"""Notes, while Dynamo traces, which nodes belong to fused modules, and has them replaced before the backend runs."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from itertools import takewhile
from typing import Any

import torch
from torch import fx, nn

from spotweld._fuse import calibration, calls, modes
from spotweld._fuse.dynamo import internals, runs
from spotweld._fuse.dynamo.internals import ComptimeContext, comptime
from spotweld._fuse.modes import is_disabled

# For each graph that is being traced, the last op before each fused forward that has not yet returned.
_open: weakref.WeakKeyDictionary[fx.Graph, list[str | None]] = weakref.WeakKeyDictionary()


def traced_forward(
    module: nn.Module, inner: Any, switches: dict[str, bool], exclude: object, args: Any, kwargs: Any
) -> Any:
    """Dynamo traces this function, and calls those in `comptime` instead of tracing them."""
    forward = calls.as_written(module, inner)
    if exclude or modes.thread.is_disabled:  # Other children mark their own nodes.
        return forward(*args, **kwargs)
    rewrites = tuple(switches.items())  # noqa: F841 (`_leave` reads it)
    stored = getattr(module, calibration.ATTRIBUTE, None) if isinstance(module, calibration.LAYERS) else None
    layer = stored and (stored, module.training)  # noqa: F841 (and this)
    comptime(_enter)
    result = forward(*args, **kwargs)
    comptime(_leave)
    return result


# After a graph break Dynamo would compile it apart, and all models would share its limit of graphs.
internals.skip_code(traced_forward.__code__)


def _enter(context: ComptimeContext) -> None:
    graph = context.graph()
    last = next((node.name for node in reversed(graph.nodes) if node.op != "placeholder"), None)
    _open.setdefault(graph, []).append(last)


def _leave(context: ComptimeContext) -> None:
    graph = context.graph()
    output = internals.translator(context).output
    # After a graph break, the forward began in another graph. An exported program must run without this process.
    if not _open.get(graph) or output.export or torch.compiler.is_exporting() or is_disabled():
        return
    last, rewrites = _open[graph].pop(), dict(context.get_local("rewrites").as_python_constant())
    layer = context.get_local("layer").as_python_constant()
    for node in takewhile(lambda node: node.name != last, reversed(graph.nodes)):
        node.meta[runs.REWRITES] = rewrites
        node.meta.setdefault(runs.CALIBRATION, layer and calibration.in_effect(*layer))
    if output.compiler_fn is not None and not isinstance(output.compiler_fn, _Backend):
        output.compiler_fn = _Backend(output.compiler_fn)


class _Backend:
    """Stands in for the user's backend, for one graph."""

    def __init__(self, backend: Callable[..., Any]) -> None:
        functools.update_wrapper(self, backend, updated=())
        self._backend = backend

    def __call__(self, module: fx.GraphModule, inputs: list[Any], **options: Any) -> Any:
        runs.replace(module, _may_fix_sizes(inputs))
        return self._backend(module, inputs, **options)


def _may_fix_sizes(inputs: list[Any]) -> bool:
    """A plan is for one size. After a smaller last batch Dynamo would use a graph for all sizes, and so lose the plans.

    So the sizes are fixed again, unless the user asked for dynamic ones. Half of Dynamo's recompilations are left for
    other causes, since under `fullgraph` it is an error to run out.
    """
    config, earlier = internals.config, internals.earlier_compilations()
    marked = any(map(internals.is_marked_dynamic, inputs))
    return config.assume_static_by_default and not marked and earlier < config.recompile_limit // 2
