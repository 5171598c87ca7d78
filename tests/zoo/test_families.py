"""Models that Spotweld was not written for, against their unfused selves in fp64."""

import pytest
import torch
from families import FAMILIES, NARROW_RESNET, images
from torch import nn

import spotweld
from support.comparison import EXACT, step, twins

# For models that are fused whole: the path of the part that is, and the most plans that it may take.
WHOLE = {
    "torchvision ResNet": ("", 1),
    "timm ResNet": ("", 1),
    "timm ResNet-D": ("", 1),
    "timm SE-ResNet": ("", 1),
    "timm frozen ResNet": ("", 1),
    "timm pre-activation ResNet": ("", 1),
    "transformers ResNet": ("", 1),
    "torchvision ResNeXt": ("", 1),
    "torchvision RegNet": ("", 1),
    "torchvision MobileNetV2": ("", 1),
    "torchvision MobileNetV3": ("", 1),
    "torchvision ShuffleNet": ("", 1),
    "timm EfficientNet": ("", 1),
    "timm GhostNet": ("", 1),
    "timm ConvNeXt": ("", 1),
    "transformers RegNet": ("", 1),
    "transformers MobileViT": ("", 1),
    "torchvision DeepLab": ("backbone.", 1),
    "torchvision Mask R-CNN": ("backbone.body.", 1),
    # A plan ends at each feature map that a forward returns, since the caller may ask for the gradient there.
    "transformers DETR": ("model.backbone.model.", 4),
}


def batch_norms(model):
    return {path for path, module in model.named_modules() if "BatchNorm" in type(module).__name__}


def has_odd_groups(layer):
    return (
        1 < getattr(layer, "groups", 1) < layer.weight.shape[0] and layer.in_channels % 8 + layer.out_channels % 8 > 0
    )


def known_layers(model):
    """Swin's attention takes the weights of its linear layers, and never calls them."""
    layers = {path: module for path, module in model.named_modules() if isinstance(module, (nn.Conv2d, nn.Linear))}
    return {path for path, layer in layers.items() if not has_odd_groups(layer) and ".attn." not in path}


@pytest.mark.parametrize("name", FAMILIES)
def test_family(name):
    torch.manual_seed(0)
    fused, plain = twins(FAMILIES[name].make())
    inputs = FAMILIES[name].inputs()
    for training in (True, False):
        torch.testing.assert_close(step(fused.train(training), *inputs), step(plain.train(training), *inputs), **EXACT)

        report = spotweld.explain(fused, *inputs)
        assert report.plans
        norms, in_pytorch = batch_norms(plain), {item.module for item in report.unfused}
        in_spotweld = {module for plan in report.plans for module in plan.modules} - in_pytorch
        assert len(norms & in_spotweld) >= 0.95 * len(norms), report
        calls = [call for plan in report.plans for call in zip(plan.ops, plan.modules, strict=True)]
        layers = known_layers(plain)
        assert layers and not layers - {module for op, module in calls if op in ("conv2d", "linear")}
        if name in WHOLE:
            part, most = WHOLE[name]
            plans = [plan for plan in report.plans if any(module.startswith(part) for module in plan.modules)]
            assert 1 <= len(plans) <= most and not any(module.startswith(part) for module in in_pytorch), report


def test_transformers_settings_and_outputs():
    import transformers

    torch.manual_seed(0)
    fused, plain = twins(transformers.ResNetForImageClassification(transformers.ResNetConfig(**NARROW_RESNET)))
    (x,) = images()

    def assert_same(**keywords):
        got, want = fused(x, **keywords), plain(x, **keywords)
        assert type(got) is type(want)
        torch.testing.assert_close(got, want, **EXACT)
        torch.testing.assert_close(getattr(got, "__dict__", None), getattr(want, "__dict__", None), **EXACT)

    assert_same()
    assert_same(labels=torch.tensor([0, 1, 1]))
    assert_same(return_dict=False)
    for model in (fused, plain):
        model.config.output_hidden_states = True
    assert_same()
    assert len(fused(x).hidden_states) == 5
