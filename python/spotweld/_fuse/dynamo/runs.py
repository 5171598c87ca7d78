"""Replaces each unbroken run of known ops in Dynamo's graph with one call of a program."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable, Iterable, Iterator
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor, autograd, fx
from torch.fx.experimental.symbolic_shapes import free_symbols, free_unbacked_symbols

from spotweld import _torch
from spotweld._fuse import calls
from spotweld._fuse.dynamo import internals
from spotweld._fuse.dynamo.symbolic import symbolic
from spotweld._fuse.lowering import overlap
from spotweld._fuse.lowering.ops import LOWERINGS, is_contraction
from spotweld._fuse.outline import is_strided
from spotweld._fuse.program import Op, Program, Register, is_constant, last_uses, map_leaves

REWRITES = "spotweld_rewrites"  # In the `meta` of each node that a fused module made.
CALIBRATION = "spotweld_calibration"  # There too: that of the innermost module.
EXAMPLE = "example_value"

# The method that an operator calls on its left operand, and on its right one if the left is a number.
_OPERATORS: dict[Any, tuple[Any, Any]] = {
    operator.add: (Tensor.add, Tensor.add),
    operator.sub: (Tensor.sub, Tensor.__rsub__),
    operator.mul: (Tensor.mul, Tensor.mul),
    operator.truediv: (Tensor.div, Tensor.__rdiv__),
    operator.iadd: (Tensor.add_, None),
    operator.isub: (Tensor.sub_, None),
    operator.imul: (Tensor.mul_, None),
    operator.itruediv: (Tensor.div_, None),
    operator.pow: (Tensor.pow, Tensor.__rpow__),
    operator.ipow: (Tensor.pow_, None),
    operator.eq: (Tensor.eq, Tensor.eq),
    operator.ne: (Tensor.ne, Tensor.ne),
    operator.lt: (Tensor.lt, Tensor.gt),
    operator.le: (Tensor.le, Tensor.ge),
    operator.gt: (Tensor.gt, Tensor.lt),
    operator.ge: (Tensor.ge, Tensor.le),
    operator.and_: (Tensor.bitwise_and, None),
    operator.or_: (Tensor.bitwise_or, None),
    operator.invert: (Tensor.bitwise_not, None),
    operator.abs: (Tensor.abs, None),
    abs: (Tensor.abs, None),
    operator.neg: (Tensor.neg, None),
    operator.getitem: (Tensor.__getitem__, None),
}


class _Call(NamedTuple):
    """A node, as the recorder would have seen it."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


_Run = dict[fx.Node, _Call]


def replace(module: fx.GraphModule, may_fix_sizes: bool) -> None:
    def read(nodes: Iterable[fx.Node]) -> _Run:
        return {node: call for node in nodes if (call := _call(node, may_fix_sizes))}

    if any(map(_differentiates, module.graph.nodes)):
        return
    for node in filter(_is_identity, list(module.graph.nodes)):
        node.replace_all_uses_with(node.all_input_nodes[0])
        module.graph.erase_node(node)
    _hoist_noise(list(module.graph.nodes), read(module.graph.nodes))
    known = read(module.graph.nodes)
    # FX's own iterator starts over when it is exhausted, so `groupby` needs a list.
    for rewrites, nodes in groupby(list(module.graph.nodes), lambda n: n.meta[REWRITES] if n in known else None):
        if rewrites is None:
            continue
        # Each replacement changes the operands of later nodes, so those are read again.
        for run in map(read, _parts(read(nodes))):
            if any(is_contraction(call.function) for call in run.values()):
                _replace(run, rewrites)
    module.recompile()


def _differentiates(node: fx.Node) -> bool:
    """A graph that does may want what no plan gives: a gradient from inside it, a second one, or a tangent."""
    return node.target is autograd.grad or getattr(node.target, "__name__", None) == internals.ENTER_DUAL_LEVEL


def _is_identity(node: fx.Node) -> bool:
    """An inactive dropout, which would end a run."""
    if REWRITES not in node.meta or node.target not in calls.DROPOUTS or len(node.all_input_nodes) != 1:
        return False
    function: Any = node.target
    call = inspect.signature(function).bind(*node.args, **node.kwargs)
    call.apply_defaults()
    return calls.is_identity(function, call.arguments)


def _hoist_noise(nodes: list[fx.Node], known: _Run) -> None:
    """Moves the nodes that make a drop-path's noise before the run that they would end. No draw passes another."""
    first, noise = None, set[fx.Node]()
    for node in nodes:
        fills = node.target in ("bernoulli_", "div_") and noise.issuperset(node.all_input_nodes)
        counts_use = getattr(node.target, "__name__", None) == _torch.LOG_USAGE  # As torchvision's does.
        may_move = REWRITES in node.meta and not node.meta.get("custom")
        if first and may_move and (fills or counts_use or _as_factory(node)):
            first.prepend(node)
            noise.add(node)
        else:
            first = (first or node) if node in known and node.target not in calls.DROPOUTS else None
            noise.clear()


def _as_factory(node: fx.Node) -> bool:
    """Turns a `new_empty` of fixed sizes into an `empty`. Returns whether the node is such a one."""
    if node.target == "new_empty" and len(node.all_input_nodes) == 1 and not node.kwargs:
        like = node.meta[EXAMPLE]
        node.op, node.target, node.args = "call_function", torch.empty, node.args[1:]
        node.kwargs = {"dtype": like.dtype, "device": like.device}
    return node.target is torch.empty and not node.all_input_nodes


def _parts(run: _Run) -> Iterator[list[fx.Node]]:
    """Under DDP, Dynamo goes on to split its graph between the parts, so that the all-reduce overlaps backward."""
    program, inputs, _ = _program(run)
    nodes, examples, start = list(run), [node.meta[EXAMPLE] for node in inputs], 0
    while start < len(nodes):
        stop = overlap.next_cut(program, start, examples)
        yield nodes[start:stop]
        start = stop


def _call(node: fx.Node, may_fix_sizes: bool) -> _Call | None:
    if REWRITES not in node.meta or node.op not in ("call_function", "call_method") or not node.all_input_nodes:
        return None
    if node.meta.get("custom"):  # An annotation, such as the op's stream, which a plan would lose.
        return None
    function: Any = getattr(Tensor, node.target, None) if isinstance(node.target, str) else node.target
    examples: list[Any] = [each.meta.get(EXAMPLE) for each in (node, *node.all_input_nodes)]
    if function is operator.getitem and type(examples[1]) is tuple:
        return _call(node.all_input_nodes[0], may_fix_sizes) and _Call(function, node.args, {})
    if type(examples[0]) is tuple and function in calls.SPLITS:
        examples[:1] = examples[0]
    if not all(type(example) is _torch.FakeTensor and is_strided(example) for example in examples):
        return None
    if (free_unbacked_symbols if may_fix_sizes else free_symbols)(examples):
        return None

    args, kwargs = _plain(node.args), _plain(node.kwargs)
    if function in _OPERATORS:
        left, right = _OPERATORS[function]
        function, args = (left, args) if isinstance(args[0], fx.Node) else (right, args[::-1])
    leaves: list[object] = []
    map_leaves(leaves.append, (args, kwargs))
    if function not in LOWERINGS or not all(isinstance(leaf, fx.Node) or is_constant(leaf) for leaf in leaves):
        return None
    if inspect.isfunction(function) and "inplace" in (signature := inspect.signature(function)).parameters:
        (_, operand), *options = signature.bind(*args, **kwargs).arguments.items()
        args, kwargs = (operand,), dict(options)
    return _Call(function, args, kwargs)


def _plain(value: Any) -> Any:
    """Without the subclasses that FX has for lists and dictionaries."""
    if isinstance(value, dict):
        return {name: _plain(item) for name, item in value.items()}
    if isinstance(value, list) or type(value) is tuple:
        return (list if isinstance(value, list) else tuple)(map(_plain, value))
    return value


def _replace(run: _Run, rewrites: dict[str, bool]) -> None:
    program, inputs, outputs = _program(run)
    last = next(reversed(run))
    with last.graph.inserting_before(last.next):
        call = last.graph.call_function(symbolic(program, rewrites), tuple(inputs))
        call.meta[EXAMPLE] = tuple(node.meta[EXAMPLE] for node in outputs)
        for index, node in enumerate(outputs):
            result = last.graph.call_function(operator.getitem, (call, index))
            node.replace_all_uses_with(result, propagate_meta=True)
    for node in reversed(run):
        last.graph.erase_node(node)


def _program(run: _Run) -> tuple[Program, list[fx.Node], list[fx.Node]]:
    """Also returns the nodes that it reads, and those that it stands for."""
    inputs = list(dict.fromkeys(operand for node in run for operand in node.all_input_nodes if operand not in run))
    outputs = [node for node in run if any(user not in run for user in node.users)]
    registers = {node: index for index, node in enumerate(inputs)}
    reads: list[int] = []

    def convert(leaf: object) -> object:
        if not isinstance(leaf, fx.Node):
            return leaf
        reads.append(registers[leaf])
        return Register(registers[leaf])

    ops: list[Op] = []
    for node, (function, *operands) in run.items():
        reads = []
        args, kwargs = map_leaves(convert, operands)
        name = calls.name(function)
        registers[node] = reads[0] if calls.is_in_place(name, kwargs) else len(registers)
        ops.append(Op(function, args, kwargs, reads, registers[node], name, node.name, "", node.meta.get(CALIBRATION)))
    returned = [registers[node] for node in outputs]
    result, last_use = tuple(map(Register, returned)), last_uses(ops, len(registers), returned)
    # A compiled graph has no gradient at a result for the rest of the graph, so no plan has to end at one.
    return Program(ops, result, frozenset(), last_use), inputs, outputs
