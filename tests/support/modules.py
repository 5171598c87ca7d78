"""Compares a layer, on some device and in some type, with plain PyTorch in fp64."""

from functools import partial
from typing import NamedTuple

import pytest
import torch
from torch import nn
from torch.func import functional_call

import spotweld


class Precision(NamedTuple):
    device: str
    dtype: torch.dtype

    @property
    def tolerance(self):
        """Of an error, against the tensor's largest value. Halves round a few times; in fp32 long sums lose more."""
        return {torch.float64: 1e-10, torch.float32: 2e-5}.get(self.dtype, 4 * torch.finfo(self.dtype).eps)


FP64 = Precision("cpu", torch.float64)
_GPU = [Precision("cuda", dtype) for dtype in (torch.float16, torch.bfloat16, torch.float32)]
_ALL = [FP64, Precision("cpu", torch.bfloat16), *(pytest.param(p, marks=pytest.mark.gpu) for p in _GPU)]
_on = partial(pytest.mark.parametrize, "precision", ids=lambda p: f"{p.device}-{str(p.dtype)[6:]}")
precisions = _on(_ALL)
halves = _on(_ALL[1:-1])


class Call(nn.Module):
    """A module around a function."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def like(module):
    """The reference that runs a plain module, which must have the layer's keys."""
    return lambda state, *inputs: functional_call(module, state, inputs, strict=True)


def image(*shape):
    return torch.randn(shape).contiguous(memory_format=torch.channels_last)


def disturb(layer):
    """Moves the norms off their ones and zeros, which hide mistakes."""
    for tensor in layer.state_dict().values():
        if tensor.dim() == 1 and tensor.is_floating_point():
            tensor.add_(torch.rand_like(tensor) / 2)
    return layer


def is_fused(y):
    """Whether a plan made this result."""
    return "Fused" in type(y.grad_fn).__name__


def capture(run, eager, captured):
    """Warms up two copies of a model alike. Returns a CUDA graph of `run(captured)`, and its results."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        run(eager), run(captured)
    with torch.cuda.graph(graph, stream=stream):
        got = run(captured)
    return graph, got


def assert_matches(
    layer, reference, inputs, precision=FP64, *, autocast=False, wide_state=False, hidden_relus=False, frozen=()
):
    """Checks the result, the gradients, the state, and that Spotweld ran it. Returns the result.

    `reference(state, *inputs)` gets the layer's `state_dict` and the inputs in fp64. With `wide_state` a layer keeps
    fp32 for half inputs. With `autocast` its inputs are fp32 too. The inputs in `frozen` ask for no gradient.
    """
    device, dtype = precision
    wide = torch.promote_types(dtype, torch.float32)
    layer.to(dtype).to(device, wide if wide_state or autocast else dtype)
    inputs = [_input(x, dtype, device, wide if autocast else dtype) for x in inputs]
    for i in frozen:
        inputs[i].requires_grad_(False)
    parameters = dict(layer.named_parameters())
    state = {name: _exact(parameters.get(name, tensor)) for name, tensor in layer.state_dict().items()}
    exact = [_exact(x) for x in inputs]
    want = reference(state, *exact)

    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        with torch.autocast(device, dtype if autocast else None, autocast):
            report = spotweld.explain(layer, *inputs)
            got = layer(*inputs)
        # A last ReLU may fall on the other side of zero. Such elements take no gradient.
        seed = torch.randn(want.shape).to(dtype).double() * ((got == 0).cpu() == (want == 0))
        got.backward(seed.to(got))
    want.backward(seed)

    if precision == ("cuda", torch.float32):
        _assert_only_contractions_are_left(report)
    else:
        assert len(report.plans) == 1 and not report.unfused and is_fused(got), report
    _assert_close("the result", got, want, precision.tolerance)
    for name, tensor in layer.state_dict().items():
        _assert_close(name, tensor, state[name], precision.tolerance)
    leaves = {f"input {i}": pair for i, pair in enumerate(zip(inputs, exact, strict=True))}
    for name, (ours, theirs) in (leaves | {name: (p, state[name]) for name, p in parameters.items()}).items():
        if theirs.grad is None:
            assert ours.grad is None, name
        elif hidden_relus and dtype != torch.float64:
            # Rounding flips a share of about eps of the ReLUs, and each flip changes its gradient entirely.
            error = (ours.grad.cpu() - theirs.grad).norm() / theirs.grad.norm()
            assert error <= 2 * torch.finfo(dtype).eps ** 0.5, name
        else:
            _assert_close(f"the gradient of {name}", ours.grad, theirs.grad, precision.tolerance)
    return got


def _input(x, rounded_to, device, dtype):
    if not x.is_floating_point():
        return x.to(device)
    return x.detach().to(rounded_to).to(device, dtype).requires_grad_()


def _exact(x):
    copy = x.detach().to("cpu", torch.float64 if x.is_floating_point() else x.dtype, copy=True)
    return copy.requires_grad_(x.requires_grad)


def _assert_close(name, got, want, tolerance):
    assert got.shape == want.shape, name
    error = (got.detach().cpu() - want.detach()).abs().max()
    assert error <= tolerance * want.detach().abs().max(), name


def _assert_only_contractions_are_left(report):
    """What is next to a contraction may have nothing else to be fused with."""
    contractions = [item for item in report.unfused if item.op.startswith(("conv", "linear"))]
    assert all("no fast GPU kernel for it in float32" in item.reason for item in contractions), report
    assert contractions or (len(report.plans) == 1 and not report.unfused), report
    assert {"forward", "normalize", "BatchNorm2d"}.isdisjoint(item.op for item in report.unfused), report
