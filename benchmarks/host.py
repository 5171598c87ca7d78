"""What a forward call costs the host, fused and in eager PyTorch.

The images are so small that kernels take next to no time. Without a GPU, plans launch nothing, and PyTorch runs its
native kernels on one thread. Each time is the least of many, by this thread's own clock.
"""

from __future__ import annotations

import argparse
import copy
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torchvision.models import resnet
from torchvision.models.detection.retinanet import RetinaNetHead

import spotweld
from spotweld._fuse.node import FusedNode

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
Case = tuple[Any, ...]  # A model, then its inputs.


def image(channels: int, size: int) -> Tensor:
    return torch.randn(2, channels, size, size, device=DEVICE).contiguous(memory_format=torch.channels_last)


def narrow_resnet() -> Case:
    """ResNet-50's layers, with 32 channels in each."""
    blocks = [resnet.Bottleneck(32, 8) for _ in range(16)]
    return nn.Sequential(nn.Conv2d(8, 32, 3), nn.BatchNorm2d(32), nn.ReLU(), *blocks), image(8, 4)


def one_block() -> Case:
    return nn.Sequential(nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8), nn.ReLU()), image(8, 2)


def hooked_resnet() -> Case:
    model, x = narrow_resnet()
    for module in model.modules():
        module.register_forward_hook(lambda *_: None)
    return model, x


def hooked_block() -> Case:
    model, x = one_block()
    model[0].register_forward_hook(lambda *_: None)
    return model, x


def lora() -> Case:
    import peft

    model, x = narrow_resnet()
    return peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules=r".*conv\d")), x


def retinanet_head() -> Case:
    return RetinaNetHead(8, 2, 4), [image(8, 2) for _ in range(5)]


def segmentation_unet() -> Case:
    import segmentation_models_pytorch as library

    model = library.Unet("mobilenet_v2", 3, encoder_weights=None, decoder_channels=(8, 8, 8))
    return model, image(3, 8)


def autoencoder() -> Case:
    import diffusers

    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    return diffusers.AutoencoderKL(**blocks, block_out_channels=(8, 8), norm_num_groups=2), image(3, 4)


def diffusion_unet() -> Case:
    import diffusers

    return diffusers.UNet2DModel(8, block_out_channels=(8,) * 4, norm_num_groups=2), image(3, 8), 3


CASES: list[Callable[[], Case]] = [narrow_resnet, one_block, hooked_resnet, hooked_block, lora, retinanet_head]
CASES += [segmentation_unet, autoencoder, diffusion_unet]


def microseconds(models: list[nn.Module], inputs: list[Any], calls: int) -> list[float]:
    times: list[list[float]] = [[] for _ in models]
    for _ in range(calls):
        for model, found in zip(models, times, strict=True):
            with torch.autocast(DEVICE, torch.bfloat16, enabled=DEVICE == "cuda"):
                start = time.thread_time()
                _result = model(*inputs)
                found.append(1e6 * (time.thread_time() - start))
            del _result
    return list(map(min, times))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    names = [case.__name__ for case in CASES]
    parser.add_argument("cases", nargs="*", help=f"some of: {' '.join(names)}")
    parser.add_argument("--calls", type=int, default=200)
    options = parser.parse_args()
    if unknown := set(options.cases) - set(names):
        parser.error(f"no case is named {', '.join(unknown)}; there are {', '.join(names)}")
    with ExitStack() as stack:
        if DEVICE == "cpu":
            torch.set_num_threads(1)
            torch.backends.mkldnn.enabled = False
            stack.enter_context(mock.patch.object(FusedNode, "_run", lambda *_: None))
        print(f"{'case':20}{'PyTorch, us':>12}{'fused, us':>12}{'ratio':>8}")
        for case in CASES:
            if case.__name__ in options.cases or not options.cases:
                model, *inputs = case()
                model.to(DEVICE, memory_format=torch.channels_last)
                eager, fused = microseconds([model, spotweld.fuse(copy.deepcopy(model))], inputs, options.calls)
                print(f"{case.__name__:20}{eager:12.0f}{fused:12.0f}{fused / eager:8.2f}")


if __name__ == "__main__":
    main()
