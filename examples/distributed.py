"""Trains on images that are split by rows over the ranks. It uses NCCL with a GPU for each, and otherwise gloo.

torchrun --standalone --nproc-per-node 2 examples/distributed.py
"""

import os

import torch
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel

import spotweld
from spotweld.nn import SpatialBottleneck

STEPS = 20


def main() -> None:
    on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpus else torch.device("cpu")
    if on_gpus:
        torch.cuda.set_device(device)
    distributed.init_process_group("nccl" if on_gpus else "gloo")
    rank, ranks = distributed.get_rank(), distributed.get_world_size()

    torch.manual_seed(0)
    model = nn.Sequential(SpatialBottleneck(8, 16, 32), SpatialBottleneck(32, 16, 32), nn.Conv2d(32, 1, 1))
    model = DistributedDataParallel(spotweld.fuse(model.to(device, memory_format=torch.channels_last)))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

    for step in range(1, STEPS + 1):
        # Every rank draws the same batch and keeps its rows. A pixel's target depends on its neighbours across a seam.
        images = torch.randn(4, 8, 24, 16)
        targets = 3 * nn.functional.avg_pool2d(images[:, :1], 3, 1, 1)
        x, y = (whole.tensor_split(ranks, 2)[rank].to(device) for whole in (images, targets))
        with torch.autocast(device.type, torch.bfloat16, enabled=on_gpus):
            loss = (model(x) - y).square().sum() / targets.numel()
        optimizer.zero_grad()
        (loss * ranks).backward()  # The image's loss is the sum of the slabs', but DDP takes the mean.
        optimizer.step()

        if step == 1 or step % 5 == 0:
            distributed.all_reduce(total := loss.detach())
            if rank == 0:
                print(f"step {step}: loss {total.item():.4f}")
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
