"""Graphs and plans on disk: what loads, what is planned again, and what each fault says."""

import json
import math
import os
import re
import subprocess
import sys

import pytest
import torch
from naive import RandomGraph

import spotweld

X = torch.tensor([[-2.0, 0.5, 4.0]])


def make_graph():
    g = spotweld.Graph()
    g.output("y", g.clamp(g.input("x", (1, 3), "float32") * 0.5, -math.inf, 1))
    return g


@pytest.fixture
def path(tmp_path):
    make_graph().compile("cpu").save(tmp_path / "plan.json")
    return tmp_path / "plan.json"


def assert_right(plan):
    assert plan(x=X.to(plan.device))["y"].tolist() == [[-1, 0.25, 1]]


def edit(path, change):
    file = json.loads(path.read_text())
    change(file)
    path.write_text(json.dumps(file))


def in_a_new_process(program, cache):
    """Returns its output. Any kernel that it compiles lands in `cache`."""
    command = [sys.executable, "-c", f"import spotweld\n{program}"]
    return subprocess.check_output(command, env=os.environ | {"SPOTWELD_CACHE_DIR": str(cache)}, text=True)


def test_graphs_survive_a_round_trip(tmp_path):
    for seed in range(40):
        g = RandomGraph(seed).g
        g.save(tmp_path / "graph.json")
        assert str(spotweld.Graph.load(tmp_path / "graph.json")) == str(g)


def test_every_number_and_name_survives(tmp_path):
    g, numbers = spotweld.Graph(), [-0.0, 0.1, 1e300, 5e-324, 2.0**63, math.inf, -math.inf, math.nan]
    x = g.input('"x\\\n\u00e9', (), "float64")
    for i, number in enumerate(numbers):
        g.output(f"y{i}", x * number)
    g.save(tmp_path / "graph.json")
    edit(tmp_path / "graph.json", lambda file: None)
    outputs = spotweld.load(tmp_path / "graph.json", "cpu")(**{'"x\\\n\u00e9': torch.ones((), dtype=torch.float64)})
    assert [repr(y.item()) for y in outputs.values()] == [repr(number) for number in numbers]


def test_a_file_of_version_1_keeps_loading(tmp_path):
    (
        tmp_path / "old.json"
    ).write_text("""{"format": "spotweld", "version": 1, "graph": {"checksum": "7f6fa2cb38f0bb83", "ops": [
      {"op": "input", "operands": [], "dtype": "float32", "name": "x", "shape": [1, 3], "strides": []},
      {"op": "constant", "operands": [], "dtype": "float32", "value": 0.5},
      {"op": "mul", "operands": [0, 1]},
      {"op": "constant", "operands": [], "dtype": "float32", "value": "-inf"},
      {"op": "constant", "operands": [], "dtype": "int32", "value": 1},
      {"op": "clamp", "operands": [2, 3, 4]},
      {"op": "output", "operands": [5], "dtype": "float32", "name": "y", "strides": []}]},
    "plan": {"device": "cpu", "workspace_limit": -1, "built_for": "0.1.0 cpu", "tuning": [], "kernels": []}}""")
    assert_right(spotweld.load(tmp_path / "old.json"))


def test_spelling_does_not_matter(path):
    text = json.dumps(json.loads(path.read_text()), indent="\t", sort_keys=True)
    path.write_bytes(b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode())
    assert_right(spotweld.load(path))
    assert_right(spotweld.Graph.load(path).compile("cpu"))


def test_every_cut_is_named(path):
    whole = path.read_bytes().rstrip()
    for size in range(1, len(whole)):
        path.write_bytes(whole[:size])
        with pytest.raises(spotweld.Error, match=f"plan.json: it is cut off after {size} bytes"):
            spotweld.load(path)


def test_no_flipped_bit_changes_a_result(path):
    whole, refused = path.read_bytes(), 0
    for at in range(len(whole)):
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 1 << at % 8]) + whole[at + 1 :])
        try:
            plan = spotweld.load(path)
        except spotweld.Error:
            refused += 1
        else:
            assert_right(plan)
    assert refused > 0.9 * len(whole)


def unsigned(text):
    return re.sub(r'"checksum": "\w+",', "", text)


FAULTS = [
    (lambda text: "", "it is empty"),
    (lambda text: "[1]", "it is not a Spotweld graph or plan"),
    (lambda text: text.replace('"version": 1', '"version": 3, "new": 0'), "its version is 3, newer than"),
    (lambda text: text.replace(":", ";", 1), "it is damaged: not JSON at byte 13"),
    (lambda text: text.replace("0.5", "0.6"), "it is damaged: the graph does not match its checksum"),
    (lambda text: text.replace('"tuning": []', '"tuning": [-1]'), '"tuning" has a value that is not an integer'),
    (lambda text: unsigned(text).replace('"mul"', '"fft"'), 'there is no op named "fft"'),
    (lambda text: unsigned(text).replace("[0, 1]", "[0, 2]"), "operand 2 is not an earlier tensor"),
    (lambda text: unsigned(text).replace("[0, 1]", '[0, 1], "alpha": 2'), 'mul: it has no attribute "alpha"'),
    (lambda text: unsigned(text).replace("[1, 3]", str([1] * 9)), "rank 9 is above the limit of 8"),
    (lambda text: text.replace('"ops": [', '"ops": [' + "{}," * 100_000), "above the limit of 100000"),
    (lambda text: "[" * 65 + "]" * 65, "deeper than the limit of 64"),
    (lambda text: "[" + "0," * 7_000_000, "more values than"),
]


@pytest.mark.parametrize(("fault", "message"), FAULTS, ids=[message for _, message in FAULTS])
def test_a_fault_is_named(fault, message, path):
    path.write_text(fault(path.read_text()))
    for load in (spotweld.load, spotweld.Graph.load):
        with pytest.raises(spotweld.Error, match=f"load .*plan.json: .*{re.escape(message)}"):
            load(path)


def test_paths_that_hold_no_plan(path):
    os.truncate(path, 256 * 2**20 + 1)
    make_graph().save(path.with_name("graph.json"))
    causes = {"plan.json": "limit of 256 MB", "none": "No such file", "": "directory", "graph.json": "but no plan"}
    for name, cause in causes.items():
        with pytest.raises(spotweld.Error, match=cause):
            spotweld.load(path.parent / name)


def test_a_failed_save_leaves_the_old_file(path):
    program = f"""
import resource
g = spotweld.Graph.load({str(path)!r})
resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
try:
    g.save({str(path)!r})
except spotweld.Error as error:
    print(error)
"""
    assert "File too large" in in_a_new_process(program, path.parent)
    assert list(path.parent.iterdir()) == [path]
    assert_right(spotweld.load(path))


@pytest.mark.parametrize("target", ["sm_90", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_new_process_compiles_nothing(target, path):
    cache = path.parent / "cache"
    make_graph().compile(target).save(path)
    program = f"print(spotweld.load({str(path)!r}, {target!r}))"
    assert "kernel spotweld_" in in_a_new_process(program, cache)
    assert not cache.exists()

    # Another release, or another GPU, must not trust the kernels.
    edit(path, lambda file: file["plan"].update(built_for="0.0.1 sm_80 108 SMs"))
    assert "kernel spotweld_" in in_a_new_process(program, cache)
    assert list(cache.glob("*.kernel"))


def test_a_plan_for_another_device_is_planned_again(path, device):
    make_graph().compile("sm_80").save(path)
    assert_right(spotweld.load(path, device))


def test_a_damaged_kernel_is_named(path):
    make_graph().compile("sm_80").save(path)
    path.write_text(path.read_text().replace('"cubin": "f0VM', '"cubin": "f0VN'))
    with pytest.raises(spotweld.Error, match=r"kernel spotweld_\w+ does not match its checksum"):
        spotweld.load(path, "sm_80")


def test_the_cpu_has_nothing_to_tune():
    assert_right(make_graph().compile("cpu").autotune())
    with pytest.raises(spotweld.Error, match="not for a device"):
        make_graph().compile("sm_80").autotune()


def refuse_for_its_workspace(path):
    """Plans for an H100 up to the point of compiling, and saves the graph."""
    g = spotweld.Graph()
    g.output("y", g.sum(g.input("x", (4096, 24), "float32"), 0))
    g.save(path)
    with pytest.raises(spotweld.Error, match=r"needs a workspace of \d+ bytes, above the limit of 0"):
        g.compile("sm_90", workspace_limit=0)


def test_a_plan_over_its_workspace_limit_compiles_nothing(path, monkeypatch):
    monkeypatch.setenv("SPOTWELD_DUMP_DIR", str(path.parent / "dump"))
    refuse_for_its_workspace(path)
    assert not (path.parent / "dump").exists()


def test_reading_a_tuning_result_counts_as_a_use(path, monkeypatch):
    monkeypatch.setenv("SPOTWELD_CACHE_DIR", str(path.parent))
    refuse_for_its_workspace(path)
    checksum = json.loads(path.read_text())["graph"]["checksum"]
    name = 0xCBF29CE484222325
    for byte in f"spotweld tuning 1; {spotweld.__version__} sm_90 132 SMs; graph {checksum}\n".encode():
        name = (name ^ byte) * 0x100000001B3 % 2**64
    entry = path.parent / f"{name:016x}.tuning"
    entry.touch()
    future = entry.stat().st_mtime + 1000  # Under relatime, a mere read leaves this alone.
    os.utime(entry, (future, 0))
    refuse_for_its_workspace(path)
    assert entry.stat().st_atime < future - 500


@pytest.mark.gpu
def test_tuning_is_remembered(tmp_path, monkeypatch):
    monkeypatch.setenv("SPOTWELD_CACHE_DIR", str(tmp_path))
    g = spotweld.Graph()
    g.output("y", g.conv(g.input("x", (8, 64, 28, 28), "float16"), g.input("w", (128, 64, 1, 1), "float16")))

    def ranks(plan):
        plan.save(tmp_path / "plan.json")
        return json.loads((tmp_path / "plan.json").read_text())["plan"]["tuning"]

    assert ranks(g.compile("cuda")) == []
    plan = g.compile("cuda").autotune()
    inputs = {x.name: torch.ones(x.shape).half().cuda().to(memory_format=torch.channels_last) for x in plan.inputs}
    assert plan(**inputs)["y"].eq(64).all()
    assert ranks(g.compile("cuda")) == (tuned := ranks(plan)) != []

    (entry,) = tmp_path.glob("*.tuning")
    entry.write_bytes(entry.read_bytes()[:-3])
    assert ranks(spotweld.load(tmp_path / "plan.json")) == tuned
    assert ranks(g.compile("cuda")) == []
