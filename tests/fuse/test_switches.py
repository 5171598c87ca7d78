"""`strict`, `exclude`, `unfuse` and SPOTWELD_DISABLE."""

import copy
import io
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import spotweld
from spotweld._fuse.region import Region
from support.comparison import EXACT, Net, assert_one_plan, assert_same_step, block, randn, twins
from support.marks import NEEDS_TORCHSCRIPT

X = (2, 4, 5, 5)


def is_fused(model):
    y = model(randn(*X))
    return y.grad_fn.name() == "_FusedBackward"


class Untraceable(nn.Conv2d):
    def forward(self, x):
        return super().forward(x) * x.detach().abs().max().item()


def patched(conv):
    conv.forward = lambda x: -nn.Conv2d.forward(conv, x)
    return conv


STRAYS = {
    "an op that is refused": (lambda: nn.ConvTranspose2d(4, 4, 1, groups=2), "conv_transpose2d"),
    "a norm": (lambda: nn.GroupNorm(2, 4, eps=-1e-9), "group_norm"),
    "a forward that is not plain": (lambda: Untraceable(4, 4, 1, groups=2), "conv2d"),
    "a replaced forward": (lambda: patched(nn.Conv2d(4, 4, 1, groups=2)), "conv2d"),
}


@pytest.mark.parametrize("stray", STRAYS)
def test_strict_names_what_stays_in_pytorch_and_keeps_the_buffers(stray):
    make, op = STRAYS[stray]
    model = spotweld.fuse(nn.Sequential(block(), nn.Sequential(make()), block(), make()).double(), strict=True)
    before = copy.deepcopy(model.state_dict())
    for _ in range(2):
        with pytest.raises(spotweld.Error, match=rf"strict=True.*\n.*\n +1\.0 +{op} .*\n +3 +{op} .*$"):
            model(randn(*X))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    spotweld.fuse(model, strict=True, exclude=["1", "3"])(randn(*X))
    assert model[0][1].num_batches_tracked == 1


def test_strict_allows_other_ops_and_hooks():
    fused, plain = twins(nn.Sequential(block(), nn.LogSoftmax(1), block()), strict=True)
    assert_same_step(fused, plain, randn(*X))
    for model in (fused, plain):
        model[2][0].register_forward_hook(lambda _, x, y: 2 * y)
    assert_same_step(fused, plain, randn(*X))
    assert is_fused(fused)


def test_strict_sees_a_later_change_and_survives_a_copy():
    model = spotweld.fuse(block().double(), strict=True)
    assert is_fused(model)
    model.append(nn.GroupNorm(2, 4, eps=-1e-9).double())
    for subject in (model, pickle.loads(pickle.dumps(model))):
        with pytest.raises(spotweld.Error, match="group_norm"):
            subject(randn(*X))
    assert [item.op for item in spotweld.explain(model, randn(*X)).unfused] == ["group_norm"]
    assert not is_fused(spotweld.fuse(model))


def test_exclude_leaves_a_submodule_to_pytorch_and_fuses_around_it():
    fused, plain = twins(nn.Sequential(*[block() for _ in range(12)]), exclude=["1"])
    assert not any("forward" in vars(module) for module in fused[1].modules())
    for model in (fused, copy.deepcopy(fused)):
        report = spotweld.explain(model, randn(*X))
        assert [len(plan.ops) for plan in report.plans] == [5, 50]
        assert [(item.module, item.reason) for item in report.unfused] == [
            (f"1.{i}", "it is excluded") for i in range(5)
        ]
    assert_same_step(fused, plain, randn(*X))
    assert_one_plan(spotweld.fuse(fused), randn(*X))


def test_exclude_holds_under_every_name_and_in_a_part_that_is_called_alone():
    shared = block()
    model = spotweld.fuse(nn.Sequential(nn.Sequential(block(), shared), shared).double(), exclude=["1"])
    assert not is_fused(model[0])
    assert [len(plan.ops) for plan in spotweld.explain(model, randn(*X)).plans] == [5]


@pytest.mark.parametrize(
    ("exclude", "error", "message"),
    [
        (["0", "head"], spotweld.Error, "cannot exclude 'head'"),
        (["0.weight"], spotweld.Error, r"cannot exclude '0\.weight'"),
        ("0", TypeError, r"a list of names, such as \['0'\]"),
        ([nn.ReLU()], TypeError, "names of submodules, got a ReLU"),
    ],
)
def test_a_bad_exclusion_changes_nothing(exclude, error, message):
    model = block()
    with pytest.raises(error, match=message):
        spotweld.fuse(model, exclude=exclude)
    assert not any("forward" in vars(module) for module in model.modules())


@pytest.fixture
def unfused():
    """A model that has been fused, run and unfused, and one that never was."""
    fused, plain = twins(nn.Sequential(block(), nn.ReLU()).eval(), strict=True)
    assert is_fused(fused)
    assert spotweld.unfuse(fused) is fused
    return fused, plain


def test_an_unfused_model_pickles_without_spotweld(unfused):
    model, plain = unfused
    assert [list(vars(module)) for module in model.modules()] == [list(vars(module)) for module in plain.modules()]
    assert b"spotweld" not in pickle.dumps(model)
    assert not is_fused(model)
    assert is_fused(spotweld.fuse(model))


@NEEDS_TORCHSCRIPT
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_an_unfused_model_scripts(unfused):
    x = randn(*X)
    torch.testing.assert_close(torch.jit.script(unfused[0])(x), unfused[1](x), **EXACT)


def test_an_unfused_model_exports_to_onnx(unfused):
    from onnx.reference import ReferenceEvaluator

    model, plain, x = unfused[0].float(), unfused[1].float(), torch.randn(X)
    proto = torch.onnx.export(model, (x,), input_names=["x"], dynamo=True, optimize=False, verbose=False).model_proto
    assert b"_fuse" not in proto.SerializeToString()
    (y,) = ReferenceEvaluator(proto).run(None, {"x": x.numpy()})
    torch.testing.assert_close(torch.from_numpy(y), plain(x))


def test_unfuse_keeps_a_forward_of_the_users():
    conv = patched(nn.Conv2d(4, 4, 1))
    forward = conv.forward
    assert spotweld.unfuse(spotweld.fuse(conv)).forward is forward


def test_a_root_whose_forward_was_replaced():
    fused, plain = (patched(model) for model in twins(nn.Conv2d(4, 4, 1)))
    assert_one_plan(spotweld.fuse(spotweld.fuse(fused)), randn(*X))
    assert_same_step(fused, plain, randn(*X))
    with pytest.raises(spotweld.Error, match="it is grouped"):
        spotweld.fuse(patched(nn.Conv2d(4, 4, 1, groups=2)), strict=True)(torch.randn(X))


@pytest.mark.parametrize("strict", [False, True])
def test_disabled_holds_for_one_thread(strict):
    model = spotweld.fuse(block().double(), strict=strict)
    with spotweld.disabled(), ThreadPoolExecutor(1) as pool:
        with spotweld.disabled():
            assert not is_fused(model)
        assert not is_fused(model) and pool.submit(is_fused, model).result()
    assert is_fused(model)


def test_disabled_inside_a_forward(plans):
    def forward(m, x):
        y = m[0](x)
        with spotweld.disabled():
            return m[1](y).relu()

    assert_same_step(*twins(Net(lambda m, x: forward(m.blocks, x), blocks=nn.Sequential(block(), block()))), randn(*X))
    assert [len(plan.backward.leaves) for plan in plans] == [1 + len(list(block().parameters()))]


def test_the_environment_turns_fusion_off(monkeypatch):
    saved = pickle.dumps(spotweld.fuse(block().double(), strict=True))
    monkeypatch.setenv("SPOTWELD_DISABLE", "1")
    model = spotweld.fuse(block().double(), strict=True)
    assert b"spotweld" not in pickle.dumps(model)
    assert not is_fused(pickle.loads(saved))
    assert {item.reason for item in spotweld.explain(model, randn(*X)).unfused} == {"SPOTWELD_DISABLE is set"}
    monkeypatch.setenv("SPOTWELD_DISABLE", "0")
    assert is_fused(pickle.loads(saved))


def test_a_model_that_version_0_1_saved():
    class OldPickler(pickle.Pickler):
        def reducer_override(self, value):
            return (Region, (value.module, value.rewrites)) if isinstance(value, Region) else NotImplemented

    fused, plain = twins(block())
    file = io.BytesIO()
    OldPickler(file, protocol=2).dump(fused)
    assert b"spotweld._fuse.region\nRegion\n" in file.getvalue()
    loaded = pickle.loads(file.getvalue())
    assert_same_step(loaded, plain, randn(*X))
    assert is_fused(loaded)
