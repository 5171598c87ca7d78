"""`export` gives a plan that computes what the model does, or says why there is none."""

import copy
import dataclasses
import pickle
from collections import UserDict, namedtuple
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune
from torchvision.models.resnet import BasicBlock

import spotweld
from spotweld._fuse.inspection.containers import tensors_in
from support.comparison import EXACT, Net, block, randn
from support.h100 import plan_for_h100
from support.modules import disturb

pytestmark = pytest.mark.usefixtures("without_gradients")


@pytest.fixture
def without_gradients():
    with torch.no_grad():
        yield


def resnet():
    """Its stem is packed for tensor cores, and its 20 channels are padded."""
    shortcut = nn.Sequential(nn.Conv2d(16, 20, 1, 2, bias=False), nn.BatchNorm2d(20))
    stem = [nn.Conv2d(3, 16, 7, 2, 3, bias=False), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(), nn.Linear(20, 10)]
    return disturb(nn.Sequential(*stem, BasicBlock(16, 20, 2, shortcut), *head)).eval()


def net(function, **attributes):
    return disturb(Net(function, body=block(), **attributes).double()).eval()


def image():
    return randn(2, 4, 5, 5, grad=False)


def deferred(self, x):
    self.seen.append(x.shape)  # No plain forward has a side effect.
    return self.body(x).relu() + x


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("forward", [lambda self, x: self.body(x).relu() + x, deferred])
def test_it_computes_the_model_and_leaves_it_alone(forward, fused):
    model, x = net(forward, seen=[]), image()
    plain = copy.deepcopy(model)
    if fused:
        spotweld.fuse(model)
    attributes, generator = [dict(vars(module)) for module in model.modules()], torch.get_rng_state()
    with torch.enable_grad():
        plan = spotweld.export(model, x.requires_grad_())
    assert [vars(module) for module in model.modules()] == attributes and model.seen == []
    assert torch.equal(torch.get_rng_state(), generator)
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)

    disturb(model)
    for other in (x, image()):
        torch.testing.assert_close(plan(input0=other), {"output": plain(other)}, **EXACT)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_gives_the_fused_models_bits(dtype, device, any_speed):
    model, x = resnet().to(device), torch.randn(2, 3, 32, 32, device=device)
    with torch.autocast(device, dtype):
        plan, want = spotweld.export(model, x), spotweld.fuse(model)(x)
        widened = spotweld.export(Net(lambda self, x: self.model(x).float(), model=model).eval(), x)
    assert want.dtype == dtype and torch.equal(plan(input=x)["output"], want)
    torch.testing.assert_close(widened(input0=x)["output"], want.float(), rtol=torch.finfo(dtype).eps, atol=0)


@pytest.mark.parametrize(("target", "dtype"), [("cpu", torch.float16), ("sm_90", torch.bfloat16)])
def test_a_call_prepares_no_weights(target, dtype, tmp_path):
    def steps(batch):
        """With the weights held, and with them as inputs."""
        with torch.autocast("cpu", dtype):
            spotweld.export(resnet(), torch.randn(batch, 3, 32, 32)).save(path := tmp_path / "model.json")
        plans = spotweld.load(path, target)._compiled, spotweld.Graph.load(path)._recording.compile(target)
        return [plan.executable.steps() for plan in plans]

    def light_bytes(steps):
        return sum(step["bytes"] for step in steps if "conv" not in step["ops"])

    (held, whole), (held_twice, whole_twice) = steps(2), steps(4)
    assert "rsqrt" in str(whole) and "rsqrt" not in str(held)
    # What does not grow with the batch is work on weights. A call may read vectors, but not even the smallest filter.
    assert 2 * light_bytes(held) - light_bytes(held_twice) < 2 * 16 * 20
    assert 2 * light_bytes(whole) - light_bytes(whole_twice) > 2 * sum(x.numel() for x in resnet().parameters())


@pytest.mark.parametrize("is_plain", [True, False])
def test_a_forwards_own_work_on_weights_is_prepared(is_plain):
    def forward(self, x):
        if not is_plain:
            self.seen.append(1)
        return F.conv2d(x * 2 - self.mean.view(1, 4, 1, 1).exp(), self.weight * self.mask.sigmoid())

    weights = {"mean": randn(4), "weight": randn(6, 4, 3, 3), "mask": randn(6, 1, 1, 1)}
    model, x = Net(forward, seen=[], **{name: nn.Parameter(w) for name, w in weights.items()}).eval(), image()
    plan = spotweld.export(model, x)
    assert [step["ops"] for step in plan._compiled.executable.steps()] == [["mul", "sub"], ["conv"]]
    torch.testing.assert_close(plan(input0=x)["output"], model(x), **EXACT)


@pytest.mark.parametrize("batch", [1, 3])
def test_norms_behind_linear_layers_are_prepared(batch):
    model = disturb(
        nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 16), nn.BatchNorm1d(16))
    )
    model, x = model.double().eval(), randn(batch, 8, grad=False)
    plan = spotweld.export(model, x)
    assert "rsqrt" not in str(plan) and len(plan._compiled.executable.steps()) == 2, plan
    torch.testing.assert_close(plan(input=x)["output"], model(x), **EXACT)


def test_it_takes_what_fuse_leaves_to_pytorch(monkeypatch):
    x = image()
    assert torch.equal(spotweld.export(nn.ReLU().eval(), x)(input=x)["output"], x.relu())
    model, x = nn.Linear(4096, 4096).bfloat16().eval(), torch.randn(4, 4096).bfloat16()
    plan_for_h100(monkeypatch)
    assert "about as fast" in str(spotweld.explain(model, x))
    assert spotweld.export(model, x).device == "sm_90"


def test_norms_within_a_sample_are_exported_at_any_speed(monkeypatch):
    norms = nn.GroupNorm(2, 4), nn.InstanceNorm2d(4, affine=True), nn.LayerNorm(5), nn.Softmax(1)
    model, x = disturb(nn.Sequential(*norms)).double().eval(), image()
    torch.testing.assert_close(spotweld.export(model, x)(input=x)["output"], model(x), **EXACT)
    plan_for_h100(monkeypatch)
    assert spotweld.export(model, x).device == "sm_90"


Pair = namedtuple("Pair", "near far")


@dataclasses.dataclass
class Result:
    logits: torch.Tensor
    loss: None = None


@pytest.mark.parametrize(
    ("pack", "names"),
    [
        (lambda a, b: (a, b), ["output0", "output1"]),
        (lambda a, b: [b, None, (a, b)], ["output0", "output2.0", "output2.1"]),
        (lambda a, b: {"input0": a, "maps": [b]}, ["input0_", "maps.0"]),
        (Pair, ["near", "far"]),
        (lambda a, b: Result(b), ["logits"]),
    ],
)
def test_outputs(pack, names):
    model, x = net(lambda self, x: pack(a := self.body(x), a.relu() * 2)), image()
    want = model(x)
    want = [y for y in torch.utils._pytree.tree_leaves(vars(want) if type(want) is Result else want) if y is not None]
    torch.testing.assert_close(spotweld.export(model, x)(input0=x), dict(zip(names, want, strict=True)), **EXACT)


def test_inputs():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight, self.offsets = nn.Parameter(randn(4, 4, 1, 1)), [randn(4, 1, 1, grad=False)]
            self.tied = self.weight

        def forward(self, x, skips, unused, *, weight, gain):
            return (
                (F.conv2d(F.conv2d(x, self.weight), self.tied) + skips[0]) * gain - skips[1] * weight + self.offsets[0]
            )

    model, same, (a, b, c, d) = Model().eval(), image(), [image() for _ in range(4)]
    plan = spotweld.export(model, same, [same, same[:1].expand_as(same)], same, weight=same.mT, gain=3)
    got = plan(**{"x": a, "skips.0": b, "skips.1": c, "weight": d})
    torch.testing.assert_close(got["output"], model(a, [b, c], None, weight=d, gain=3), **EXACT)
    assert "2 weights" in str(plan)


@pytest.mark.parametrize("pack", [Pair, Result, lambda a, b: UserDict(a=a, b=b)], ids=["tuple", "class", "mapping"])
def test_inputs_in_other_containers(pack):
    def forward(self, packed):
        a, b = tensors_in(packed)
        return self.body(a) - b

    model, same, a, b = net(forward), image(), image(), image()
    plan = spotweld.export(model, pack(same, same))
    got = plan(**dict(zip([info.name for info in plan.inputs], (a, b), strict=True)))
    torch.testing.assert_close(got["output"], model(pack(a, b)), **EXACT)


def test_any_layout_of_an_input(device):
    model, x = resnet().half().to(device), torch.randn(2, 3, 16, 16, device=device).half()
    plan = spotweld.export(model, x.contiguous(memory_format=torch.channels_last))
    want = plan(input=x.contiguous(memory_format=torch.channels_last))["output"]
    torch.testing.assert_close(want, model(x), rtol=0.02, atol=0.02)
    misaligned = x.new_empty(x.numel() + 1)[1:].view_as(x).copy_(x)
    for other in (x, misaligned, x.repeat_interleave(2, 3)[..., ::2], x.mT.contiguous().mT):
        assert torch.equal(plan(input=other)["output"], want)
    assert torch.equal(plan(input=x[:1].expand_as(x))["output"], want[:1].expand_as(want))
    with pytest.raises(spotweld.Error, match=r"input must have shape \(2, 3, 16, 16\), got \(1, 3, 16, 16\)"):
        plan(input=x[:1])


def test_copies_pickles_and_threads(device):
    model, x = resnet().half().to(device), torch.randn(2, 3, 16, 16, device=device).half()
    plan = spotweld.export(model, x)
    want, plans = plan(input=x)["output"], [copy.copy(plan), copy.deepcopy(plan), pickle.loads(pickle.dumps(plan))]
    del plan, model
    with ThreadPoolExecutor(3) as pool:
        assert all(pool.map(lambda plan: torch.equal(plan(input=x)["output"], want), plans * 3))


def hooked(kind, hook):
    model = block().double().eval()
    getattr(model, f"register_forward_{kind}")(hook)
    return model


def one_in_training():
    model = net(lambda self, x: self.body(x))
    model.body[1].train()
    return model


def split(self, x):
    y = self.body(x)
    with torch.autocast("cpu"):
        return self.body(y)


def recurrent(self, x):
    self.last = self.body(x) + self.last
    return self.last


def streaming(self, x):
    y = self.body(x) if self.last is None else self.body(x) + self.last
    self.last = y
    return y


def shifting(self, x):
    self.older, self.old = self.old, self.body(x) + self.old
    return self.old


def remembering(self, x):
    self.frames.append(self.body(x) + self.frames[-1])
    return self.frames[-1]


def counting(self, x):
    self.calls += 1
    return self.body(x) / self.calls


REFUSED = {
    "the model is in training mode; call model.eval": block,
    "body.1 is in training mode": one_in_training,
    "cumsum +Spotweld does not have this op .*test_export.py": lambda: net(lambda self, x: self.body(x).cumsum(1)),
    "body.0 +conv2d +it is excluded": lambda: spotweld.fuse(net(lambda self, x: self.body(x)), exclude=["body.0"]),
    "not one plan, but 2": lambda: net(split),
    "not one plan, but 0": lambda: nn.Identity().eval(),
    "draws a dropout": lambda: net(lambda self, x: F.dropout(self.body(x))),
    "updates a running statistic": lambda: net(
        lambda self, x: F.batch_norm(self.body(x), self.mean, self.var, training=True),
        mean=nn.Buffer(torch.zeros(4)),
        var=nn.Buffer(torch.ones(4)),
    ),
    "tolist +it needs a tensor's values": lambda: net(lambda self, x: self.body(x) * x.tolist()[0][0][0][0]),
    "equal +it needs a tensor's values": lambda: net(
        lambda self, x: x if torch.equal(x, self.body[1].bias) else self.body(x)
    ),
    "numpy +it needs a tensor's values": lambda: net(lambda self, x: [y := self.body(x), y.numpy().fill(0)][0]),
    "__setitem__ +it needs": lambda: net(lambda self, x: [x.__setitem__(0, 1), self.body(x)][1]),
    r"shape \(5,\) that is neither an argument nor the model's": lambda: net(
        lambda self, x: self.body(x) + torch.randn(5, dtype=x.dtype)
    ),
    "replaces last, but a plan has no state": lambda: net(recurrent, last=image()),
    "forward replaces last": lambda: net(streaming, last=None),
    "forward replaces old": lambda: net(shifting, old=image()),
    "operands change from one call": lambda: net(remembering, frames=[image()]),
    "ops or their operands change": lambda: net(counting, calls=0),
    "noise changes from one call to the next": lambda: net(
        lambda self, x: torch.randn(5, out=self.noise) + self.body(x), noise=nn.Buffer(torch.zeros(5))
    ),
    "mul_ +it runs outside the forward": lambda: hooked("hook", lambda _, x, y: y.mul_(2)),
    "sub_ +it runs outside the forward": lambda: hooked("pre_hook", lambda _, x: x[0].sub_(1)),
    "result output1 is an argument": lambda: net(lambda self, x: (self.body(x), x)),
    "result output1 is of type int": lambda: net(lambda self, x: (self.body(x), 3)),
}


@pytest.mark.parametrize("message", REFUSED)
def test_refusals(message):
    x = image()
    before = x.clone()
    with pytest.raises(spotweld.Error, match=f"(?s)^export: .*{message}"):
        spotweld.export(REFUSED[message](), x)
    assert torch.equal(x, before)


def test_it_needs_fusion():
    with spotweld.disabled(), pytest.raises(spotweld.Error, match=r"export: it is called under `disabled\(\)`"):
        spotweld.export(block().double().eval(), image())


def test_a_submodules_hook_and_a_partly_fused_model():
    model, x = net(lambda self, x: self.body(x) + x), image()
    model.body[0].register_forward_hook(lambda _, x, y: y * 2)
    want = model(x)
    spotweld.fuse(model.body, rewrites={"fold_scale": False})
    plan = spotweld.export(model, x)
    torch.testing.assert_close(plan(input0=x)["output"], want, **EXACT)
    assert plan._compiled.executable.steps()[-1]["ops"] == ["conv", "fma", "add"]


def test_compiled_strict_pruned_and_inference_mode():
    model, x = disturb(block()).double().eval(), image()
    prune.random_unstructured(model[0], "weight", 0.5)
    want = model(x)
    with torch.inference_mode():
        plans = [spotweld.export(model, x.clone()), spotweld.export(spotweld.fuse(model, strict=True), x)]
    for plan in [*plans, spotweld.export(torch.compile(model).eval(), x)]:
        torch.testing.assert_close(plan(input=x)["output"], want, **EXACT)


@pytest.mark.gpu
@pytest.mark.parametrize(("source", "target"), [("cpu", "cuda"), ("cuda", "cpu")])
def test_it_loads_on_another_device(source, target, tmp_path):
    model, x = resnet().to(source), torch.randn(2, 3, 32, 32, device=source)
    with torch.autocast(source, torch.float16):
        spotweld.export(model, x).save(tmp_path / "model.json")
    got = spotweld.load(tmp_path / "model.json", target)(input=x.to(target))["output"]
    torch.testing.assert_close(got.to(x), model(x), rtol=0.02, atol=0.02)


@pytest.mark.gpu
@pytest.mark.sanitize
def test_streams_graphs_and_tuning(tmp_path, monkeypatch):
    monkeypatch.setenv("SPOTWELD_CACHE_DIR", str(tmp_path))
    model, x = resnet().half().cuda(), torch.randn(2, 3, 32, 32, device="cuda").half()
    exported = spotweld.export(model, x).autotune()
    exported.save(tmp_path / "model.json")
    want = exported(input=x)["output"]
    torch.testing.assert_close(want, model(x), rtol=0.02, atol=0.02)

    torch.cuda.synchronize()
    torch.cuda._sleep(10**9)  # The preparation queues behind this, and the other stream does not.
    plan = spotweld.load(tmp_path / "model.json")
    with torch.cuda.stream(torch.cuda.Stream()):
        assert all(torch.equal(plan(input=x)["output"], want) for _ in range(6))  # The last ones are replays.

    static, graph = torch.zeros_like(x, memory_format=torch.channels_last), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # It is the first call, and the first in this layout.
        y = plan(input=static)["output"]
    static.copy_(x)
    graph.replay()
    assert torch.equal(y, want)


@pytest.mark.gpu
def test_a_plan_may_be_freed_during_a_capture():
    x = torch.randn(2, 3, 32, 32, device="cuda").half()
    plan, graph = spotweld.export(resnet().half().cuda(), x), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = x * 2
        del plan
    graph.replay()
    assert torch.equal(y, x * 2)
