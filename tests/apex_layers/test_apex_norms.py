"""`groupbn` and `cudnn_gbn`, on one rank."""

import pytest
import torch
from torch import nn

import spotweld
from spotweld.apex.contrib.cudnn_gbn import GroupBatchNorm2d
from spotweld.apex.contrib.groupbn import BatchNorm2d_NHWC
from support.modules import Precision, assert_matches, disturb, image, like, precisions


def plain_nhwc(plain, relu):
    def forward(state, x, z=0):
        y = like(plain)(state, x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1) + z
        return y.relu() if relu else y

    return forward


@precisions
@pytest.mark.parametrize(
    ("relu", "count", "training"), [(False, 1, True), (True, 1, True), (True, 2, True), (True, 2, False)]
)
def test_nhwc(precision, relu, count, training):
    layer, plain = disturb(BatchNorm2d_NHWC(16, relu)).train(training), nn.BatchNorm2d(16).train(training)
    inputs = [torch.randn(4, 7, 9, 16) for _ in range(count)]
    y = assert_matches(layer, plain_nhwc(plain, relu), inputs, precision, wide_state=True)
    assert y.dtype == precision.dtype and y.is_contiguous()


def test_nhwc_takes_any_strides_and_reads_its_attributes():
    layer = disturb(BatchNorm2d_NHWC(3, True, 1, 4, 0, True)).double()
    layer(torch.randn(2, 4, 5, 3).double())
    layer.eps, layer.momentum = 0.5, 1.0
    inputs = [torch.randn(2, 3, 4, 5).permute(0, 2, 3, 1), torch.randn(2, 5, 4, 3).transpose(1, 2)]
    assert assert_matches(layer, plain_nhwc(nn.BatchNorm2d(3, 0.5, 1.0), True), inputs).is_contiguous()


@precisions
@pytest.mark.parametrize("training", [True, False])
def test_group_batch_norm(precision, training):
    layer = disturb(GroupBatchNorm2d(16, 1, 1e-3, 0.3)).train(training)
    plain = nn.BatchNorm2d(16, 1e-3, 0.3).train(training)
    y = assert_matches(layer, like(plain), [image(4, 16, 7, 9)], precision, wide_state=True)
    assert y.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_group_batch_norm_takes_autocasts_type(device, dtype):
    layer, plain = disturb(GroupBatchNorm2d(16, 1)), nn.BatchNorm2d(16)
    y = assert_matches(layer, like(plain), [image(4, 16, 7, 9)], Precision(device, dtype), autocast=True)
    with torch.autocast(device, dtype):
        assert y.dtype == type(layer).forward(layer, y.float()).dtype == dtype


@pytest.mark.parametrize("options", [{"momentum": None}, {"affine": False}, {"track_running_stats": False}], ids=str)
def test_group_batch_norm_has_pytorchs_options(options):
    layer = disturb(GroupBatchNorm2d(3, 1, **options))
    assert_matches(layer, like(nn.BatchNorm2d(3, **options)), [torch.randn(2, 3, 4, 5)])


@pytest.mark.parametrize(
    ("make", "shape"), [(lambda: BatchNorm2d_NHWC(8), (1, 1, 1, 8)), (lambda: GroupBatchNorm2d(8, 1), (1, 8, 1, 1))]
)
def test_one_value_per_channel(device, make, shape):
    layer, x = make().to(device), torch.randn(shape, device=device, requires_grad=True)
    y = layer(x)
    y.sum().backward()
    # The shift cancels x / sqrt(eps), which is some hundreds.
    torch.testing.assert_close([y, x.grad], [torch.zeros_like(x)] * 2, rtol=0, atol=1e-3)
    torch.testing.assert_close(layer.running_mean, 0.1 * x.detach().flatten())
    torch.testing.assert_close(layer.running_var, torch.full((8,), 0.9, device=device))


def test_apexs_state_and_attributes():
    state = {"weight": torch.ones(4), "bias": torch.zeros(4), "running_mean": torch.zeros(4)}
    state |= {"running_var": torch.ones(4), "num_batches_tracked": torch.tensor(0)}
    nhwc, group = BatchNorm2d_NHWC(4), GroupBatchNorm2d(4, 1)
    for layer in (nhwc, group):
        assert isinstance(layer, nn.modules.batchnorm._BatchNorm) and list(layer.state_dict()) == list(state)
        torch.testing.assert_close(dict(layer.state_dict()), state)
        layer.load_state_dict(state)
    assert (nhwc.fuse_relu, nhwc.bn_group, nhwc.local_rank, nhwc.eps, nhwc.momentum) == (False, 1, 0, 1e-5, 0.1)
    assert (group.group_size, group.group_id, group.group_rank) == (1, 0, 0)


def test_misuse():
    x, layer = torch.randn(2, 3, 3, 4), BatchNorm2d_NHWC(4, fuse_relu=True)
    with pytest.raises(AssertionError, match="needs fuse_relu"):
        BatchNorm2d_NHWC(4)(x, x)
    with pytest.raises(AssertionError, match="max_cta_per_sm"):
        BatchNorm2d_NHWC(4, max_cta_per_sm=0)
    with pytest.raises(ValueError, match=r"residual of shape \(2, 3, 3, 4\)"):
        layer(x, x[:1])
    with pytest.raises(RuntimeError, match="3 channels"):
        layer(x.permute(0, 3, 1, 2))
    assert layer.num_batches_tracked == 0
    with pytest.raises(ValueError, match="4D input"):
        GroupBatchNorm2d(3, 1)(x[0])
    with pytest.raises(RuntimeError, match="init_process_group"):
        GroupBatchNorm2d(4, 2)


@pytest.mark.parametrize("relu", [False, True])
def test_conversion_does_not_drop_the_layout(relu):
    with pytest.raises(spotweld.Error, match="would drop its layout"):
        nn.SyncBatchNorm.convert_sync_batchnorm(nn.Sequential(BatchNorm2d_NHWC(4, relu)))
