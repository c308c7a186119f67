"""Check an encoder and its decoder as one: the decoder's cache, and whole outputs as text."""

from argparse import Namespace
from collections.abc import Iterator
from dataclasses import dataclass, replace
from statistics import median

import numpy as np

from edgeproof.backends.calls import GIVEN
from edgeproof.backends.decoding import Call, allowed_logits, feed_of, likeliest
from edgeproof.backends.options import RunOptions
from edgeproof.backends.registry import backend_of, read_decoder
from edgeproof.compare import budget
from edgeproof.compare.kinds.labels import WORD_ERRORS
from edgeproof.compare.limits import Limits
from edgeproof.console import excerpt, progress
from edgeproof.errors import StepError, require
from edgeproof.graphs import Graph
from edgeproof.graphs.kv_cache import has_cache
from edgeproof.running.feeds import converted
from edgeproof.running.identity import runtime_identity
from edgeproof.running.loop import CheckLoop
from edgeproof.running.runner import Runner
from edgeproof.steps import unreal
from edgeproof.steps.findings import Finding
from edgeproof.steps.gates import Check, Control
from edgeproof.steps.report import CaseCount
from edgeproof.steps.step import Step
from edgeproof.storage import strict_json
from edgeproof.storage.arrays import ArrayFile, Arrays
from flows.decode.cache import check_cache
from flows.pairs.verdict import conclude

PARTS = ("encoder", "decoder")
_TIE = 1e-4  # of two logits
_SCENARIO_TOKENS = 48
# What a decoder with no cache calls the encoder's outputs.
_RENAMED = {
    "last_hidden_state": "encoder_hidden_states",
    "encoder_attention_mask": "attention_mask",
}


class _Recorded:
    """What `Generation.record_whole` wrote."""

    def __init__(self, arrays: ArrayFile) -> None:
        self._arrays, self._tokenizer = arrays, None
        about = strict_json.parse(arrays["about"].tobytes(), arrays.path)
        if not (isinstance(about, dict) and "rules" in about):
            raise StepError(f"{arrays.path} holds no generated outputs. Give export_model.py's.")
        self.samples, self.rules = about["samples"], about["rules"]
        self.positions, self.vocabulary = about["positions"], about["vocabulary"]
        if "tokenizer" in arrays.names:
            stored = arrays["tokenizer"].tobytes().decode()
            self._tokenizer = require("tokenizers", "torch").Tokenizer.from_str(stored)

    def feed(self, number: int, graph: Graph) -> Arrays:
        return {n: converted(self._arrays[f"{number}_{n}"], t, n) for n, t in graph.inputs.items()}

    def text(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids).strip() if self._tokenizer else " ".join(map(str, ids))

    def greedy_feed(self) -> Arrays:
        first, *later = self.rules["start"]
        width = max(map(len, later), default=1)
        start = np.reshape([[*row, *[-1] * (width - len(row))] for row in later], (-1, width))
        lists = {key: ids for key, ids in self.rules.items() if key.startswith(("ruled", "stop"))}
        steps = len(later) + self.rules["max_new_tokens"]
        return feed_of([Call(first, 0, True, True)], 1, generate=steps, start=start, **lists)


@dataclass
class _OneInput:
    """The scenarios' text, beside what the encoder made of one input."""

    long_text: np.ndarray
    windows: list[tuple[int, int]]
    vocabulary: int
    encoded: Arrays

    def completed(self, feed: Arrays) -> Arrays:
        return _with_encoded(feed, self.encoded)


def _with_encoded(feed: Arrays, encoded: Arrays) -> Arrays:
    return feed | {GIVEN + name: values for name, values in encoded.items()}


def check_generation(
    step: Step, flags: Namespace, graphs: list[Graph], limits: Limits, options: RunOptions
) -> None:
    (encoder, decoder), path = graphs, step.input(flags.reference).path
    recorded, identity = (
        _Recorded(step.hold(ArrayFile(path))),
        runtime_identity(backend_of(encoder), options),
    )
    budget.refuse_too_few(len(recorded.samples), limits)
    step.env.update(cpu=identity["cpu"], threads=options.threads, **unreal.marks(identity))
    with Runner(encoder, options, step.log("encoder.runtime.log")) as encode:
        if has_cache(decoder):
            stepped = read_decoder(decoder.path, encoder.outputs)
            options = replace(options, decoder=stepped.layout.describe())
            count = min(_SCENARIO_TOKENS, recorded.positions - 1)
            tokens = np.random.default_rng(0).integers(recorded.vocabulary, size=count)
            encoded = encode.run(recorded.feed(0, encoder)).outputs
            text = _OneInput(tokens, [(0, count)], recorded.vocabulary, encoded)
            with CheckLoop(
                step, decoder, replace(options, float_activations=True), keep=False
            ) as loop:
                cache = check_cache(loop, stepped, text)
            step.checks, step.controls = cache.checks, cache.controls
            step.fields["cache"] = {"scenarios": cache.scenarios}
            if not cache.passed:
                step.finding, step.conclusion = Finding.BUG, cache.fault
                return
        with Runner(decoder, options, step.log("decoder.runtime.log")) as decode:
            outputs = list(_outputs(recorded, graphs, encode, decode))
    _judge(step, recorded, outputs, limits)


@dataclass(frozen=True)
class _Output:
    ids: list[int]
    is_the_same: bool
    seconds: float


def _outputs(
    recorded: _Recorded, graphs: list[Graph], encode: Runner, decode: Runner
) -> Iterator[_Output]:
    greedy = recorded.greedy_feed()
    with progress("whole outputs", len(recorded.samples)) as advance:
        for number, sample in enumerate(recorded.samples):
            encoded = encode.run(recorded.feed(number, graphs[0]))
            if has_cache(graphs[1]):
                result = decode.run(_with_encoded(greedy, encoded.outputs))
                rivals, gaps, seconds = (
                    result.outputs["rivals"],
                    result.outputs["gaps"],
                    result.seconds,
                )
            else:
                rivals, gaps, seconds = _with_no_cache(decode, graphs[1], greedy, encoded.outputs)
            ids = [int(greedy["token_ids"][0]), *rivals[:, 0].tolist()]
            pairs = enumerate(zip(ids[1:], sample["ids"][1:], strict=False))
            parted = next(((n, right) for n, (own, right) in pairs if own != right), None)
            same = ids == sample["ids"] or bool(
                parted and parted[1] in rivals[parted[0]][gaps[parted[0]] <= _TIE]
            )
            yield _Output(sample["ids"] if same else ids, same, encoded.seconds + seconds)
            advance(1)


def _with_no_cache(
    decode: Runner, graph: Graph, greedy: Arrays, encoded: Arrays
) -> tuple[np.ndarray, np.ndarray, float]:
    """A decoder of fixed shapes takes all tokens so far, padded, at each step."""
    given = {_RENAMED[name]: values for name, values in encoded.items()}
    ids, rivals, gaps, seconds = greedy["token_ids"].tolist(), [], [], 0.0
    width = int((graph.inputs["decoder_input_ids"].shape or ())[1])
    for step in range(min(int(greedy["generate"]), width)):
        given["decoder_input_ids"] = np.array([(ids + ids[-1:] * width)[:width]])
        result = decode.run({n: converted(given[n], t, n) for n, t in graph.inputs.items()})
        logits = allowed_logits(result.outputs["logits"][0, step], step, greedy)
        rivals.append(likeliest(logits))
        gaps.append(logits.max() - logits[rivals[-1]])
        ids.append(int(rivals[-1][0]))
        seconds += result.seconds
        if step >= len(greedy["start"]) and ids[-1] in greedy["stop"]:
            break
    return np.array(rivals), np.array(gaps), seconds


def _judge(step: Step, recorded: _Recorded, outputs: list[_Output], limits: Limits) -> None:
    samples, metric = recorded.samples, WORD_ERRORS
    theirs = [recorded.text(sample["ids"]) for sample in samples]
    ours = [recorded.text(output.ids) for output in outputs]
    labels = [sample["label"] for sample in samples]

    def scored(texts: list[str], labelled: bool) -> budget.Scores:
        truths = labels if labelled else theirs
        known = [n for n, truth in enumerate(truths) if truth is not None]
        notes = ([metric.note(truths[n], side[n]) for n in known] for side in (theirs, texts))
        return budget.paired(metric, next(notes), next(notes), limits, labelled)

    def error_rate(texts: list[str]) -> float:
        return 100 * metric.score(list(map(metric.note, theirs, texts)))

    def gates(texts: list[str], changed: list[int], score: budget.Scores) -> list[Check]:
        if limits.max_drop:
            return budget.checks(score, limits)
        first = "".join(
            f"{samples[n]['name']!r}: {excerpt(texts[n])!r}, for {excerpt(theirs[n])!r}"
            for n in changed[:1]
        )
        if limits.precision == "fp32":
            return [Check("changed_transcripts", len(changed), "<=", 0, first)]
        return [Check("word_error_rate", error_rate(texts), "<=", 0, first)]

    score = scored(ours, labelled=any(label is not None for label in labels))
    changed = [n for n, output in enumerate(outputs) if not output.is_the_same]
    step.checks += gates(ours, changed, score)
    wrong = [f"x {'y ' * len(text)}" for text in theirs]
    wrong_gates = gates(wrong, list(range(len(theirs))), scored(wrong, labelled=False))
    step.controls.append(Control.judged("other words", wrong_gates))
    step.count, same = CaseCount(len(samples), len(outputs)), len(outputs) - len(changed)
    step.fields.update(
        transcripts=len(outputs),
        same_transcripts=same,
        word_error_rate=error_rate(ours),
        utterance_ms=1000 * median(output.seconds for output in outputs),
        answers=[
            {"prompt": samples[n]["name"], "transformers": theirs[n], "graph": ours[n]}
            for n in list(dict.fromkeys([*changed, 0]))[:3]
        ],
    )
    told = f"{same} of {len(outputs)} greedy outputs are PyTorch's"
    conclude(step, limits, told, score)
