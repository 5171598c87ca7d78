"""Graphs of tensors. docs/ops.md defines each op; src/api checks and infers them, for C++ and Python alike."""

from __future__ import annotations

import numbers
import operator
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

from spotweld import _core
from spotweld._arrays import kind_of, to_float
from spotweld._core import Error
from spotweld._plan import Plan

__all__ = ["Graph", "Tensor"]

Operand: TypeAlias = "Tensor | float"
Integers: TypeAlias = int | Sequence[int]


def _integer(value: Any) -> int:
    integer = operator.index(value)
    if not -(2**63) <= integer < 2**63:
        raise OverflowError
    return integer


def _list(values: Integers) -> list[int]:
    return [_integer(value) for value in (values if isinstance(values, Iterable) else [values])]


def _text(value: str) -> str:
    return str.encode(value).decode()


def _type_name(dtype: object) -> str:
    """Also of a dtype of PyTorch, NumPy or CuPy."""
    return str(getattr(dtype, "__name__", dtype)).removeprefix("torch.")


_PARAMETERS: dict[str, tuple[Callable[[Any], Any], str]] = {
    **dict.fromkeys(("shape", "strides", "axes", "size", "stride", "padding", "dilation"), (_list, "64-bit integers")),
    **dict.fromkeys(("before", "after", "factor"), (_list, "64-bit integers")),
    **dict.fromkeys(("axis", "start", "stop", "step", "groups", "workspace_limit"), (_integer, "a 64-bit integer")),
    **dict.fromkeys(("propagate_nan", "count_padding", "align_corners", "tf32"), (bool, "true or false")),
    **dict.fromkeys(("eps", "scale"), (float, "a number")),
    **dict.fromkeys(("name", "mode"), (_text, "a string")),
    "dtype": (_type_name, "a type"),
}


def _parameter(op: str, key: str, value: object) -> Any:
    convert, kind = _PARAMETERS[key]
    try:
        return convert(value)
    except (TypeError, ValueError, OverflowError):
        raise Error(f"{op}: {key} must be {kind}, got {value!r}") from None


class Tensor:
    """A value in a graph. It takes memory only if it is an input or an output, or passes between kernels."""

    __slots__ = ("_graph", "_id")
    __array_ufunc__ = None  # Makes a NumPy number on the left defer to the operators below.

    def __init__(self, graph: Graph, position: int) -> None:
        self._graph = graph
        self._id = position

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._graph._recording.shape(self._id))

    @property
    def dtype(self) -> str:
        return self._graph._recording.dtype(self._id)

    def __repr__(self) -> str:
        return f"<spotweld.Tensor %{self._id}: {self.dtype}{list(self.shape)}>"

    def __bool__(self) -> bool:
        raise Error("bool: a tensor has no value until its plan runs; use &, |, ~ and select")

    # `==` would compare handles, and its False would pass for a number.
    def __eq__(self, other: Operand) -> Tensor:  # type: ignore[override]
        return self._graph.equal(self, other)

    def __ne__(self, other: Operand) -> Tensor:  # type: ignore[override]
        return self._graph.not_equal(self, other)

    def __hash__(self) -> int:
        return id(self)

    def __neg__(self) -> Tensor:
        return self._graph.neg(self)

    def __invert__(self) -> Tensor:
        return self._graph._logical("~", "logical_not", self)

    def __add__(self, other: Operand) -> Tensor:
        return self._graph.add(self, other)

    def __radd__(self, other: float) -> Tensor:
        return self._graph.add(other, self)

    def __sub__(self, other: Operand) -> Tensor:
        return self._graph.sub(self, other)

    def __rsub__(self, other: float) -> Tensor:
        return self._graph.sub(other, self)

    def __mul__(self, other: Operand) -> Tensor:
        return self._graph.mul(self, other)

    def __rmul__(self, other: float) -> Tensor:
        return self._graph.mul(other, self)

    def __truediv__(self, other: Operand) -> Tensor:
        return self._graph.div(self, other)

    def __rtruediv__(self, other: float) -> Tensor:
        return self._graph.div(other, self)

    def __and__(self, other: Operand) -> Tensor:
        return self._graph._logical("&", "logical_and", self, other)

    def __rand__(self, other: bool) -> Tensor:
        return self._graph._logical("&", "logical_and", other, self)

    def __or__(self, other: Operand) -> Tensor:
        return self._graph._logical("|", "logical_or", self, other)

    def __ror__(self, other: bool) -> Tensor:
        return self._graph._logical("|", "logical_or", other, self)

    def __lt__(self, other: Operand) -> Tensor:
        return self._graph.less(self, other)

    def __le__(self, other: Operand) -> Tensor:
        return self._graph.less_equal(self, other)

    def __gt__(self, other: Operand) -> Tensor:
        return self._graph.greater(self, other)

    def __ge__(self, other: Operand) -> Tensor:
        return self._graph.greater_equal(self, other)


class Graph:
    """Sizes are N,C,H,W for an image and K,C,R,S for a filter, with one to three spatial axes; strides count elements.

    Each op checks its operands at once. If it raises, the graph computes what it did before.
    """

    def __init__(self) -> None:
        self._recording = _core.Recording()

    def input(self, name: str, shape: Sequence[int], dtype: object, strides: Sequence[int] = ()) -> Tensor:
        """Without strides, a tensor of rank 4 is channels-last and any other row-major."""
        return self._add("input", [], name=name, dtype=dtype, shape=shape, strides=strides)

    def scalar(self, name: str, dtype: object = "float32") -> Tensor:
        """A number that each call passes by value."""
        return self._add("scalar", [], name=name, dtype=dtype)

    def output(self, name: str, x: Tensor, dtype: object = None, strides: Sequence[int] = ()) -> None:
        """Without a dtype, that of `x`."""
        stored = self._recording.dtype(self._position("output", x)) if dtype is None else dtype
        self._add("output", [x], name=name, dtype=stored, strides=strides)

    # Pointwise ops broadcast as NumPy does.

    def neg(self, x: Tensor) -> Tensor:
        return self._add("neg", [x])

    def abs(self, x: Tensor) -> Tensor:
        return self._add("abs", [x])

    def exp(self, x: Tensor) -> Tensor:
        return self._add("exp", [x])

    def log(self, x: Tensor) -> Tensor:
        return self._add("log", [x])

    def sqrt(self, x: Tensor) -> Tensor:
        return self._add("sqrt", [x])

    def rsqrt(self, x: Tensor) -> Tensor:
        return self._add("rsqrt", [x])

    def sign(self, x: Tensor) -> Tensor:
        return self._add("sign", [x])

    def floor(self, x: Tensor) -> Tensor:
        return self._add("floor", [x])

    def ceil(self, x: Tensor) -> Tensor:
        return self._add("ceil", [x])

    def reciprocal(self, x: Tensor) -> Tensor:
        return self._add("reciprocal", [x])

    def sin(self, x: Tensor) -> Tensor:
        return self._add("sin", [x])

    def cos(self, x: Tensor) -> Tensor:
        return self._add("cos", [x])

    def erf(self, x: Tensor) -> Tensor:
        return self._add("erf", [x])

    def add(self, a: Operand, b: Operand) -> Tensor:
        return self._add("add", [a, b])

    def sub(self, a: Operand, b: Operand) -> Tensor:
        return self._add("sub", [a, b])

    def mul(self, a: Operand, b: Operand) -> Tensor:
        return self._add("mul", [a, b])

    def div(self, a: Operand, b: Operand) -> Tensor:
        return self._add("div", [a, b])

    def fmod(self, a: Operand, b: Operand) -> Tensor:
        return self._add("fmod", [a, b])

    def pow(self, a: Operand, b: Operand) -> Tensor:
        return self._add("pow", [a, b])

    def maximum(self, a: Operand, b: Operand) -> Tensor:
        return self._add("maximum", [a, b])

    def minimum(self, a: Operand, b: Operand) -> Tensor:
        return self._add("minimum", [a, b])

    def equal(self, a: Operand, b: Operand) -> Tensor:
        return self._add("equal", [a, b])

    def not_equal(self, a: Operand, b: Operand) -> Tensor:
        return self._add("not_equal", [a, b])

    def less(self, a: Operand, b: Operand) -> Tensor:
        return self._add("less", [a, b])

    def less_equal(self, a: Operand, b: Operand) -> Tensor:
        return self._add("less_equal", [a, b])

    def greater(self, a: Operand, b: Operand) -> Tensor:
        return self._add("greater", [a, b])

    def greater_equal(self, a: Operand, b: Operand) -> Tensor:
        return self._add("greater_equal", [a, b])

    def logical_not(self, x: Tensor) -> Tensor:
        return self._add("logical_not", [x])

    def logical_and(self, a: Operand, b: Operand) -> Tensor:
        return self._add("logical_and", [a, b])

    def logical_or(self, a: Operand, b: Operand) -> Tensor:
        return self._add("logical_or", [a, b])

    def select(self, condition: Tensor, a: Operand, b: Operand) -> Tensor:
        return self._add("select", [condition, a, b])

    def index(self, x: Tensor, axis: int) -> Tensor:
        """Each element's position along an axis of `x`."""
        return self._add("index", [x], axis=axis)

    def cast(self, x: Tensor, dtype: object) -> Tensor:
        return self._add("cast", [x], dtype=dtype)

    # Activations. A backward op takes the result's gradient, then what the forward op took.

    def relu(self, x: Tensor) -> Tensor:
        return self._add("relu", [x])

    def leaky_relu(self, x: Tensor, slope: Operand = 0.01) -> Tensor:
        return self._add("leaky_relu", [x, slope])

    def elu(self, x: Tensor, alpha: Operand = 1.0) -> Tensor:
        return self._add("elu", [x, alpha])

    def gelu(self, x: Tensor) -> Tensor:
        return self._add("gelu", [x])

    def gelu_tanh(self, x: Tensor) -> Tensor:
        return self._add("gelu_tanh", [x])

    def silu(self, x: Tensor) -> Tensor:
        return self._add("silu", [x])

    def sigmoid(self, x: Tensor) -> Tensor:
        return self._add("sigmoid", [x])

    def tanh(self, x: Tensor) -> Tensor:
        return self._add("tanh", [x])

    def hardswish(self, x: Tensor) -> Tensor:
        return self._add("hardswish", [x])

    def softplus(self, x: Tensor) -> Tensor:
        return self._add("softplus", [x])

    def mish(self, x: Tensor) -> Tensor:
        return self._add("mish", [x])

    def clamp(self, x: Tensor, low: Operand, high: Operand) -> Tensor:
        return self._add("clamp", [x, low, high])

    def relu_backward(self, dy: Tensor, x: Tensor) -> Tensor:
        return self._add("relu_backward", [dy, x])

    def leaky_relu_backward(self, dy: Tensor, x: Tensor, slope: Operand = 0.01) -> Tensor:
        return self._add("leaky_relu_backward", [dy, x, slope])

    def elu_backward(self, dy: Tensor, x: Tensor, alpha: Operand = 1.0) -> Tensor:
        return self._add("elu_backward", [dy, x, alpha])

    def gelu_backward(self, dy: Tensor, x: Tensor) -> Tensor:
        return self._add("gelu_backward", [dy, x])

    def gelu_tanh_backward(self, dy: Tensor, x: Tensor) -> Tensor:
        return self._add("gelu_tanh_backward", [dy, x])

    def silu_backward(self, dy: Tensor, x: Tensor) -> Tensor:
        return self._add("silu_backward", [dy, x])

    def sigmoid_backward(self, dy: Tensor, x: Tensor) -> Tensor:
        return self._add("sigmoid_backward", [dy, x])

    def tanh_backward(self, dy: Tensor, x: Tensor) -> Tensor:
        return self._add("tanh_backward", [dy, x])

    def hardswish_backward(self, dy: Tensor, x: Tensor) -> Tensor:
        return self._add("hardswish_backward", [dy, x])

    def softplus_backward(self, dy: Tensor, x: Tensor) -> Tensor:
        return self._add("softplus_backward", [dy, x])

    def mish_backward(self, dy: Tensor, x: Tensor) -> Tensor:
        return self._add("mish_backward", [dy, x])

    def clamp_backward(self, dy: Tensor, x: Tensor, low: Operand, high: Operand) -> Tensor:
        return self._add("clamp_backward", [dy, x, low, high])

    # Reductions keep their axes, with size 1. Without axes they reduce all.

    def sum(self, x: Tensor, axes: Integers = ()) -> Tensor:
        return self._add("sum", [x], axes=axes)

    def mean(self, x: Tensor, axes: Integers = ()) -> Tensor:
        return self._add("mean", [x], axes=axes)

    def max(self, x: Tensor, axes: Integers = ()) -> Tensor:
        return self._add("max", [x], axes=axes)

    def min(self, x: Tensor, axes: Integers = ()) -> Tensor:
        return self._add("min", [x], axes=axes)

    def absmax(self, x: Tensor, axes: Integers = ()) -> Tensor:
        return self._add("absmax", [x], axes=axes)

    # Contractions. A stride or a dilation is one number, or one for each spatial axis. Padding may also have two for
    # each, as in top, bottom, left, right.

    def matmul(self, a: Tensor, b: Tensor, *, tf32: bool = False) -> Tensor:
        """With `tf32`, here and below, a GPU may round fp32 operands to 10 bits of mantissa for its tensor cores."""
        return self._contract("matmul", [a, b], tf32)

    def conv(
        self,
        x: Tensor,
        w: Tensor,
        *,
        stride: Integers = 1,
        padding: Integers = 0,
        dilation: Integers = 1,
        groups: int = 1,
        tf32: bool = False,
    ) -> Tensor:
        return self._contract("conv", [x, w], tf32, stride=stride, padding=padding, dilation=dilation, groups=groups)

    def dgrad(
        self,
        dy: Tensor,
        w: Tensor,
        shape: Sequence[int],
        *,
        stride: Integers = 1,
        padding: Integers = 0,
        dilation: Integers = 1,
        groups: int = 1,
        tf32: bool = False,
    ) -> Tensor:
        """The gradient of `conv` for an x of `shape`."""
        return self._contract(
            "dgrad", [dy, w], tf32, shape=shape, stride=stride, padding=padding, dilation=dilation, groups=groups
        )

    def wgrad(
        self,
        dy: Tensor,
        x: Tensor,
        shape: Sequence[int],
        *,
        stride: Integers = 1,
        padding: Integers = 0,
        dilation: Integers = 1,
        groups: int = 1,
        tf32: bool = False,
    ) -> Tensor:
        """The gradient of `conv` for a w of `shape`."""
        return self._contract(
            "wgrad", [dy, x], tf32, shape=shape, stride=stride, padding=padding, dilation=dilation, groups=groups
        )

    # Pooling. The stride is the window's size by default. A backward op takes the shape of x.

    def max_pool(
        self, x: Tensor, size: Integers, *, stride: Integers = (), padding: Integers = 0, propagate_nan: bool = True
    ) -> Tensor:
        return self._add("max_pool", [x], size=size, stride=stride, padding=padding, propagate_nan=propagate_nan)

    def max_pool_index(
        self, x: Tensor, size: Integers, *, stride: Integers = (), padding: Integers = 0, propagate_nan: bool = True
    ) -> Tensor:
        """Where in its window each maximum lies, counted along the window's rows."""
        return self._add("max_pool_index", [x], size=size, stride=stride, padding=padding, propagate_nan=propagate_nan)

    def max_pool_backward(
        self,
        dy: Tensor,
        index: Tensor,
        shape: Sequence[int],
        size: Integers,
        *,
        stride: Integers = (),
        padding: Integers = 0,
    ) -> Tensor:
        return self._add("max_pool_backward", [dy, index], shape=shape, size=size, stride=stride, padding=padding)

    def avg_pool(
        self, x: Tensor, size: Integers, *, stride: Integers = (), padding: Integers = 0, count_padding: bool = True
    ) -> Tensor:
        return self._add("avg_pool", [x], size=size, stride=stride, padding=padding, count_padding=count_padding)

    def avg_pool_backward(
        self,
        dy: Tensor,
        shape: Sequence[int],
        size: Integers,
        *,
        stride: Integers = (),
        padding: Integers = 0,
        count_padding: bool = True,
    ) -> Tensor:
        return self._add(
            "avg_pool_backward",
            [dy],
            shape=shape,
            size=size,
            stride=stride,
            padding=padding,
            count_padding=count_padding,
        )

    # Batch norms over all axes but axis 1. The other operands have a value for each channel, or are numbers.

    def batch_norm(self, x: Tensor, gain: Operand = 1, bias: Operand = 0, eps: float = 1e-5) -> Tensor:
        """With the batch's own statistics, as in training."""
        return self._add("batch_norm", [x, gain, bias], eps=eps)

    def batch_mean(self, x: Tensor) -> Tensor:
        return self._add("batch_mean", [x])

    def batch_variance(self, x: Tensor) -> Tensor:
        """Biased."""
        return self._add("batch_variance", [x])

    def frozen_norm(
        self, x: Tensor, gain: Operand, bias: Operand, mean: Operand, variance: Operand, eps: float = 1e-5
    ) -> Tensor:
        return self._add("frozen_norm", [x, gain, bias, mean, variance], eps=eps)

    # Norms within each sample.

    def group_norm(self, x: Tensor, groups: int, gain: Operand = 1, bias: Operand = 0, eps: float = 1e-5) -> Tensor:
        """Over the pixels and each of `groups` ranges of axis 1. With one for each channel it is an instance norm."""
        return self._add("group_norm", [x, gain, bias], groups=groups, eps=eps)

    def layer_norm(
        self, x: Tensor, axes: Sequence[int], gain: Operand = 1, bias: Operand = 0, eps: float = 1e-5
    ) -> Tensor:
        """Here the gain and the bias broadcast as in pointwise ops."""
        return self._add("layer_norm", [x, gain, bias], axes=axes, eps=eps)

    def rms_norm(self, x: Tensor, axes: Sequence[int], gain: Operand = 1, eps: float = 1e-5) -> Tensor:
        return self._add("rms_norm", [x, gain], axes=axes, eps=eps)

    def softmax(self, x: Tensor, axis: int = -1) -> Tensor:
        return self._add("softmax", [x], axis=axis)

    def attention(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        """The softmax of `scale` times q times the transpose of k, times v."""
        return self._add("attention", [q, k, v], scale=scale)

    # Shapes, as in NumPy.

    def reshape(self, x: Tensor, shape: Sequence[int]) -> Tensor:
        return self._add("reshape", [x], shape=shape)

    def transpose(self, x: Tensor, axes: Sequence[int]) -> Tensor:
        return self._add("transpose", [x], axes=axes)

    def expand(self, x: Tensor, shape: Sequence[int]) -> Tensor:
        """Broadcasts."""
        return self._add("expand", [x], shape=shape)

    def slice(self, x: Tensor, axis: int, start: int, stop: int, step: int = 1) -> Tensor:
        """`start:stop:step` along one axis."""
        return self._add("slice", [x], axis=axis, start=start, stop=stop, step=step)

    def concat(self, xs: Sequence[Tensor], axis: int) -> Tensor:
        if not isinstance(xs, Iterable):
            raise Error(f"concat: expected a list of tensors, got {kind_of(xs)}")
        return self._add("concat", xs, axis=axis)

    def pad(self, x: Tensor, before: Sequence[int], after: Sequence[int], mode: str = "zeros") -> Tensor:
        """An amount for each axis. The mode is "zeros", "reflect", "replicate" or "circular"."""
        return self._add("pad", [x], before=before, after=after, mode=mode)

    def upsample(self, x: Tensor, factor: Integers) -> Tensor:
        """Repeats each pixel."""
        return self._add("upsample", [x], factor=factor)

    def interpolate(self, x: Tensor, size: Integers, mode: str = "nearest", *, align_corners: bool = False) -> Tensor:
        """Resizes an image as PyTorch does, in any of its modes but "bicubic"."""
        return self._add("interpolate", [x], size=size, mode=mode, align_corners=align_corners)

    def gradient(self, y: Tensor, x: Tensor, dy: Tensor) -> Tensor:
        """The gradient for `x`, given the gradient `dy` of `y`."""
        return self._add("gradient", [y, x, dy])

    def compile(self, device: object, *, workspace_limit: int | None = None) -> Plan:
        """For "cpu", "cuda" or "cuda:N". An architecture such as "sm_90" needs no GPU; its plan only saves."""
        limit = -1 if workspace_limit is None else _parameter("compile", "workspace_limit", workspace_limit)
        if workspace_limit is not None and limit < 0:
            raise Error(f"compile: the workspace limit must not be negative, got {workspace_limit}")
        compiled = self._recording.compile(str(device), limit)
        compiled.executable.load()
        return Plan(compiled)

    def save(self, path: str | os.PathLike[str]) -> None:
        self._recording.save(path)

    @staticmethod
    def load(path: str | os.PathLike[str]) -> Graph:
        """Reads a graph, or the graph of a plan."""
        graph = Graph()
        graph._recording = _core.Recording.load(path)
        return graph

    def __str__(self) -> str:
        return str(self._recording)

    def _add(self, op: str, operands: Sequence[Operand], **parameters: object) -> Tensor:
        attributes = {key: _parameter(op, key, value) for key, value in parameters.items()}
        return Tensor(self, self._recording.add(op, [self._position(op, x) for x in operands], attributes))

    def _contract(self, op: str, operands: Sequence[Operand], tf32: bool, **parameters: object) -> Tensor:
        """Files of version 1 lack the option."""
        return self._add(op, operands, **parameters, **({"tf32": True} if tf32 else {}))

    def _logical(self, sign: str, op: str, *operands: Operand) -> Tensor:
        """On integers, a reader would take these operators to be bitwise."""
        for x in operands:
            dtype = x.dtype if isinstance(x, Tensor) else kind_of(x)
            if dtype != "bool":
                raise Error(f"{sign}: expected bool, got {dtype}; nothing is bitwise, and {op} takes any type")
        return self._add(op, operands)

    def _position(self, op: str, x: object) -> int:
        if isinstance(x, Tensor):
            if x._graph is not self:
                raise Error(f"{op}: an operand belongs to another graph")
            return x._id
        if not isinstance(x, numbers.Real):
            raise Error(f"{op}: expected a tensor of the graph or a number, got {kind_of(x)}")
        dtype = "bool" if isinstance(x, bool) else "int64" if isinstance(x, numbers.Integral) else "float32"
        return self._recording.add("constant", [], {"value": to_float(f"{op}: a number", x), "dtype": dtype})
