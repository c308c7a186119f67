"""A language model's distribution over the next token, kept small, and the distance between two.

A distribution is kept as the log-probabilities of some watched tokens, followed by those of all
other tokens in equal bands of the vocabulary. Merging tokens can only lower a KL divergence.
"""

import numpy as np

_LEAST_MASS = 1e-30  # of a band; float32's exp ends soon after


def log_probabilities(
    logits: np.ndarray, watched: np.ndarray, bands: int
) -> tuple[np.ndarray, float]:
    """For one token: the kept distribution, and what to take from a logit to make it a log-prob."""
    logits = logits.astype(np.float32, copy=False)
    with np.errstate(all="ignore"):
        mass = np.exp(logits - (peak := logits.max()))
        log_total = np.log(mass.sum(dtype=np.float64))
        kept = np.maximum(logits[watched].astype(np.float64) - peak, np.log(_LEAST_MASS))
        if len(watched) < len(logits):
            mass[watched], bands = 0, min(bands, len(logits))
            rest = np.add.reduceat(mass, np.arange(bands) * len(logits) // bands, dtype=np.float64)
            kept = np.concatenate([kept, np.log(np.maximum(rest, _LEAST_MASS))])
        return (kept - log_total).astype(np.float32), float(peak + log_total)


def kl_divergence(right: np.ndarray, found: np.ndarray) -> np.ndarray:
    """Of each row, in nats. In this form, the rounding of the stored values cancels."""
    with np.errstate(all="ignore"):
        shift = found.astype(np.float64) - right
        return (np.exp(right.astype(np.float64)) * (np.expm1(shift) - shift)).sum(1)
