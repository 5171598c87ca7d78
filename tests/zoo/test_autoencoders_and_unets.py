"""Networks for images, video and audio: each convolution and norm runs in Spotweld, and gives PyTorch's result."""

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


def video_autoencoder(_):
    sizes = {"base_dim": 4, "z_dim": 2, "dim_mult": [1, 2, 2], "num_res_blocks": 1, "temperal_downsample": [True, True]}
    return pytest.importorskip("diffusers").AutoencoderKLWan(**sizes), randn(1, 3, 5, 8, 8)


def nnunet(name, axes):
    def make(_):
        library = pytest.importorskip("dynamic_network_architectures.architectures.unet")
        conv, norm = (getattr(nn, f"{kind}{axes}d") for kind in ("Conv", "InstanceNorm"))
        layers = {"norm_op": norm, "norm_op_kwargs": {"affine": True}, "conv_bias": True}
        layers |= {"nonlin": nn.LeakyReLU, "nonlin_kwargs": {"inplace": True}}
        return getattr(library, name)(1, 3, (4, 8, 8), conv, 3, (1, 2, 2), 2, 3, 1, **layers), randn(2, 1, *[8] * axes)

    return make


def dynunet(request):
    nets = request.getfixturevalue("monai").networks.nets
    return nets.DynUNet(3, 1, 2, [3] * 3, [1, 2, 2], [2, 2], filters=[4, 8, 8], res_block=True), randn(2, 1, 8, 8, 8)


def segresnet(request):
    nets = request.getfixturevalue("monai").networks.nets
    return nets.SegResNet(3, 8, 1, 2, blocks_down=(1, 1), blocks_up=(1,)), randn(2, 1, 4, 8, 8)


def video_resnet(_):
    """r3d_18 with one block in each stage."""
    video = pytest.importorskip("torchvision").models.video.resnet
    return video.VideoResNet(video.BasicBlock, [video.Conv3DSimple] * 4, [1] * 4, video.BasicStem), randn(3, 3, 9, 8, 8)


def hifigan(_):
    library = pytest.importorskip("transformers")
    sizes = {
        "model_in_dim": 4,
        "upsample_initial_channel": 8,
        "upsample_rates": [4, 4],
        "upsample_kernel_sizes": [8, 8],
    }
    return library.SpeechT5HifiGan(library.SpeechT5HifiGanConfig(**sizes, initializer_range=0.2)), randn(2, 5, 4)


def dac_decoder(_):
    library = pytest.importorskip("transformers")
    sizes = {"encoder_hidden_size": 2, "downsampling_ratios": [2, 4], "decoder_hidden_size": 16, "n_codebooks": 1}
    return library.DacModel(library.DacConfig(**sizes)).decoder, randn(2, 8, 5)


NETWORKS = {
    "AutoencoderKL": autoencoder,
    "AutoencoderKLWan": video_autoencoder,
    "nnU-Net": nnunet("PlainConvUNet", 2),
    "3-D nnU-Net": nnunet("PlainConvUNet", 3),
    "residual nnU-Net": nnunet("ResidualEncoderUNet", 2),
    "residual 3-D nnU-Net": nnunet("ResidualEncoderUNet", 3),
    "DynUNet": dynunet,
    "SegResNet": segresnet,
    "video ResNet": video_resnet,
    "HiFi-GAN": hifigan,
    "DAC": dac_decoder,
}
# Attention with narrow heads, and small ops that have nothing to fuse with.
IN_PYTORCH = {
    "AutoencoderKLWan": {"scaled_dot_product_attention", "chunk", "__getitem__", "clone"},
    "HiFi-GAN": {"sub", "div", "transpose"},
}


@pytest.mark.parametrize("name", NETWORKS)
def test_a_network_is_fused(name, request):
    model, x = NETWORKS[name](request)
    fused, plain = twins(model, strict=True)
    report = spotweld.explain(fused, x)
    assert {item.op for item in report.unfused} == IN_PYTORCH.get(name, set()), report
    assert len(report.plans) == 1 + sum(item.op == "scaled_dot_product_attention" for item in report.unfused), report
    for training in (True, False):
        torch.testing.assert_close(step(fused.train(training), x), step(plain.train(training), x), **EXACT)
