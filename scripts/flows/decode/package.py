"""Is the package right? Its engine must give transformers' token ids and the graph's answers."""

import json
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any

import numpy as np

from edgeproof import machine
from edgeproof.backends.options import RunOptions
from edgeproof.compare.limits import ENGINE_TIE_MARGIN
from edgeproof.errors import StepError
from edgeproof.graphs.kv_cache import Decoder
from edgeproof.running.runner import Runner
from edgeproof.steps.gates import Check, worst_of
from edgeproof.steps.step import Step
from flows.decode.answers import Answer
from flows.decode.reference import DecodeReference


@dataclass
class PackageFindings:
    checks: list[Check] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)
    engine: dict[str, Any] = field(default_factory=dict)
    texts: dict[str, str] = field(default_factory=dict)  # the engine's answers


def check_package(
    step: Step,
    decoder: Decoder,
    reference: DecodeReference,
    answers: list[Answer],
    threads: int,
    time_limit_s: float,
) -> PackageFindings:
    found = PackageFindings()
    if not (name := decoder.engine):
        step.notes.append(
            "It is a bare graph: the tokenizer and template that ship with it are open."
        )
        return found
    if decoder.layout.takes_embeddings:
        found.unchecked.append("the package, as its engine would need the graph of the embeddings")
        return found
    if not (version := machine.package_version(name)):
        found.unchecked.append(f"the package and its engine, as {name} is not installed here")
        return found
    found.engine = {"name": name, "version": version}
    options, log = RunOptions(threads, engine=True), step.log("check_decode_engine.log")
    try:
        with Runner(decoder.graph, options, log, time_limit_s) as runner:
            if providers := ", ".join(runner.facts["own_providers"]):
                found.unchecked.append(f"the engine on {providers}, as it ran on the CPU")
            _Trial(runner, decoder, reference, found).run(answers)
    except StepError as error:
        found.checks.append(
            Check("engine_runs_the_package", False, "==", True, str(error).rstrip("."))
        )
    found.checks = worst_of(found.checks)
    return found


class _Trial:
    def __init__(
        self, runner: Runner, decoder: Decoder, reference: DecodeReference, found: PackageFindings
    ) -> None:
        self._runner, self._decoder, self._reference, self._found = (
            runner,
            decoder,
            reference,
            found,
        )
        self._takes_ids = runner.facts["takes_ids"]
        exact = decoder.graph.inferred_precision == "fp32"
        self._margin = ENGINE_TIE_MARGIN["fp32" if exact else "lower"]

    def _ask(self, action: str, *arguments: Any) -> Any:
        feed = {"request": np.array(json.dumps([action, *arguments]))}
        return json.loads(str(self._runner.run(feed).outputs["reply"]))

    def run(self, answers: list[Answer]) -> None:
        found, reference = self._found, self._reference
        stops = set(self._ask("stop_ids"))
        missing, extra = sorted(set(reference.stop_ids) - stops), sorted(stops - reference.ends)
        detail = f"it would not stop at {missing}" if missing else ""
        found.checks.append(Check("stop_tokens_missing", len(missing), "==", 0, detail))
        if extra and reference.turn_ends is None:
            found.unchecked.append(f"its further stop tokens {extra}: record the reference again")
            reference.turn_ends = extra
        else:
            detail = f"it would stop at {extra}, and the model does not" if extra else ""
            found.checks.append(Check("stop_tokens_too_many", len(extra), "==", 0, detail))
        answers = [answer for answer in answers if not answer.prompt.cut]
        if reference.is_of_another_time:
            answers = [answer for answer in answers if not answer.prompt.messages]
            found.unchecked.append("the chat template, whose date has changed since the recording")
        elif not answers:
            found.unchecked.append("the engine's prompts and answers, as none fits the context")
        self._check_tokens(answers)
        if all(check.passed for check in found.checks):
            found.checks += map(self._answer_check, answers)

    def _check_tokens(self, answers: list[Answer]) -> None:
        reference = self._reference
        if self._takes_ids and not any(
            p.name.startswith(("tokenizer", "vocab")) for p in self._decoder.package
        ):
            self._found.unchecked.append("the tokenizer, as the folder holds none")
            return
        try:
            checks = [
                _same_ids(
                    "a text", self._ask("tokenize", reference.sample_text), reference.sample_ids
                )
            ]
            for prompt in (answer.prompt for answer in answers):
                ids = self._ask("prompt_ids", prompt.messages, prompt.text)
                checks.append(_same_ids(f"the prompt {prompt.id}", ids, prompt.ids))
        except StepError as error:
            checks = [Check("engine_takes_the_prompts", False, "==", True, str(error).rstrip("."))]
        self._found.checks += checks

    def _answer_check(self, answer: Answer) -> Check:
        """The engine may leave the graph's answer only at a near-tie."""
        prompt, reference = answer.prompt, self._reference
        greedy = reference.until_stop(answer.ids)
        # In words for an engine that gives no ids, and as a line of ids for one that does.
        if self._takes_ids:
            ids = reference.until_stop(self._ask("generate", prompt.ids, len(answer.ids)))
            text = self._found.texts[prompt.id] = reference.shown(ids).strip()
            given = self._written(ids)
        else:
            text = self._ask("answer", prompt.messages, prompt.text, len(answer.ids))
            given, self._found.texts[prompt.id] = _whole_characters(text), text.strip()
        agrees = given == self._written(greedy)
        if not agrees:
            shared = max(
                n for n in range(len(greedy) + 1) if given.startswith(self._written(greedy[:n]))
            )
            for step in range(max(shared - 1, 0), min(shared + 1, len(answer.ids))):
                for rival in answer.rivals[step, 1:][
                    answer.gaps[step, 1:] <= self._margin
                ].tolist():
                    if rival in reference.ends:
                        agrees |= given == self._written(greedy[:step])
                    else:
                        other = self._written([*greedy[:step], rival])
                        agrees |= given.startswith(other) and len(other) > len(
                            self._written(greedy[:shared])
                        )
        detail = f"{prompt.id}: it says {text!r}, and the graph {reference.shown(greedy).strip()!r}"
        return Check("engine_gives_the_graphs_answer", agrees, "==", True, "" if agrees else detail)

    def _written(self, ids: list[int]) -> str:
        if self._takes_ids:
            return "".join(f"{id_} " for id_ in ids)
        return _whole_characters(self._ask("detokenize", ids)) if ids else ""


def _whole_characters(text: str) -> str:
    """An answer may end, or part from another, in the middle of a character."""
    return text.replace("\N{REPLACEMENT CHARACTER}", "").strip()


def _same_ids(what: str, found: list[int], right: list[int]) -> Check:
    place = next(
        (n for n, pair in enumerate(zip_longest(found, right)) if pair[0] != pair[1]), None
    )
    detail = ""
    if place is not None:
        around = slice(max(place - 1, 0), place + 3)
        ours, theirs = found[around], right[around]
        detail = f"{what}: from token {around.start} on it has {ours}, and transformers {theirs}"
    return Check("engine_gives_the_token_ids", place is None, "==", True, detail)
