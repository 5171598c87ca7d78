"""Runs examples/classify, and compares its answer with PyTorch's.   check_classify.py PROGRAM"""

import runpy
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch
from PIL import Image
from torch import nn
from torchvision import models
from torchvision.transforms import functional

example = runpy.run_path(str(Path(__file__).parents[3] / "examples/classify/export.py"))
torch.manual_seed(0)


def tiny_resnet(*_, **__):
    """The sanitizers would take seconds over a real one's weights."""
    stem = [nn.Conv2d(3, 8, 7, 2, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
    return nn.Sequential(
        *stem, models.resnet.BasicBlock(8, 8), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 1000)
    )


network = tiny_resnet().eval()
network[-1].weight.data *= 10  # So that the classes' probabilities differ.
# Its middle is of one colour, which no way of resizing changes.
photo = Image.new("RGB", (100, 48), "blue")
photo.paste((200, 120, 30), (26, 0, 74, 48))

with tempfile.TemporaryDirectory() as folder, mock.patch.object(models, "get_model", tiny_resnet):
    torch.save(network.state_dict(), f"{folder}/network.pt")
    example["main"]([folder, "--checkpoint", f"{folder}/network.pt", "--size", "32"])
    photo.save(f"{folder}/photo.png")
    printed = subprocess.check_output([sys.argv[1], folder, f"{folder}/photo.png"], text=True)
    failure = subprocess.run([sys.argv[1], f"{folder}/none", f"{folder}/photo.png"], text=True, capture_output=True)
print(printed, end="")

image = functional.to_tensor(photo.crop((34, 8, 66, 40)))
logits = network(functional.normalize(image, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225])[None])
want = logits[0].detach().softmax(0).topk(5)
probabilities, names = zip(*(line.split(" ", 1) for line in printed.splitlines()), strict=True)
assert list(names) == [models.ResNet50_Weights.DEFAULT.meta["categories"][i] for i in want.indices]
torch.testing.assert_close(torch.tensor(list(map(float, probabilities))), want.values, rtol=0, atol=1e-4)
assert failure.returncode == 1 and "none/model.json" in failure.stderr
