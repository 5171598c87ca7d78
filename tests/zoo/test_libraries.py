"""Models whose forwards take lists, read settings, keep state or carry metadata."""

import copy
from itertools import pairwise

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils._pytree import tree_map_only
from torchvision.models import resnet
from torchvision.models.detection.retinanet import RetinaNetHead

import spotweld
from spotweld._fuse.program import ALONE
from support.comparison import EXACT, Net, block, randn, step, twins

SMALL = {"block_out_channels": (8, 8), "layers_per_block": 1, "norm_num_groups": 2}


def autoencoder():
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    return pytest.importorskip("diffusers").AutoencoderKL(**blocks, **SMALL), randn(2, 3, 8, 8)


def diffusion_unet():
    blocks = {"down_block_types": ("DownBlock2D", "AttnDownBlock2D"), "up_block_types": ("AttnUpBlock2D", "UpBlock2D")}
    return pytest.importorskip("diffusers").UNet2DModel(8, **blocks, **SMALL), randn(2, 3, 8, 8), 3


def segmentation_unet():
    library = pytest.importorskip("segmentation_models_pytorch")
    return library.Unet("resnet18", 3, encoder_weights=None, decoder_channels=(8, 8, 8)), randn(2, 3, 16, 16)


def retinanet_head():
    return RetinaNetHead(8, 2, 3), [randn(2, 8, 6, 6), randn(2, 8, 3, 3)]


def lora():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, target_modules=r".*conv\d", init_lora_weights=False)
    return peft.get_peft_model(resnet.ResNet(resnet.BasicBlock, [1, 1, 1, 1]), config), randn(4, 3, 16, 16)


# What else may run in PyTorch: the ops that Spotweld lacks, and the views and lone ops between those.
DIFFUSERS = {"scaled_dot_product_attention"}
LACKING = {
    autoencoder: DIFFUSERS,
    diffusion_unet: DIFFUSERS,
    segmentation_unet: {"cat"},
    retinanet_head: {"cat"},
    lora: set(),
}


@pytest.mark.parametrize("make", LACKING)
def test_a_model_is_cut_only_at_ops_that_spotweld_lacks(make):
    model, *inputs = make()
    fused, plain = twins(model)
    torch.testing.assert_close(step(fused, *inputs), step(plain, *inputs), **EXACT)
    report = spotweld.explain(fused, *inputs)
    assert {item.op for item in report.unfused if item.reason != ALONE} <= LACKING[make], report
    steps = [type(item).__name__ for item in report._steps]
    assert ("Fused", "Fused") not in pairwise(steps), report


@pytest.mark.gpu
@pytest.mark.parametrize("make", LACKING)
def test_a_model_under_autocast(make, plans):
    model, *inputs = make()
    inputs = tree_map_only(torch.Tensor, lambda x: x.detach().cuda().float(), inputs)
    fused = spotweld.fuse(copy.deepcopy(model.cuda()))
    with torch.autocast("cuda", torch.float16):
        for _ in range(2):
            for got, want in zip(*[step(each, *inputs)["outputs"] for each in (fused, model)], strict=True):
                assert (got.dtype, got.shape) == (want.dtype, want.shape)
                assert (got - want).float().norm() <= torch.finfo(torch.float16).eps ** 0.5 * want.float().norm()
        assert plans
        spotweld.verify(fused, *inputs)


def test_monais_metadata(monai, plans):
    fused, plain = twins(monai.networks.nets.BasicUNet(2, 1, 2, (4,) * 6, act="relu", norm="batch"))
    images = [monai.data.MetaTensor(randn(1, 32, 32, grad=False), 2 * torch.eye(4), {"case": i}) for i in range(2)]
    x = monai.data.list_data_collate(images)
    got, want = fused(x), plain(x)
    assert type(got) is monai.data.MetaTensor and repr(vars(got)) == repr(vars(want))
    assert got[1].meta["case"] == 1
    torch.testing.assert_close(step(fused, x), step(plain, x), **EXACT)
    report = spotweld.explain(fused, x)
    assert {item.op for item in report.unfused if item.reason != ALONE} <= {"cat", "pad"}, report
    assert len(report.plans) <= 5


def test_strict_under_fsdp2(one_rank):
    model = spotweld.fuse(nn.Sequential(block(), nn.Sequential(nn.ConvTranspose2d(4, 4, 1, groups=2))), strict=True)
    for module in (*model, model):
        fully_shard(module, mesh=init_device_mesh("cpu", (1,)))
    with pytest.raises(spotweld.Error, match=r"strict=True.*\n.*\n *1\.0 +conv_transpose2d[^\n]*$"):
        model(torch.randn(2, 4, 5, 5))


@pytest.mark.parametrize("grad", [True, False])
def test_fsdp2(one_rank, grad):
    """It frees a block's weights as soon as the block's forward has returned."""
    fused, plain = twins(Net(lambda m, x: m.blocks(x).relu(), blocks=nn.Sequential(block(), block())))
    mesh, x = init_device_mesh("cpu", (1,)), randn(2, 4, 5, 5)
    for module in (*fused.blocks, fused):
        fully_shard(module, mesh=mesh, reshard_after_forward=True)
    with torch.set_grad_enabled(grad):
        for _ in range(2):
            got, want = fused(x), plain(x)
            torch.testing.assert_close(got, want, **EXACT)
            if grad:
                (got.sin().sum() + want.sin().sum()).backward()
            assert str(spotweld.explain(fused, x)).startswith("4 of 4 convolutions")
            spotweld.verify(fused, x)
    torch.testing.assert_close(list(fused.buffers()), list(plain.buffers()), **EXACT)
    for ours, theirs in zip(fused.parameters(), plain.parameters(), strict=True) if grad else ():
        torch.testing.assert_close(ours.grad.full_tensor(), theirs.grad, **EXACT)
