"""Channels that a quantizer rescaled between layers: one layer's outputs times a factor each, and
the next one's inputs over it. That is cross-layer equalization, and one kind of smoothing.

Each matrix is first fitted alone. Sides whose factors mirror each other are then linked, and one
factor for each channel is fitted to all of them. So the factors cancel exactly, and a matrix that
is wrong in any other way stays off its grid.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import permutations
from typing import Any

import numpy as np

from edgeproof.graphs.quantized import Rounded
from edgeproof.proof.checkpoint import Gain
from edgeproof.proof.folds import Fold

ROWS, COLUMNS = 0, 1
_ROUNDS_ALONE, _MOST_ROUNDS, _SETTLED = 12, 400, 1e-3
_BETTER = 0.7  # the share of the error that a fit must stay under
_BY_CHANCE = 8.0  # times the variance of a fit: within this, two sets of factors are the same
_LEAST_DOUBT, _MOST_DOUBT = 2e-4, 1.0
_LIKE_ITS_BIAS = 0.3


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
        self.bias: np.ndarray | float = 0.0  # of its layer
        self.norms: list[Gain | None] = [None]  # the batch norms that may be folded into its rows
        self.norm: Gain | None = None  # and the one that is

    @property
    def is_depthwise(self) -> bool:
        """Each row then has the factor of its input channel too."""
        return len(self.factors[COLUMNS]) == 1

    def folded_bias(self, norm: Gain | None) -> np.ndarray:
        shift = norm.shift if norm and norm.shift is not None else 0
        return np.asarray(self.bias * (norm.values if norm else 1) + shift)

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

    def find_norm(self, vectors: Sequence[np.ndarray]) -> None:
        """The one that explains its rows' factors; or else the one whose bias, rescaled as the rows
        are, is among the graph's `vectors`."""
        if explaining := [norm for norm in self.norms if not self.free_side(ROWS, norm).varies]:
            self.norm = min(explaining, key=lambda norm: self.free_side(ROWS, norm).spread)
            return
        least = _LIKE_ITS_BIAS
        for norm in self.norms:
            rescaled = self.factors[ROWS] / (_nonzero(norm.values) if norm else 1)
            expected = rescaled * self.folded_bias(norm)
            if (unlikeness := min((_unlikeness(expected, x) for x in vectors), default=1)) < least:
                self.norm, least = norm, unlikeness


@dataclass(eq=False)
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

    @property
    def starts_at_a_plain_layer(self) -> bool:
        return any(side.axis == ROWS and not side.fit.is_depthwise for side, _ in self.members)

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
    plain = _varying_sides(fit for fit in fits if not fit.is_depthwise)
    for fit in fits:
        if fit.is_depthwise and fit.free_side(ROWS, fit.norm).varies:
            fit.norm = next((norm for norm in fit.norms if _links_with(fit, norm, plain)), None)
    links = _links(_varying_sides(fits))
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


def _varying_sides(fits: Iterable[Fit]) -> list[_Side]:
    sides = (side for f in fits for side in (f.free_side(ROWS, f.norm), f.free_side(COLUMNS)))
    return [side for side in sides if side.varies]


def _links_with(fit: Fit, norm: Gain | None, others: Sequence[_Side]) -> bool:
    own = fit.free_side(ROWS, norm)
    alike = [side for side in others if len(side.logs) == len(own.logs)]
    return any(side is own for link in _links([*alike, own]) for side, _ in link.members)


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
    for middle in [side for side in lone if side.fit.is_depthwise]:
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
    doubts, bias = [np.zeros(len(factors)) for factors in fit.factors], fit.folded_bias(fit.norm)
    for link in links:
        for side, exponent in (member for member in link.members if member[0].fit is fit):
            doubts[side.axis] += link.doubt
            comes_from_before = fit.is_depthwise and link.starts_at_a_plain_layer
            if side.axis == ROWS and not comes_from_before:
                bias = bias * np.exp(exponent * link.logs)
    rows, columns = (factors.astype(np.float32) for factors in fit.factors)
    return Fold(
        Gain("equalized", rows),
        Gain("equalized", np.repeat(columns, fit.kernel)),
        doubts=(doubts[ROWS], np.repeat(doubts[COLUMNS], fit.kernel)),
        bias=np.broadcast_to(bias, rows.shape).astype(np.float32),
    )


def _spread(logs: Any, variance: Any) -> float:
    """About their mean, as a multiple of what chance gives. A few dead channels do not count."""
    centre = np.average(logs, weights=1 / variance)
    return float(np.quantile(np.square(logs - centre) / variance, 0.75))


def _unlikeness(expected: np.ndarray, stored: np.ndarray) -> float:
    """By how much the usual channel misses a common ratio. Large factors must not weigh more."""
    ratios = stored / _nonzero(expected)
    return float(np.nan_to_num(np.median(np.abs(ratios / np.median(ratios) - 1)), nan=1))


def _nonzero(values: np.ndarray) -> np.ndarray:
    return np.where(values == 0, 1e-30, values.astype(float))
