"""Channels that a quantizer rescaled between layers: one layer's outputs times a factor each, and
the next one's inputs over it. That is cross-layer equalization, and one kind of smoothing.

Each matrix is first fitted alone. Sides whose factors mirror each other are then linked, and one
factor for each channel is fitted to all of them. So the factors cancel exactly, and a matrix that
is wrong in any other way stays off its grid.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import permutations
from typing import Any

import numpy as np

from edgeproof.graphs.quantized import Rounded
from edgeproof.proof.checkpoint import Gain
from edgeproof.proof.folds import Fold, cosine

ROWS, COLUMNS = 0, 1
_ROUNDS_ALONE, _MOST_ROUNDS, _SETTLED = 12, 400, 1e-3
_BETTER = 0.7  # the share of the error that a fit must stay under
_BY_CHANCE = 8.0  # times the variance of a fit: within this, two sets of factors are the same
_LEAST_DOUBT, _MOST_DOUBT = 2e-4, 1.0
_LIKE_ITS_BIAS = 0.8  # a cosine


class Fit:
    """Of a stored matrix to its original, with a factor for each row and each input channel."""

    def __init__(self, stored: Rounded, original: np.ndarray, kernel: int) -> None:
        """`kernel` columns belong to one input channel."""
        counted = (stored.steps > 0) & (stored.outward == 0)
        steps = np.where(counted, stored.steps, np.inf).astype(float)
        ours, theirs = stored.values / steps, original / steps
        by_channel = len(original), -1, kernel
        self._power = np.square(theirs).reshape(by_channel).sum(2)
        self._shared = (theirs * ours).reshape(by_channel).sum(2)
        self._total, self.kernel = float(np.square(ours).sum()), kernel
        self.factors = [np.ones(size) for size in self._power.shape]
        for _ in range(_ROUNDS_ALONE):
            for side in (ROWS, COLUMNS):
                shared, power = self.sums(side)
                self.factors[side] *= np.divide(
                    shared, power, out=np.ones_like(power), where=power > 0
                )
        rows, columns = self.factors
        squares = self._total - 2 * rows @ self._shared @ columns
        squares += rows**2 @ self._power @ columns**2
        freedom = max(counted.sum() - len(rows) - len(columns), 1)
        self.error = math.sqrt(max(squares / freedom, 1 / 12))  # in steps
        self.norm: Gain | None = None  # that was folded into its rows

    def explains_more_than(self, error: float) -> bool:
        return self.error < _BETTER * error

    def sums(self, side: int) -> tuple[np.ndarray, np.ndarray]:
        """For each of its factors: the fit's product with the stored values, and with itself."""
        own, other = self.factors[side], self.factors[1 - side]
        shared, power = (x if side == ROWS else x.T for x in (self._shared, self._power))
        return own * (shared @ other), own**2 * (power @ other**2)

    def free_side(self, side: int, norm: Gain | None = None) -> "_Side":
        factors = self.factors[side] / (_nonzero(norm.values) if norm else 1)
        variance = self.error**2 / np.maximum(self.sums(side)[1], 1e-30) + _LEAST_DOUBT**2
        logs = np.log(np.maximum(np.abs(factors), 1e-12))
        return _Side(self, side, logs, np.where(factors > 0, variance, np.maximum(variance, 1e-2)))

    def find_norm(
        self, norms: Sequence[Gain], bias: np.ndarray | None, vectors: Sequence[np.ndarray]
    ) -> None:
        """The batch norm that explains its rows' factors; or else the one whose shift, rescaled as
        the rows are, is among the graph's `vectors`."""
        if explaining := [n for n in [None, *norms] if not self.free_side(ROWS, n).varies]:
            self.norm = min(explaining, key=lambda norm: self.free_side(ROWS, norm).spread)
            return
        best = _LIKE_ITS_BIAS
        for norm in [None, *norms]:
            shift = norm.shift / _nonzero(norm.values) if norm and norm.shift is not None else 0
            expected = self.factors[ROWS] * ((0 if bias is None else bias) + shift)
            if (likeness := max((cosine(expected, x) for x in vectors), default=0)) > best:
                self.norm, best = norm, likeness


@dataclass
class _Side:
    """The rows or the columns of a matrix, with the logarithm of each one's factor."""

    fit: Fit
    axis: int
    logs: np.ndarray
    variance: np.ndarray

    @property
    def spread(self) -> float:
        return _spread(self.logs, self.variance)

    @property
    def varies(self) -> bool:
        return self.spread > _BY_CHANCE


@dataclass
class _Link:
    """One factor for each channel, by which some sides are multiplied and the others divided."""

    members: list[tuple[_Side, int]]  # each with its exponent
    logs: np.ndarray = field(init=False)
    doubt: np.ndarray = field(init=False)

    def __post_init__(self) -> None:
        side, exponent = self.members[0]
        self.logs = exponent * np.where(side.variance < _MOST_DOUBT, side.logs, 0)

    @property
    def cancels(self) -> bool:
        return len({exponent for _, exponent in self.members}) == 2

    def improve(self) -> float:
        """One step of Newton's method. Returns how far that moved it, in standard errors."""
        slope = curvature = np.zeros(len(self.logs))
        for side, exponent in self.members:
            shared, power = side.fit.sums(side.axis)
            slope = slope + exponent * (shared - power) / side.fit.error**2
            curvature = curvature + power / side.fit.error**2
        curvature = np.maximum(curvature, 1 / _MOST_DOUBT**2)
        move = np.clip(slope / curvature, -0.5, 0.5)
        self.logs, self.doubt = self.logs + move, curvature**-0.5
        for side, exponent in self.members:
            side.fit.factors[side.axis] *= np.exp(exponent * move)
        return float(np.abs(move / self.doubt).max())


def equalized(fits: Sequence[Fit]) -> dict[Fit, Fold]:
    """The fold of each matrix whose channels' factors cancel with those of others."""
    sides = [fit.free_side(ROWS, fit.norm) for fit in fits] + [
        fit.free_side(COLUMNS) for fit in fits
    ]
    links = _links([side for side in sides if side.varies])
    linked = {side.fit for link in links for side, _ in link.members}
    for fit in linked:
        fit.factors = [np.ones(len(factors)) for factors in fit.factors]
        fit.factors[ROWS] *= fit.norm.values if fit.norm else 1
    for link in links:
        for side, exponent in link.members:
            side.fit.factors[side.axis] *= np.exp(exponent * link.logs)
    for _ in range(_MOST_ROUNDS if links else 0):
        if max([link.improve() for link in links]) < _SETTLED:
            break
    return {fit: _fold(fit, links) for fit in linked}


def _links(sides: list[_Side]) -> list[_Link]:
    links: list[_Link] = []
    for side in sides:
        places = ((link, e) for link in links for e in (-1, 1) if _mirrors(side, link, e))
        if place := next(places, None):
            place[0].members.append((side, place[1]))
        else:
            links.append(_Link([(side, 1)]))
    lone = [link.members[0][0] for link in links if len(link.members) == 1]
    return [link for link in links if link.cancels] + list(_around_depthwise_layers(lone))


def _mirrors(side: _Side, link: _Link, exponent: int) -> bool:
    first = link.members[0][0]
    if len(first.logs) != len(side.logs) or first.fit is side.fit:
        return False
    return _spread(first.logs - exponent * side.logs, first.variance + side.variance) < _BY_CHANCE


def _around_depthwise_layers(lone: list[_Side]) -> Iterator[_Link]:
    """The rows of such a layer take over the factors of the one before, and hand others on."""
    for middle in [side for side in lone if len(side.fit.factors[COLUMNS]) == 1]:
        alike = [side for side in lone if len(side.logs) == len(middle.logs) and side is not middle]
        for before, after in permutations(alike, 2):
            three = before, middle, after
            logs, variance = sum(s.logs for s in three), sum(s.variance for s in three)
            if (before.axis, after.axis) == (ROWS, COLUMNS) and _spread(
                logs, variance
            ) < _BY_CHANCE:
                yield _Link([(before, 1), (middle, -1)])
                yield _Link([(after, -1), (middle, 1)])
                break


def _fold(fit: Fit, links: Sequence[_Link]) -> Fold:
    doubts = [np.zeros(len(factors)) for factors in fit.factors]
    for link in links:
        for side, _ in link.members:
            if side.fit is fit:
                doubts[side.axis] += link.doubt
    rows, columns = (factors.astype(np.float32) for factors in fit.factors)
    shift = None
    if fit.norm and fit.norm.shift is not None:
        shift = (fit.norm.shift * fit.factors[ROWS] / _nonzero(fit.norm.values)).astype(np.float32)
    return Fold(
        Gain("equalized", rows, shift),
        Gain("equalized", np.repeat(columns, fit.kernel)),
        doubts=(doubts[ROWS], np.repeat(doubts[COLUMNS], fit.kernel)),
    )


def _spread(logs: Any, variance: Any) -> float:
    """About their mean, as a multiple of what chance gives. A few dead channels do not count."""
    centre = np.average(logs, weights=1 / variance)
    return float(np.quantile(np.square(logs - centre) / variance, 0.75))


def _nonzero(values: np.ndarray) -> np.ndarray:
    return np.where(values == 0, 1e-30, values.astype(float))
