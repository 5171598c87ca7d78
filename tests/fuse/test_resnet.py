import pytest
import torch
import torchvision
from torch.nn import functional
from torchvision.ops import FrozenBatchNorm2d

from spotweld import _core
from support.comparison import EXACT, assert_one_plan, assert_same_step, randn, twins


@pytest.mark.parametrize("switch", [None, True, False], ids=["default", "all rewrites", "no rewrites"])
@pytest.mark.parametrize("name", ["resnet18", "resnet50"])
def test_three_optimizer_steps_match_pytorch(name, switch):
    model = torchvision.models.get_model(name, num_classes=10).to(memory_format=torch.channels_last)
    models = twins(model, rewrites=None if switch is None else dict.fromkeys(_core.rewrite_names(), switch))
    optimizers = [torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9, weight_decay=1e-4) for model in models]
    for _ in range(3):
        x, labels = randn(3, 3, 40, 36, grad=False), torch.randint(10, (3,))
        results = []
        for model, optimizer in zip(models, optimizers, strict=True):
            optimizer.zero_grad()
            y = model(x)
            functional.cross_entropy(y, labels).backward()
            optimizer.step()
            results.append((y, {key: weight.grad for key, weight in model.named_parameters()}, model.state_dict()))
        torch.testing.assert_close(*results, **EXACT)
    assert_one_plan(models[0], x)


@pytest.mark.parametrize("norm", [torch.nn.BatchNorm2d, FrozenBatchNorm2d])
def test_fixed_statistics(norm):
    block = torchvision.models.resnet.Bottleneck
    fused, plain = twins(torchvision.models.ResNet(block, [1, 2, 1, 1], 10, width_per_group=8, norm_layer=norm).eval())
    x = randn(2, 3, 33, 35)
    assert_one_plan(fused, x)
    assert_same_step(fused, plain, x)
    with torch.no_grad():
        assert_same_step(fused, plain, x)
