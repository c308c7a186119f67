"""Are the weights right? Each token's distribution against that of transformers.

The one judge says whether rounding explains the difference, and a budget whether it matters.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from edgeproof.backends.decoding import Call, feed_of
from edgeproof.backends.tokens import kl_divergence
from edgeproof.compare import budget as drop_budget
from edgeproof.compare import measures
from edgeproof.compare.judge import Judge
from edgeproof.compare.limits import Budget, Limits
from edgeproof.graphs import Graph, Tensor
from edgeproof.running.examination import Examination
from edgeproof.running.loop import CheckLoop
from edgeproof.running.workers import Run
from edgeproof.running.workload import Workload
from edgeproof.steps.gates import Check
from edgeproof.storage.arrays import Arrays
from flows.decode.answers import prompt_feed
from flows.decode.reference import BANDS, FITTED, LOG_PROBS, DecodeReference

PROMPT_CHUNK = 256  # where the graph takes any number of tokens
_EXAMPLE_TOKENS = 12
_PROVEN_CASES = 3


class TokenWork(Workload):
    reference: DecodeReference

    def feed(self, case: str) -> Arrays:
        reference, spans = self.reference, self.reference.by_id[case]
        tokens, cut = reference.array(case, "tokens"), spans.prefilled
        calls = [
            Call(tokens[:cut], 0, scored=np.arange(cut) >= spans.start, chunk=PROMPT_CHUNK),
            Call(tokens[cut:-1], cut, decode=True, scored=True),
        ]
        watched = reference.array(case, "watched")
        following = tokens[spans.start + 1 :]
        return reference.completed(feed_of(calls, BANDS, watched=watched, following=following))

    def on(self, graph: Graph) -> Workload:
        """Decoding in fp32 is slow, but exact: the first case, and a few up to the last."""
        spread = self.cases[:: -math.ceil(len(self.cases) / _PROVEN_CASES)]
        return TokenWork(graph, self.reference, list(dict.fromkeys([self.cases[0], *spread[::-1]])))

    def size(self, case: str) -> int:
        return len(self.reference.array(case, "tokens"))

    def examples(self) -> Iterator[tuple[Arrays, dict[str, Any]]]:
        """The start of the long text, which is ours."""
        feed = self.reference.completed(
            prompt_feed(self.reference.long_text[:_EXAMPLE_TOKENS].tolist())
        )
        yield feed, {"feed": feed, "built_in": True}

    def wrong_runs(self) -> Iterator[tuple[str, str, Run]]:
        """None: the wrong runs are the cache's controls, where int4's noise cannot hide them."""
        return iter(())


def judge_for(reference: DecodeReference, limits: Limits) -> Judge:
    """The budget takes the place of the gates for plain values."""
    limits = replace(limits, min_variation_snr_db=None, min_channel_snr_db=None)
    return Judge({LOG_PROBS: Tensor("float32", None)}, reference, limits)


def measure_tokens(
    loop: CheckLoop, work: TokenWork, found: Examination, budget: Budget, is_tuned: bool = False
) -> dict[str, Any]:
    """Adds the budget's gates to `found`, and returns the figures for the report. If the graph
    `is_tuned` on some of the records, those do not count. Nor does a record's repeat."""
    reference = work.reference
    if len(found.entries) < len(work.keys):
        return {}
    columns: list[tuple[np.ndarray, ...]] = []
    records = [case for case in reference.cases if case.startswith("record ")]
    fitted = records[FITTED] if is_tuned else []
    seen = {reference.array(case, "tokens").tobytes() for case in fitted}
    for case, entry in found.entries.items():
        if case in records:  # the others are parts of one long text
            if (text := reference.array(case, "tokens").tobytes()) in seen:
                continue
            seen.add(text)
        outputs = loop.store.outputs(work.keys[case], entry)
        divergence = kl_divergence(reference.output(case, LOG_PROBS), outputs[LOG_PROBS])
        same = outputs["top"] == reference.array(case, "watched")[:, 0]
        loss = reference.array(case, "following") - outputs["following"]
        columns.append((divergence, same, loss, reference.by_id[case].start + np.arange(len(same))))
        found.cases[case].outputs[LOG_PROBS]["kl_divergence"] = float(divergence.mean())
    divergence, same, loss, positions = map(np.concatenate, zip(*columns, strict=True))
    with np.errstate(all="ignore"):
        by_position = np.bincount(positions, divergence) / np.bincount(positions)
        figures = {
            "tokens": len(same),
            "kl_mean": float(divergence.mean()),
            "kl_standard_error": float(divergence.std(ddof=1) / np.sqrt(len(same))),
            "kl_p99": float(np.quantile(divergence, 0.99)),
            "kl_max": float(divergence.max()),
            "top1_agreement": float(same.mean()),
            "perplexity_ratio": float(np.exp(loss.mean())),
        }
    checks = [
        Check("kl_mean", figures["kl_mean"], "<=", budget.max_kl_mean),
        Check("kl_p99", figures["kl_p99"], "<=", budget.max_kl_p99),
        Check("top1_agreement", figures["top1_agreement"], ">=", budget.min_top1_agreement),
        Check("perplexity_ratio", figures["perplexity_ratio"], "<=", budget.max_perplexity_ratio),
    ]
    if budget.max_drop:
        limits = Limits.of("fp32", max_drop=budget.max_drop)
        drop_budget.refuse_too_few(len(same), limits)
        notes = [(int(agrees), 1) for agrees in same]
        found.scores = drop_budget.paired(measures.AGREEMENT, [(1, 1)] * len(notes), notes, limits)
        checks += drop_budget.checks(found.scores, limits)
    found.whole.add("", *(check for check in checks if check.limit is not None))
    return {"against_transformers": figures, "kl_by_position": by_position}
