"""Under a tape, a submodule that takes containers or asks about its results may still join as one step."""

import pytest
import torch
from torch import nn

import spotweld
from spotweld._fuse.deferral.batch import Batch
from spotweld._fuse.traces import MAX_TRACES
from support.comparison import EXACT, Net, assert_one_plan, assert_same_step, block, randn, twins

X = (2, 4, 5, 5)


def deferred(outer, inner, **members):
    """`outer` calls `m.inner`."""

    def forward(m, x):
        m.has_run = True
        return outer(m, x)

    return Net(forward, inner=Net(inner, block=block(), **members))


@pytest.fixture
def steps(monkeypatch):
    """The number of ops in each step that has joined a batch."""
    sizes, append = [], Batch.append
    monkeypatch.setattr(Batch, "append", lambda *args: sizes.append(len(args[1].program.ops)) or append(*args))
    return sizes


def cached(m, x, cache, turn):
    y = m.block(x)
    if cache[turn[0]] is not None and cache[turn[0]] != "start":
        y = y + cache[turn[0]].to(y.device, y.dtype)
    cache[turn[0]] = y.tanh()
    cache.append(None)
    turn[0] = 1 - turn[0]
    return y


def frames(m, x):
    cache, turn = [None, "start"], [0]
    for _ in range(4):
        x = m.inner(x, cache, turn=turn)
    return x * len(cache) + turn[0]


def test_a_cache_in_lists(steps):
    fused, plain = twins(deferred(frames, cached))
    for _ in range(2):
        steps.clear()
        assert_same_step(fused, plain, randn(*X))
        assert sum(size > 1 for size in steps) == 4 and len(steps) == 6
    assert_one_plan(fused, randn(*X))  # Though four traces update one norm.


def test_nested_containers(steps):
    def inner(m, pair, more):
        x, (skips, gain) = pair
        more.reverse()
        return m.block(x) * gain + skips.pop(), more[0]

    def outer(m, x):
        y, z = m.inner((x, (skips := [x.sin(), x.cos()], 2)), more := [x, x.exp()])
        assert z is more[0] and more[1] is x and len(skips) == 1
        return y + z + skips[0]

    assert_same_step(*twins(deferred(outer, inner)), randn(*X))
    assert max(steps) == 7


def grows(m, x, a, b):
    a.append(1)
    return m.block(x) * len(b) * len(m.own)


@pytest.mark.parametrize(
    "outer",
    [
        lambda m, x: m.inner(x, a := [], a),
        lambda m, x: m.inner(x, [], [0]) + m.inner(x, m.inner.own, [0]),
        lambda m, x: m.inner(x, [0], [0]) + m.inner(x, m.inner.own, [0]),
        lambda m, x: (a := []).append(a) or m.inner(x, a, [0]),
    ],
)
def test_a_list_that_has_two_names(outer):
    fused, plain = twins(deferred(outer, grows, own=[0]))
    for _ in range(2):
        assert_same_step(fused, plain, randn(*X))
        assert fused.inner.own == plain.inner.own


@pytest.mark.parametrize("changes", [False, True])
def test_a_list_that_is_returned_is_the_same_object(changes):
    def inner(m, x, items):
        items += [0] * changes
        return m.block(x), items

    def outer(m, x):
        y, returned = m.inner(x, items := [])
        assert returned is items and len(items) == changes
        return y

    assert_same_step(*twins(deferred(outer, inner)), randn(*X))


def test_a_results_type_follows_its_operands_and_autocast(steps):
    def inner(m, x):
        y = torch.conv2d(x * 2, x[:, :, :1, :1])
        return y * {torch.float64: 1, torch.float32: 2, torch.bfloat16: 4}[y.dtype]

    fused, plain = twins(deferred(lambda m, x: m.inner(x), inner))
    x = torch.ones(X)
    for dtype, autocast in [(torch.float32, True), (torch.float32, False), (torch.float64, False)] * 2:
        with torch.autocast("cpu", enabled=autocast):
            torch.testing.assert_close(fused(x.to(dtype)), plain(x.to(dtype)), **EXACT)
    assert steps[:2] == [4, 4]


def test_an_error_leaves_the_list_as_the_forward_would():
    def inner(m, x, log):
        log.append("before")
        y = m.block(x) + x[:, :3]
        log.append("after")
        return y

    model = spotweld.fuse(deferred(lambda m, x: m.inner(x, log), inner).double())
    log = []
    with pytest.raises(RuntimeError, match="must match"):
        model(randn(*X))
    assert log == ["before"]


def test_a_list_that_never_repeats_does_not_end_deferral():
    def inner(m, x, calls):
        calls[0] += 1
        return m.block(x)

    calls, runs = [0], []
    model = spotweld.fuse(deferred(lambda m, x: runs.append(type(y := m.inner(x, calls))) or y, inner).double())
    for _ in range(3 * MAX_TRACES):
        model(randn(*X))
    assert calls == [3 * MAX_TRACES] and torch.Tensor not in runs


def test_an_op_that_cannot_wait_ends_only_its_own_plan():
    def inner(m, items):
        return m.last(m.block(items[0]).cumsum(1))

    fused, plain = twins(deferred(lambda m, x: m.inner([x]).relu(), inner, last=nn.Conv2d(4, 4, 1)))
    assert [plan.ops[-1] for plan in spotweld.explain(fused, randn(*X)).plans] == ["BatchNorm2d", "relu"]
    assert_same_step(fused, plain, randn(*X))


@pytest.mark.parametrize(
    "inner",
    [
        lambda m, y, more: y.contiguous().relu_(),
        lambda m, y, more: y.to(torch.float64).mul_(2),
        lambda m, y, more: (z := y.contiguous()).to(z.dtype).relu_(),
    ],
)
@pytest.mark.parametrize("more", [None, []])
def test_a_write_behind_a_needless_conversion(inner, more):
    assert_same_step(*twins(deferred(lambda m, x: m.inner(m.inner.block(x), more), inner)), randn(*X))


@pytest.mark.parametrize("in_a_list", [False, True])
@pytest.mark.parametrize("twin", [lambda y: y, lambda y: y.as_subclass(torch.Tensor), lambda y: y[:]])
def test_an_operand_that_comes_twice_gains_a_gradient_under_both_names(in_a_list, twin):
    def inner(m, x, *names):
        first, second = names[0] if in_a_list else names
        first.add_(m.block(x))
        return second * 2

    def outer(m, x):
        y = m.inner.frozen(x.detach())
        z = m.inner(x, [y, twin(y)]) if in_a_list else m.inner(x, y, twin(y))
        return z * (2 if z.requires_grad else 3)

    assert_same_step(*twins(deferred(outer, inner, frozen=nn.Conv2d(4, 4, 1).requires_grad_(False))), randn(*X))
