"""Expected gradients, from finite differences of the float64 reference.

An element where the reference has a kink or a jump has no derivative, and is left unchecked. The
gradient for a complex `z = x + iy` is `dL/dx + i dL/dy`.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from kernelry.dtypes import kind_of
from kernelry_conformance.case import Expected, Gradients
from kernelry_conformance.comparison import Tolerances, widened
from kernelry_conformance.draws import Array

Point = Mapping[str, Array]

_FIRST_STEP = 1e-6
_SECOND_STEP = 2e-4
# Each element costs several calls of the reference, so large inputs are sampled.
_FIRST_ELEMENTS = 96
_SECOND_ELEMENTS = 12


def is_inexact(array: Array) -> bool:
    """Whether an array is of real or complex floats, and so has a gradient."""
    return kind_of(array.dtype) in "fc"


@dataclass(frozen=True)
class Differences:
    """Differentiates `reference`, which gave `outputs`, with respect to the arrays of `point`."""

    reference: Callable[[Point], Sequence[Array]]
    point: Point
    outputs: Sequence[Array]
    random: np.random.Generator

    def first_order(self, tolerances: Tolerances) -> Gradients:
        """Draw `dy` and work out what it pulls back to."""
        dy = [self._weights(output) for output in self.outputs]
        weights = [widened(each) for each in dy]
        centre = self._loss(weights, {})

        def slopes(label: str, unit: Array) -> tuple[float, float]:
            ahead = self._loss(weights, {label: unit * _FIRST_STEP})
            behind = self._loss(weights, {label: unit * -_FIRST_STEP})
            return (ahead - centre) / _FIRST_STEP, (centre - behind) / _FIRST_STEP

        return Gradients(dy, self._by_element(slopes, _FIRST_ELEMENTS), tolerances)

    def second_order(self, gradients: Gradients) -> Gradients:
        """Draw a direction for each first gradient and work out what those pull back to."""
        directions = {label: self._weights(array) for label, array in self.point.items()}
        weights = [widened(each) for each in gradients.dy]

        def along(step: float) -> dict[str, Array]:
            return {label: widened(direction) * step for label, direction in directions.items()}

        def mixed(label: str, unit: Array, step: float) -> float:
            total = 0.0
            for direction_sign, unit_sign in ((1, 1), (1, -1), (-1, 1), (-1, -1)):
                move = along(direction_sign * step)
                move[label] = move[label] + unit * (unit_sign * step)
                total += direction_sign * unit_sign * self._loss(weights, move)
            return total / (4 * step * step)

        def curvatures(label: str, unit: Array) -> tuple[float, float]:
            return mixed(label, unit, _SECOND_STEP), mixed(label, unit, _SECOND_STEP / 2)

        ahead, centre, behind = (self._at(along(sign * _FIRST_STEP)) for sign in (1, 0, -1))
        second_dy = {
            place: _agreed(
                (ahead[place] - centre[place]) / _FIRST_STEP,
                (centre[place] - behind[place]) / _FIRST_STEP,
                output,
            )
            for place, output in enumerate(self.outputs)
            if is_inexact(output)
        }
        second = self._by_element(curvatures, _SECOND_ELEMENTS)
        return replace(gradients, directions=directions, second=second, second_dy=second_dy)

    def _weights(self, like: Array) -> Array:
        if not is_inexact(like):
            return np.zeros_like(like)
        choices = [1 + 1j, 1 - 1j, -1, 1j] if kind_of(like.dtype) == "c" else [-1, 1]
        signs = self.random.choice(np.array(choices), like.shape)
        return np.asarray(signs * self.random.uniform(0.5, 1.5, like.shape)).astype(like.dtype)

    @cached_property
    def _wide_point(self) -> Point:
        return {label: widened(array) for label, array in self.point.items()}

    def _at(self, move: Point) -> Sequence[Array]:
        point = self._wide_point
        return self.reference(
            {label: np.asarray(point[label] + move.get(label, 0.0)) for label in point}
        )

    def _loss(self, weights: Sequence[Array], move: Point) -> float:
        return sum(
            float(np.vdot(each, output).real)
            for output, each in zip(self._at(move), weights, strict=True)
            if is_inexact(each)
        )

    def _by_element(
        self, estimates: Callable[[str, Array], tuple[float, float]], most: int
    ) -> dict[str, Expected]:
        expected = {}
        for label, array in self.point.items():
            pairs = np.full((2, array.size), np.nan, widened(array).dtype)
            for element in self._elements(array.size, most):
                unit = np.zeros(array.shape)
                unit.flat[element] = 1
                pairs[:, element] = estimates(label, unit)
                if kind_of(array.dtype) == "c":
                    pairs[:, element] += 1j * np.array(estimates(label, 1j * unit))
            one, other = pairs.reshape(2, *array.shape)
            expected[label] = _agreed(one, other, array)
        return expected

    def _elements(self, size: int, most: int) -> list[int]:
        if size <= most:
            return list(range(size))
        return [0, size - 1, *self.random.choice(size, most - 2, replace=False).tolist()]


def _agreed(one: Array, other: Array, like: Array) -> Expected:
    """The mean of two estimates, checked where they agree."""
    checked = np.asarray(np.isfinite(one) & np.isclose(one, other, rtol=1e-3, atol=1e-4))
    return Expected(np.asarray((one + other) / 2).astype(like.dtype), checked)
