#!/usr/bin/env python3
"""Reconstructs photographs with a pretrained VAE in 16 bits, fused and unfused, and compares each with fp32.

It prints each PSNR against the fp32 reconstruction, and fails if Spotweld's is more than 0.5 dB below PyTorch's.
A few pixels of the latent hold most of the error, so one photograph's figure swings by several dB with any rounding.
Without a GPU it runs on the CPU engine, with the rewrites that a GPU's plan has.
"""

from __future__ import annotations

import argparse
import copy
import sys
from contextlib import nullcontext
from typing import Any

import torch
from diffusers import AutoencoderKL
from skimage import data
from sklearn.datasets import load_sample_images
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from torchvision.transforms import v2

import spotweld

PHOTOGRAPHS = ("astronaut", "chelsea", "coffee", "hubble_deep_field", "immunohistochemistry", "rocket")
FOR_TENSOR_CORES = dict.fromkeys(("fold_upsampling", "space_to_depth", "pad_channels"), True)
MARGIN_DB = 0.5


class WideProducts(TorchDispatchMode):
    """Sums in fp32 and rounds the result, as tensor cores do. Most CPUs take hours for the same in 16 bits."""

    def __torch_dispatch__(self, op: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op not in (torch.ops.aten.convolution.default, torch.ops.aten.addmm.default):
            return op(*args, **(kwargs or {}))
        return op(*tree_map_only(torch.Tensor, torch.Tensor.float, args), **(kwargs or {})).to(args[0].dtype)


def photographs(size: int) -> torch.Tensor:
    prepare = v2.Compose([v2.ToImage(), v2.CenterCrop(size), v2.ToDtype(torch.float32, scale=True)])
    images = [getattr(data, name)() for name in PHOTOGRAPHS] + load_sample_images().images
    return torch.stack([prepare(image.copy()) for image in images]) * 2 - 1


def psnr(image: torch.Tensor, reference: torch.Tensor) -> float:
    """The mean over the images, of values from -1 to 1."""
    return 10 * torch.log10(4 / (image.double() - reference).square().mean((1, 2, 3))).mean().item()


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="stabilityai/sd-vae-ft-mse", help="a name on the Hugging Face hub")
    parser.add_argument("--size", default=256, type=int, choices=(32, 64, 128, 256), help="of the central crop")
    options = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.backends.cudnn.allow_tf32 = False
    model, x = AutoencoderKL.from_pretrained(options.model).eval().to(device), photographs(options.size).to(device)
    reference, losses = model(x).sample, []
    print("| Type | Weights | PyTorch, dB | Spotweld, dB |\n|---|---|---|---|")
    for dtype in (torch.bfloat16, torch.float16):
        for weights in (dtype, torch.float32):
            plain = copy.deepcopy(model).to(weights)
            rewrites = FOR_TENSOR_CORES if device == "cpu" else None
            fused = spotweld.fuse(copy.deepcopy(plain), strict=True, rewrites=rewrites)
            with torch.autocast(device, dtype, enabled=weights != dtype):
                ours = psnr(fused(x.to(weights)).sample, reference)
                with WideProducts() if device == "cpu" else nullcontext():
                    theirs = psnr(plain(x.to(weights)).sample, reference)
            kind = "converted" if weights == dtype else "fp32, under autocast"
            print(f"| {str(dtype).removeprefix('torch.')} | {kind} | {theirs:.2f} | {ours:.2f} |", flush=True)
            losses.append(theirs - ours)
    if not all(loss <= MARGIN_DB for loss in losses):
        sys.exit(f"Spotweld's PSNR is more than {MARGIN_DB} dB below PyTorch's")


if __name__ == "__main__":
    main()
