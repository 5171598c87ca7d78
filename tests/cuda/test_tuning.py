"""A stored choice takes the candidate that it was made for, or none."""

import json
import re

import pytest

import spotweld


def convolution(batch=8):
    g = spotweld.Graph()
    g.output("y", g.conv(g.input("x", (batch, 64, 28, 28), "float16"), g.input("w", (128, 64, 1, 1), "float16")))
    return g


def kernel_of(plan):
    (name,) = re.findall(r"kernel (\w+)", str(plan))
    return name


def resaved(plan, path, **members):
    plan.save(path)
    file = json.loads(path.read_text())
    file["plan"] |= members
    path.write_text(json.dumps(file))
    return spotweld.load(path, "sm_90")


@pytest.fixture(scope="module")
def second(tmp_path_factory):
    """The second candidate's kernel and choices. A plan from another GPU gets choices too, without a GPU to tune on."""
    path = tmp_path_factory.mktemp("tuning") / "plan.json"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SPOTWELD_TILE_RANK", "1")
        plan = convolution().compile("sm_90")
    resaved(plan, path, built_for=f"{spotweld.__version__} sm_90 114 SMs").save(path)
    assert kernel_of(plan) != kernel_of(convolution().compile("sm_90"))
    return kernel_of(plan), json.loads(path.read_text())["plan"]["tuning"]


@pytest.fixture(params=["plan file", "tuning result"])
def compile_with(request, tmp_path, monkeypatch):
    def fingerprint(text):
        value = 0xCBF29CE484222325
        for byte in text.encode():
            value = (value ^ byte) * 0x100000001B3 % 2**64
        return f"{value:016x}"

    def from_the_cache(graph, choices):
        graph.save(tmp_path / "graph.json")
        checksum = json.loads((tmp_path / "graph.json").read_text())["graph"]["checksum"]
        key = f"spotweld tuning 1; {spotweld.__version__} sm_90 132 SMs; graph {checksum}\n"
        body = f"{key}{' '.join(map(str, choices))}\n"
        (tmp_path / f"{fingerprint(key)}.tuning").write_text(f"{body}#{fingerprint(body)}\n")
        monkeypatch.setenv("SPOTWELD_CACHE_DIR", str(tmp_path))
        return graph.compile("sm_90")

    def from_a_file(graph, choices):
        return resaved(graph.compile("sm_90"), tmp_path / "plan.json", tuning=choices, kernels=[])

    return from_a_file if request.param == "plan file" else from_the_cache


def test_a_choice_holds_wherever_the_cost_model_puts_its_candidate(second, compile_with, monkeypatch):
    kernel, choices = second
    assert kernel_of(compile_with(convolution(), choices)) == kernel
    monkeypatch.setenv("SPOTWELD_TILE_RANK", "2")
    assert kernel_of(compile_with(convolution(), choices)) == kernel


def test_a_choice_for_other_work_is_ignored(second, compile_with):
    kernel, choices = second
    untuned = kernel_of(convolution(batch=9).compile("sm_90"))
    assert kernel_of(compile_with(convolution(batch=9), choices)) == untuned != kernel


@pytest.mark.parametrize("positions", [[1], [7, 2]])
def test_positions_as_0_1_0_stored_them_open_and_are_ignored(compile_with, positions):
    untuned = kernel_of(convolution().compile("sm_90"))
    assert kernel_of(compile_with(convolution(), positions)) == untuned


def test_a_pruned_plan_keeps_the_choices_of_its_steps(tmp_path, monkeypatch):
    def input_gradient(plan):
        """Its kernel, once the filter's gradient and the forward pass are gone."""
        (step,) = plan._compiled.executable.pruned([2], [], [4]).steps()
        return step["name"]

    g = spotweld.Graph()
    x, w = g.input("x", (8, 64, 28, 28), "float16"), g.input("w", (128, 64, 3, 3), "float16")
    y = g.conv(x, w)
    dy = g.input("dy", y.shape, "float16")
    g.output("y", y)
    for name, leaf in {"dx": x, "dw": w}.items():
        attributes = {"name": name, "dtype": "float16", "strides": [], "backward": True}
        g._recording.add("output", [g.gradient(y, leaf, dy)._id], attributes)
    with monkeypatch.context() as patch:
        patch.setenv("SPOTWELD_TILE_RANK", "1")
        second = g.compile("sm_90")
        kernel = input_gradient(second)
    tuned = resaved(second, tmp_path / "plan.json", built_for=f"{spotweld.__version__} sm_90 114 SMs")
    assert input_gradient(tuned) == kernel != input_gradient(g.compile("sm_90"))
