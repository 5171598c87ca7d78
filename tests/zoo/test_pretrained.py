"""Pretrained weights from the Hugging Face hub, on real photographs."""

import pytest
import torch
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import LocalEntryNotFoundError
from torchvision.transforms import v2

import spotweld

# The photograph, and ImageNet classes of which one must come first: cats, and espresso.
PHOTOGRAPHS = {"chelsea": {281, 282, 285}, "coffee": {967}}


def photographs():
    from skimage import data

    prepare = [v2.ToImage(), v2.Resize(224), v2.CenterCrop(224), v2.ToDtype(torch.float32, scale=True)]
    prepare = v2.Compose([*prepare, v2.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])])
    return torch.stack([prepare(getattr(data, name)()) for name in PHOTOGRAPHS])


def downloaded(name):
    """Skips the test if the model is neither in the cache nor within reach."""
    try:
        for file in ("config.json", "model.safetensors"):
            hf_hub_download(name, file)
    except LocalEntryNotFoundError:
        pytest.skip(f"{name} cannot be downloaded")
    return name


def from_timm():
    import timm

    return timm.create_model(f"hf-hub:{downloaded('timm/resnet50.a1_in1k')}", pretrained=True)


def from_transformers():
    import transformers

    return transformers.AutoModelForImageClassification.from_pretrained(downloaded("microsoft/resnet-50"))


@pytest.mark.parametrize("load", [from_timm, from_transformers])
@torch.no_grad()
def test_the_same_top_five(load):
    model, x = load().eval(), photographs()

    def top_five():
        y = model(x)
        return getattr(y, "logits", y).topk(5).indices.tolist()

    wanted = top_five()
    spotweld.fuse(model, strict=True)
    assert top_five() == wanted
    assert all(top[0] in classes for top, classes in zip(wanted, PHOTOGRAPHS.values(), strict=True))
