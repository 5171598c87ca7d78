import pytest
import torch
from torch import nn
from torchvision.models import resnet
from torchvision.ops import FrozenBatchNorm2d

from spotweld.nn import Bottleneck
from support.modules import Precision, assert_matches, disturb, image, like, precisions


def torchvisions(channels, width, stride=1, stride_in_1x1=False, frozen_norm=False, projection=False):
    norm = FrozenBatchNorm2d if frozen_norm else nn.BatchNorm2d
    shortcut = nn.Sequential(resnet.conv1x1(channels, 4 * width, stride), norm(4 * width))
    block = resnet.Bottleneck(channels, width, stride, shortcut if projection else None, norm_layer=norm)
    if stride_in_1x1:
        block.conv1.stride, block.conv2.stride = block.conv2.stride, block.conv1.stride
    return block


@precisions
@pytest.mark.parametrize("frozen", [False, True], ids=["training", "frozen"])
@pytest.mark.parametrize(("channels", "stride"), [(64, 1), (32, 2)], ids=["identity", "projection"])
def test_bottleneck(precision, channels, stride, frozen):
    layer = disturb(Bottleneck(channels, 16, 64, stride, frozen_norm=frozen))
    plain = torchvisions(channels, 16, stride, frozen_norm=frozen, projection=stride == 2)
    x = image(4, channels, 13, 11)
    y = assert_matches(layer, like(plain), [x], precision, hidden_relus=True)
    assert y.dtype == precision.dtype and y.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("frozen", [False, True], ids=["training", "frozen"])
def test_autocast(device, frozen):
    layer = disturb(Bottleneck(32, 16, 64, frozen_norm=frozen))
    plain = torchvisions(32, 16, frozen_norm=frozen, projection=True)
    precision = Precision(device, torch.bfloat16)
    y = assert_matches(layer, like(plain), [image(4, 32, 8, 8)], precision, autocast=True, hidden_relus=True)
    assert y.dtype == torch.bfloat16


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("options", [{"stride": 2, "stride_in_1x1": True}, {}], ids=str)
def test_options_in_nchw(options, training):
    layer = disturb(Bottleneck(12, 3, 12, projection=True, **options)).train(training)
    plain = torchvisions(12, 3, projection=True, **options).train(training)
    assert assert_matches(layer, like(plain), [torch.randn(2, 12, 7, 6)]).is_contiguous()


@pytest.mark.parametrize("frozen", [False, True])
def test_torchvisions_keys_in_their_order(frozen):
    layer = Bottleneck(8, 4, 16, frozen_norm=frozen)
    assert list(layer.state_dict()) == list(torchvisions(8, 4, frozen_norm=frozen, projection=True).state_dict())
    trained = disturb(torchvisions(8, 4, projection=True))
    layer.load_state_dict(trained.state_dict())
    x = torch.randn(2, 8, 5, 5)
    torch.testing.assert_close(layer.eval()(x), trained.eval()(x))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"stride": 2, "projection": False}, ValueError, "needs a projection"),
        ({"stride": 0}, ValueError, "stride must be positive"),
        ({"stride": (2, 2)}, TypeError, "stride must be an integer"),
        ({"projection": nn.Identity()}, TypeError, "projection must be True or False"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        Bottleneck(8, 2, 8, **options)


def test_frozen_norms_refuse_an_image_without_a_batch():
    with pytest.raises(ValueError, match="4D input"):
        Bottleneck(4, 4, 4, frozen_norm=True)(torch.randn(4, 4, 5))
