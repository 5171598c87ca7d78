"""The fusions that make a plan fast, seen in its steps."""

import math

import pytest
import torch

from spotweld import _core
from support import Case, Value, Window
from support.layers import add_relu, bottleneck, conv, frozen_norm, norm

NARROW, WIDE = 8, 32
PIXELS = (4, 32, 32)
CHANNEL_BYTES = 2 * math.prod(PIXELS)


def start(channels: int) -> tuple[Case, Value]:
    case = Case(dtype=torch.bfloat16)
    return case, case.integers("x", (*PIXELS, channels))


def passes(executable: _core.Executable, segment: int) -> list[set[str]]:
    """The ops of each step that moves an image. The rest only handle weights and per-channel vectors."""
    steps = [step for step in executable.steps() if step["segment"] == segment]
    return [set(step["ops"]) for step in steps if step["bytes"] >= NARROW * CHANNEL_BYTES]


def test_a_chain_of_pointwise_ops_and_views_is_one_kernel() -> None:
    case, x = start(NARROW)
    y = (x.transpose(0, 2, 1, 3) * 2.0 + x).relu()
    case.output(y=y, z=y - x)
    (step,) = case.compile().steps()
    assert step["bytes"] <= 4 * NARROW * CHANNEL_BYTES


def test_bias_residual_and_relu_are_the_epilogue() -> None:
    case, x = start(NARROW)
    case.output(y=add_relu("residual", conv("w", x, WIDE, Window.square(3)) + case.integers("bias", (WIDE,))))
    (step,) = case.compile().steps()
    assert {"conv", "add", "relu"} <= set(step["ops"])


def test_a_training_norm_costs_one_more_pass() -> None:
    case, x = start(NARROW)
    case.train(add_relu("residual", norm("norm", conv("w", x, WIDE), running=True)))
    first, second = passes(case.compile({"gram": False}), 0)
    assert {"conv", "moments"} <= first
    assert {"fma", "add", "relu"} <= second


def test_dgrad_adds_masks_and_sums_across_a_block_border() -> None:
    case, x = start(WIDE)
    case.train(bottleneck("second", bottleneck("first", x, NARROW, WIDE), NARROW, WIDE))
    backward = passes(case.compile({"gram": False}), 1)
    assert sum({"dgrad", "add", "select", "sum"} <= ops for ops in backward) == 1
    # Only the last norm has no dgrad ahead of it, and needs a pass of its own for its sums.
    assert sum("sum" in ops and "dgrad" not in ops for ops in backward) == 1
    assert len(backward) <= 1 + 6 * 3


@pytest.mark.parametrize("stride", [1, 2])
def test_a_frozen_bottleneck_is_three_kernels(stride: int) -> None:
    case, x = start(WIDE)
    case.train(bottleneck("block", x, NARROW, 2 * WIDE, stride, frozen=True))
    forward = passes(case.compile(), 0)
    assert len(forward) == 3 and all({"conv", "relu"} <= ops for ops in forward)
    # Backward, the last mask alone has no contraction to join.
    assert sum(not ops & {"dgrad", "wgrad"} for ops in passes(case.compile(), 1)) == 1


def test_norm_and_relu_are_the_prologue_of_pooling() -> None:
    case, x = start(3)
    case.train(norm("norm", conv("w", x, WIDE, Window.square(7, 2))).relu().max_pool(Window.square(3, 2)))
    first, second = passes(case.compile(), 0)
    assert {"conv", "moments"} <= first
    assert {"fma", "relu", "max_pool"} <= second


def test_gram_never_stores_the_wide_product() -> None:
    case, x = start(NARROW)
    case.train(norm("norm", conv("w", x, WIDE)))
    plain, gram = case.compile({"gram": False}), case.compile({"gram": True})
    assert plain.saved_bytes >= WIDE * CHANNEL_BYTES
    assert gram.saved_bytes + max(map(gram.workspace_bytes, range(2))) < NARROW * CHANNEL_BYTES


def test_relu_saves_a_mask_and_not_its_input() -> None:
    case, x = start(NARROW)
    case.train(add_relu("residual", frozen_norm("norm", conv("w", x, WIDE))))
    assert case.compile().saved_bytes < 0.6 * WIDE * CHANNEL_BYTES


@pytest.mark.parametrize(
    ("wanted", "contractions"), [("x", ["dgrad", "dgrad"]), ("v", ["dgrad", "wgrad"]), ("w", ["wgrad"])]
)
def test_only_the_gradients_asked_for_are_computed(wanted: str, contractions: list[str]) -> None:
    case, x = start(NARROW)
    y = conv("w", conv("v", x, WIDE).relu(), NARROW)
    case.train(y, [value for value in case.inputs if value.name == wanted])
    steps = [step for step in case.compile().steps() if step["segment"] == 1]
    assert [op for step in steps for op in step["ops"] if op in ("conv", "dgrad", "wgrad")] == contractions


def test_inference_saves_nothing_and_reuses_its_workspace() -> None:
    case, x = start(WIDE)
    for layer in range(12):
        x = conv(f"w{layer}", x, WIDE, Window.square(3)).relu()
    case.output(y=x)
    executable = case.compile()
    assert ({step["segment"] for step in executable.steps()}, executable.saved_bytes) == ({0}, 0)
    assert executable.workspace_bytes(0) <= 2 * WIDE * CHANNEL_BYTES


def test_weight_casts_share_a_step() -> None:
    case, x = start(NARROW)
    for layer in range(10):
        x = x.conv(case.normal(f"w{layer}", (NARROW, NARROW), torch.float32).cast(torch.bfloat16))
    case.output(y=x)
    assert len(case.compile().steps()) == 1 + 10
