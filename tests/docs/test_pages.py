"""The README and the pages under docs/: their examples run, and their links and files exist."""

import ast
import doctest
import inspect
import json
import os
import re
import subprocess

import pytest
import torch

import spotweld
from support.pages import FENCE, ROOT, examples

PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in ROOT.glob("docs/*.md"))]
WALKTHROUGH = "docs/walkthrough.md"
RECIPES = "docs/recipes.md"  # tests/recipes runs these.
LANGUAGES = {"python", "cpp", "json", "sh", "cmake", ""}
SOURCES = (".ci", "benchmarks", "bindings", "examples", "include", "python", "src", "tests")
SIGNATURE = re.compile(r"([A-Z]\w+)\(.*\*,.*\)\n", re.DOTALL)

MODEL = """
from collections import OrderedDict
import spotweld, torch
from torch import nn

backbone = nn.Sequential(OrderedDict(stem=nn.Conv2d(8, 16, 3), norm=nn.BatchNorm2d(16), relu=nn.ReLU()))
model = nn.Sequential(OrderedDict(backbone=backbone, head=nn.Conv2d(16, 8, 1))).to(device)
x = torch.randn(4, 8, 9, 9, device=device)
"""
SHIPPED = f"""{MODEL}
backbone.append(nn.Conv2d(16, 16, 1).to(device))
batches = [x]
"""
# What a page takes for granted. It runs before each example, since an example may reuse a name for something else.
PRELUDES = {
    "README.md": f"""{SHIPPED}
images = torch.ones(32, 64, 56, 56, dtype=torch.float16, device=device)
weights = torch.ones(128, 64, 3, 3, dtype=torch.float16, device=device)
""",
    "docs/distributed.md": f"""{MODEL}
if device == "cpu":
    del backbone.norm  # PyTorch's DDP refuses a SyncBatchNorm there.
rank, world_size, image = 0, 1, torch.randn(2, 256, 6, 6)
""",
    "docs/export.md": SHIPPED,
    "docs/fuse.md": MODEL,
    "docs/gram.md": MODEL,
}


def prose(path):
    return FENCE.sub("", path.read_text())


def anchors(path):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.*)", prose(path), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def assert_signature(name, code):
    parameters = inspect.signature(getattr(spotweld.nn, name)).parameters.values()
    actual = inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in parameters])
    written, expected = (ast.unparse(ast.parse(f"def {text}: ...")) for text in (code.strip(), f"{name}{actual}"))
    assert written == expected


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page) and page not in (WALKTHROUGH, RECIPES)])
def test_its_examples_run(page, device, request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # Some write files.
    if page == "docs/distributed.md":
        request.getfixturevalue("one_rank")
    names = {"device": device}
    for code in examples(page):
        if signature := SIGNATURE.fullmatch(code.lstrip()):
            assert_signature(signature[1], code)
        else:
            exec(PRELUDES.get(page, ""), names)
            exec(compile(code.replace('"cuda"', f'"{device}"'), ROOT / page, "exec"), names)


def test_the_walkthrough_shows_real_output(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    names, outputs = {}, []
    for code in examples(WALKTHROUGH):
        exec(compile(code, ROOT / WALKTHROUGH, "exec"), names)
        outputs.append(capsys.readouterr().out)
    outputs += [source for name, source, *_ in names["plan"]._compiled.executable.kernels() if "_conv_" in name]
    for shown, real in zip(examples(WALKTHROUGH, ""), outputs, strict=True):
        assert doctest.OutputChecker().check_output(shown.strip(), real.strip(), doctest.ELLIPSIS), real


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page, "cpp")])
def test_its_cpp_examples_compile(page):
    """examples/graphs has whole programs, which CI also links and runs."""
    for code in examples(page, "cpp"):
        includes, _, body = code.partition(">\n\n")
        pointers = ", ".join(f"void* {name}" for name in ("x_pointer", "w_pointer", "y_pointer", "workspace", "stream"))
        command = [os.environ.get("CXX", "c++"), "-std=c++20", "-fsyntax-only", f"-I{ROOT}/include", "-xc++", "-"]
        subprocess.run(command, input=f"{includes}>\nvoid example({pointers}) {{\n{body}}}", text=True, check=True)


def test_the_file_formats_example_loads(tmp_path):
    (example,) = map(json.loads, examples("docs/file_format.md", "json"))
    del example["graph"]["checksum"], example["plan"]  # Their values are placeholders.
    (tmp_path / "graph.json").write_text(json.dumps(example))
    x = torch.ones(8, 64, dtype=torch.float16)
    assert torch.equal(spotweld.Graph.load(tmp_path / "graph.json").compile("cpu")(x=x)["y"], x / 2)


@pytest.mark.parametrize("page", PAGES)
def test_no_example_hides_behind_another_fence(page):
    assert {fence[1] for fence in FENCE.finditer((ROOT / page).read_text())} <= LANGUAGES
    assert not re.search("```|~~~", prose(ROOT / page))


@pytest.mark.parametrize("page", PAGES)
def test_its_links_resolve(page):
    def resolves(link):
        file, _, anchor = link.partition("#")
        target = (ROOT / page).parent / file if file else ROOT / page
        return target.exists() and (not anchor or anchor in anchors(target))

    links = re.findall(r"\]\((?!https?://)([^)\s]+)", prose(ROOT / page))
    assert [link for link in links if not resolves(link)] == []


def test_the_source_files_that_the_pages_name_exist():
    """A name may leave out leading folders."""
    paths = [path.as_posix() for folder in SOURCES for path in (ROOT / folder).rglob("*")]
    pattern = rf"(?<![\w/.])(?:(?:{'|'.join(map(re.escape, SOURCES))})/[\w/.]*\w|[\w/]+\.(?:py|cpp|hpp|cuh)\b)"
    names = {(page, name) for page in PAGES for name in re.findall(pattern, (ROOT / page).read_text())}
    assert {(page, name) for page, name in names if not any(path.endswith(f"/{name}") for path in paths)} == set()


def test_the_table_of_rewrites_has_the_planners_order():
    section = (ROOT / "docs/architecture.md").read_text().partition("## Rewrites")[2].partition("##")[0]
    assert re.findall(r"^\| `(\w+)`", section, re.MULTILINE) == spotweld._core.rewrite_names()


def test_the_readme_lists_every_page():
    assert set(re.findall(r"^\| \[.*?\]\((.*?)\)", prose(ROOT / "README.md"), re.MULTILINE)) == set(PAGES[1:])
