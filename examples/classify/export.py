"""Exports a torchvision classifier for classify.cpp: a plan, its weights, and the names of the classes."""

from __future__ import annotations

import argparse
from pathlib import Path

import torch
from torch import Tensor, nn
from torchvision import models

import spotweld


class Classifier(nn.Module):
    """Takes RGB from 0 to 1, so that the program which ships need not know how the network was trained."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network
        self.mean = nn.Buffer(torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1))
        self.std = nn.Buffer(torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1))

    def forward(self, image: Tensor) -> dict[str, Tensor]:
        return {"logits": self.network((image - self.mean) / self.std)}


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="gets model.json, its weights and classes.txt")
    parser.add_argument("--model", default="resnet50", help="one of torchvision's, for ImageNet's classes")
    parser.add_argument("--checkpoint", type=Path, help="a state_dict, in place of downloading torchvision's")
    parser.add_argument("--size", type=int, default=224, help="the image's height and width")
    options = parser.parse_args(arguments)

    pretrained = models.get_model_weights(options.model).DEFAULT
    network = models.get_model(options.model, weights=None if options.checkpoint else pretrained)
    if options.checkpoint:
        network.load_state_dict(torch.load(options.checkpoint, map_location="cpu"))
    # Channels-last, as an image is decoded.
    image = torch.zeros(1, 3, options.size, options.size).to(memory_format=torch.channels_last)
    plan = spotweld.export(Classifier(network).eval(), image)

    options.folder.mkdir(parents=True, exist_ok=True)
    plan.save(options.folder / "model.json")
    (options.folder / "classes.txt").write_text("".join(f"{name}\n" for name in pretrained.meta["categories"]))


if __name__ == "__main__":
    main()
