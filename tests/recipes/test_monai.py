import pytest
import torch
from following import DTYPES, TOLERANCES, assert_close, follow, progress, snapshot, with_and_without


def unet(monai, device):
    network = monai.networks.nets.UNet(2, 1, 2, (16, 32), (2,), num_res_units=2, act="mish", norm="batch")
    return network.to(device, DTYPES[device])


def scan(monai, device, side, case):
    return monai.data.MetaTensor(torch.randn(1, side, side, dtype=DTYPES[device]), 2 * torch.eye(4), {"case": case})


def test_its_trainer(monai, device):
    pytest.importorskip("ignite")

    def train():
        network, scans = unet(monai, device), [scan(monai, device, 32, case) for case in range(12)]
        options = {
            "device": torch.device(device),
            "max_epochs": 1,
            "train_data_loader": monai.data.DataLoader([{"image": x, "label": x > 0} for x in scans], batch_size=4),
            "optimizer": torch.optim.SGD(network.parameters(), 0.1),
            "loss_function": monai.losses.DiceLoss(to_onehot_y=True, softmax=True),
            "amp": device == "cuda",
            "amp_kwargs": {"dtype": torch.bfloat16},
        }
        before = snapshot(network)
        last = follow("MONAI", monai=monai, network=network, options=options)["trainer"].state.output[-1]
        assert last["pred"].meta["case"] == 11
        return progress(before, snapshot(network)) | {"logits": last["pred"].as_tensor(), "loss": last["loss"]}

    assert_close(*with_and_without(train, device), TOLERANCES[device])


def test_sliding_windows(monai, device):
    def infer():
        image = monai.data.list_data_collate([scan(monai, device, 64, case=7)]).to(device)
        options = {"roi_size": 32, "sw_batch_size": 4}  # Nine windows, so the last batch is short.
        network = unet(monai, device)
        with torch.autocast(device, torch.bfloat16):
            logits = follow("MONAI", 1, monai=monai, network=network, image=image, options=options)["logits"]
        assert logits[0].meta["case"] == 7 and torch.equal(logits.affine, image.affine)
        return {"logits": logits.as_tensor()}

    assert_close(*with_and_without(infer, device), TOLERANCES[device])
