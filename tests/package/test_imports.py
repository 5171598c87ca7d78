"""How the package's modules depend on each other, and on PyTorch's private names."""

import ast
import graphlib
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import spotweld
from spotweld import _torch

ROOT = Path(spotweld.__file__).parent
TREES = {
    ".".join(path.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__"): ast.parse(path.read_text())
    for path in ROOT.rglob("*.py")
}
GATES = ("spotweld._torch", "spotweld._fuse.dynamo.internals")


def imports(tree):
    """Dotted names, wherever the statement stands."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_there_is_no_import_cycle():
    modules = {*TREES, "spotweld._core"}
    edges = {
        module: {name if name in modules else name.rpartition(".")[0] for name in imports(tree)} & modules
        for module, tree in TREES.items()
    }
    assert "spotweld._fuse.dynamo" in edges["spotweld._fuse.region"]  # From inside a function.
    graphlib.TopologicalSorter(edges).prepare()


def own_names():
    names = {"_fields", "_replace", "_getframe", "_spotweld_region"}  # The first three are Python's.
    for module, tree in TREES.items():
        names.update(module.split("."))
        for node in ast.walk(tree) if module not in GATES else ():
            if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
                names.add(node.name)
            elif isinstance(node, (ast.Name, ast.Attribute)) and isinstance(node.ctx, ast.Store):
                names.add(getattr(node, "attr", None) or node.id)
    return names - set(vars(nn.Module()))


def private_names(tree, own):
    names = {node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute)} - own
    names |= {part for name in imports(tree) if name.startswith("torch") for part in name.split(".")}
    return {name for name in names if re.match("_[a-zA-Z]", name)}


def test_only_two_modules_use_private_names():
    own = own_names()
    assert {module for module, tree in TREES.items() if private_names(tree, own)} == set(GATES)


def test_each_private_name_exists(one_rank):
    stubs = (Path(torch.__file__).parent / "_C" / "__init__.pyi").read_text()
    for path in _torch.missing:  # A build for the CPU has CUDA's only in its stubs.
        assert torch.version.cuda is None and f"def {path.removeprefix('_C.')}(" in stubs and "_cuda_" in path
    conv = nn.Conv2d(1, 1, 1)
    state = [_torch.PARAMETERS, _torch.BUFFERS, _torch.CHILDREN, *_torch.HOOKS]
    overridden = ["_load_from_state_dict", "_replicate_for_data_parallel"]
    assert [name for name in (*state, _torch.COMPILED_CALL, *overridden) if not hasattr(conv, name)] == []
    assert all(hasattr(nn.modules.module, name) for name in _torch.GLOBAL_HOOKS)
    assert _torch.is_compiled_function(torch.compile(lambda: None))
    _torch.set_sequence_number(conv.weight.sin().grad_fn, 0)
    assert _torch.timeout(_torch.world()).total_seconds() > 0
    assert _torch.active_ddp() is None and not _torch.is_transformed()
    assert _torch.compiled_original(torch.compile(conv)) is conv
    with torch.device("cpu"):
        assert _torch.is_default_device(_torch.top_function_mode())


def test_a_missing_name_has_a_fallback_or_a_clear_error(monkeypatch):
    monkeypatch.delattr(torch._C._autograd, "_get_current_graph_task_keep_graph")
    monkeypatch.delattr(torch._C, "_has_storage")
    names = runpy.run_path(_torch.__file__)
    assert names["keeps_graph"]() is True
    with pytest.raises(RuntimeError, match=r"needs torch\._C\._has_storage"):
        names["has_storage"](torch.ones(1))


def test_the_package_imports_without_pytorch():
    code = "import sys; sys.modules['torch'] = None; import spotweld; spotweld.Graph()"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_first_backward_pass_makes_none_of_pytorchs_types():
    """PyTorch makes them under a C++ guard, on which two threads can deadlock."""
    script = (
        "from spotweld import _torch; before = set(object.__subclasses__()); _torch.is_wanted(None); "
        "assert set(object.__subclasses__()) <= before"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
