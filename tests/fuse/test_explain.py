import copy
import pickle
from xml.etree import ElementTree

import pytest
import torch
from torch import nn

import spotweld
from support.comparison import Net, block
from support.marks import NEEDS_TORCHSCRIPT


def model():
    return nn.Sequential(nn.ReLU(inplace=True), block(), nn.AlphaDropout(), nn.Conv2d(4, 4, 1, groups=2))


def test_nothing_changes():
    for subject in (model(), spotweld.fuse(model())):
        x = torch.randn(2, 4, 5, 5)
        before, attributes = copy.deepcopy((subject.state_dict(), x, torch.get_rng_state())), dict(vars(subject))
        assert spotweld.explain(subject, x).plans
        torch.testing.assert_close((subject.state_dict(), x, torch.get_rng_state()), before, rtol=0, atol=0)
        assert vars(subject) == attributes
        assert all(weight.grad is None for weight in subject.parameters())


def test_the_report_names_kernels_and_reasons():
    report = spotweld.explain(model(), torch.randn(2, 4, 5, 5))
    (plan,) = report.plans
    assert {kernel.backward for kernel in plan.kernels} == {False, True}
    assert {"1.0", "1.1", "1.3"} <= {module for kernel in plan.kernels for module in kernel.modules}
    assert [(item.module, item.op) for item in report.unfused] == [
        ("0", "relu"),
        ("2", "alpha_dropout"),
        ("3", "conv2d"),
    ]
    text = str(report)
    assert all(kernel.name in text and kernel.bytes > 0 for kernel in plan.kernels)
    assert "it is grouped" in text


def test_the_report_follows_grad_mode():
    with torch.no_grad():
        (plan,) = spotweld.explain(block(), torch.randn(2, 4, 5, 5)).plans
    assert not any(kernel.backward for kernel in plan.kernels)


def test_the_summary_and_the_users_lines():
    def forward(m, x):
        y = m.grouped(m.block(x))
        return y * y.sum().item() + y.data_ptr() % 1

    plain = Net(lambda m, x: m.grouped(m.block(x)), block=block(), grouped=nn.Conv2d(4, 4, 1, groups=2))
    line = forward.__code__.co_firstlineno
    report = spotweld.explain(plain, torch.randn(2, 4, 5, 5))
    assert str(report).startswith("2 of 3 convolutions, 1 plan\n")
    assert [item.source for item in report.unfused] == [f"{__file__}:{line + 4}"]
    plain.function = forward
    report = spotweld.explain(nn.Sequential(plain), torch.randn(2, 4, 5, 5))
    assert [(item.module, item.op, item.source) for item in report.unfused[:2]] == [
        ("0.grouped", "conv2d", f"{__file__}:{line + 1}"),
        ("0", "sum", f"{__file__}:{line + 2}"),
    ]
    assert f"{__file__}:{line + 1}" in str(report)
    assert report.plans[0].modules == tuple(f"0.block.{index}" for index in range(5))


def test_a_value_that_ends_a_plan_is_named():
    model = Net(lambda m, x: (y := m.block(x), y.tolist(), m.block(y))[2], block=block())
    (item,) = spotweld.explain(model, torch.randn(2, 4, 5, 5)).unfused
    assert (item.op, item.reason) == ("tolist", "it needs a tensor's values or memory")


@pytest.mark.parametrize("forward", [lambda m, x: m.conv(x), lambda m, x: m.conv(x).to(x.dtype)])
@pytest.mark.filterwarnings("error")
def test_the_first_call_warns_if_no_convolution_is_fused(forward):
    model, x = spotweld.fuse(Net(forward, conv=nn.Conv2d(4, 4, 1, groups=2))), torch.randn(2, 4, 5, 5)
    with pytest.warns(UserWarning, match="fused no convolution of this Net: it is grouped") as caught:
        model(x)
    assert [warning.filename for warning in caught] == [__file__]
    model(x), model.conv(x)
    with pytest.warns(UserWarning, match="fused no convolution of this Conv2d"):
        spotweld.fuse(model).conv(x)
    spotweld.fuse(model, exclude=["conv"])(x)
    for quiet in (nn.Sequential(block(), model), nn.BatchNorm2d(4)):
        spotweld.fuse(quiet)(x)


@pytest.mark.parametrize("look", [spotweld.explain, spotweld.verify])
def test_a_model_that_keeps_an_activation(look):
    model = spotweld.fuse(Net(lambda m, x: m.kept.append(m.block(x)) or m.kept[-1].sin(), block=block(), kept=[]))
    model(torch.randn(2, 4, 5, 5))
    look(model, torch.randn(2, 4, 5, 5))
    assert len(model.kept) == 1


@pytest.mark.filterwarnings("error:Dynamo")
def test_a_compiled_submodule():
    report = spotweld.explain(nn.Sequential(block(), torch.compile(block(), backend="eager")), torch.randn(2, 4, 5, 5))
    assert str(report).startswith("4 of 4 convolutions")


def test_the_drawing_has_every_kernel_and_op():
    subject = model()
    subject.add_module("<&>", nn.Conv2d(4, 4, 1))
    report = spotweld.explain(subject, torch.randn(2, 4, 5, 5))
    root = ElementTree.fromstring(report.svg())
    panels = root.findall("{*}g")
    assert [panel.get("class") for panel in panels] == ["pytorch", "plan", "pytorch", "plan"]
    for plan, panel in zip(report.plans, panels[1::2], strict=True):
        assert [title.text.split("\n")[0] for title in panel.findall("{*}g/{*}title")] == [k.name for k in plan.kernels]
    assert {"forward", "backward"} <= set(panels[1].itertext())
    assert any(text.startswith("conv2d in 3: it is grouped") for text in panels[2].itertext())
    assert any("<&>" in text for text in panels[3].itertext())


def test_the_drawing_joins_each_kernel_to_those_that_it_reads():
    layers = nn.ModuleList(nn.Conv2d(4, 4, 3, padding=1, bias=False) for _ in range(3))
    chain = Net(lambda m, x: m.layers[2](m.layers[1](m.layers[0](x))), layers=layers)
    skip = Net(lambda m, x: m.layers[2](m.layers[1](y := m.layers[0](x))) + y, layers=layers)
    x = torch.randn(2, 4, 5, 5).contiguous(memory_format=torch.channels_last)
    for subject, edges in ((chain, ["V", "V"]), (skip, ["V", "C", "V"])):
        with torch.no_grad():
            root = ElementTree.fromstring(spotweld.explain(subject.to(memory_format=torch.channels_last), x).svg())
        assert [path.get("d").split()[2][0] for path in root.findall("{*}g/{*}path")] == edges


@pytest.mark.parametrize("look", [spotweld.explain, spotweld.verify])
def test_a_closure_that_calls_the_original_leaves_its_buffers(look):
    model = nn.Sequential(block(), block())
    forward = model[0].forward
    model[0].forward = lambda x: forward(x)
    before = {name: value.clone() for name, value in model.state_dict().items()}
    look(model, torch.randn(3, 4, 5, 5))
    torch.testing.assert_close(dict(model.state_dict()), before, rtol=0, atol=0)


def test_what_happens_to_the_model_meanwhile_stays():
    model = nn.Sequential(block(), block())
    counter = model[1][1].num_batches_tracked

    def step_elsewhere(*_):
        counter.add_(1)

    model[0].register_forward_hook(step_elsewhere)
    spotweld.explain(model, torch.randn(3, 4, 5, 5))
    assert counter == 1


@NEEDS_TORCHSCRIPT
def test_a_scripted_child():
    model = nn.Sequential(nn.Conv2d(4, 4, 1), torch.jit.trace(nn.Tanh(), torch.ones(1)))
    assert [plan.ops for plan in spotweld.explain(model, torch.randn(3, 4, 5, 5)).plans] == [("conv2d",)]


def test_a_child_that_is_named_like_the_compilers():
    model = Net(lambda m, x: m._orig_mod(x).relu(), _orig_mod=nn.Conv2d(4, 4, 1))
    assert [plan.ops for plan in spotweld.explain(model, torch.randn(3, 4, 5, 5)).plans] == [("conv2d", "relu")]


def test_a_graph_module():
    model, x = spotweld.fuse(torch.fx.symbolic_trace(block().eval())), torch.randn(3, 4, 5, 5)
    assert len(spotweld.explain(model, x).plans) == 1
    loaded = spotweld.fuse(pickle.loads(pickle.dumps(model)))
    assert len(spotweld.explain(loaded, x).plans) == 1 and torch.equal(loaded(x), model(x))
