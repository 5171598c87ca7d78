"""Midpoint-radius arithmetic: an fp64 result, and how far a correct engine's roundings can move each element.

The radius stays 0 for as long as nothing has to round, so small integers as data ask for exact results.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor


def accumulator(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def ulp(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).eps


def sum_error(terms: int, real: torch.dtype) -> float:
    """Relative to the sum of magnitudes. Roundings add up as a random walk (Higham and Mary, 2019)."""
    return (2 + math.sqrt(terms)) * ulp(real)


def rounded(x: Tensor, dtype: torch.dtype) -> Tensor:
    return (x if dtype.is_floating_point or dtype == torch.bool else x.round()).to(dtype).double()


@dataclass(frozen=True)
class Ball:
    value: Tensor
    radius: Tensor
    real: torch.dtype  # What the engine computes in.

    @staticmethod
    def exactly(value: Tensor, real: torch.dtype) -> Ball:
        return Ball(value.double(), torch.zeros_like(value, dtype=torch.float64), real)

    def result(self, value: Tensor, radius: Tensor) -> Ball:
        """Inf and NaN are exact: they must appear just where the oracle has them."""
        return Ball(value, torch.where(value.isfinite(), radius, 0), self.real)

    def widen(self, more: Tensor) -> Ball:
        return self.result(self.value, self.radius + more)

    def ends(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """The least and the greatest value that can be stored, as rounding is monotonic."""
        return rounded(self.value - self.radius, dtype), rounded(self.value + self.radius, dtype)

    def round(self, dtype: torch.dtype) -> Ball:
        low, high = self.ends(dtype)
        return self.result((low + high) / 2, (high - low) / 2)

    def maybe_round(self, dtype: torch.dtype) -> Ball:
        """The planner may store a value, or keep it in a register at full precision."""
        low, high = self.ends(dtype)
        return self.result(self.value, torch.maximum(self.radius, torch.maximum(self.value - low, high - self.value)))

    def computed(self, value: Tensor, radius: Tensor) -> Ball:
        """The result of one operation, which rounds unless it is exact in fp32."""
        exact = (radius == 0) & (rounded(value, torch.float32) == value)
        return self.result(value, radius + torch.where(exact, 0, ulp(self.real) * value.abs()))

    def lift(self, other: Ball | float) -> Ball:
        return (
            other if isinstance(other, Ball) else self.computed(self.value.new_tensor(other), self.value.new_zeros(()))
        )

    def __neg__(self) -> Ball:
        return Ball(-self.value, self.radius, self.real)

    def __add__(self, other: Ball | float) -> Ball:
        other = self.lift(other)
        return self.computed(self.value + other.value, self.radius + other.radius)

    def __sub__(self, other: Ball) -> Ball:
        return self + -other

    def __mul__(self, other: Ball | float) -> Ball:
        other = self.lift(other)
        radius = self.radius * (other.value.abs() + other.radius) + self.value.abs() * other.radius
        # What may have overflowed has no bound, but times an exact zero it is zero.
        return self.computed(self.value * other.value, radius.nan_to_num(0, math.inf))

    def power(self, exponent: float, least: float | None = None) -> Ball:
        """A negative power of positive numbers. A GPU's reciprocals and roots are good to 2 ulp.

        `least` is a bound that is known otherwise, for a ball that reaches below zero.
        """
        value, low = self.value**exponent, self.value - self.radius
        low = low if least is None else torch.where(low < 0, least, low)
        return self.result(value, low**exponent - value + 2 * ulp(self.real) * value)

    def where(self, positive: Ball) -> Ball:
        """Zero where `positive` is at most 0; either, where its sign is in doubt."""
        kept = ~(positive.value <= 0)
        doubt = (positive.radius > 0) & (positive.value.abs() <= positive.radius)
        radius = torch.where(kept | doubt, self.radius, 0) + torch.where(doubt, self.value.abs(), 0)
        return self.result(torch.where(kept, self.value, 0), radius)

    def integral(self) -> Tensor:
        return ((self.radius == 0) & ~(self.value.frac().abs() > 0)).all()

    def summed(self, value: Tensor, radius: Tensor, magnitude: Tensor, terms: int, integral: Tensor) -> Ball:
        exact = integral & (magnitude < 2**24)
        return self.result(value, radius + torch.where(exact, 0, sum_error(terms, self.real) * magnitude))

    def view(self, f: Callable[[Tensor], Tensor]) -> Ball:
        """`f` only moves elements, or adds zeros."""
        return Ball(f(self.value), f(self.radius), self.real)

    def sum(self, f: Callable[[Tensor], Tensor], terms: int) -> Ball:
        """`f` adds up to `terms` elements."""
        return self.summed(f(self.value), f(self.radius), f(self.value.abs()), terms, self.integral())

    def maybe_tf32(self) -> Ball:
        """Rounded to 10 bits of mantissa, within two thirds of the last place; or not at all."""
        fits = (self.radius == 0) & ((torch.frexp(self.value).mantissa * 2**11).frac() == 0)
        return self.widen(torch.where(fits, 0, 2**-10 / 1.5 * (self.value.abs() + self.radius)))

    def contract(self, other: Ball, f: Callable[[Tensor, Tensor], Tensor], terms: int, tf32: bool = False) -> Ball:
        """`f` adds up to `terms` products of an element of each."""
        if tf32:
            return self.maybe_tf32().contract(other.maybe_tf32(), f, terms)
        a, b = self.value.abs(), other.value.abs()
        magnitude = f(a + self.radius, b + other.radius)
        radius = (magnitude - f(a, b)).abs()
        return self.summed(f(self.value, other.value), radius, magnitude, terms, self.integral() & other.integral())
