"""Forwards that are not plain: their Python runs at every call, and their ops wait."""

import copy
import gc
import logging
import weakref
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import spotweld
from spotweld._fuse.deferral import telling
from spotweld._fuse.node import FusedNode
from support.comparison import (
    EXACT,
    Net,
    assert_one_plan,
    assert_same_step,
    block,
    check,
    check_mixed,
    randn,
    step,
    twins,
)
from support.marks import NEEDS_TORCHSCRIPT
from support.modules import capture

X = (2, 4, 5, 5)
BLOCK = "conv2d BatchNorm2d relu conv2d BatchNorm2d"
logger = logging.getLogger("forwards")


def around(between):
    """Two blocks, in a forward that is not plain."""
    return Net(lambda m, x: m.last(between(m.first(x).to(x.dtype))), first=block(), last=block())


def marked(y):
    y.mark = 2
    return y * y.mark


@pytest.mark.parametrize(
    "between",
    [
        lambda y: y.to(y.device, y.dtype).double().contiguous(),
        lambda y: y * torch.ones(1, dtype=y.dtype, device=y.device),
        lambda y: logger.warning("%s %s", y.shape, y.requires_grad) or y,
        lambda y: y.view(len(y), y.size(1), -1).view(y.shape) * torch.numel(y),
        lambda y: y if isinstance(y, torch.Tensor) and torch.is_tensor(y) and not isinstance(y, Sequence) else None,
        lambda y: y if y.__class__ is torch.Tensor and not hasattr(y, "meta") else None,
        lambda y: functional.dropout(y, 0.5, training=False),
        lambda y: torch._assert(y.ndim == 4, "an image") or y,
        marked,
    ],
)
def test_what_needs_no_value_ends_no_plan(between):
    check(around(between), randn(*X))


ADAPTERS = ["adapter"]


def imports(m, x):
    import math

    return m.body(x) * math.pi


@pytest.mark.parametrize(
    "forward",
    [
        imports,
        lambda m, x, **options: x if [key for key in ADAPTERS if key in options] else m.body(x),
        lambda m, x: m.body(x) if "default" in m.names else x,
        lambda m, x: m.body(x) if m.names else logger.warning("it has no adapter"),
    ],
)
def test_a_forwards_own_ops_are_fused(forward):
    class Own(Net):
        def body(self, x):
            return functional.conv2d(x, self.block[0].weight).relu()

    check(Own(forward, block=block(), names={"default"}), randn(*X))


@pytest.mark.parametrize("is_fused_first", [False, True])
def test_a_forward_that_is_rebound(is_fused_first):
    class Block(nn.Sequential):
        def without_norm(self, x):
            return functional.silu(functional.conv2d(x, self[0].weight, padding=1))

    plain = nn.Sequential(*[Block(nn.Conv2d(4, 4, 3), nn.BatchNorm2d(4)) for _ in range(2)]).double()
    fused = spotweld.fuse(copy.deepcopy(plain)) if is_fused_first else copy.deepcopy(plain)
    for each in (*plain, *fused):
        each.forward = each.without_norm
    assert_one_plan(fused if is_fused_first else spotweld.fuse(fused), randn(*X))
    assert_same_step(fused, plain, randn(*X))


def test_containers_as_arguments_and_results():
    def forward(m, images, options):
        options["sum"] = m.block(images[0]) + images[1]
        return options

    fused, plain = twins(Net(forward, block=block()))
    images, options = [randn(*X), randn(*X)], {}
    assert fused(images, options) is options and type(options["sum"]) is torch.Tensor
    torch.testing.assert_close(options, plain(images, {}), **EXACT)
    assert [" ".join(plan.ops) for plan in spotweld.explain(fused, images, {}).plans] == [f"{BLOCK} add"]


@pytest.mark.parametrize("parametrize", [parametrizations.weight_norm, parametrizations.spectral_norm])
def test_a_parametrized_weight_ends_no_plan(parametrize):
    model = nn.Sequential(block(), block())
    for conv in (model[0][3], model[1][0]):
        parametrize(conv)
    plans, _ = check_mixed(model, randn(*X))
    assert sum("conv2d" in plan for plan in plans) == 1


def test_an_op_that_pytorch_runs_stores_nothing_that_the_forward_only_holds():
    def forward(m, x):
        features = [(y := m.first(x)).to(y.dtype)]
        del y
        features.append(m.last(features[0]))
        return functional.scaled_dot_product_attention(*features, features[0])

    plans, unfused = check_mixed(Net(forward, first=block(), last=block()), randn(*X))
    assert (plans, unfused) == ([f"{BLOCK} {BLOCK}"], ["scaled_dot_product_attention"])


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, grad):
        return -grad


@pytest.mark.parametrize(
    "between",
    [
        Reversed.apply,
        lambda y: y + nn.Parameter(y).detach(),
        lambda y: y if y.sum() > 0 else -y,
        lambda y: y + y.data,
        lambda y: y + torch.tensor(y.detach().numpy()),
        lambda y: y + copy.deepcopy(y.detach()),
        lambda y: y * sum(1 for _ in y),
        lambda y: torch.vmap(lambda row: row * y[0])(torch.ones(X).double()),
        pytest.param(lambda y: torch.jit.trace(torch.sin, torch.ones(1))(y), marks=NEEDS_TORCHSCRIPT),
    ],
)
def test_what_needs_a_value_gets_it_with_its_history(between):
    plans, _ = check_mixed(around(between), randn(*X))
    assert len(plans) == 2 and all(BLOCK in plan for plan in plans)


def test_the_gradient_at_an_activation_that_a_hook_keeps():
    found = []
    for model in twins(nn.Sequential(block(), block())):
        kept = []
        model[0].register_forward_hook(lambda _, x, y, kept=kept: kept.append(y))
        found.append(torch.autograd.grad(model(torch.ones(X).double().cumsum(3)).sin().sum(), kept))
    torch.testing.assert_close(*found, **EXACT)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("whole", [False, True])
def test_checkpoints(reentrant, whole):
    def forward(m, x):
        y = m.first(x)
        return checkpoint(lambda z: m.last(z).relu() + m.last(z), m.first(x), use_reentrant=reentrant) + y

    x, found = randn(*X), []
    for model in twins(Net(forward, first=block(), last=block())):
        for _ in range(2):
            (checkpoint(model, x, use_reentrant=reentrant) if whole else model(x)).sin().sum().backward()
        found.append([weight.grad for weight in model.parameters()])
    torch.testing.assert_close(*found, **EXACT)


def test_each_op_keeps_the_modes_of_its_place(device):
    def forward(m, x):
        plain = m.first(x)
        with torch.autocast(device, torch.bfloat16):
            narrow = m.first(x)
            with torch.no_grad():
                constant = m.last(narrow)
        with torch.inference_mode():
            return plain, narrow, constant, m.last(x)

    plain = Net(forward, first=block(), last=block()).to(device).eval()
    fused, x = spotweld.fuse(copy.deepcopy(plain)), torch.randn(X, device=device)
    for got, want in zip(fused(x), plain(x), strict=True):
        assert (got.dtype, got.requires_grad, got.is_inference()) == (
            want.dtype,
            want.requires_grad,
            want.is_inference(),
        )
        assert (got - want).norm() <= 4 * torch.finfo(torch.bfloat16).eps * want.norm()


def test_an_op_in_pytorch_keeps_the_backends_of_its_place(device):
    def forward(m, x):
        y = m.block(x)
        with torch.backends.cudnn.flags(enabled=False):
            y = functional.group_norm(y, 2, eps=-1e-9)
        return functional.group_norm(y, 2, eps=-1e-9)

    seen = []
    for model in twins(Net(forward, block=nn.BatchNorm2d(4)).to(device)):
        with torch.autograd.graph.saved_tensors_hooks(lambda t: log.append(torch.backends.cudnn.enabled), id):
            seen.append(log := [])
            model(randn(*X).to(device))
    assert seen[0].count(False) >= seen[1].count(False) > 0 and seen[0][-1] and torch.backends.cudnn.enabled


def test_a_mode_inside_a_forward_sees_its_own_ops_only():
    def forward(m, x):
        y = m.first(x)
        with FlopCounterMode(display=False) as counter:
            m.last(y)
        return counter.get_total_flops()

    fused, plain = twins(Net(forward, first=block(), last=block()))
    assert fused(randn(*X)) == plain(randn(*X)) > 0


def test_what_came_before_an_error_has_happened():
    def forward(m, x):
        m.kept = m.block(x)
        return m.block(m.kept[:, :3])

    x, found = randn(*X), []
    for model in twins(Net(forward, block=block())):
        with pytest.raises(RuntimeError, match="to have 4 channels"):
            model(x)
        found.append((model.kept, model.state_dict()))
    torch.testing.assert_close(*found, **EXACT)


def test_a_tensor_whose_ops_failed_says_so(monkeypatch):
    model = spotweld.fuse(Net(lambda m, x: m.kept.append(m.block(x)), block=block(), kept=[]))
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(FusedNode, "forward", lambda *_: 1 / 0)
        model(torch.randn(X))
    model(torch.randn(X))
    assert model.kept[1].isfinite().all()
    with pytest.raises(spotweld.Error, match="never computed"):
        model.kept[0] + 1


def test_a_write_that_no_mode_sees_is_an_error():
    def forward(m, x):
        y = m.block(x)
        with torch._C.DisableTorchFunction():  # As an extension would.
            x.zero_()
        return y

    with pytest.raises(spotweld.Error, match="overwritten, by code that is not Python"):
        spotweld.fuse(Net(forward, block=block()))(torch.randn(X))


@NEEDS_TORCHSCRIPT
@pytest.mark.parametrize("kind", ["a child", "an attribute", "a closure"])
def test_a_script_overwrites_what_an_op_has_read(kind):
    script = torch.jit.trace(nn.ReLU(inplace=True) if kind == "a child" else lambda x: x.relu_(), torch.ones(1))

    class Model(nn.Sequential):
        def forward(self, x):
            x = x.atan()
            return self[0](x) + self.overwrite(x)

    if kind == "a closure":
        Model.overwrite = lambda _, x: script(x)
    models, x = twins(Model(block())), randn(*X, grad=False)
    for model in models if kind != "a closure" else ():
        model.overwrite = script
    with torch.no_grad():
        torch.testing.assert_close(*[model(x) for model in models], **EXACT)
    assert_one_plan(models[0][0], x)


def test_the_backward_of_an_excluded_module_reads_a_weight_that_was_replaced():
    """As in BinaryConnect."""

    def forward(m, x):
        real = m.conv.weight.data
        m.conv.weight.data = real.sign()
        y = m.last(m.conv(m.first(x)))
        m.conv.weight.data = real
        return y

    model = Net(forward, first=block(), conv=nn.Conv2d(4, 4, 3), last=block())
    assert_same_step(*twins(model, exclude=["conv"]), randn(*X))


def test_a_call_keeps_no_tensor_alive():
    model, x = spotweld.fuse(around(torch.atan)), torch.randn(X)
    gc.disable()
    try:
        for _ in range(2):
            y = model(x)
        references = [weakref.ref(x), weakref.ref(y)]
        del x, y
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()


def test_later_calls_make_no_plan(plans):
    model = spotweld.fuse(around(torch.atan))
    for _ in range(3):
        model(torch.randn(X))
    assert plans == plans[:2] * 3


def test_exclusions_hold():
    model = around(lambda y: y)
    model.first[2] = nn.Sequential(nn.Tanh())
    fused, plain = twins(model, exclude=["first.2", "last.0"])
    assert [item.module for item in spotweld.explain(fused, randn(*X)).unfused] == ["first.2.0", "last.0"]
    assert_same_step(fused, plain, randn(*X))


def test_threads_share_a_model():
    fused, plain = twins(around(torch.atan).eval())
    inputs = [randn(1 + index % 3, 4, 5, 5) for index in range(24)]
    with ThreadPoolExecutor(4) as pool:
        torch.testing.assert_close(list(pool.map(fused, inputs)), list(map(plain, inputs)), **EXACT)


class Tagged(torch.Tensor):
    pass


def test_a_subclass_is_fused_and_kept(plans):
    fused, plain = twins(Net(lambda m, x: x + m.block(x), block=block()))
    x = randn(*X).as_subclass(Tagged)
    assert_same_step(fused, plain, x)
    assert len(plans) == 1 and type(fused(x)) is Tagged
    assert list(map(type, step(fused, x)["grads"].values())) == list(map(type, step(plain, x)["grads"].values()))


def test_ddp_cuts_a_batch(one_rank, plans):
    fused, plain = twins(around(lambda y: y))
    assert_same_step(
        nn.parallel.DistributedDataParallel(fused, bucket_cap_mb=1e-3),
        nn.parallel.DistributedDataParallel(plain),
        randn(*X),
    )
    assert len(plans) == 2


@pytest.mark.gpu
def test_a_cuda_graph(plans):
    eager = spotweld.fuse(around(torch.atan).cuda().half())
    captured, x = copy.deepcopy(eager), torch.randn(X).cuda().half()
    graph, got = capture(lambda model: model(x).detach(), eager, captured)
    x.normal_()
    graph.replay()
    assert torch.equal(got, eager(x)) and plans


@pytest.mark.gpu
@pytest.mark.parametrize("is_first_on_side", [False, True])
def test_a_stream_that_waits_for_ops_that_are_not_yet_launched(is_first_on_side, plans):
    side = torch.cuda.Stream()

    def forward(m, x):
        main = torch.cuda.current_stream()
        first, second = (side, main) if is_first_on_side else (main, side)
        side.wait_stream(main)
        with torch.cuda.stream(first):
            torch.cuda._sleep(50_000_000)
            y = m.first(x)
        second.wait_stream(first)
        with torch.cuda.stream(second):
            z = m.last(y.atan())
        main.wait_stream(side)
        return y, z

    plain = Net(forward, first=nn.BatchNorm2d(4), last=nn.BatchNorm2d(4)).cuda()
    fused = spotweld.fuse(copy.deepcopy(plain))
    for _ in range(3):
        x = torch.randn(X, device="cuda")
        torch.testing.assert_close(fused(x), plain(x), rtol=1e-4, atol=1e-4)
    assert plans


@pytest.mark.parametrize("is_one_step", [False, True])
def test_a_view_needs_a_gradient_once_its_base_does(is_one_step):
    def add(m, x, y):
        base = m.frozen(x)
        view = base.flatten(1)
        base += y
        return view * 2

    def forward(m, x):
        y = m.block(x)
        z = m.add(x, y) if is_one_step else add(m.add, x, y)
        return z + z.requires_grad

    frozen = nn.Conv2d(4, 4, 1).requires_grad_(False)
    check_mixed(Net(forward, block=block(), add=Net(add, frozen=frozen)), randn(*X, grad=False))


def test_an_op_reads_a_numpy_array_as_it_was():
    def forward(m, x):
        array = x.numpy().copy()
        shared, results = torch.from_numpy(array), []
        for _ in range(2):
            results += [m.block(shared), m.block(torch.from_numpy(array))]
            array += 1
        return results

    with torch.no_grad():
        check_mixed(Net(forward, block=block()), randn(*X, grad=False))


def doubled_if_tensor(y):
    return y * 2 if type(y) is torch.Tensor else y


class Picky(nn.Module):
    def forward(self, y):
        return self.pick(y)

    def pick(self, y):
        return doubled_if_tensor(y)


@pytest.mark.parametrize("where", ["a helper", "a module without weights", "a hook", "a hook before"])
def test_whoever_asks_for_a_type_gets_a_tensor(where):
    model = around(doubled_if_tensor if where == "a helper" else torch.sin)
    if where == "a module without weights":
        model.first.append(Picky())
    models = twins(model)
    assert_same_step(*models, randn(*X))
    for each in models:
        if where == "a hook":
            each.first[0].register_forward_hook(lambda _module, _inputs, y: doubled_if_tensor(y))
        elif where == "a hook before":
            each.last.register_forward_pre_hook(lambda _, inputs: Picky.pick(None, *inputs))
    assert_same_step(*models, randn(*X))


@pytest.mark.parametrize("change", [lambda m: m.__setitem__(2, Picky()), lambda m: m.insert(len(m), Picky())])
def test_a_module_that_asks_for_a_type_comes_later(change):
    models = twins(around(torch.sin))
    assert_same_step(*models, randn(*X))
    for model in models:
        change(model.first)
    assert_same_step(*models, randn(*X))


def test_only_a_new_hook_is_looked_at(monkeypatch):
    model, x, seen = spotweld.fuse(around(torch.sin).double()), randn(*X), []
    model.last.register_forward_hook(lambda *_: None)
    model(x)
    monkeypatch.setattr(telling, "_objection", lambda functions, _: seen.extend(functions))
    model.first.register_forward_hook(hook := lambda *_: None)
    model(x).register_hook(torch.neg)
    model(x)
    assert seen == [hook]


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("exclude", [[], ["encoder"]])
def test_a_transformer_keeps_its_fast_path(exclude):
    """It gives zeros where a sequence is padded."""
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 1)
    model = Net(lambda m, x, mask: m.encoder(m.stem(x), None, mask), stem=nn.Linear(8, 8), encoder=encoder)
    models, mask = twins(model.eval(), exclude=exclude), torch.tensor([[False, False, True], [False] * 3])
    with torch.no_grad():
        for _ in range(2):
            assert_same_step(*models, randn(2, 3, 8, grad=False), mask)


def test_a_checkpoint_around_more_sizes_than_a_module_has_patience_for():
    models, inputs = twins(around(lambda y: y.view(y.shape))), [randn(2, 4, 2, width) for width in range(2, 12)]
    for model in models:
        sum(checkpoint(model, x, use_reentrant=False).sin().sum() for x in inputs).backward()
    torch.testing.assert_close(*[[w.grad for w in model.parameters()] for model in models], **EXACT)


@pytest.mark.filterwarnings("ignore:Using a non-full backward hook")
@pytest.mark.parametrize("path", ["first.2", "first.3", "first", ""])
def test_a_hook_on_the_node_of_a_modules_last_op(path):
    """As in guided backpropagation."""
    models = twins(around(lambda y: y))
    handles = [
        model.get_submodule(path).register_backward_hook(lambda _, grads, __: (grads[0].clamp(min=0), *grads[1:]))
        for model in models
    ]
    assert_same_step(*models, randn(*X))
    for handle in handles:
        handle.remove()
    assert_one_plan(models[0], randn(*X))


def test_strict_objects_to_the_norms_in_a_transformers_fast_path():
    model = spotweld.fuse(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True).eval(), strict=True)
    with torch.no_grad(), pytest.raises(spotweld.Error, match="fast path"):
        model(torch.randn(2, 3, 8))
