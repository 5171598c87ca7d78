#!/usr/bin/env python3
"""Trains a fused torchvision ResNet on real images: on the GPU if there is one, else on the CPU."""

from __future__ import annotations

import argparse
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor, nn
from tqdm import tqdm

import spotweld
from images import DataError, Images, load

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
MODELS = torchvision.models.list_models(include=["resnet*", "wide_resnet*", "resnext*"], module=torchvision.models)


@dataclass(frozen=True)
class Recipe:
    model: str = "resnet18"
    epochs: int = 3
    batch: int = 64
    image_size: int = 32
    seed: int = 0


def build(recipe: Recipe, data: Images) -> nn.Module:
    torch.manual_seed(recipe.seed)
    model = torchvision.models.get_model(recipe.model, num_classes=int(data.labels.max()) + 1, zero_init_residual=True)
    return model.to(DEVICE, memory_format=torch.channels_last)


def predict(model: nn.Module, images: Images, recipe: Recipe) -> Tensor:
    # Autocast's cache of cast weights cannot be captured in a CUDA graph.
    with torch.autocast(DEVICE.type, torch.bfloat16, enabled=DEVICE.type == "cuda", cache_enabled=False):
        return model(images.as_input(recipe.image_size)).float()


def as_cuda_graph(step: Callable[[], Tensor]) -> Callable[[], Tensor]:
    """On small images the GPU finishes a step sooner than Python can launch it, so record the launches once."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()  # The first call compiles.
    with torch.cuda.graph(graph, stream=stream):
        result = step()

    def replay() -> Tensor:
        graph.replay()
        return result

    return replay


def fit(model: nn.Module, data: Images, recipe: Recipe, progress: bool = True) -> float:
    """SGD on a one-cycle schedule. Returns the last epoch's mean loss."""
    batch = min(recipe.batch, len(data))
    steps = len(data) // batch
    rate = 0.1 * (batch / 256) ** 0.5
    optimizer = torch.optim.SGD(model.parameters(), rate, momentum=0.9, weight_decay=5e-4)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, rate, total_steps=recipe.epochs * steps)
    shuffle = torch.Generator().manual_seed(recipe.seed)
    chosen = torch.arange(batch, device=DEVICE)

    def forward_backward() -> Tensor:
        optimizer.zero_grad()
        images = data[chosen]
        loss = F.cross_entropy(predict(model, images, recipe), images.labels)
        loss.backward()
        return loss.detach()

    model.train()
    with tqdm(total=recipe.epochs * steps, unit="step", disable=not progress) as bar:
        step = as_cuda_graph(forward_backward) if DEVICE.type == "cuda" else forward_backward
        for epoch in range(recipe.epochs):
            bar.set_description(f"epoch {epoch + 1}/{recipe.epochs}")
            total = torch.zeros((), device=DEVICE)
            for indices in torch.randperm(len(data), generator=shuffle).to(DEVICE).split(batch)[:steps]:
                chosen.copy_(indices)
                total += step()
                optimizer.step()
                schedule.step()
                bar.update()
            loss = float(total) / steps
            bar.set_postfix(loss=loss)
    return loss


@torch.no_grad()
def accuracy(model: nn.Module, data: Images, recipe: Recipe) -> float:
    model.eval()
    batches = (data[start : start + recipe.batch] for start in range(0, len(data), recipe.batch))
    guesses = torch.cat([predict(model, images, recipe).argmax(1) for images in batches])
    return float((guesses == data.labels).float().mean())


def run(source: str, recipe: Recipe, fused: bool) -> None:
    train, test = (images.to(DEVICE) for images in load(source, recipe.image_size))
    if len(train) < 2:
        raise DataError("batch norm needs at least two training images")
    model = build(recipe, train)
    if fused:
        model = spotweld.fuse(model)
    print(f"{'fused' if fused else 'unfused'} {recipe.model} on {DEVICE}, {len(train)} images", flush=True)
    began = time.perf_counter()
    loss = fit(model, train, recipe)
    print(f"training loss {loss:.4f} after {time.perf_counter() - began:.1f} s")
    print(f"test accuracy {accuracy(model, test, recipe):.2%} on {len(test)} images")


def at_least(lowest: int, highest: int = 2**63 - 1) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if not lowest <= int(text) <= highest:
            raise argparse.ArgumentTypeError(f"must be at least {lowest}, and at most {highest}")
        return int(text)

    return integer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument(
        "--data",
        default="digits",
        help="digits, fashion-mnist, a folder with Fashion-MNIST's four .gz files, or a folder with a subfolder of "
        "images for each class (optionally under train/ and val/)",
    )
    parser.add_argument("--model", default=Recipe.model, choices=MODELS, metavar="NAME", help=", ".join(MODELS))
    parser.add_argument("--epochs", default=Recipe.epochs, type=at_least(1, 10**9), help="passes over the training set")
    parser.add_argument("--batch", default=Recipe.batch, type=at_least(2), help="images per step")
    parser.add_argument("--image-size", default=Recipe.image_size, type=at_least(1, 4096), help="height and width")
    parser.add_argument("--seed", default=Recipe.seed, type=at_least(0), help="for the weights and the shuffling")
    parser.add_argument("--unfused", action="store_true", help="train in plain PyTorch, for comparison")
    args = parser.parse_args()
    try:
        run(args.data, Recipe(args.model, args.epochs, args.batch, args.image_size, args.seed), not args.unfused)
    except (DataError, RuntimeError) as error:  # PyTorch runs out of memory with a RuntimeError.
        parser.exit(1, f"error: {error}\n")
    except MemoryError:
        parser.exit(1, "error: out of memory; try a smaller --image-size or --batch\n")


if __name__ == "__main__":
    main()
