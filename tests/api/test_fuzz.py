"""Random graphs, shapes, strides and types. Every one must compile, and agree with the naive evaluator."""

import pytest
from naive import RandomGraph
from rounding import check


def run(seed, device):
    graph = RandomGraph(seed)
    plan = graph.g.compile(device)
    for name, y in plan(**graph.arguments(plan)).items():
        check(f"seed {seed}\n{graph.g}\n{name}", y.cpu(), graph.outputs[name].want, graph.outputs[name].error)


@pytest.mark.parametrize("first", range(0, 1000, 100))
def test_on_the_cpu(first):
    for seed in range(first, first + 100):
        run(seed, "cpu")


@pytest.mark.gpu
@pytest.mark.parametrize("seed", [pytest.param(seed, marks=[pytest.mark.sanitize] * (seed < 6)) for seed in range(60)])
def test_on_the_gpu(seed):
    run(seed, "cuda")


def test_the_bounds_are_tight():
    values = [value for seed in range(100) for value in RandomGraph(seed).outputs.values()]
    assert sum(value.is_exact for value in values) > len(values) / 2
    assert sum(value.error.mean() <= 0.05 * value.want.abs().mean() for value in values) > 0.95 * len(values)
