"""Runs a graph on PyTorch's CPU tensors as they lie, for tests that take PyTorch itself as their reference."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from support import records
from support.memory import Block, span


def type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


class Direct:
    def __init__(self) -> None:
        self.graph = records.Graph()
        self.inputs: list[Tensor] = []
        self.outputs: list[Tensor] = []
        self.steps: list[list[str]] = []  # The ops of each launch, once it has run.

    def input(self, x: Tensor) -> records.Tensor:
        self.inputs.append(x)
        return self.graph.input(f"x{len(self.inputs)}", x.shape, type_name(x.dtype), x.stride(), x.data_ptr() % 16 == 0)

    def output(self, y: records.Tensor, strides: Sequence[int] = ()) -> Tensor:
        """The tensor that `run` fills. Its memory starts as zeros."""
        self.graph.output(f"y{len(self.outputs)}", y, 0, strides)
        strides = strides or torch.empty(y.shape, device="meta").stride()
        memory = torch.zeros(span(y.shape, strides), dtype=getattr(torch, y.dtype))
        self.outputs.append(memory.as_strided(y.shape, strides))
        return self.outputs[-1]

    def run(self, *outputs: records.Tensor, rewrites: Mapping[str, bool] | None = None) -> list[Tensor]:
        results = [self.output(y) for y in outputs]
        executable = self.graph.compile("cpu", rewrites)
        tensors = self.inputs + self.outputs
        workspace = Block(executable.workspace_bytes(0), "cpu")
        executable.run(0, [tensors[i].data_ptr() for i in executable.uses(0)], 0, workspace.pointer)
        assert workspace.guards_intact()
        self.steps = [step["ops"] for step in executable.steps()]
        return results
