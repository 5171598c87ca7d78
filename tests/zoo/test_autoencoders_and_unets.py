"""Networks with group and instance norms: each convolution and norm runs in Spotweld, and gives PyTorch's result."""

import pytest
import torch
from torch import nn

import spotweld
from support.comparison import EXACT, randn, step, twins


def autoencoder(_):
    """Its middle blocks attend with one head of 264 channels."""
    blocks = {"down_block_types": ["DownEncoderBlock2D"], "up_block_types": ["UpDecoderBlock2D"]}
    sizes = {"block_out_channels": [264], "norm_num_groups": 33, "layers_per_block": 1}
    return pytest.importorskip("diffusers").AutoencoderKL(**blocks, **sizes), randn(2, 3, 3, 3)


def nnunet(name, **options):
    def make(_):
        library = pytest.importorskip("dynamic_network_architectures.architectures.unet")
        layers = {"norm_op": nn.InstanceNorm2d, "norm_op_kwargs": {"affine": True}, "conv_bias": True}
        layers |= {"nonlin": nn.LeakyReLU, "nonlin_kwargs": {"inplace": True}}
        model = getattr(library, name)(1, 3, (4, 8, 8), nn.Conv2d, 3, (1, 2, 2), 2, 3, 1, **layers, **options)
        return model, randn(2, 1, 12, 12)

    return make


def dynunet(request):
    nets = request.getfixturevalue("monai").networks.nets
    return nets.DynUNet(2, 1, 2, [3] * 3, [1, 2, 2], [2, 2], filters=[4, 8, 8], res_block=True), randn(2, 1, 12, 12)


def segresnet(request):
    nets = request.getfixturevalue("monai").networks.nets
    return nets.SegResNet(2, 8, 1, 2, blocks_down=(1, 1), blocks_up=(1,)), randn(2, 1, 12, 12)


NETWORKS = {
    "AutoencoderKL": autoencoder,
    "nnU-Net": nnunet("PlainConvUNet"),
    "residual nnU-Net": nnunet("ResidualEncoderUNet"),
    "DynUNet": dynunet,
    "SegResNet": segresnet,
}


@pytest.mark.parametrize("name", NETWORKS)
def test_a_network_is_one_plan(name, request):
    model, x = NETWORKS[name](request)
    fused, plain = twins(model, strict=True)
    report = spotweld.explain(fused, x)
    assert len(report.plans) == 1 and not report.unfused, report
    for training in (True, False):
        torch.testing.assert_close(step(fused.train(training), x), step(plain.train(training), x), **EXACT)
