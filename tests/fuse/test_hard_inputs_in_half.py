"""Hard inputs for a fused model and for the layers, in 16 bits, as a GPU needs. The CPU shows that a test is right.

The activations are smooth wherever gradients meet fp64's: rounding can flip a ReLU, but not those.
"""

import copy
import gc
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize, prune
from torch.utils._pytree import keystr, tree_flatten_with_path, tree_map_only
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

import spotweld
from spotweld._fuse.lowering import speed
from spotweld.apex.contrib.bottleneck import Bottleneck as ApexBottleneck
from spotweld.apex.contrib.cudnn_gbn import GroupBatchNorm2d
from spotweld.apex.contrib.groupbn import BatchNorm2d_NHWC
from spotweld.apex.fused_dense import FusedDenseGeluDense
from spotweld.nn import MLP, BatchNorm2d, Bottleneck
from support.comparison import Net, assert_one_plan
from support.modules import disturb, is_fused

X = (4, 16, 7, 8)
LARGE = pytest.mark.xdist_group("large")  # One at a time, since each takes tens of gigabytes.
TOLERANCE = 4 * torch.finfo(torch.float16).eps


def network(channels, **norm):
    first, last = nn.Conv2d(channels, 16, 3, 2, 1, bias=False), nn.Conv2d(16, 32, 1, bias=False)
    return nn.Sequential(first, nn.BatchNorm2d(16, **norm), nn.GELU(), last, nn.BatchNorm2d(32, **norm), nn.GELU())


# Each is made for inputs of a shape.
SMOOTH = {
    "fuse": lambda shape: spotweld.fuse(network(shape[1])),
    "BatchNorm2d": lambda shape: BatchNorm2d(shape[1], activation="gelu"),
    "MLP": lambda shape: MLP([shape[3], 32, 16], activation="gelu"),
    "apex.BatchNorm2d_NHWC": lambda shape: BatchNorm2d_NHWC(shape[3]),
    "apex.FusedDenseGeluDense": lambda shape: FusedDenseGeluDense(shape[3], 32, 16),
}
ALL = SMOOTH | {
    "Bottleneck": lambda shape: Bottleneck(shape[1], 16, 64, 2),
    "apex.Bottleneck": lambda shape: ApexBottleneck(shape[1], 16, 64, 2),
}
smooth = pytest.mark.parametrize("make", SMOOTH.values(), ids=list(SMOOTH))
every = pytest.mark.parametrize("make", ALL.values(), ids=list(ALL))


def data(*shape):
    return torch.randn(shape).half()


def twins(model, device):
    """The model in fp16 on the device, and a plain copy in fp64 on the CPU."""
    exact = spotweld.unfuse(copy.deepcopy(disturb(model).half())).double()
    return model.to(device), exact


def place(x, model):
    """A new channels-last leaf, of the model's type and on its device."""
    nchw = x.dim() == 4 and not isinstance(model, BatchNorm2d_NHWC)
    layout = torch.channels_last if nchw else torch.contiguous_format
    return x.to(next(model.parameters()), memory_format=layout, copy=True).requires_grad_()


def seed(y):
    """The same gradient in every type, on every device and in every thread."""
    return torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).half().to(y)


def backward(y, **options):
    y.backward(seed(y), **options)
    return y


def train(model, x):
    return backward(model(x))


def observe(model, x, scenario=train):
    """Copies of all that a user sees of `scenario(model, x)`."""
    model.zero_grad()
    x = place(x, model)
    result = scenario(model, x)
    grads = {"x": x.grad} | {name: weight.grad for name, weight in model.named_parameters()}
    seen = {"result": result, "grads": grads, "state": dict(model.state_dict())}
    return tree_map_only(torch.Tensor, lambda tensor: tensor.detach().clone(), seen)


def assert_close(got, want):
    """Each tensor is within a few roundings of fp64's, and has its NaNs and infinities in the same places."""
    (got, structure), (want, expected) = tree_flatten_with_path(got), tree_flatten_with_path(want)
    assert structure == expected
    for (path, ours), (_, exact) in zip(got, want, strict=True):
        if exact is None or ours is None:
            assert ours is exact, keystr(path)
            continue
        ours, exact, finite = ours.detach().cpu().double(), exact.detach().double(), exact.isfinite()
        assert ours.shape == exact.shape, keystr(path)
        torch.testing.assert_close(ours[~finite], exact[~finite], equal_nan=True, msg=keystr(path))
        assert (ours - exact)[finite].norm() <= TOLERANCE * exact[finite].norm(), keystr(path)


def assert_same_bits(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0)


def assert_same(models, x, scenario=train):
    assert_close(*(observe(model, x, scenario) for model in models))


def check(model, device, x, scenario=train):
    models = twins(model, device)
    assert_one_plan(model, place(x, model))
    assert_same(models, x, scenario)


# Shapes and layouts


@smooth
@pytest.mark.parametrize("shape", [*((3, n, 9, n) for n in (1, 3, 7, 35)), (1, 16, 7, 8)], ids=str)
def test_channels_and_batches(device, make, shape):
    check(make(shape), device, data(*shape))


def test_a_batch_above_65535(device):
    x = data(65_537, 8, 1, 1)
    check(spotweld.fuse(nn.Sequential(nn.Conv2d(8, 8, 1, bias=False), nn.BatchNorm2d(8))), device, x)
    check(BatchNorm2d(8), device, x)
    check(GroupBatchNorm2d(8, 1), device, x)
    check(MLP([8, 8, 8], activation="none"), device, x.flatten(1))


@pytest.mark.parametrize("width", [666, 16_384])
def test_a_wide_mlp(device, width, monkeypatch):
    monkeypatch.setattr(speed, "first_slow_op", lambda *_: None)  # On so few rows it would stay in PyTorch.
    check(MLP([24, width, 40], activation="gelu"), device, data(2, 5, 24))


LAYOUTS = {
    "nchw": lambda x: x.contiguous(),
    "slice": lambda x: x.repeat(1, 2, 1, 2)[:, 3 : 3 + x.shape[1], :, ::2],
    "transpose": lambda x: x.mT.contiguous().mT,
    "misaligned": lambda x: x.new_empty(x.numel() + 1).as_strided(x.shape, x.stride(), 1).copy_(x),
    "expanded": lambda x: x[:, :, :1].expand_as(x),
}


@smooth
@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=list(LAYOUTS))
def test_an_input_and_a_gradient_in_any_layout(device, make, layout):
    def scenario(model, x):
        x = layout(x.detach()).requires_grad_()
        y = model(x)
        assert is_fused(y) == (x.dtype == torch.float16)
        y.backward(layout(seed(y)))
        return y, x.grad

    check(make(X), device, data(*X), scenario)


@smooth
def test_weights_in_a_flat_buffer(device, make):
    def scenario(model, x):
        flat = nn.utils.parameters_to_vector(model.parameters()).detach()
        nn.utils.vector_to_parameters(torch.cat([flat[:1], flat])[1:], model.parameters())
        assert next(model.parameters()).data_ptr() % 16
        return train(model, x)

    check(make(X), device, data(*X), scenario)


def test_one_tensor_in_two_roles(device):
    residual = Net(lambda m, x, skip=None: m.conv(x) + (x if skip is None else skip), conv=nn.Conv2d(16, 16, 1))
    for model in (spotweld.fuse(residual), BatchNorm2d(16, activation="gelu")):
        check(model, device, data(*X), lambda model, x: backward(model(x, x)))
    tied = MLP([8, 8, 8], activation="gelu")
    tied[2].weight = tied[0].weight
    check(tied, device, data(*X))


@smooth
def test_a_new_size_at_every_step_then_an_empty_batch(device, make):
    models = twins(make(X), device)
    for batch, height in [(4, 7), (4, 12), (4, 5), (3, 7), (4, 7), (0, 7)]:
        assert_same(models, data(batch, 16, height, 8))


@pytest.mark.parametrize("convolve", [True, False], ids=["fuse", "BatchNorm2d"])
@pytest.mark.parametrize(
    ("device", "shape"),
    [("cpu", (65, 64, 8, 8)), pytest.param("cuda", (2049, 64, 128, 128), marks=[pytest.mark.gpu, LARGE])],
)
def test_more_than_two_billion_elements(device, shape, convolve):
    """All samples but the last are equal, so two weighted samples give every result. The CPU takes a small batch."""
    conv = nn.Conv2d(64, 64, 1, bias=False) if convolve else nn.Identity()
    norm = nn.BatchNorm2d(64, momentum=1) if convolve else BatchNorm2d(64, momentum=1)
    model, exact = twins(spotweld.fuse(nn.Sequential(conv, norm)) if convolve else nn.Sequential(conv, norm), device)
    counts = torch.tensor([shape[0] - 1, 1.0]).view(2, 1, 1, 1).double()
    # The last sample is large enough to weigh as much in the sums as all others together.
    x, dy = ((data(2, *shape[1:]) * counts.flip(0).sqrt()).half() for _ in range(2))

    leaf = x.double().requires_grad_()
    raw, pixels = exact[0](leaf), shape[0] * shape[2] * shape[3]
    mean = (raw * counts).sum((0, 2, 3), True) / pixels
    variance = ((raw - mean).square() * counts).sum((0, 2, 3), True) / pixels
    y = (raw - mean) / (variance + norm.eps).sqrt() * exact[1].weight.view(-1, 1, 1) + exact[1].bias.view(-1, 1, 1)
    dx, *grads = torch.autograd.grad(y, [leaf, *exact.parameters()], dy * counts)

    def batch(pair):
        whole = torch.empty(shape, dtype=pair.dtype, device=device, memory_format=torch.channels_last)
        whole[:-1], whole[-1] = pair.to(device)
        return whole

    whole = batch(x).requires_grad_()
    with torch.autocast(device, torch.float16):  # The parameters' gradients are beyond fp16's range.
        ours = model.float()(whole)
    assert is_fused(ours)
    our_dx, *our_grads = torch.autograd.grad(ours, [whole, *model.parameters()], batch(dy))
    assert_close(our_grads, grads)
    assert_close([norm.running_mean, norm.running_var], [mean.flatten(), variance.flatten() * pixels / (pixels - 1)])
    for got, want in [(ours.detach(), y), (our_dx, dx / counts)]:
        assert_close([got[0], got[-1]], list(want))
        assert [i for i in range(1, shape[0] - 1) if not torch.equal(got[i], got[0])] == []


# Numbers


def norm_layers(channels):
    """Each with the axis of its channels."""
    return [(BatchNorm2d(channels), 1), (GroupBatchNorm2d(channels, 1), 1), (BatchNorm2d_NHWC(channels), 3)]


@pytest.mark.parametrize(("dtype", "mean"), [(torch.float32, 1e5), (torch.float16, 200)])
def test_a_large_mean_in_the_norm_layers(device, dtype, mean):
    x = (mean + torch.randn(16, 8, 16, 16, device=device)).to(dtype, memory_format=torch.channels_last)
    for layer, axis in norm_layers(8):
        y = layer.to(device)(x.movedim(1, axis))
        assert is_fused(y) and (y.float().movedim(axis, 1).std((0, 2, 3)) - 1).abs().max() < 0.01


DEGENERATE = {
    "constant channel": lambda m: (m[0].weight[0].zero_(), m[3].weight[0].zero_()),
    "zero gain": lambda m: m[4].weight.zero_(),
    "zero variance": lambda m: m.eval()[4].running_var[::2].zero_(),
    "low rank": lambda m: m[0].weight.copy_(m[0].weight[:4].repeat(4, 1, 1, 1)),
}


@pytest.mark.parametrize("gram", [False, True], ids=["plain", "gram"])
@pytest.mark.parametrize("degenerate", DEGENERATE.values(), ids=list(DEGENERATE))
def test_degenerate_statistics(device, degenerate, gram):
    def scenario(model, x):
        with torch.no_grad():
            degenerate(model)
        return train(model, x)

    model = network(16)[:-1]  # Behind a variance of 0, a GELU is as sharp as a ReLU.
    check(spotweld.fuse(model, rewrites={"gram": gram}), device, data(*X), scenario)


@pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])
def test_degenerate_statistics_in_the_norm_layers(device, training):
    for layer, axis in norm_layers(16):
        models, x = twins(layer.train(training), device), data(*X)
        x[:, 0] = 0
        for model in models:
            model.weight.data[1] = 0
            model.running_var[::2] = 0
        assert_same(models, x.movedim(1, axis))


def test_sums_beyond_the_range_of_fp16_in_the_norm_layers(device):
    x = (1000 + 300 * torch.randn(16, 8, 16, 16, device=device)).to(torch.float16, memory_format=torch.channels_last)
    for layer, axis in norm_layers(8):
        y = layer.to(device)(x.movedim(1, axis))
        y.backward(torch.full_like(y, 32))
        assert is_fused(y) and layer.bias.grad.tolist() == [32 * 16**3] * 8
        assert_close(layer.running_var, 0.9 + 0.1 * x.cpu().double().var((0, 2, 3)))


@every
@pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])
def test_nan_goes_where_pytorch_sends_it(device, make, training):
    x = data(*X)
    x[1, 2, 2, 4] = torch.nan
    got, want = (model(place(x, model)) for model in twins(make(X).train(training), device))
    assert is_fused(got) and want.isnan().any()
    assert_close(got, want)


def test_infinity_goes_where_pytorch_sends_it(device):
    x = data(*X)
    x[0, 1, 2, 3], x[2, 5, 6, 7] = torch.inf, -torch.inf
    fused = spotweld.fuse(nn.Sequential(nn.Conv2d(16, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU()))
    for subject in (fused, BatchNorm2d(16, activation="relu"), MLP([8, 16], last_activation=True)):
        got, want = (model(place(x, model)) for model in twins(subject.eval(), device))
        assert is_fused(got) and want.isinf().any()
        assert_close(got, want)


@smooth
def test_a_step_of_nan_does_not_spoil_the_next(device, make):
    models = twins(make(X), device)
    for model in models:
        observe(model, torch.full(X, torch.nan))
    assert_same(models, data(*X))


@every
def test_two_runs_give_the_same_bits(device, make):
    shape = (16, 16, 40, 40)  # The sums have many parts.
    model, x = disturb(make(shape)).to(device, torch.bfloat16), data(*shape)
    assert_same_bits(*(observe(copy.deepcopy(model), x) for _ in range(2)))


# PyTorch's habits


def eval_then_train_before_backward(model, x):
    y = model.eval()(x)
    model.train()
    return backward(y)


def a_frozen_parameter(model, x):
    next(model.parameters()).requires_grad_(False)
    return train(model, x)


def two_forwards_before_one_backward(model, x):
    return backward(torch.cat([model(x), model(2 * x.flip(0))]))


def a_retained_graph(model, x):
    return backward(backward(model(x), retain_graph=True))


def accumulation(model, x):
    """Enough equal calls for a GPU to replay them. The results are kept, and later calls must leave them alone."""
    return [train(model, x.roll(shift, 0)).detach() for shift in range(5)]


def an_in_place_op_on_the_output(model, x):
    return backward(model(x).mul_(2))


def the_gradient_of_a_sum(model, x):
    model.eval()(x).sum().backward()


def checkpointing(model, x):
    # An unfused layer counts its batch last, so the reference's recomputation must run to the end.
    with set_checkpoint_early_stop(x.dtype == torch.float16):
        return backward(checkpoint(model, x, use_reentrant=False))


def evaluation_between_writes_to_the_weights(model, x):
    results = []
    for _ in range(5):
        with torch.inference_mode():
            results.append(model.eval()(x).cpu().clone())
        for tensor in (*model.parameters(), *model.buffers()):
            tensor.data.copy_(tensor.data.flip(0) if tensor.dim() else tensor.data)
    return results


def a_loaded_state(model, x):
    model(x)
    model.load_state_dict({key: 2 * value for key, value in model.state_dict().items()}, assign=True)
    return train(model, x)


def a_trip_to_the_cpu(model, x):
    model.to("cpu")(x.cpu())
    return train(model.to(x.device), x)


def copies(model, x):
    model(x)
    twins = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    results = [train(twin, x) for twin in twins]
    assert all(is_fused(y) == (x.dtype == torch.float16) for y in results)
    return results


HABITS = [
    eval_then_train_before_backward,
    a_frozen_parameter,
    two_forwards_before_one_backward,
    a_retained_graph,
    accumulation,
    an_in_place_op_on_the_output,
    the_gradient_of_a_sum,
    checkpointing,
    evaluation_between_writes_to_the_weights,
    a_loaded_state,
    a_trip_to_the_cpu,
    copies,
]


@smooth
@pytest.mark.parametrize("habit", HABITS)
def test_a_habit(device, make, habit):
    model = make(X)
    check(model, device, data(*X), habit)
    assert is_fused(model(place(data(*X), model)))


CHANGES = {
    "one norm in eval": lambda m: m[1].eval(),
    "hook": lambda m: m[3].register_forward_hook(lambda _, x, y: -y),
    "pruning": lambda m: prune.custom_from_mask(m[3], "weight", seed(m[3].weight) > 0),
    "parametrization": lambda m: parametrize.register_parametrization(m[3], "weight", nn.Tanh()),
    "swapped layer": lambda m: m.__setitem__(2, nn.SiLU()),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=list(CHANGES))
def test_a_change_after_fuse(device, change):
    models, x = twins(spotweld.fuse(network(16)), device), data(*X)
    assert_same(models, x)
    for model in models:
        change(model)
    assert_same(models, x)
    y = models[0](place(x, models[0]))
    assert any("Fused" in node.name() for node in (y.grad_fn, y.grad_fn.next_functions[0][0]))


@pytest.mark.parametrize("options", [{"momentum": None}, {"affine": False}, {"track_running_stats": False}], ids=str)
def test_the_options_of_a_norm(device, options):
    def scenario(model, x):
        return train(model, x), train(model, 2 * x), model.eval()(x)

    layer = nn.Sequential(nn.Conv2d(16, 16, 1, bias=False), BatchNorm2d(16, **options))
    for model in (network(16, **options), layer):
        check(spotweld.fuse(model), device, data(*X), scenario)


@smooth
def test_second_derivatives(device, make):
    def scenario(model, x):
        (slope,) = torch.autograd.grad(y := model(x), x, seed(y), create_graph=True)
        return backward(slope)

    x = data(*X)
    got, want = (observe(model, x, scenario) for model in twins(make(X), device))
    assert_close(*[(seen["result"], seen["grads"]["x"], seen["state"]) for seen in (got, want)])


# Faults


@every
def test_bad_input_changes_no_state(device, make):
    model = make(X).to(device, torch.float16)
    x = place(data(*X), model)
    model(x)
    before = copy.deepcopy(model.state_dict())
    for bad in [x[:, 1:, :, 1:], x.double(), *([x.cpu()] if device == "cuda" else [])]:
        with pytest.raises(RuntimeError):
            model(bad)
    assert_same_bits(model.state_dict(), before)


def test_a_smaller_batch_after_running_out_of_memory(device):
    batch = {"cpu": 2**38, "cuda": 2**28}[device]  # Beyond the address space; a terabyte, within a GPU's limit on rows.
    fused = spotweld.fuse(nn.Sequential(nn.Conv2d(512, 512, 1, bias=False), nn.BatchNorm2d(512)))
    for model in (fused, BatchNorm2d(512), GroupBatchNorm2d(512, 1)):
        models, x = twins(model, device), data(4, 512, 2, 2)
        with pytest.raises(RuntimeError, match="allocate"):
            model(place(x, model)[:1].expand(batch, -1, -1, -1))
        assert_same(models, x)


@every
@pytest.mark.parametrize("shared", [False, True], ids=["a model each", "one model"])
def test_two_threads_plan_and_run_on_two_streams(device, make, shared):
    backend, together = torch.get_device_module(device), threading.Barrier(2)
    model = disturb(make(X)).to(device, torch.float16).train(not shared)
    batches = [[place(data(*X), model) for _ in range(8)] for _ in range(2)]
    gradient = seed(copy.deepcopy(model)(batches[0][0]))

    def run(model, inputs):
        steps = [[y := model(x), *torch.autograd.grad(y, [x, *model.parameters()], gradient)] for x in inputs]
        assert is_fused(y)
        return steps, model.state_dict()

    def work(inputs):
        with backend.stream(backend.Stream()):
            subject = model if shared else spotweld.fuse(copy.deepcopy(model))
            together.wait(60)
            return run(subject, inputs)

    backend.synchronize()
    with ThreadPoolExecutor(2) as pool:
        got = list(pool.map(work, batches))
    backend.synchronize()
    assert_same_bits(got, [run(copy.deepcopy(model), inputs) for inputs in batches])


@every
def test_it_runs_on_the_callers_stream(device, make):
    backend, model = torch.get_device_module(device), make(X).to(device, torch.float16)
    reference, batches = copy.deepcopy(model), [place(data(*X), model) for _ in range(6)]
    gradient = seed(copy.deepcopy(model)(batches[0]))

    def late(tensor):
        """A kernel on any other stream would read NaN."""
        delayed = torch.full_like(tensor, torch.nan)
        if device == "cuda":
            torch.cuda._sleep(50_000_000)
        return delayed.copy_(tensor)

    def run(model, x, arrive):
        y = model(arrive(x))
        return [tensor.cpu() for tensor in (y.detach(), *torch.autograd.grad(y, model.parameters(), arrive(gradient)))]

    want = [run(reference, x, torch.clone) for x in batches]
    with backend.stream(backend.Stream()):
        assert_same_bits([run(model, x, late) for x in batches], want)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_training_goes_on_while_a_data_loader_forks(device):
    models, batches = twins(spotweld.fuse(network(16)), device), [data(*X) for _ in range(2)]
    assert_same(models, batches[0])
    gc.collect()  # The worker must not be the one to free other tests' CUDA objects.
    for x in torch.utils.data.DataLoader(batches, None, num_workers=1, timeout=60, multiprocessing_context="fork"):
        assert_same(models, x)
