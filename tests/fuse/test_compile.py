"""`torch.compile(spotweld.fuse(model))`: plans run inside the compiled graph, and the compiler takes the rest."""

import contextlib
import copy
import importlib
import itertools
import sys
import warnings
from types import FunctionType

import pytest
import torch
import torch._inductor.config
from torch import nn
from torch._inductor.exc import OperatorIssue
from torch._inductor.ir import FallbackKernel
from torch.autograd import forward_ad
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import spotweld
from support.comparison import EXACT, Net, assert_same_step, block, randn, step, twins
from support.modules import disturb

SERIAL = itertools.count()


@pytest.fixture(autouse=True)
def forget_compiled_code():
    torch.compiler.reset()


def compiled_twins(model, backend="aot_eager", fullgraph=True, dynamic=None, **options):
    fused, plain = twins(model, **options)
    fused.compile(backend=backend, fullgraph=fullgraph, dynamic=dynamic)
    return fused, plain


def assert_same(fused, plain, *inputs):
    torch.testing.assert_close(step(fused, *inputs), step(plain, *inputs), **EXACT)


def mixed():
    """Two plans, around ops that Spotweld does not know."""

    def forward(m, x):
        y = m.first(x)
        return 2 - m.second(y.atan() + y) / 3

    return Net(forward, first=block(8), second=block(8))


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@torch._inductor.config.patch({"cpp.vec_isa_ok": False, "cpp_cache_precompile_headers": False})  # These take long.
def test_plans_run_inside_one_graph(backend, plans):
    models = compiled_twins(mixed(), backend)
    for _ in range(2):
        assert_same(*models, randn(3, 8, 5, 5))
    assert len(plans) == 4 and len(set(plans)) == 2


@torch.no_grad()
@torch._inductor.config.patch({"cpp.vec_isa_ok": False, "fx_graph_cache": False})
def test_inductor_describes_a_chain_of_plans_briefly(monkeypatch):
    def forward(m, x):
        for grouped, dense in zip(m.grouped, m.dense, strict=True):
            x = (dense(grouped(x)) + x).relu()
        return x

    texts, create = [], FallbackKernel.create.__func__

    def create_and_describe(kind, *args, **kwargs):
        texts.append(str(args))
        return create(kind, *args, **kwargs)

    monkeypatch.setattr(FallbackKernel, "create", classmethod(create_and_describe))
    monkeypatch.setattr(OperatorIssue, "operator_str", None)  # It describes an operator that is new to Inductor.
    layers = [nn.ModuleList(nn.Conv2d(4, 4, 1, groups=groups, bias=False) for _ in range(6)) for groups in (2, 1)]
    models = compiled_twins(Net(forward, grouped=layers[0], dense=layers[1]), "inductor")
    assert_same(*models, randn(3, 4, 5, 5))
    assert len(texts) == 6 and len(texts[-1]) < 2 * len(texts[1])


def test_without_the_bridge_the_compiler_gets_the_plain_model(monkeypatch, plans):
    bridge = importlib.import_module("spotweld._fuse.dynamo")
    with monkeypatch.context() as patch:
        patch.setattr(bridge, "traced_forward", bridge.traced_forward)  # To be put back.
        patch.delattr(bridge, "internals")
        for name in ("internals", "marking"):
            patch.delitem(sys.modules, f"{bridge.__name__}.{name}")
        with monkeypatch.context() as older, pytest.warns(UserWarning, match="gets the plain model.*skip_code"):
            older.delattr(torch._dynamo.eval_frame, "skip_code")
            importlib.reload(bridge)
        assert_same(*compiled_twins(block()), randn(3, 4, 5, 5))
    assert not plans


def test_changes_of_mode_and_weights(plans):
    models, x = compiled_twins(block()), randn(3, 4, 5, 5)
    for training, grad in [(True, True), (False, True), (False, False), (True, False), (True, True)]:
        for model in models:
            model.train(training)[0].weight.data.mul_(1.5)
        with torch.set_grad_enabled(grad):
            assert_same(*models, x)
    assert len(plans) == 5


def test_a_misaligned_input(plans):
    models, memory = compiled_twins(block()), randn(301, grad=False)
    for start in (0, 1):
        assert_same(*models, memory[start : start + 300].view(3, 4, 5, 5))
    assert len(plans) == 2


def test_two_calls_and_a_retained_graph(plans):
    x, results = randn(3, 4, 5, 5), []
    for model in compiled_twins(Net(lambda m, x: m.block(x).atan() * m.block(x), block=block().eval())):
        y = model(x).sin().sum()
        results.append([torch.autograd.grad(y, [x, *model.parameters()], retain_graph=True) for _ in range(2)])
    torch.testing.assert_close(*results, **EXACT)
    assert len(plans) == 2


def test_a_compiled_function_fuses_only_the_fused_model(plans):
    (fused, plain), other, x = twins(block()), block().double().eval(), randn(3, 4, 5, 5)
    got = torch.compile(lambda x: other(fused(other(x))), backend="aot_eager", fullgraph=True)(x)
    torch.testing.assert_close(got, other(plain(other(x))), **EXACT)
    assert [len(plan.backward.leaves) for plan in plans] == [1 + len(list(fused.parameters()))]


def test_excluded_modules_stay_with_the_compiler(plans):
    models = compiled_twins(nn.Sequential(block(), nn.Sequential(block(), block())), exclude=["1.0"])
    assert_same(*models, randn(3, 4, 5, 5))
    assert [len(plan.backward.leaves) for plan in plans] == [1 + len(list(block().parameters()))] * 2


@pytest.mark.parametrize("model", [nn.Conv2d(4, 4, 1), nn.Sequential(nn.BatchNorm2d(4), nn.ReLU())])
def test_the_compiler_keeps_what_has_no_contraction_to_fuse_with(model, plans):
    assert_same(*compiled_twins(model), randn(3, 4, 5, 5))
    assert not plans


def test_new_sizes_get_plans_for_half_of_dynamos_recompilations(plans):
    models, counts = compiled_twins(block()), []
    with torch._dynamo.config.patch(recompile_limit=4):
        for batch in (3, 2, 4, 5, 6, 7):
            assert_same(*models, randn(batch, 4, 5, 5))
            counts.append(len(plans))
    assert counts == [1, 2, 2, 2, 2, 2]


@torch.no_grad()
def test_new_sizes_leave_recompilations_for_other_causes():
    models = compiled_twins(nn.Sequential(nn.Conv2d(4, 4, 1), nn.ReLU()))
    for batch in (2, 3, 4, 5, 6, 7, 8, 1):
        assert_same(*models, randn(batch, 4, 5, 5, grad=False))
    for batch in (2, 1):
        assert_same(*models, randn(batch, 4, 5, 5))


@torch.no_grad()
def test_sizes_stay_dynamic_where_there_is_no_plan():
    models = compiled_twins(nn.Conv2d(4, 4, 1))
    for batch, stance in [(2, "default"), (3, "default"), (4, "fail_on_recompile")]:
        with torch.compiler.set_stance(stance):
            assert_same(*models, randn(batch, 4, 5, 5))


def test_dynamic_sizes_stay_dynamic(plans):
    models = compiled_twins(block(), dynamic=True)
    assert_same(*models, randn(3, 4, 5, 5))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same(*models, randn(2, 4, 6, 6))
    assert not plans


def test_graph_breaks(plans):
    def forward(m, x):
        y = m.layers(x)
        return y * y.detach().abs().max().tolist() ** -1

    layers = [nn.Sequential(nn.Conv2d(4, 4, 2 * size + 1, padding=size), nn.Tanh()) for size in range(12)]
    model = nn.Sequential(*[Net(forward, layers=each) for each in layers])
    assert_same(*compiled_twins(model, fullgraph=False), randn(3, 4, 5, 5))
    assert plans


def of_its_own_class(forward):
    """A block with new code, as if it had been written out again."""
    forward = FunctionType(forward.__code__.replace(co_name=f"forward_{next(SERIAL)}"), globals())
    model = type(forward.__name__, (nn.Module,), {"forward": forward})()
    model.layers = nn.Sequential(nn.Conv2d(4, 4, 1), nn.Tanh())
    return model


@pytest.mark.parametrize("strict", [False, True])
@torch._dynamo.config.patch(recompile_limit=2)
def test_each_model_has_its_own_limit_of_graphs(strict, plans):
    for _ in range(3):
        models = compiled_twins(of_its_own_class(lambda m, x: m.layers(x)), strict=strict)
        assert_same(*models, randn(3, 4, 5, 5))
    assert len(plans) == 3


@torch._dynamo.config.patch(recompile_limit=2, fail_on_recompile_limit_hit=True)
def test_graph_breaks_use_up_no_shared_limit(plans):
    for _ in range(3):
        model = of_its_own_class(lambda m, x: (torch._dynamo.graph_break(), m.layers(x))[1])
        assert_same(*compiled_twins(model, fullgraph=False), randn(3, 4, 5, 5))
    assert len(plans) == 3


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
@torch._dynamo.config.patch(recompile_limit=2, fail_on_recompile_limit_hit=True)
def test_compiled_parts_of_a_forward_that_is_not(backend, plans):
    def broken(y):
        y = y.atan()
        torch._dynamo.graph_break()
        return y * y.relu()

    function = torch.compile(broken, backend=backend)
    model = Net(lambda m, x: function(m.first(m.compiled(m.first(x)).relu())) + x, first=block(), compiled=block())
    fused, plain = twins(model)
    fused.compiled.compile(backend=backend, fullgraph=True)
    for _ in range(4):
        assert_same(fused, plain, randn(3, 4, 5, 5))
    assert len(plans) >= 4 * (2 if backend == "eager" else 3)


def test_disabled_reaches_compiled_code(plans):
    models = compiled_twins(block())
    for context in (contextlib.nullcontext, spotweld.disabled, contextlib.nullcontext):
        with context():
            assert_same(*models, randn(3, 4, 5, 5))
    assert len(plans) == 2


def test_explain_and_verify_look_through_the_compiler():
    model, x = torch.compile(spotweld.fuse(block().double()), backend="aot_eager"), randn(3, 4, 5, 5)
    report = spotweld.explain(model, x)
    assert [plan.ops for plan in report.plans] == [plan.ops for plan in spotweld.explain(model._orig_mod, x).plans]
    assert report.plans and not report.unfused
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "verify: nothing is fused")
        spotweld.verify(model, x)


def with_feature():
    return Net(lambda m, x: (y := m.first(x), m.last(y) + y.atan()), first=block(), last=block())


def gradients_at_a_feature(model, x):
    feature, y = model(x)
    (first,) = torch.autograd.grad(y.sin().sum(), feature, create_graph=True)
    return first.detach(), torch.autograd.grad(first.square().sum(), x)[0]


def test_the_eager_backend_keeps_all_of_autograd(plans):
    x = randn(3, 4, 5, 5)
    torch.testing.assert_close(
        *[gradients_at_a_feature(m, x) for m in compiled_twins(with_feature(), "eager")], **EXACT
    )
    assert not plans


@torch._dynamo.config.patch(trace_autograd_ops=True)
def test_a_graph_that_differentiates_itself():
    (fused, plain), x = twins(with_feature().eval()), randn(3, 4, 5, 5)
    got = torch.compile(gradients_at_a_feature, backend="aot_eager", fullgraph=True)(fused, x)
    torch.testing.assert_close(got, gradients_at_a_feature(plain, x), **EXACT)


def test_forward_mode_in_the_graph():
    def tangent(m, x):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(m.layers(forward_ad.make_dual(x, x.sin()))).tangent

    model = Net(tangent, layers=nn.Sequential(nn.Conv2d(4, 4, 1), nn.Tanh()))
    (fused, plain), x = compiled_twins(model), randn(3, 4, 5, 5, grad=False)
    torch.testing.assert_close(fused(x), plain(x), **EXACT)


def test_a_detached_branch_adds_nothing_to_the_gradients(plans):
    model = Net(lambda m, x: (y := m.block(x), (y * 0).sqrt().detach()), block=block())
    assert_same(*compiled_twins(model), randn(3, 4, 5, 5))
    assert len(plans) == 1


def test_annotated_ops_stay_with_the_compiler(plans):
    def forward(m, x):
        with torch.fx.traceback.annotate({"stage": 0}):
            y = m.first(x)
        return m.last(y)

    assert_same(*compiled_twins(Net(forward, first=block(), last=block())), randn(3, 4, 5, 5))
    assert [len(plan.backward.leaves) for plan in plans] == [1 + len(list(block().parameters()))]


@torch._functorch.config.patch(bundled_autograd_cache=True)  # As `aot_compile` sets it.
def test_precompiled_code_has_no_plan(plans):
    assert_same(*compiled_twins(block()), randn(3, 4, 5, 5))
    assert not plans


def test_a_checkpoint_updates_statistics_as_under_the_compiler_alone():
    model = Net(lambda m, x: m.last(checkpoint(m.first, x, use_reentrant=False)), first=block(), last=block())
    fused, plain = compiled_twins(model)
    plain.compile(backend="aot_eager", fullgraph=True)
    assert_same(fused, plain, randn(3, 4, 5, 5))


def test_under_autocast_the_compiler_keeps_the_fp32_ends(plans):
    mlp, gain = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 8)), nn.Parameter(torch.randn(8))
    inner = Net(lambda m, x: x + m.gain * m.mlp(x.sign()), mlp=mlp, gain=gain)
    for parameter in inner.parameters():  # Small integers are exact in bf16.
        parameter.data.random_(-1, 2)
    plain = Net(torch.autocast("cpu", torch.bfloat16)(lambda m, x: m.inner(x)), inner=inner)
    fused = copy.deepcopy(plain)
    spotweld.fuse(fused.inner).compile(backend="aot_eager", fullgraph=True)
    x = torch.randn(3, 8, requires_grad=True)
    got, want = ((y := model(x), torch.autograd.grad(y.sum(), [x, *model.parameters()])) for model in (fused, plain))
    torch.testing.assert_close(got, want, rtol=0, atol=0)
    (plan,) = plans
    assert [spec.dtype for spec in (plan.backward.gradients[0], *plan.outputs)] == [torch.bfloat16] * 2


@pytest.mark.parametrize(("p", "training"), [(0, True), (0.5, False), (0.5, True)])
def test_no_dropout_ends_a_plan(p, training, plans):
    model = nn.Sequential(nn.Dropout(0), block(), nn.Dropout(p), block(), nn.Dropout2d(0)).train(training)
    assert_same(*compiled_twins(model), randn(3, 4, 5, 5))
    assert len(plans) == 1


def test_a_strict_export_has_no_plan():
    program = torch.export.export(spotweld.fuse(block().eval()), (torch.randn(3, 4, 5, 5),), strict=True)
    assert "spotweld" not in " ".join(str(node.target) for node in program.graph.nodes)


@pytest.mark.parametrize(
    ("device", "options"),
    [
        ("cpu", {"backend": "aot_eager"}),
        pytest.param("cuda", {}, marks=pytest.mark.gpu),
        pytest.param("cuda", {"mode": "reduce-overhead"}, marks=pytest.mark.gpu),
    ],
)
def test_under_autocast_it_is_as_accurate_as_pytorch(device, options, plans):
    model = disturb(mixed()).to(device, memory_format=torch.channels_last)
    model.first[2] = model.second[2] = nn.SiLU()  # A ReLU that flips would swamp the errors.
    exact = Net(lambda m, x: m.inner(x.double()), inner=copy.deepcopy(model).double())
    plain = Net(torch.autocast(device, torch.bfloat16)(lambda m, x: m.inner(x)), inner=model)
    fused = copy.deepcopy(plain)
    spotweld.fuse(fused.inner).compile(fullgraph=True, **options)

    def vectors(subject, x):
        parts = [tree_leaves(part) for part in step(subject, x).values()]
        return [torch.cat([each.double().flatten() for each in part]) for part in parts]

    for _ in range(3):  # The third call replays a CUDA graph.
        torch.compiler.cudagraph_mark_step_begin()
        x = torch.randn(8, 8, 12, 12, device=device).requires_grad_()
        for ours, theirs, want in zip(*[vectors(subject, x) for subject in (fused, plain, exact)], strict=True):
            assert (ours - want).norm() <= 1.5 * (theirs - want).norm()
    assert len(set(plans)) == 2


def test_parts_that_pytorch_has_made(plans):
    def forward(m, x):
        q, k, v = m.first(x).relu().unflatten(1, (3, 2)).unbind(1)
        return m.last(torch.nn.functional.scaled_dot_product_attention(q, k, v)).relu()

    fused, plain = twins(Net(forward, first=nn.Conv2d(3, 6, 1), last=nn.Conv2d(2, 4, 1)))
    fused.compile(backend="aot_eager", fullgraph=True)
    assert_same_step(fused, plain, randn(2, 3, 5, 7))
    assert len(plans) == 2
