"""What must take no launch of its own, and graphs at the size limit."""

import pytest
import torch

from spotweld import _core
from support import records
from support.direct import Direct


def test_strided_and_transposed_outputs_come_from_the_kernel_that_computes_them() -> None:
    x = torch.randn(3, 4, 5, 6)
    direct = Direct()
    y = records.pointwise("exp", [direct.input(x)])
    pitched = direct.output(y, (1, 3, 13, 70))
    transposed, doubled = direct.run(
        records.reshape(records.transpose(y, (0, 3, 1, 2)), (18, 20)), records.pointwise("add", [y, y])
    )
    torch.testing.assert_close(
        [pitched, transposed, doubled / 2], [x.exp(), x.exp().movedim(3, 1).reshape(18, 20), x.exp()]
    )
    assert pitched.as_strided((pitched.untyped_storage().nbytes() // 4,), (1,)).count_nonzero() == x.numel()
    assert len(direct.steps) == 1


def test_an_output_must_not_overlap_itself() -> None:
    direct = Direct()
    with pytest.raises(_core.Error, match=r"^output y0: strides \[3, 1\] make the elements .* overlap"):
        direct.output(direct.input(torch.zeros(2, 4)), (3, 1))


def test_an_index_is_computed_where_it_is_broadcast() -> None:
    x = torch.randn(2, 700, 3)
    direct = Direct()
    rows, given = records.settled(direct.input(torch.zeros(700, 1))).add("index", axis=0), direct.input(x)
    mask = records.pointwise("less", [rows, direct.graph.constant(600)])
    (y,) = direct.run(records.pointwise("select", [mask, given, given.add("index", axis=2)]))
    assert torch.equal(y, torch.where(torch.arange(700)[:, None] < 600, x, torch.arange(3)))
    assert len(direct.steps) == 1


def test_a_whole_reduction_behind_a_contraction_adds_one_launch() -> None:
    x, w = torch.randn(300, 16), torch.randn(24, 16)
    direct = Direct()
    y = records.conv(direct.input(x), direct.input(w))
    torch.testing.assert_close(
        direct.run(records.reduce("max", records.pointwise("abs", [y]), [0, 1])), [(x @ w.T).abs().max()]
    )
    assert direct.steps == [["conv", "abs", "max"], ["max"]]


@pytest.mark.parametrize("early", [False, True])
def test_arithmetic_by_channel_joins_the_kernel_that_finishes_a_reduction(early: bool) -> None:
    x, w, gain = torch.randn(300, 16), torch.randn(24, 16), torch.randn(24)
    direct = Direct()
    vector = direct.input(gain)
    if early:
        records.pointwise("exp", [vector])  # Equal nodes are one, so this fixes its place in the order.
    total = records.reduce("sum", records.conv(direct.input(x), direct.input(w)), [0])
    scale = records.pointwise("exp", [vector])
    found = direct.run(scale, records.pointwise("mul", [scale, total]))
    torch.testing.assert_close(found, [gain.exp(), gain.exp() * (x @ w.T).sum(0)], rtol=1e-3, atol=1e-2)
    assert len(direct.steps) == 2


@pytest.mark.parametrize(("op", "constants"), [("leaky_relu", [0.1]), ("clamp", [0, 6]), ("relu", [])])
def test_backward_keeps_only_the_outcome_of_a_comparison(op: str, constants: list[float]) -> None:
    graph = records.Graph()
    x, z, g = (graph.input(name, (64, 64), "float32") for name in "xzg")
    y = records.pointwise(op, [records.pointwise("add", [x, z]), *map(graph.constant, constants)])
    graph.output("y", y)
    graph.output("dx", records.gradient(x, [y], [g]), 1)
    assert graph.compile("cpu").saved_bytes == 64 * 64


@pytest.mark.parametrize("axes", [[0], [3], [0, 2], [1, 3], [0, 1, 2, 3]])
def test_equal_maxima_share_their_gradient_across_a_chain_of_reductions(axes: list[int]) -> None:
    x = torch.randint(3, (3, 4, 5, 6)).double().requires_grad_()
    expected = (x * x).amax(axes)
    seed = torch.rand_like(expected)
    direct = Direct()
    tensor = direct.input(x)
    y = records.reduce("max", records.pointwise("mul", [tensor, tensor]), axes)
    found = direct.run(y, records.gradient(tensor, [y], [direct.input(seed)]))
    torch.testing.assert_close(found, [expected, *torch.autograd.grad(expected, x, seed)])


@pytest.mark.parametrize("transposes", [False, True])
def test_a_chain_as_long_as_the_limit(transposes: bool) -> None:
    x = torch.randn(2, 2)
    direct = Direct()
    y = direct.input(x)
    for _ in range(33_332):  # Three records each. A transpose that is settled takes two.
        y = (records.transpose(y, (1, 0)) if transposes else y.add("neg").add("neg")).add("neg")
    y = direct.output(y.add("neg"))
    with pytest.raises(_core.Error, match=r"^constant: the graph is at its limit of 100000 ops"):
        direct.graph.constant(0)
    direct.run()
    assert torch.equal(y, -x)
