import contextlib
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import spotweld
from support.comparison import EXACT, Net, assert_one_plan, assert_same_step, block, check, check_mixed, randn, twins
from support.marks import NEEDS_TORCHSCRIPT


def assert_same(scenario, model=None):
    """`scenario(model, x)` gives the same result, gradients and state, fused and unfused."""
    models = twins(model or block())
    data, results = randn(3, 4, 5, 5, grad=False), []
    for model in models:
        x = data.detach().requires_grad_()
        result = scenario(model, x)
        results.append((result, x.grad, [weight.grad for weight in model.parameters()], model.state_dict()))
    torch.testing.assert_close(*results, **EXACT)
    assert spotweld.explain(models[0], data).plans


def loss(y):
    return y.sin().sum()


def test_two_forwards_before_one_backward():
    assert_same(lambda model, x: (loss(model(x)) + loss(model(2 * x + 1))).backward())


def test_gradient_accumulation():
    assert_same(lambda model, x: [loss(model(x * scale)).backward() for scale in (1, 2, 3)])


def test_retained_graph():
    def scenario(model, x):
        y = model(x)
        grads = [torch.autograd.grad(loss(y * scale), x, retain_graph=True) for scale in (1, 2)]
        loss(y).backward()
        with pytest.raises(RuntimeError, match="second time"):
            loss(y).backward()
        return grads

    assert_same(scenario)


@pytest.mark.parametrize(
    "tail", [nn.Conv2d(4, 4, 1), nn.MaxPool2d(3, 1, 1), nn.AvgPool2d(1), nn.BatchNorm2d(4), nn.BatchNorm2d(4).eval()]
)
def test_in_place_op_on_the_output(tail):
    assert_same(lambda model, x: loss(model(x).add_(x).relu_()).backward(), nn.Sequential(block(), nn.ReLU(), tail))


def test_in_place_op_on_a_residual_after_the_call():
    def scenario(model, x):
        skip = 2 * x
        y = model(x, skip)
        skip.zero_()
        loss(y).backward()

    class Residual(nn.BatchNorm2d):
        def forward(self, x, skip=None):
            return (super().forward(x) + (x if skip is None else skip)).relu()

    assert_same(scenario, Residual(4))


def test_a_call_keeps_no_tensor_alive():
    model, x = spotweld.fuse(block()), torch.randn(2, 4, 5, 5)
    y = model(x)
    y.sum().backward()
    references = [weakref.ref(x), weakref.ref(y)]
    del x, y
    assert [reference() for reference in references] == [None, None]


def test_a_zero_gradient_without_memory():
    assert_same(lambda model, x: model(x).sgn().sum().backward())


def test_backward_in_eval_mode_after_train_came_between():
    def scenario(model, x):
        y = model.eval()(x)
        model.train()
        loss(y).backward()

    assert_same(scenario)


def test_a_training_call_between_an_eval_call_and_its_backward(device):
    """PyTorch itself fails this, so the reference is the backward pass that came first."""
    model = spotweld.fuse(nn.Sequential(nn.BatchNorm2d(4), block()).to(device))
    x = (3 + torch.randn(3, 4, 5, 5, device=device)).requires_grad_()
    leaves = [x, *model.parameters()]
    with torch.autocast(device, torch.bfloat16):  # Or a GPU's convolutions would be cuDNN's, whose bits vary.
        first, second = (loss(model.eval()(x)) for _ in range(2))
        want = torch.autograd.grad(first, leaves)
        model.train()(x)
    torch.testing.assert_close(torch.autograd.grad(second, leaves), want, rtol=0, atol=0)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant):
    assert_same(lambda model, x: loss(checkpoint(model, x, use_reentrant=reentrant)).backward())


def test_hooks_that_repack_saved_tensors():
    def pack(tensor):
        return torch.cat([tensor.new_zeros(1), tensor.detach().flatten()])[1:].view(tensor.shape)

    def scenario(model, x):
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            y = model(x)
        loss(y).backward()

    assert_same(scenario, block().to(memory_format=torch.channels_last))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(mode):
    fused, plain = twins(block())
    for context in (mode, contextlib.nullcontext, mode):
        with context():
            x = randn(2, 4, 5, 5, grad=False)
            assert_one_plan(fused, x)
            assert_same_step(fused, plain, x)


def test_an_unused_output_gives_no_gradients():
    heads = Net(lambda m, x: (m.first(x), m.second(x)), first=block(), second=block())
    assert_same(lambda model, x: loss(model(x)[0]).backward(), heads)


def test_an_output_that_needs_no_gradient():
    heads = Net(lambda m, x: {"a": m.first(x), "b": [m.second(x)]}, first=block(), second=block().requires_grad_(False))
    check(heads, randn(2, 4, 5, 5, grad=False))


def test_the_gradient_at_a_returned_feature_map():
    def scenario(model, x):
        features, y = model(x)
        return torch.autograd.grad(loss(y), features)

    assert_same(scenario, Net(lambda m, x: (features := m.body(x), m.head(features)), body=block(), head=block()))


def test_a_weight_that_changes_before_backward_is_an_error():
    model = spotweld.fuse(block())
    y = model(torch.randn(2, 4, 5, 5, requires_grad=True))
    model.double()
    with pytest.raises(spotweld.Error, match=r"expected torch\.float32.*got torch\.float64"):
        y.sum().backward()


def test_functorch_transforms():
    assert_same(lambda model, x: torch.func.grad(lambda x: loss(model(x)))(x), block().eval())
    assert_same(lambda model, x: torch.vmap(model)(torch.stack([x, -x])), block().eval())


def test_forward_mode():
    def scenario(model, x):
        with forward_ad.dual_level():
            return tuple(forward_ad.unpack_dual(model(forward_ad.make_dual(x, x.detach().cos()))))

    assert_same(scenario)


def test_functional_call():
    def scenario(model, x):
        model(x)
        return torch.func.functional_call(model, {name: 2 * weight for name, weight in model.named_parameters()}, x)

    assert_same(lambda model, x: loss(scenario(model, x)).backward())


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "convert",
    [
        lambda model, x: torch.export.export(model, (x,)).module(),
        pytest.param(lambda model, x: torch.jit.trace(model, x), marks=NEEDS_TORCHSCRIPT),
        lambda model, x: torch.fx.symbolic_trace(model),
    ],
    ids=["export", "trace", "fx"],
)
def test_other_tracers_see_the_plain_model(convert):
    assert_same(lambda model, x: loss(convert(model, x)(x)).backward(), block().eval())


@NEEDS_TORCHSCRIPT
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_scripting_is_an_error():
    with pytest.raises(AttributeError, match=r"needs `spotweld\.unfuse` first"):
        torch.jit.script(spotweld.fuse(block()))


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_subclasses_nested_and_meta_tensors():
    class Tagged(torch.Tensor):
        pass

    model = spotweld.fuse(block())
    nested = torch.nested.nested_tensor([torch.randn(2, 3), torch.randn(4, 3)])
    assert spotweld.fuse(nn.Linear(3, 3))(nested).is_nested
    assert type(model(torch.randn(2, 4, 5, 5).as_subclass(Tagged))) is Tagged
    assert model.to("meta")(torch.empty(2, 4, 5, 5, device="meta")).shape == (2, 4, 5, 5)


def test_distributed_data_parallel(one_rank):
    def scenario(model, x):
        parallel = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
        return [loss(parallel(x * scale)).backward() for scale in (1, 2)]

    assert_same(scenario)


def test_threads_share_a_model():
    fused, plain = twins(block().eval())
    inputs = [randn(1 + index % 3, 4, 5, 5) for index in range(24)]

    def gradients(model, x):
        return torch.autograd.grad(loss(model(x)), [x, *model.parameters()])

    with ThreadPoolExecutor(4) as pool:
        got = list(pool.map(lambda x: gradients(fused, x), inputs))
    torch.testing.assert_close(got, [gradients(plain, x) for x in inputs], **EXACT)


def test_in_place_op_on_the_callers_tensor():
    def scenario(model, x):
        given = x.clone()
        loss(model(given)).backward()
        return given

    assert_same(scenario, nn.Sequential(nn.ReLU(inplace=True), block()))


def test_in_place_op_through_a_view():
    def forward(m, x):
        y = m.block(x)
        y.flatten(1).relu_()
        return y + x

    _, unfused = check_mixed(Net(forward, block=block()), randn(2, 4, 5, 5))
    assert unfused == ["flatten", "relu_", "add"]


def test_backward_does_not_read_a_parameter_that_pytorch_would_not() -> None:
    class Gate(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.b = nn.Parameter(torch.linspace(-1, 1, 8, dtype=torch.float64))

        def forward(self, x: torch.Tensor) -> torch.Tensor:
            return nn.functional.gelu(x + self.b) * x

    x = torch.randn(6, 8, dtype=torch.float64, requires_grad=True)
    gradients = []
    for model in (Gate(), spotweld.fuse(Gate())):
        y = model(x)
        with torch.no_grad():
            model.b.add_(1)
        gradients.append(torch.autograd.grad(y.sum(), x))
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize(
    "pole",
    [torch.sqrt, torch.rsqrt, torch.reciprocal, lambda y: 2 / y, lambda y: (y + 1) / y, lambda y: (2 * y).sqrt_()],
)
@pytest.mark.parametrize("used", [0, 1])
def test_a_pole_in_an_unused_output_spoils_no_gradient(pole, used):
    def forward(m, x):
        y = m.first(x)
        early, good, late = pole(0 * y), m.second(y).relu(), pole(0 * y)
        return (good, early) if used == 0 else (late + 1, good)

    model = Net(forward, first=block(), second=block())
    assert_same(lambda model, x: loss(model(x)[used]).backward(), model)


def test_a_pole_before_every_output_stays_in_the_plan():
    def forward(m, x):
        y = m.first(x).sigmoid().sqrt()
        return m.second(y), y / 2

    check(Net(forward, first=block(), second=block()), randn(3, 4, 5, 5))
