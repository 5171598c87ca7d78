"""A seeded sample of the fuzzer's cases, and faults that it must find."""

import pytest
import torch

import fuzzing
from fuzzing.features import features_of, report
from support import Case, Window, records
from support.layers import conv, norm
from support.machine_code import early_reads

SEEDS = [seed for seed in range(0, 41 * 48, 41) if seed != 1230]  # That one takes the oracle minutes on a CPU.


@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=[pytest.mark.sanitize] * (i < 8)) for i, seed in enumerate(SEEDS)]
)
def test_a_case(device, seed):
    assert fuzzing.run(seed, device)


def test_the_oracle_bounds_two_norms_of_a_constant_channel():
    assert fuzzing.run(920208, "cpu")


@pytest.mark.sanitize
@pytest.mark.parametrize("filters", [3, 12])
def test_few_fp16_channels_before_a_norm(device, filters):
    """Its stores need no slot, so only the wait for the products stands between them and their rounding."""
    case = Case(device, torch.float16)
    case.output(y=norm("norm", conv("w", case.integers("x", (4, 24, 33, 64)), filters, Window.square(3))))
    kernels = case.check().kernels()
    assert device == "cpu" or {("route", "Element"), ("reduction", "Moments")} <= features_of(*kernels[0][:2])


def meets_a_pixel(x, window):
    """A long stride can leave a filter only the padding."""
    axes = zip(x.shape[1:-1], window.size, window.stride, window.dilation, window.before, window.after, strict=True)
    return all(
        any(
            0 <= start + tap * dilation < extent
            for start in range(-before, extent + after - (size - 1) * dilation, stride)
            for tap in range(size)
        )
        for extent, size, stride, dilation, before, after in axes
    )


def test_a_wrong_filter_is_found(monkeypatch):
    """Only in the cases that build a convolution from records, so enough of the seeds must draw one."""
    spoiled, found, plain = set(), set(), records.conv

    def wrong(x, w, window=records.MATRIX, *rest):
        if window == records.MATRIX or meets_a_pixel(x, window):
            spoiled.add(seed)
        return plain(x, records.pointwise("abs", [w], w.dtype), window, *rest)

    monkeypatch.setattr(records, "conv", wrong)
    for seed in range(0, 96, 8):
        try:
            fuzzing.run(seed, "cpu")
        except AssertionError:
            found.add(seed)
    assert found == spoiled and len(found) >= 4


def test_an_early_read_is_found_on_any_path():
    def listing(*lines):
        return "\n".join(line if line.endswith(":") else f"  /*00a0*/  {line} ;" for line in lines)

    product, wait, read = (
        "HGMMA.64x64x16.F32 R24, gdesc[UR4], R24, gsb0",
        "WARPGROUP.DEPBAR.LE gsb0, 0x0",
        "FADD R1, R55, R2",
    )
    assert early_reads(listing(product, "FADD R1, R56, R23", wait, read, "EXIT")) == []
    assert early_reads(listing(product, wait.replace("0x0", "0x1"), read, wait, "EXIT")) == [read]
    assert early_reads(listing(product, "@P0 BRA `(.L_x_1)", wait, ".L_x_1:", read, "EXIT")) == [read]


def test_the_report_counts_pairs():
    pairs = {(("halo", "True"), ("tile", "64x64")), (("halo", "False"), ("tile", "128x64"))}
    assert "2/4" in report(pairs, False) and "halo True met tile: 64x64" in report(pairs, True)
