"""Files and pickles that a release wrote must load, and give the same results, in every later one."""

import pickle
from pathlib import Path

import pytest
import torch
from replaying import call, step

import spotweld

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/results.pt"))


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def folder(request):
    return request.param


def assert_same_results(plan, folder, graph):
    inputs, want = torch.load(folder / "results.pt")[graph]
    torch.testing.assert_close(call(plan, inputs), want)


def test_the_first_release_is_there():
    assert "0.1.0" in [folder.name for folder in RELEASES]


@pytest.mark.parametrize("name", ["graph.json", "plan_cpu.json"])
def test_a_graph(folder, name):
    assert_same_results(spotweld.Graph.load(folder / name).compile("cpu"), folder, "graph")


def test_a_plan_for_the_cpu(folder):
    assert_same_results(spotweld.load(folder / "plan_cpu.json"), folder, "graph")


def test_a_plan_for_a_gpu(folder, device):
    assert_same_results(spotweld.load(folder / "plan_sm_90.json", device), folder, "small_graph")


def test_a_pickled_plan(folder):
    assert_same_results(pickle.loads((folder / "plan.pickle").read_bytes()), folder, "graph")


@pytest.mark.parametrize("kind", ["Region", "LayerRegion", "StrictRegion"])
def test_a_pickled_model(folder, kind, plans):
    x, want = torch.load(folder / "results.pt")[kind]
    torch.testing.assert_close(step(torch.load(folder / f"{kind}.pt", weights_only=False), x), want)
    assert plans


def test_a_pickled_model_keeps_its_options(folder):
    x = torch.load(folder / "results.pt")["Region"][0]
    model, strict = (torch.load(folder / f"{kind}.pt", weights_only=False) for kind in ("Region", "StrictRegion"))
    assert [item.reason for item in spotweld.explain(model, x).unfused] == ["it is excluded"]
    with pytest.raises(spotweld.Error, match="strict=True"):
        strict.to("meta")(x.to("meta"))
