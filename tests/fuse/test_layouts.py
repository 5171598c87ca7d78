import gc
import weakref

import pytest
import torch
from torch import nn

import spotweld
from spotweld._fuse.node import FusedNode
from support.comparison import EXACT, Net, assert_one_plan, assert_same_step, block, check, randn, twins

SHAPE = (2, 4, 5, 6)
LAYOUTS = {
    "contiguous": lambda: randn(*SHAPE),
    "channels last": lambda: randn(*SHAPE).contiguous(memory_format=torch.channels_last),
    "slice": lambda: randn(2, 9, 5, 12)[:, 1::2, :, ::2],
    "transpose": lambda: randn(2, 4, 6, 5).transpose(2, 3),
    "misaligned": lambda: randn(241)[1:].view(SHAPE),
    "broadcast": lambda: randn(2, 4, 1, 6).expand(SHAPE),
}


def test_one_model_takes_every_layout():
    for weights in (torch.contiguous_format, torch.channels_last):
        fused, plain = twins(block().to(memory_format=weights))
        for make in LAYOUTS.values():
            x = make()
            assert_one_plan(fused, x)
            assert_same_step(fused, plain, x)


@pytest.mark.parametrize("layout", ["contiguous", "channels last", "slice", "transpose", "misaligned"])
@pytest.mark.parametrize("other", ["contiguous", "channels last", "broadcast"])
def test_pointwise_results_follow_their_first_operand(layout, other):
    check(Net(lambda _, x, y: (x + y).relu()), LAYOUTS[layout](), LAYOUTS[other]())


@pytest.mark.parametrize("layout", LAYOUTS)
def test_norm_in_every_layout(layout):
    check(nn.Sequential(nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()), LAYOUTS[layout]())


@pytest.mark.parametrize("layout", LAYOUTS)
def test_output_gradient_in_every_layout(layout):
    x, seed = randn(*SHAPE), LAYOUTS[layout]().detach()
    got, want = (torch.autograd.grad(model(x), [x, *model.parameters()], seed) for model in twins(block()))
    torch.testing.assert_close(got, want, **EXACT)


@pytest.mark.parametrize("weights", [torch.contiguous_format, torch.channels_last])
def test_gradients_have_their_parameters_strides(weights):
    model = spotweld.fuse(block().to(memory_format=weights))
    grads = torch.autograd.grad(model(torch.randn(SHAPE)).sum(), list(model.parameters()))
    assert [grad.stride() for grad in grads] == [weight.stride() for weight in model.parameters()]


def test_parameters_that_move_into_a_flat_buffer():
    fused, plain = twins(block())
    x = randn(*SHAPE)
    assert_same_step(fused, plain, x)
    flat = torch.cat([torch.zeros(1), nn.utils.parameters_to_vector(fused.parameters())])
    nn.utils.vector_to_parameters(flat.detach()[1:], fused.parameters())
    assert fused[0].weight.data_ptr() % 16
    assert_same_step(fused, plain, x)


def test_weights_that_are_mapped_from_a_file_at_an_odd_byte():
    fused, plain = twins(block())
    for tensor in (*fused.parameters(), *fused.buffers()):
        file = bytearray(b"?" + tensor.detach().numpy().tobytes())
        tensor.data = torch.frombuffer(file, dtype=tensor.dtype, offset=1).view(tensor.shape)
    assert_same_step(spotweld.fuse(fused, strict=True), plain, randn(*SHAPE))


def test_weights_in_one_misaligned_file_are_copied_once(monkeypatch):
    layer, copies, clone = nn.Linear(3, 3), [], torch.UntypedStorage.clone
    file = torch.frombuffer(bytearray(49), dtype=torch.float32, offset=1)
    layer.weight.data, layer.bias.data = file[:9].view(3, 3), file[9:]
    monkeypatch.setattr(torch.UntypedStorage, "clone", lambda storage: copies.append(None) or clone(storage))
    spotweld.fuse(layer)
    assert len(copies) == 1 and layer.bias.data_ptr() == layer.weight.data_ptr() + 36


def test_one_tensor_in_two_roles():
    x = randn(*SHAPE)
    check(Net(lambda m, x, y: m.block(x) + y, block=block()), x, x)
    tied = nn.Sequential(nn.Linear(6, 6), nn.ReLU(), nn.Linear(6, 6))
    tied[2].weight = tied[0].weight
    check(tied, x)


def test_norms_that_share_statistics():
    fused, plain = twins(nn.Sequential(nn.BatchNorm2d(4), nn.ReLU(), nn.BatchNorm2d(4)))
    x = randn(*SHAPE)
    assert_same_step(fused, plain, x)
    for model in (fused, plain):
        model[2].running_mean = model[0].running_mean
    assert_same_step(fused, plain, x)


def test_a_new_size_at_every_step():
    fused, plain = twins(block())
    for size in range(2, 42):
        assert_same_step(fused, plain, randn(1 + size % 3, 4, size, 2))
    assert_one_plan(fused, randn(1, 4, 2, 1))


def test_a_stream_of_sizes_keeps_32_plans(monkeypatch):
    alive, make = weakref.WeakSet(), FusedNode.__init__
    monkeypatch.setattr(FusedNode, "__init__", lambda self, *args: (alive.add(self), make(self, *args))[1])
    model = spotweld.fuse(nn.BatchNorm1d(2))
    for size in range(2, 50):
        model(torch.randn(size, 2)).sum().backward()
    assert len(alive) == 32


@pytest.mark.gpu
def test_gpu_memory_is_steady_over_sizes_and_steps():
    model = spotweld.fuse(block(16).cuda())

    def held_after(heights):
        for height in heights:
            with torch.autocast("cuda", torch.bfloat16):
                model(torch.ones(2, 16, height, 8, device="cuda")).sum().backward()
        return torch.cuda.memory_allocated()

    gc.collect()  # What earlier tests left.
    assert held_after([8]) == held_after(range(9, 50)) == held_after([8] * 200)


def test_an_empty_batch():
    assert_same_step(*twins(block()), randn(0, 4, 5, 5))


@pytest.mark.parametrize(
    "x",
    [randn(1, 4, 1, 1), randn(2, 3, 5, 5), randn(4, 5, 5), randn(2, 4, 0, 5), torch.randn(SHAPE), None],
    ids=["one value per channel", "channels", "rank", "height", "dtype", "no tensor"],
)
def test_bad_input_gets_pytorchs_error_and_state(x):
    fused, plain = twins(block())
    with pytest.raises(Exception) as want:
        plain(x)
    with pytest.raises(want.type) as got:
        fused(x)
    assert str(got.value) == str(want.value)
    torch.testing.assert_close(fused.state_dict(), plain.state_dict(), **EXACT)
