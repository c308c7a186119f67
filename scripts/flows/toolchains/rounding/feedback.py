"""Rounding with error feedback, in the manner of GPTQ.

The inputs of a layer move together, so the error of one rounded weight can be largely undone by
leaning the weights that are rounded after it.
"""

from typing import Any

import numpy as np

DAMPING = 0.1  # high, since a few sentences show only some of the directions that inputs take
_INPUTS_AT_ONCE = 64


def round_with_feedback(
    weight: np.ndarray,
    steps: np.ndarray,
    ends: tuple[Any, Any],
    moments: np.ndarray,
    damping: float = DAMPING,
) -> np.ndarray:
    """`weight`, as [channel, input], in whole `steps` between the two `ends`. `moments` is the mean
    of x xT over its inputs x. The largest inputs go first, while the most others can make good."""
    level = float(np.diag(moments).mean())
    if not 0 < level < np.inf:
        return np.rint(weight / steps).clip(*ends)
    order = np.argsort(-np.diag(moments), kind="stable")
    damped = moments[np.ix_(order, order)].astype(np.float64) / level + damping * np.eye(len(order))
    # With damped = U UT and U upper triangular, U[j, k] / U[k, k] of error j is made good at k.
    upper = np.linalg.cholesky(damped[::-1, ::-1])[::-1, ::-1]
    shares = np.ascontiguousarray((upper / np.diag(upper)).T, np.float32)
    weight, steps, low, high = (
        np.ascontiguousarray(np.broadcast_to(x, weight.shape).T[order], np.float32)
        for x in (weight, steps, *ends)
    )
    rounded, errors = np.empty_like(weight), np.empty_like(weight)
    for start in range(0, len(weight), _INPUTS_AT_ONCE):
        group = slice(start, start + _INPUTS_AT_ONCE)
        aims = weight[group] + shares[group, :start] @ errors[:start]
        for k, aim in enumerate(aims, start):
            aim = aim + shares[k, start:k] @ errors[start:k]
            rounded[k] = np.minimum(np.maximum(np.rint(aim / steps[k]), low[k]), high[k])
            errors[k] = weight[k] - rounded[k] * steps[k]
    return rounded[np.argsort(order)].T
