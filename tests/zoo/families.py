"""A small member of each family. timm and transformers are slow to import, so that waits until a test needs them."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import nn
from torchvision import models, ops
from torchvision.models import detection, segmentation

NARROW_RESNET = {"embedding_size": 8, "hidden_sizes": [16, 16, 32, 32], "depths": [1, 2, 1, 1]}


def images(size=32, batch=3):
    return (torch.randn(batch, 3, size, size, dtype=torch.float64),)


class Family(NamedTuple):
    make: Callable[[], nn.Module]
    inputs: Callable[[], tuple[Any, ...]] = images


def narrow_resnet(**options):
    """torchvision's with a sixteenth of its channels, which it offers no argument for."""

    class Narrow(models.ResNet):
        def _make_layer(self, block, planes, *args, **kwargs):
            return super()._make_layer(block, planes // 16, *args, **kwargs)

    model = Narrow(models.resnet.Bottleneck, [1, 2, 1, 1], **options)
    model.fc = nn.Linear(128, 10)
    return model


def from_timm(name, **options):
    return Family(lambda: import_module("timm").create_model(name, num_classes=10, **options))


def timm_resnet(name, **options):
    return from_timm(name, layers=(1, 1, 1, 1), channels=(8, 8, 16, 16), **options)


def frozen(family):
    return family._replace(make=lambda: import_module("timm.layers").freeze_batch_norm_2d(family.make()))


def from_transformers(kind, size=32, **options):
    def make():
        library = import_module("transformers")
        return library.AutoModelForImageClassification.from_config(library.AutoConfig.for_model(kind, **options))

    return Family(make, partial(images, size))


def mask_rcnn():
    body = narrow_resnet(norm_layer=ops.FrozenBatchNorm2d)
    layers = {f"layer{index + 1}": str(index) for index in range(4)}
    heads = {
        "box_head": detection.faster_rcnn.TwoMLPHead(8 * 7 * 7, 16),
        "box_predictor": detection.faster_rcnn.FastRCNNPredictor(16, 3),
        "mask_head": detection.mask_rcnn.MaskRCNNHeads(8, [8], 1),
        "mask_predictor": detection.mask_rcnn.MaskRCNNPredictor(8, 8, 3),
    }
    few = {"box_batch_size_per_image": 8, "rpn_post_nms_top_n_test": 4, "box_detections_per_img": 4}
    backbone = detection.backbone_utils.BackboneWithFPN(body, layers, [16, 32, 64, 128], 8)
    return detection.MaskRCNN(backbone, min_size=64, max_size=64, **heads, **few)


def images_with_objects():
    target = {
        "boxes": torch.tensor([[8.0, 8, 40, 48]], dtype=torch.float64),
        "labels": torch.tensor([1]),
        "masks": torch.ones(1, 64, 64, dtype=torch.uint8),
    }
    return list(images(64)[0]), [target] * 3


def deeplab():
    body = narrow_resnet(replace_stride_with_dilation=[False, True, True])
    head = nn.Sequential(segmentation.deeplabv3.ASPP(128, [2, 4], 8), nn.Conv2d(8, 3, 1))
    return segmentation.DeepLabV3(models._utils.IntermediateLayerGetter(body, {"layer4": "out"}), head)


def detr():
    transformers = import_module("transformers")
    backbone = transformers.TimmBackboneConfig(backbone="test_resnet", out_indices=[1, 2, 3, 4])
    widths = {"d_model": 16, "encoder_ffn_dim": 16, "decoder_ffn_dim": 16, "num_queries": 4}
    depths = {"encoder_layers": 1, "decoder_layers": 1, "encoder_attention_heads": 2, "decoder_attention_heads": 2}
    return transformers.DetrForObjectDetection(transformers.DetrConfig(backbone_config=backbone, **widths, **depths))


class UNet(nn.Module):
    """None of the three libraries has one."""

    def __init__(self, widths=(3, 8, 16, 32)):
        super().__init__()

        def pair(a, b):
            return nn.Sequential(ops.Conv2dNormActivation(a, b), ops.Conv2dNormActivation(b, b))

        self.down = nn.ModuleList(map(pair, widths, widths[1:]))
        self.grow = nn.ModuleList(nn.ConvTranspose2d(n, n // 2, 2, 2) for n in widths[:1:-1])
        self.up = nn.ModuleList(pair(n, n // 2) for n in widths[:1:-1])
        self.head = nn.Conv2d(widths[1], 2, 1)

    def forward(self, x):
        skips = []
        for layer in self.down[:-1]:
            skips.append(layer(x))
            x = nn.functional.max_pool2d(skips[-1], 2)
        x = self.down[-1](x)
        for grow, layer in zip(self.grow, self.up, strict=True):
            x = layer(torch.cat([grow(x), skips.pop()], 1))
        return self.head(x)


def narrow_vgg():
    features = models.vgg.make_layers([8, "M", 8, 8, "M", 16, "M"], batch_norm=True)
    with torch.device("meta"):  # Its own classifier is half a gigabyte.
        model = models.VGG(features, init_weights=False)
    model.classifier = nn.Sequential(nn.Linear(16 * 7 * 7, 16), nn.ReLU(True), nn.Dropout(), nn.Linear(16, 10))
    return model


def regnet():
    stages = models.regnet.BlockParams([1, 2], [16, 32], [8, 8], [1.0, 1.0], [2, 2], se_ratio=0.25)
    return models.RegNet(stages, 10, stem_width=8)


def efficientnet():
    net = models.efficientnet
    stages = [net.FusedMBConvConfig(2, 3, 2, 8, 16, 2), net.MBConvConfig(4, 5, 2, 16, 24, 2)]
    return models.EfficientNet(stages, 0.2, num_classes=10, last_channel=32)


def mobilenet_v3():
    stage = partial(models.mobilenetv3.InvertedResidualConfig, dilation=1, width_mult=1)
    stages = [
        stage(16, 3, 16, 16, True, "RE", 2),
        stage(16, 5, 48, 24, True, "HS", 2),
        stage(24, 5, 48, 24, True, "HS", 1),
    ]
    return models.MobileNetV3(stages, 32, 10)


def inception():
    class Narrow(models.inception.BasicConv2d):
        def __init__(self, inputs, outputs, **options):
            super().__init__(max(inputs // 16, 3 * (inputs == 3)), outputs // 16, **options)

    blocks = [partial(getattr(models.inception, f"Inception{kind}"), conv_block=Narrow) for kind in "ABCDE"]
    model = models.Inception3(10, False, inception_blocks=[Narrow, *blocks, None], init_weights=False)
    model.Mixed_5d = model.Mixed_6c = model.Mixed_6d = model.Mixed_6e = model.Mixed_7c = nn.Identity()
    model.fc = nn.Linear(128, 10)
    return model


FAMILIES = {
    "torchvision ResNet": Family(narrow_resnet),
    "torchvision ResNeXt": Family(partial(narrow_resnet, groups=2)),
    "torchvision RegNet": Family(regnet),
    "torchvision DenseNet": Family(partial(models.DenseNet, 4, (2, 3), 8, num_classes=10)),
    "torchvision EfficientNet": Family(efficientnet),
    "torchvision MobileNetV2": Family(partial(models.MobileNetV2, 10, 0.5, [[1, 16, 1, 1], [4, 24, 2, 2]])),
    "torchvision MobileNetV3": Family(mobilenet_v3),
    "torchvision ShuffleNet": Family(partial(models.ShuffleNetV2, [2, 1, 1], [8, 16, 16, 32, 32], 10)),
    "torchvision VGG": Family(narrow_vgg),
    "torchvision Inception": Family(inception, partial(images, 75)),
    "torchvision Swin": Family(partial(models.SwinTransformer, [4, 4], 8, [2, 1], [2, 2], [4, 4], num_classes=10)),
    "torchvision DeepLab": Family(deeplab),
    "torchvision Mask R-CNN": Family(mask_rcnn, images_with_objects),
    "U-Net": Family(UNet, partial(images, 16)),
    "timm ResNet": timm_resnet("resnet50"),
    "timm ResNet-D": timm_resnet("resnet50d"),
    "timm frozen ResNet": frozen(from_timm("test_byobnet")),
    "timm pre-activation ResNet": from_timm("resnetv2_50", layers=[1, 2, 1, 1], channels=(32, 32, 64, 64)),
    "timm SE-ResNet": timm_resnet("seresnet50"),
    "timm ECA-ResNet": timm_resnet("ecaresnet50d"),
    "timm Res2Net": timm_resnet("res2net50_26w_4s"),
    "timm ResNeSt": timm_resnet("resnest14d"),
    "timm EfficientNet": from_timm("test_efficientnet", pad_type="same"),
    "timm GhostNet": Family(
        lambda: import_module("timm.models.ghostnet").GhostNet([[[3, 16, 16, 0, 1]], [[3, 48, 24, 0.25, 2]]], 10)
    ),
    "timm ConvNeXt": from_timm("test_convnext"),
    "timm NFNet": from_timm("test_nfnet"),
    "transformers ResNet": from_transformers("resnet", **NARROW_RESNET),
    "transformers RegNet": from_transformers("regnet", groups_width=8, **NARROW_RESNET),
    "transformers MobileViT": from_transformers("mobilevit", 64, hidden_sizes=[8] * 3, neck_hidden_sizes=[8] * 7),
    "transformers ViT": from_transformers(
        "vit", image_size=32, hidden_size=24, intermediate_size=32, num_hidden_layers=2
    ),
    "transformers DETR": Family(detr, partial(images, 64)),
}
