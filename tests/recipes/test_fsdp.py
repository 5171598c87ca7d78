from contextlib import closing

import pytest
import torch
import torch.nn.functional as F
from following import (
    DTYPES,
    TOLERANCES,
    Classifier,
    assert_close,
    follow,
    labelled_images,
    progress,
    snapshot,
    with_and_without,
)
from torch import distributed
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import DeviceMesh
from torch.utils.data import DataLoader

from support.pool import Pool


def like_unfused(device):
    rank, size = distributed.get_rank(), distributed.get_world_size()
    mesh = DeviceMesh.from_group(distributed.group.WORLD, device)

    def train():
        model, losses = Classifier().to(DTYPES[device]), []
        before, images = snapshot(model), labelled_images(24 * size, DTYPES[device])
        follow("FSDP2", model=model, mesh=mesh)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for x, labels in DataLoader(images[rank::size], 8):
            with torch.autocast(device, torch.bfloat16):
                losses.append(F.cross_entropy(model(x.to(device)), labels.to(device)))
            losses[-1].backward()
            optimizer.step()
            optimizer.zero_grad()
        state = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
        return progress(before, {name: x.cpu() for name, x in state.items()}) | {"losses": losses}

    assert_close(*with_and_without(train, device), TOLERANCES[device])


@pytest.mark.xdist_group("ranks")
def test_fsdp2(device):
    """Two ranks on the CPU, and one on the GPU."""
    with closing(Pool(2) if device == "cpu" else Pool(1, gpu=True)) as ranks:
        ranks.run(like_unfused, device)
