"""Any inputs of any graph can be weights. What depends on them alone is then computed once."""

import random

import torch
from naive import RandomGraph
from rounding import check

import spotweld
from spotweld import _core


def holding(graph, weights, device="cpu"):
    """The other inputs are declared dense, as `export` does."""
    recording = _core.Recording()
    for op, operands, attributes in graph._recording.records:
        recording.add(op, operands, attributes | {"strides": []} if op == "input" else attributes)
    rows = {
        name: (str(x.dtype).removeprefix("torch."), x.shape, torch.empty(x.shape, dtype=x.dtype).copy_(x).view(-1))
        for name, x in weights.items()
    }
    return spotweld.Plan(recording.compile_with(device, {n: (*r[:2], r[2].view(torch.uint8)) for n, r in rows.items()}))


def steps(plan):
    return [" ".join(step["ops"]) for step in plan._compiled.executable.steps()]


def test_random_graphs(device):
    saved = 0
    for seed in range(300 if device == "cpu" else 30):
        graph = RandomGraph(seed)
        whole = graph.g.compile("cpu")
        arguments, draw = graph.arguments(whole), random.Random(seed)
        weights = {name: x for name, x in arguments.items() if torch.is_tensor(x) and draw.random() < 0.6}
        plan = holding(graph.g, weights, device)
        rest = graph.arguments(plan)
        assert rest.keys() == arguments.keys() - weights.keys()
        for name, y in plan(**rest).items():
            y = torch.as_tensor(y).cpu()
            check(f"seed {seed}\n{graph.g}\n{name}", y, graph.outputs[name].want, graph.outputs[name].error)
        saved += len(steps(plan)) < len(steps(whole))
    assert saved > seed / 10


def test_weights_are_scaled_and_rounded_to_8_bits_once(device):
    g = spotweld.Graph()
    x, w = g.input("x", (2, 16, 5, 5), "int8"), g.input("w", (32, 16, 3, 3), "float32")
    scale = g.absmax(w, [1, 2, 3]) / 127
    g.output("y", g.conv(x, g.cast(w / scale, "int8")) * g.reshape(scale, (-1, 1, 1)))
    image, weights = torch.randint(-9, 9, x.shape, dtype=torch.int8, device=device), torch.randn(w.shape)
    plan = holding(g, {"w": weights}, device)
    assert steps(plan) == ["conv mul"] == steps(holding(g, {"w": weights}, "sm_90"))
    assert torch.equal(plan(x=image)["y"], g.compile(device)(x=image, w=weights.to(device))["y"])


def test_what_depends_on_a_scalar_is_computed_at_each_call():
    g = spotweld.Graph()
    x, w = g.input("x", (2, 8), "float32"), g.input("w", (8, 4), "float32")
    g.output("y", g.matmul(x, w * g.scalar("gain")))
    plan = holding(g, {"w": torch.ones(8, 4)})
    assert [plan(x=torch.ones(2, 8), gain=gain)["y"].unique().item() for gain in (1, 3)] == [8, 24]
