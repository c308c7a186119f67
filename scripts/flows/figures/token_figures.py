"""A language model's figures in words, for the summary and for the page."""

from typing import Any

_WORDS = {
    "against_transformers": (
        "KL {kl_mean:.2g} +/- {kl_standard_error:.1g} over {tokens} tokens, p99 {kl_p99:.2g}, "
        "max {kl_max:.2g}; top-1 {top1_agreement:.1%}; perplexity ratio {perplexity_ratio:.3f}"
    ),
    "speed": (
        "{first_token_ms:.0f} ms to the first token of a prompt of {prompt_tokens}, then "
        "{tokens_per_second:.0f} tokens a second"
    ),
}


def told(key: str, figures: Any) -> str:
    """Of that key of a report. Empty if it lacks the figures."""
    try:
        memory = figures.get("memory_bytes")
        return _WORDS[key].format(**figures) + (f", in {memory / 2**20:.0f} MiB" if memory else "")
    except (AttributeError, KeyError, TypeError, ValueError, OverflowError):
        return ""
