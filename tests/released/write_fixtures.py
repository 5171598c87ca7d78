"""Writes files and pickles with the installed release, and the results that they give, into the folder named.

A folder is written once, by its own release, and never again. The test reads every folder.
"""

import pickle
import sys
from pathlib import Path

import torch
from replaying import call, step
from torch import nn

import spotweld


def small_graph():
    """One kernel, since a plan for a GPU holds machine code."""
    g = spotweld.Graph()
    g.output("y", g.clamp(g.input("x", (2, 8), "float16") * g.scalar("gain"), -float("inf"), 1))
    return g


def graph():
    """Ops with every form of parameter."""
    g = spotweld.Graph()
    x, w = g.input("x", (1, 2, 5, 4), "float32", (40, 20, 4, 1)), g.input("w", (4, 1, 3, 2), "float32")
    y = g.gelu(g.conv(x, w, stride=(2, 1), padding=(1, 2), dilation=(1, 2), groups=2) + g.scalar("gain"))
    g.output("pooled", g.max_pool(y, 2) - g.avg_pool(y, 2))
    g.output("dw", g.gradient(y, w, g.input("dy", y.shape, "float32")))
    rows = g.reshape(x, (4, 10))
    g.output("products", g.mean(g.matmul(rows, g.transpose(rows, (1, 0))), 1))
    g.output("rounded", g.cast(rows * 0.1, "bfloat16") + g.index(rows, 1), "float32")
    return g


def models():
    def plain():
        return nn.Sequential(nn.Conv2d(2, 2, 3, padding=1), nn.BatchNorm2d(2), nn.ReLU(), nn.Conv2d(2, 2, 1))

    return {
        "Region": spotweld.fuse(plain(), exclude=["3"], rewrites={"gram": False}),
        "StrictRegion": spotweld.fuse(plain(), strict=True),
        "LayerRegion": nn.Sequential(
            spotweld.nn.BatchNorm2d(2, activation="relu"),
            spotweld.nn.Bottleneck(2, 2, 2, frozen_norm=True),
            spotweld.nn.SpatialBottleneck(2, 2, 2),
        ),
    }


def main(folder):
    torch.manual_seed(0)
    folder.mkdir()
    graph().save(folder / "graph.json")
    graph().compile("cpu").save(folder / "plan_cpu.json")
    small_graph().compile("sm_90").save(folder / "plan_sm_90.json")
    (folder / "plan.pickle").write_bytes(pickle.dumps(graph().compile("cpu"), protocol=4))

    results = {}
    for name, g in {"graph": graph(), "small_graph": small_graph()}.items():
        plan = g.compile("cpu")
        inputs = {
            x.name: 0.75 if x.is_scalar else torch.randn(x.shape).to(getattr(torch, x.dtype)) for x in plan.inputs
        }
        results[name] = inputs, call(plan, inputs)
    for name, model in models().items():
        torch.save(model.double(), folder / f"{name}.pt")
        x = torch.randn(2, 2, 3, 3, dtype=torch.float64)
        results[name] = x, step(model, x)
    torch.save(results, folder / "results.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
