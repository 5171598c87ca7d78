"""The example graphs in cuDNN's Python front end, which has no pooling, `bn_finalize` or `dbn_weight`.

A function takes cuDNN's graph and its inputs, and returns its outputs.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import cudnn
import torch

TYPES = cudnn.data_type
TYPE_OF = {
    torch.float32: TYPES.FLOAT,
    torch.float16: TYPES.HALF,
    torch.float8_e4m3fn: TYPES.FP8_E4M3,
    torch.float8_e5m2: TYPES.FP8_E5M2,
    torch.int8: TYPES.INT8,
    torch.int32: TYPES.INT32,
}
Outputs = dict[str, Any]


class Graph:
    """Adds the contractions, whose compute type depends on the data, to cuDNN's graph."""

    def __init__(self, handle: Any, contraction_type: Any) -> None:
        self.graph = cudnn.pygraph(intermediate_data_type=TYPES.FLOAT, compute_data_type=TYPES.FLOAT, handle=handle)
        self.options = {"stride": [1, 1], "dilation": [1, 1], "compute_data_type": contraction_type}

    def __getattr__(self, name: str) -> Any:
        return getattr(self.graph, name)

    def conv(self, x: Any, w: Any) -> Any:
        return self.graph.conv_fprop(image=x, weight=w, padding=[w.get_dim()[2] // 2] * 2, **self.options)

    def dgrad(self, dy: Any, w: Any, padding: int) -> Any:
        n, _, height, width = dy.get_dim()
        shape = [n, w.get_dim()[1], height + 2 - 2 * padding, width + 2 - 2 * padding]
        return self.graph.conv_dgrad(loss=dy, filter=w, padding=[padding] * 2, **self.options).set_dim(shape)

    def affine(self, x: Any, s: Any, b: Any) -> Any:
        return self.add(self.mul(x, s), b)

    def total(self, x: Any) -> Any:
        return self.reduction(x, mode=cudnn.reduction_mode.ADD)

    def amax(self, x: Any) -> Any:
        return self.reduction(x, mode=cudnn.reduction_mode.AMAX)


def conv_scale_bias_add_leaky_relu(g: Graph, x: Any, w: Any, s: Any, b: Any, z: Any) -> Outputs:
    return {"y": g.leaky_relu(g.add(g.affine(g.conv(x, w), s, b), z), negative_slope=0.01)}


def conv_bias_scale_relu(g: Graph, x: Any, w: Any, s: Any, b: Any) -> Outputs:
    return {"y": g.relu(g.mul(g.add(g.conv(x, w), b), s))}


saved_plan = conv_bias_scale_relu


def conv_index_select(g: Graph, x: Any, w: Any, s: Any, b: Any, top: Any, bottom: Any) -> Outputs:
    conv = g.conv(x, w)
    i = g.gen_index(conv, axis=2).set_data_type(TYPES.INT32)
    above, below = g.cmp_lt(i, top).set_data_type(TYPES.BOOLEAN), g.cmp_gt(i, bottom).set_data_type(TYPES.BOOLEAN)
    outside = g.logical_or(above, below, compute_data_type=TYPES.BOOLEAN).set_data_type(TYPES.BOOLEAN)
    return {"y": g.binary_select(conv, g.relu(g.affine(conv, s, b)), outside)}


def conv_scale_bias_relu_int8(g: Graph, x: Any, w: Any, s: Any, b: Any) -> Outputs:
    return {"y": g.relu(g.affine(g.conv(x, w).set_data_type(TYPES.INT32), s, b))}


def matmul_bias_gelu(g: Graph, a: Any, w: Any, b: Any) -> Outputs:
    z = g.add(g.matmul(a, w), b)
    return {"z": z, "y": g.gelu(z)}


def matmul_dgelu_dbias(g: Graph, dy: Any, w: Any, x: Any) -> Outputs:
    dx = g.gelu_backward(g.matmul(dy, w), x)
    return {"dx": dx, "dbias": g.total(dx)}


def conv_drelu(g: Graph, x: Any, w: Any, gate: Any) -> Outputs:
    return {"y": g.relu_backward(g.conv(x, w), gate)}


def dgrad_drelu(g: Graph, dy: Any, w: Any, gate: Any) -> Outputs:
    return {"dx": g.relu_backward(g.dgrad(dy, w, 0), gate)}


def conv_reduction(g: Graph, x: Any, w: Any) -> Outputs:
    return {"sum": g.total(g.conv(x, w))}


def bn_conv_stats(g: Graph, x: Any, w: Any, s: Any, b: Any) -> Outputs:
    y = g.conv(g.leaky_relu(g.affine(x, s, b), negative_slope=0.25).set_data_type(TYPES.HALF), w)
    sums, squares = g.genstats(y)
    return {"y": y, "sum": sums, "squares": squares}


def dual_scale_bias_add_relu(g: Graph, x1: Any, x2: Any, s1: Any, b1: Any, s2: Any, b2: Any) -> Outputs:
    return {"y": g.relu(g.add(g.affine(x1, s1, b1), g.affine(x2, s2, b2)))}


def conv_two_global_scales(g: Graph, x: Any, w: Any, s1: Any, s2: Any) -> Outputs:
    conv = g.conv(x, w)
    return {"conv": conv, "y": g.mul(g.mul(conv, s1), s2)}


def fp8_conv_scale(g: Graph, x: Any, w: Any, s: Any) -> Outputs:
    return {"y": g.mul(g.conv(x, w), s)}


def fp8_conv_amax(g: Graph, x: Any, w: Any, d1: Any, d2: Any, s: Any) -> Outputs:
    t = g.mul(g.mul(g.conv(x, w), d1), d2)
    return {"y": g.mul(t, s), "amax": g.amax(t)}


def fp8_dgrad_amax(g: Graph, dy: Any, w: Any, d1: Any, d2: Any, s: Any) -> Outputs:
    t = g.mul(g.mul(g.dgrad(dy, w, 1), d1), d2)
    return {"dx": g.mul(t, s), "amax": g.amax(t)}


def declare(
    name: str, inputs: Mapping[str, torch.Tensor], outputs: Mapping[str, torch.Tensor], handle: Any, contraction: Any
) -> tuple[Any, dict[Any, torch.Tensor]]:
    """A validated graph, and the memory of each of its tensors."""
    if name == "fp8_quantize_transpose":
        raise NotImplementedError("its kernel faults in cuDNN 9.19")
    if name not in globals():
        raise NotImplementedError("its Python front end lacks the op")
    g = Graph(handle, contraction)
    rank = max(x.dim() for x in inputs.values())
    tensors, memory = {}, {}
    for key, x in inputs.items():
        x = x[(None,) * (rank - x.dim())]  # cuDNN broadcasts only between equal ranks.
        tensors[key] = g.tensor(dim=list(x.shape), stride=list(x.stride()), data_type=TYPE_OF[x.dtype], name=key)
        memory[tensors[key]] = x
    for key, tensor in globals()[name](g, **tensors).items():
        y = outputs[key]
        tensor.set_output(True).set_data_type(TYPE_OF[y.dtype]).set_dim(list(y.shape)).set_stride(list(y.stride()))
        memory[tensor] = y
    g.validate()
    return g.graph, memory


def contraction_types(dtype: torch.dtype) -> list[Any]:
    if dtype in (torch.float8_e4m3fn, torch.float8_e5m2):
        return [TYPES.FLOAT, TYPES.FAST_FLOAT_FOR_FP8]
    return [TYPES.INT32 if dtype == torch.int8 else TYPES.FLOAT]


def plans(graph: Any, memory: dict[Any, torch.Tensor], handle: Any, count: int) -> Iterator[Callable[[], object]]:
    """The first `count` of the heuristics' plans that build."""
    graph.build_operation_graph()
    graph.create_execution_plans([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
    graph.check_support()
    for index in range(graph.get_execution_plan_count()):
        try:
            graph.build_plan_at_index(index)
        except (cudnn.cudnnGraphNotSupportedError, NotImplementedError, RuntimeError):
            continue
        workspace = torch.empty(graph.get_workspace_size_plan_at_index(index) + 16, dtype=torch.uint8, device="cuda")
        yield lambda index=index, workspace=workspace: graph.execute_plan_at_index(memory, workspace, index, handle)
        if (count := count - 1) == 0:
            return
