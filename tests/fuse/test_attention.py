"""Softmax, products of activations, attention, and the views and constants around them."""

import pytest
import torch
import torch.nn.functional as F

import spotweld
from support.comparison import EXACT, Net, check, check_mixed, randn, step, twins
from support.modules import Call, assert_matches, halves

WIDE = 264


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: (x * y).softmax(1),
        lambda x, y: F.softmax(x * 300, dim=-1) + torch.softmax(y, 0),
        lambda x, y: torch.where(x > -1, y, -torch.inf).softmax(2),
        lambda x, y: x @ y.transpose(1, 2),
        lambda x, y: torch.matmul(x[:, None], y.transpose(-1, -2)),
        lambda x, y: x[0].matmul(y.transpose(1, 2)),
        lambda x, y: torch.bmm(x.transpose(1, 2), y),
        lambda x, y: torch.baddbmm(x[0, :, :1], x, y.transpose(1, 2), beta=2, alpha=0.5),
        lambda x, y: torch.baddbmm(torch.ones_like(x[:, :, :3]) * torch.nan, x, y.transpose(1, 2), beta=0),
        lambda x, y: x[:, :1].expand(-1, 3, -1).sin() + y[0].expand_as(y),
        lambda x, y: torch.cat([torch.zeros_like(x), y[:1, :1].expand(2, 2, 5)], 1) * 2,
        lambda x, y: torch.ones_like(x.transpose(0, 2), dtype=torch.float32) + y.transpose(0, 2),
    ],
)
def test_functions(function):
    check(Call(function), randn(2, 3, 5), randn(2, 3, 5))


def test_an_expanded_tensor_that_is_returned_or_overwritten_is_pytorchs():
    assert check_mixed(Call(lambda x: x.sin().cos().expand(2, 3, 4)), randn(3, 1)) == (["sin cos"], ["expand"])
    with pytest.raises(RuntimeError, match="more than one element of the written-to tensor"):
        spotweld.fuse(Call(lambda x: x.sin().expand(3, 4).mul_(2) + 1))(randn(3, 1))


@halves
@pytest.mark.parametrize("heads", [(), (1,)], ids=str)
def test_attention(precision, heads, any_speed):
    inputs = [torch.randn(2, *heads, *shape) for shape in ((24, WIDE), (35, WIDE), (35, 40))]
    layer = spotweld.fuse(Call(F.scaled_dot_product_attention))
    assert_matches(layer, lambda _, *qkv: F.scaled_dot_product_attention(*qkv), inputs, precision)


@halves
def test_attention_over_so_many_keys_that_the_scores_are_never_stored(precision, any_speed):
    inputs = [torch.randn(2, *shape) for shape in ((40, WIDE), (1100, WIDE), (1100, 24))]
    layer = spotweld.fuse(Call(F.scaled_dot_product_attention))
    assert_matches(layer, lambda _, *qkv: F.scaled_dot_product_attention(*qkv), inputs, precision)


def test_attention_in_chunks_with_some_gradients():
    fused, plain = twins(Call(lambda q, k: F.scaled_dot_product_attention(q, k, k[..., :2], scale=0.3)))
    q, k = randn(2, 4100, WIDE), randn(2, 3, WIDE)
    torch.testing.assert_close(step(fused, q, k), step(plain, q, k), **EXACT)
    torch.testing.assert_close(*[torch.autograd.grad(model(q, k).sin().sum(), k) for model in (fused, plain)], **EXACT)
    assert not spotweld.explain(fused, q, k).unfused


@pytest.mark.parametrize(
    ("shape", "options"),
    [((2, 1, 3, 256), {}), ((2, 2, 3, WIDE), {}), ((2, 1, 3, WIDE), {"is_causal": True})],
    ids=["narrow", "several heads", "causal"],
)
def test_other_attention_stays_in_pytorch(shape, options):
    model = Net(lambda _, x: F.scaled_dot_product_attention(x, x, x, **options))
    assert check_mixed(model, randn(*shape)) == ([], ["scaled_dot_product_attention"])


def test_the_memory_of_attention_is_linear_in_the_pixels():
    def memory(pixels):
        g = spotweld.Graph()
        *qkv, dy = (g.input(name, (2, pixels, 512), "bfloat16") for name in ("q", "k", "v", "dy"))
        g.output("y", y := g.attention(*qkv, 0.1))
        for name, x in zip("qkv", qkv, strict=True):
            g.output(f"d{name}", g.gradient(y, x, dy))
        return g._recording.compile("sm_90").executable.workspace_bytes(0)

    assert memory(32768) <= 4.1 * memory(8192)
