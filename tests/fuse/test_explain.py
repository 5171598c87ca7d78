import copy

import torch
from comparison import block
from torch import nn

import spotweld


def model():
    return nn.Sequential(nn.ReLU(inplace=True), block(), nn.Dropout(), nn.Conv2d(4, 4, 1, groups=2))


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
    assert [(item.module, item.op) for item in report.unfused] == [("0", "relu"), ("2", "dropout"), ("3", "conv2d")]
    text = str(report)
    assert all(kernel.name in text and kernel.bytes > 0 for kernel in plan.kernels)
    assert "it is grouped" in text


def test_the_report_follows_grad_mode():
    with torch.no_grad():
        (plan,) = spotweld.explain(block(), torch.randn(2, 4, 5, 5)).plans
    assert not any(kernel.backward for kernel in plan.kernels)
