"""Detectors, U-Nets and generators, against their unfused selves in fp64."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from families import UNet, narrow_resnet
from torch import nn
from torchvision import models

import spotweld
from spotweld._fuse.program import ALONE
from support.comparison import EXACT, randn, step, twins


def yolo():
    from ultralytics.nn import tasks

    settings = tasks.yaml_model_load("yolov8n.yaml") | {"scales": {"n": [0.33, 0.125, 512]}}
    return tasks.DetectionModel(settings, nc=3, verbose=False)


def segmenter(name, **options):
    library = pytest.importorskip("segmentation_models_pytorch")
    return getattr(library, name)("resnet18", encoder_weights=None, **options)


def feature_pyramid():
    layers = {f"layer{index + 1}": str(index) for index in range(4)}
    return models.detection.backbone_utils.BackboneWithFPN(narrow_resnet(), layers, [16, 32, 64, 128], 8)


def dcgan():
    def grow(inputs, outputs, *window):
        return nn.ConvTranspose2d(inputs, outputs, 4, *window, bias=False), nn.BatchNorm2d(outputs), nn.ReLU(True)

    def shrink(inputs, outputs):
        return nn.Conv2d(inputs, outputs, 4, 2, 1, bias=False), nn.BatchNorm2d(outputs), nn.LeakyReLU(0.2, True)

    generator = nn.Sequential(*grow(3, 16), *grow(16, 8, 2, 1), nn.ConvTranspose2d(8, 3, 4, 2, 1), nn.Tanh())
    return nn.Sequential(generator, *shrink(3, 8), *shrink(8, 16), nn.Conv2d(16, 1, 4), nn.Sigmoid())


class ResidualDense(nn.ModuleList):
    def __init__(self, width, growth):
        super().__init__(nn.Conv2d(width + i * growth, width if i == 4 else growth, 3, padding=1) for i in range(5))

    def forward(self, x):
        seen = [x]
        for conv in list(self)[:-1]:
            seen.append(F.leaky_relu(conv(torch.cat(seen, 1)), 0.2, inplace=True))
        return self[-1](torch.cat(seen, 1)) * 0.2 + x


class Esrgan(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        conv = partial(nn.Conv2d, kernel_size=3, padding=1)
        self.first, self.middle, self.last = conv(12, width), conv(width, width), conv(width, 3)
        self.blocks = nn.Sequential(*(ResidualDense(width, 4) for _ in range(3)))
        self.grow = nn.ModuleList(conv(width, width) for _ in range(2))

    def forward(self, x):
        x = self.first(F.pixel_unshuffle(x, 2))
        x = x + self.middle(self.blocks(x) * 0.2 + x)
        for conv in self.grow:
            x = F.leaky_relu(conv(F.interpolate(x, scale_factor=2)), 0.2)
        return self.last(x)


# How to make each, the side of its images, and its plans in training.
NETWORKS = {
    "YOLOv8": (yolo, 64, 4),  # One ends at each of the three feature maps that it returns.
    "Unet": (partial(segmenter, "Unet", decoder_channels=(16, 16, 8, 8, 8)), 64, 1),
    "U-Net with transposed convolutions": (UNet, 16, 1),
    "DeepLabV3+": (partial(segmenter, "DeepLabV3Plus", decoder_channels=8, decoder_aspp_separable=False), 32, 1),
    "DenseNet": (partial(models.DenseNet, 4, (3, 4), 8, num_classes=10), 32, 1),
    "FPN": (feature_pyramid, 70, 1),
    "DCGAN": (dcgan, 1, 1),
    "ESRGAN": (Esrgan, 8, 1),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_network(name, request):
    if name == "YOLOv8":
        request.getfixturevalue("ultralytics")
    make, side, plans = NETWORKS[name]
    fused, plain = twins(make())
    x = randn(3, 3, side, side)
    report = spotweld.explain(fused, x)
    assert len(report.plans) == plans, report
    assert all(item.reason == ALONE for item in report.unfused), report
    for training in (True, False):
        torch.testing.assert_close(step(fused.train(training), x), step(plain.train(training), x), **EXACT)
