"""What every layer, Apex's included, does as a module."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize, prune

import spotweld
from spotweld.apex.contrib.bottleneck import Bottleneck as ApexBottleneck
from spotweld.apex.contrib.cudnn_gbn import GroupBatchNorm2d
from spotweld.apex.contrib.groupbn import BatchNorm2d_NHWC
from spotweld.apex.fused_dense import FusedDenseGeluDense
from spotweld.apex.mlp import MLP as ApexMLP
from spotweld.nn import MLP, BatchNorm2d, Bottleneck
from support.modules import disturb, is_fused

# Each keeps the shape (N, 4, 4, 4).
LAYERS = {
    "BatchNorm2d": lambda: BatchNorm2d(4, activation="relu"),
    "MLP": lambda: MLP([4, 6, 4], activation="gelu"),
    "Bottleneck": lambda: Bottleneck(4, 3, 4),
    "apex.MLP": lambda: ApexMLP([4, 6, 4], activation="sigmoid"),
    "apex.FusedDenseGeluDense": lambda: FusedDenseGeluDense(4, 6, 4),
    "apex.BatchNorm2d_NHWC": lambda: BatchNorm2d_NHWC(4, True),
    "apex.GroupBatchNorm2d": lambda: GroupBatchNorm2d(4, 1),
    "apex.Bottleneck": lambda: ApexBottleneck(4, 3, 4, explicit_nhwc=True),
}


@pytest.fixture(params=LAYERS)
def layer(request):
    return disturb(LAYERS[request.param]()).double()


@pytest.fixture
def x():
    return torch.randn(2, 4, 4, 4, dtype=torch.float64, requires_grad=True)


def plain(layer, x):
    """The layer's code, run by PyTorch."""
    y = type(layer).forward(layer, x)
    assert not is_fused(y)
    return y


def test_a_copy_is_fused_and_has_its_own_weights(layer, x):
    before = layer(x)
    for twin in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        torch.testing.assert_close(twin(x), before)
        for parameter in twin.parameters():
            parameter.data.add_(torch.rand_like(parameter))
        y = twin(x)
        assert is_fused(y) and not torch.allclose(y, before)
        torch.testing.assert_close(y, plain(twin, x))
    torch.testing.assert_close(layer(x), before)


def test_a_shallow_copy_and_a_replica_run_themselves(x):
    layer = BatchNorm2d(4).double()
    twin, replica = copy.copy(layer), layer._replicate_for_data_parallel()
    twin.activation = replica.activation = "relu"
    replica.weight, replica.bias = layer.weight * 1, layer.bias * 1
    assert layer(x).min() < 0 and is_fused(twin(x))
    torch.testing.assert_close([twin(x), replica(x)], [layer(x).relu()] * 2)


def test_conversions_and_assigned_state(layer, x):
    want, saved = layer(x), io.BytesIO()
    torch.save(layer.state_dict(), saved)
    y = layer.float()(x.float())
    assert is_fused(y)
    torch.testing.assert_close(y, want.float())
    layer.to("meta").load_state_dict(torch.load(io.BytesIO(saved.getvalue())), assign=True)
    torch.testing.assert_close(layer(x), want)


def test_two_forwards_then_backward_twice_in_eval_mode(layer, x):
    leaves = [x, *layer.eval().parameters()]
    got, want = layer(x) + layer(2 * x), plain(layer, x) + plain(layer, 2 * x)
    layer.train()
    expected = torch.autograd.grad(want.sum(), leaves)
    for _ in range(2):
        torch.testing.assert_close(torch.autograd.grad(got.sum(), leaves, retain_graph=True), expected)


def test_it_joins_the_plan_of_a_fused_model(layer, x):
    model = nn.Sequential(nn.Conv2d(4, 4, 1), layer, nn.Conv2d(4, 4, 3)).double()
    want = model[2](plain(layer, model[0](x)))
    for report in (spotweld.explain(model, x), spotweld.explain(spotweld.fuse(model, strict=True), x)):
        assert len(report.plans) == 1 and not report.unfused, report
    torch.testing.assert_close(model(x), want)


def test_unfuse_and_tracers_leave_plain_pytorch(layer, x):
    want = layer(x)
    torch.testing.assert_close(torch.export.export(copy.deepcopy(layer), (x,)).module()(x), want)
    torch.testing.assert_close(torch.fx.symbolic_trace(nn.Sequential(layer))(x), want)
    y = spotweld.unfuse(layer)(x)
    assert not is_fused(y) and is_fused(spotweld.fuse(layer)(x))
    torch.testing.assert_close(y, want)


def test_new_sizes_stay_fused_and_an_empty_batch_works(layer):
    for batch in range(1, 12):
        assert is_fused(layer(torch.randn(batch, 4, 4, 4, dtype=torch.float64)))
    assert layer(torch.randn(0, 4, 4, 4, dtype=torch.float64)).shape == (0, 4, 4, 4)


def test_hooks_pruning_and_parametrizations(x):
    layer, seen = MLP([4, 6, 4]).double(), []
    hook = layer[1].register_forward_hook(lambda *_: seen.append(1))
    torch.testing.assert_close(layer(x), plain(layer, x))
    hook.remove()
    assert len(seen) == 2 and is_fused(layer(x))
    prune.l1_unstructured(layer[0], "weight", 0.5)
    torch.testing.assert_close(layer(x), plain(layer, x))

    norm = parametrize.register_parametrization(BatchNorm2d(4).double(), "weight", nn.Sigmoid())
    torch.testing.assert_close(copy.deepcopy(norm)(x), nn.BatchNorm2d(4).double()(x) * torch.ones(()).sigmoid())


def test_a_subclass_with_its_own_forward(x):
    class Residual(MLP):
        def forward(self, x):
            return x + super().forward(x)

    layer = Residual([4, 6, 4]).double()
    assert is_fused(layer(x))
    torch.testing.assert_close(layer(x), x + layer[:](x))


def assert_trains_like_pytorch(wrap, x, names=LAYERS):
    """Wraps a model of layers that did not go through `fuse`. Returns its result."""
    model = disturb(nn.Sequential(*(LAYERS[name]() for name in names))).double()
    wrapped, unfused = wrap(model), spotweld.unfuse(copy.deepcopy(model))
    got, want, seed = wrapped(x), unfused(x), torch.randn_like(x)
    torch.autograd.backward([got, want], [seed, seed])
    grads = [[parameter.grad for parameter in m.parameters()] for m in (model, unfused)]
    torch.testing.assert_close([got, grads[0], model.state_dict()], [want, grads[1], unfused.state_dict()])
    return got


def test_distributed_data_parallel(x, one_rank):
    assert is_fused(assert_trains_like_pytorch(nn.parallel.DistributedDataParallel, x))


def test_torch_compile_keeps_plans(x, plans):
    torch.compiler.reset()
    names = ["MLP", "BatchNorm2d", "apex.MLP", "apex.BatchNorm2d_NHWC"]
    assert_trains_like_pytorch(torch.compile(backend="aot_eager", fullgraph=True), x, names)
    assert plans


def test_fusion_resumes_after_a_hook_and_pruning(layer, x):
    path, _, name = next(layer.named_parameters())[0].rpartition(".")
    before, owner = layer.eval()(x), layer.get_submodule(path)
    hook = layer.register_forward_hook(lambda _, inputs, y: -y)
    torch.testing.assert_close(layer(x), -before)
    hook.remove()
    prune.l1_unstructured(owner, name, 0.5)
    pruned = layer(x)
    prune.remove(owner, name)
    assert is_fused(layer(x)) and not torch.allclose(pruned, before)
    torch.testing.assert_close([pruned, layer(x)], [plain(layer, x)] * 2)
