"""Runs an example on random data. Its one argument is the device: by default the GPU, if there is one."""

import sys

import torch

import spotweld


def choose_device() -> str:
    return sys.argv[1] if len(sys.argv) > 1 else "cuda" if torch.cuda.is_available() else "cpu"


def random_inputs(plan: spotweld.Plan, seed: int = 0) -> dict[str, torch.Tensor]:
    """Laid out as the plan declares them. Quarters and small integers keep a contraction's sums exact."""
    generator = torch.Generator(plan.device).manual_seed(seed)
    tensors = {}
    for name, shape, dtype, strides, _, is_scalar in plan.inputs:
        if not is_scalar:
            x = torch.empty_strided(shape, strides, dtype=getattr(torch, dtype), device=plan.device)
            low, high = (0, 4) if name == "index" else (-4, 5) if x.numel() > 1 else (1, 5)
            values = torch.randint(low, high, shape, generator=generator, dtype=torch.int8, device=plan.device)
            tensors[name] = x.copy_(values / 4 if x.is_floating_point() else values)
    return tensors


def show(plan: spotweld.Plan, **scalars: float) -> None:
    print(plan)
    for name, y in plan(**random_inputs(plan), **scalars).items():
        print(f"{name}: {y.dtype} {tuple(y.shape)}, from {y.float().min():g} to {y.float().max():g}")


def run(graph: spotweld.Graph, **scalars: float) -> None:
    show(graph.compile(choose_device()), **scalars)
