"""The field: the convolutional networks that people run today, as their own libraries build them.

ultralytics is under the AGPL: only benchmarks and tests may import it, and nothing is copied from it.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from importlib import import_module

import torch
import torchvision
from torch import nn

from cases import CASES, FAMILIES, Case, from_timm, resnet


def yolo(name: str) -> Callable[[], nn.Module]:
    def build() -> nn.Module:
        os.environ["YOLO_OFFLINE"] = "1"  # Otherwise its import looks for the network.
        return import_module("ultralytics.nn.tasks").DetectionModel(f"{name}.yaml", verbose=False)

    return build


def unet_2d() -> nn.Module:
    return import_module("segmentation_models_pytorch").Unet("resnet34", encoder_weights=None, classes=8)


def unet_3d() -> nn.Module:
    """nnU-Net's full-resolution configuration."""
    return import_module("dynamic_network_architectures.architectures.unet").PlainConvUNet(
        1, 6, (32, 64, 128, 256, 320, 320), nn.Conv3d, 3, (1, 2, 2, 2, 2, 2), 2, 4, 2, conv_bias=True,
        norm_op=nn.InstanceNorm3d, norm_op_kwargs={"affine": True}, nonlin=nn.LeakyReLU,
        nonlin_kwargs={"inplace": True}, deep_supervision=True,
    )  # fmt: skip


def image_vae() -> nn.Module:
    """The autoencoder of Stable Diffusion and FLUX."""
    return import_module("diffusers").AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 4, up_block_types=("UpDecoderBlock2D",) * 4,
        block_out_channels=(128, 256, 512, 512), layers_per_block=2, latent_channels=16,
    )  # fmt: skip


class Calling(nn.Module):
    """Makes a module of one tensor from a library's own way of calling its model."""

    def __init__(self, model: nn.Module, call: Callable[[nn.Module, torch.Tensor], torch.Tensor]) -> None:
        super().__init__()
        self.model, self.call = model, call

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.call(self.model, x)


def diffusion_unet() -> nn.Module:
    model = import_module("diffusers").UNet2DModel(
        block_out_channels=(128, 256, 256, 512), down_block_types=("DownBlock2D",) * 3 + ("AttnDownBlock2D",),
        up_block_types=("AttnUpBlock2D",) + ("UpBlock2D",) * 3, attention_head_dim=64,
    )  # fmt: skip
    return Calling(model, lambda unet, x: unet(x, torch.arange(len(x), device=x.device)).sample)


def video_vae() -> nn.Module:
    return Calling(import_module("diffusers").AutoencoderKLWan(), lambda vae, z: vae.decode(z).sample)


def vocoder() -> nn.Module:
    library = import_module("transformers")
    return library.SpeechT5HifiGan(library.SpeechT5HifiGanConfig(initializer_range=0.03))


FIELD = {
    "yolo11m": Case(yolo("yolo11m"), (32, 3, 640, 640)),
    "yolov8s": Case(yolo("yolov8s"), (64, 3, 640, 640)),
    "unet_2d": Case(unet_2d, (32, 3, 512, 512)),
    "densenet": FAMILIES["densenet"],
    "vae_decode": Case(lambda: image_vae().decoder, (2, 16, 128, 128), train=False),
    "vae_train": Case(lambda: Calling(image_vae(), lambda vae, x: vae(x).sample), (8, 3, 256, 256)),
    "diffusion_unet": Case(diffusion_unet, (64, 3, 64, 64)),
    "unet_3d": Case(unet_3d, (2, 1, 128, 128, 128)),
    "video_resnet": Case(torchvision.models.video.r3d_18, (32, 3, 16, 112, 112)),
    "video_vae_decode": Case(video_vae, (1, 16, 3, 60, 104), train=False),
    "vocoder": Case(vocoder, (32, 128, 80)),
    "resnext": FAMILIES["resnext"],
    "regnet": FAMILIES["regnet"],
    "efficientnet": FAMILIES["efficientnet"],
    "mobilenet": FAMILIES["mobilenet"],
    "convnext": FAMILIES["convnext"],
    "vit": Case(from_timm("vit_small_patch16_224"), (128, 3, 224, 224)),
    "resnet50_tf32": Case(resnet("resnet50"), (96, 3, 224, 224), dtype=torch.float32),
    "resnet50_latency": Case(resnet("resnet50"), (1, 3, 224, 224), train=False),
}

ALL = CASES | FAMILIES | FIELD
