"""Fit a model to a graph that anybody converted: to its shapes, and to its tensors' names."""

from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import wraps
from itertools import islice, permutations
from pathlib import Path
from typing import Any

import numpy as np

from edgeproof.compare.metrics import agreement_db
from edgeproof.compare.reference import OutputOptions, Reference
from edgeproof.errors import StepError, require
from edgeproof.graphs import Graph, Tensor
from edgeproof.recording import Recorder
from edgeproof.running.feeds import converted, fits
from edgeproof.running.runner import Runner, RunRefused
from edgeproof.runtimes.options import RunOptions
from edgeproof.steps.step import Step
from edgeproof.storage.arrays import Arrays
from flows.models import exporting, sentences, tasks
from flows.models.feeds import feeds_for
from flows.models.parts import Case, Feed, Lazy, Part, Wanted, as_module
from flows.models.pretrained import Pretrained

HIDDEN, MASK = "last_hidden_state", "attention_mask"
_OWN = "model."  # before the stored names of the model's own inputs
# What other exporters call them.
_ALIASES = {
    sentences.TOKENS: HIDDEN,
    "encoder_attention_mask": MASK,
    "input_ids": "decoder_input_ids",
    "boxes": "pred_boxes",
}
_FORMS: dict[str, Callable[[Any], Any]] = {
    "": lambda x: x,
    "with its channels last": lambda x: x.permute(0, 2, 3, 1),
    "without its last axis": lambda x: x.squeeze(-1),
}
_MOST_TRIALS = 120


@dataclass(frozen=True)
class Partner:
    """The model's tensor that a graph's stands for."""

    name: str
    form: str = ""
    by_name: bool = True

    def of(self, tensors: Mapping[str, Any]) -> Any:
        return _FORMS[self.form](tensors[self.name])


@dataclass(frozen=True)
class Fitted:
    part: (
        Part  # whose cases hold the graph's inputs beside the model's, and which gives its outputs
    )
    cases: Mapping[str, Case]
    about: dict[str, Any]  # for the reference


def wanted_by(graph: Graph, inputs: Path | None, column: str | None) -> Wanted:
    """The sizes that the graph fixes, read from its input with the most axes."""
    needed = [tensor for tensor in graph.inputs.values() if not tensor.optional and tensor.shape]
    main = max(needed, key=lambda tensor: len(tensor.shape or ()), default=Tensor("", ("?",)))
    sizes = [size if isinstance(size, int) else None for size in main.shape or ()]
    wanted = Wanted(inputs, column, batch=sizes[0])
    tokens = [t.shape[1] for t in needed if t.shape and len(t.shape) == 2 and "int" in t.dtype]
    if tokens:
        wanted = replace(wanted, length=tokens[0] if isinstance(tokens[0], int) else None)
    if len(tokens) == 1 and len(needed) == 1:  # with no mask, it can take no padding
        wanted = replace(wanted, batch=sizes[0] or 1)
    if len(sizes) == 2 and "float" in main.dtype:
        wanted = replace(wanted, sound=sizes[1])
    if len(sizes) == 4:
        height, width = sizes[2:] if sizes[1] in (1, 3) or sizes[3] not in (1, 3) else sizes[1:3]
        wanted = replace(wanted, picture=(height, width) if height and width else None)
    return wanted


def fit(
    step: Step, model: exporting.Model, graph: Graph, wanted: Wanted, options: OutputOptions
) -> Fitted:
    part = _with_inner_outputs(model, _part_for(model, graph, wanted))
    cases: Mapping[str, Case] = ChainMap(part.feeds.held_out, part.feeds.search)  # type: ignore[arg-type]
    left_out = {name for names in options.excluded(graph.outputs).values() for name in names}
    # The most varied case, as only padding tells a mask from a constant.
    trial = max(islice(cases.values(), 8), key=lambda case: _variety(case.feed))
    pairing = _Pairing(step, graph, part, trial.feed, options.rename)
    inputs, outputs = pairing.best([name for name in graph.outputs if name not in left_out])
    mask = next((name for name, partner in inputs.items() if partner.name == MASK), None)
    paired = {partner.name: name for name, partner in outputs.items()}
    about: dict[str, Any] = {"notes": [*part.feeds.notes, *_told(inputs, outputs, part, model)]}
    if model.task is tasks.EMBEDDING and sentences.OUTPUT not in paired and HIDDEN in paired:
        outputs[sentences.OUTPUT] = Partner(sentences.OUTPUT)
        about["tail"] = {"tokens": paired[HIDDEN], "mask": mask}

    def own(feed: Feed) -> Feed:
        return {name.removeprefix(_OWN): x for name, x in feed.items() if name.startswith(_OWN)}

    def renamed(tensors: Mapping[str, Any]) -> dict[str, Any]:
        return {name: p.of(tensors) for name, p in outputs.items() if p.name in tensors}

    def both(case: Case) -> Case:
        feed = dict(case.feed)
        if MASK in feed and not mask:  # the graph cannot know of padding, so nor may the model
            feed[MASK] = feed[MASK].new_ones(feed[MASK].shape)
        theirs = {name: partner.of(_with_implied(feed)) for name, partner in inputs.items()}
        return replace(case, feed=theirs | {_OWN + name: x for name, x in feed.items()})

    def library(case: Case) -> Mapping[str, Any]:
        sees_padding = mask or not wanted.length
        return renamed(part.library(replace(case, feed=own(case.feed)))) if sees_padding else {}

    known = exporting.meanings_of(part)
    meanings = {
        name: _renamed_meaning(known[partner.name], mask, paired)
        for name, partner in outputs.items()
        if partner.name in known
    }
    module = as_module(lambda **feed: renamed(part.module(**own(feed))), part.module)
    fitted = replace(part, module=module, meanings=meanings, library=library)
    return Fitted(fitted, Lazy(cases, lambda name: both(cases[name])), about)


def _part_for(model: exporting.Model, graph: Graph, wanted: Wanted) -> Part:
    """Of a model of several graphs, the one that takes what this graph does."""
    if model.task is tasks.TWO_TOWERS and isinstance(model, Pretrained):
        sees = any(len(tensor.shape or ()) == 4 for tensor in graph.inputs.values())
        reads = any("int" in t.dtype and len(t.shape or ()) == 2 for t in graph.inputs.values())
        if sees and reads:
            return Part("", model.module, feeds_for(model, wanted), model.meanings)
        return exporting.parts_of(model, wanted)[not sees]
    is_ours = any(name.startswith("cross.") for name in (*graph.inputs, *graph.outputs))
    parts = exporting.parts_of(model, replace(wanted, together=is_ours))
    return parts[-1 if {"encoder_hidden_states", "cross.0.key"} & graph.inputs.keys() else 0]


def _renamed_meaning(meaning: str, mask: str | None, paired: Mapping[str, str]) -> str:
    """In the graph's names. Half a detector's outputs make no detections."""
    if meaning.startswith(("detections", "intermediate")) and "logits" not in paired:
        return "values"
    if meaning.startswith("detections") and "pred_boxes" not in paired:
        return "values"
    meaning = meaning.replace("boxes=pred_boxes", f"boxes={paired.get('pred_boxes')}")
    return meaning.replace(f"valid={MASK}", f"valid={mask or 'none'}")


def module_for(model: exporting.Model, graph: Graph) -> Any:
    if model.task not in (tasks.GENERATION, tasks.TWO_TOWERS):
        return model.module
    return _part_for(model, graph, Wanted()).module


def own_inputs(reference: Reference, case: str) -> Arrays:
    """By the model's names for them, which a fitted reference holds beside the graph's."""
    stored = {reference.stored_input(name): x for name, x in reference.inputs(case).items()}
    return reference.others(case, _OWN) or stored


def _variety(feed: Feed) -> int:
    return sum(min(len(values.unique()), 3) for values in feed.values())


def _with_implied(feed: Feed) -> Feed:
    """With the inputs that the model makes for itself, and that a graph may ask for."""
    if "input_ids" not in feed:
        return feed
    ids = feed["input_ids"]
    positions = (feed.get(MASK, ids.new_ones(ids.shape)).cumsum(1) - 1).clamp(min=0)
    return {"position_ids": positions, "token_type_ids": ids.new_zeros(ids.shape), **feed}


def _with_inner_outputs(model: exporting.Model, part: Part) -> Part:
    """A graph may end before the model's head or pooling."""
    if not isinstance(model, Pretrained) or part.name:
        return part
    inner: dict[str, Any] = {}
    base = model.model.base_model
    plain = base.forward

    @wraps(plain)
    def keeping(*arguments: Any, **keywords: Any) -> Any:
        inner.update(model.tensors_of(result := plain(*arguments, **keywords)))
        return result

    base.forward = keeping  # no hook would run: sentence-transformers calls the method itself

    def forward(**inputs: Any) -> dict[str, Any]:
        own = part.module(**inputs)
        return {**own, **{name: x for name, x in inner.items() if name not in own}}

    meanings = {HIDDEN: "embedding", "pooler_output": "embedding", **(part.meanings or {})}
    return replace(part, module=as_module(forward, part.module), meanings=meanings)


def _forms(name: str, values: Any, by_name: bool) -> Iterator[tuple[Partner, Any]]:
    for form, change in _FORMS.items():
        with suppress(RuntimeError, IndexError):
            yield Partner(name, form, by_name), change(values)


class _Pairing:
    """By name; or else, of the tensors that fit by shape, by the values on one case."""

    def __init__(
        self, step: Step, graph: Graph, part: Part, feed: Feed, stated: Mapping[str, str]
    ) -> None:
        self._step, self._graph, self._stated = step, graph, stated
        self._feed, self._own_inputs = _with_implied(feed), list(feed)
        outputs, torch = Recorder(part.module).run(feed)[1], require("torch", "torch")
        self._outputs = {name: torch.tensor(values) for name, values in outputs.items()}

    def _named(self, name: str, tensors: Mapping[str, Any]) -> str | None:
        names = self._stated.get(name), name, _ALIASES.get(name)
        return next((known for known in names if known in tensors), None)

    def _input_choices(self) -> Iterator[dict[str, Partner]]:
        tensors, named, unnamed = self._graph.inputs, {}, []
        for name, tensor in tensors.items():
            if known := self._named(name, self._feed):
                named[name] = self._fitting(known, tensor, True) or Partner(known)
            elif not tensor.optional:
                unnamed.append(name)
        free = [*self._own_inputs, *(name for name in self._feed if name not in self._own_inputs)]
        free = [name for name in free if name not in {partner.name for partner in named.values()}]
        for chosen in islice(permutations(free, len(unnamed)), _MOST_TRIALS):
            pairs = zip(unnamed, chosen, strict=True)
            partners = {name: self._fitting(own, tensors[name], False) for name, own in pairs}
            if all(partners.values()):
                yield {**named, **partners}  # type: ignore[dict-item]

    def _fitting(self, name: str, tensor: Tensor, by_name: bool) -> Partner | None:
        forms = _forms(name, self._feed[name], by_name)
        return next((partner for partner, x in forms if fits(tuple(x.shape), tensor)), None)

    def best(self, wanted: list[str]) -> tuple[dict[str, Partner], dict[str, Partner]]:
        graph, trials, refusal = self._graph, [], ""
        with Runner(graph, RunOptions(), self._step.log("pairing.runtime.log")) as runner:
            for inputs in self._input_choices():
                try:
                    found = runner.run(self._as_feed(inputs)).outputs
                except (RunRefused, StepError) as error:
                    refusal = f" ({error})"
                    continue
                paired = {name: self._partner(name, found[name]) for name in wanted}
                agreement = sum(np.clip(snr, -99, 99) for snr, _ in paired.values())
                trials.append((agreement, inputs, {name: p for name, (_, p) in paired.items()}))
        if not trials:
            raise StepError(
                f"{graph.path} takes {_listed(graph.inputs)}, and the model's inputs, "
                f"{_listed({name: self._feed[name] for name in self._own_inputs})}, do not fit "
                f"those{refusal}. Check MODEL=, or give a REFERENCE= that you record."
            )
        return max(trials, key=lambda trial: trial[0])[1:]

    def _as_feed(self, inputs: Mapping[str, Partner]) -> Arrays:
        tensors = self._graph.inputs
        return {
            name: converted(partner.of(self._feed).numpy(), tensors[name], f"the input {name}")
            for name, partner in inputs.items()
        }

    def _partner(self, name: str, found: np.ndarray) -> tuple[float, Partner]:
        if quantization := self._graph.outputs[name].quantization:
            found = (found.astype(np.float32) - quantization[1]) * quantization[0]
        known = self._named(name, self._outputs)
        scored = [
            (agreement_db(values.numpy(), found), partner)
            for own in ([known] if known else self._outputs)
            for partner, values in _forms(own, self._outputs[own], bool(known))
            if tuple(values.shape) == found.shape
        ]
        if not (scored or known):
            raise StepError(
                f"{self._graph.path} gives {name} {list(found.shape)}, and no output of the model "
                f"has that name or shape (it gives {_listed(self._outputs)}). Check MODEL=, or "
                f"leave that output out with --exclude {name}."
            )
        return max(scored, key=lambda pair: pair[0], default=(-np.inf, Partner(known or "")))


def _listed(tensors: Mapping[str, Any]) -> str:
    return ", ".join(f"{name} {list(x.shape or ())}" for name, x in tensors.items())


def _told(
    inputs: Mapping[str, Partner], outputs: Mapping[str, Partner], part: Part, model: Any
) -> Iterator[str]:
    for by_name, how in ((True, "name"), (False, "shape and value")):
        pairs = [
            name if (name, "") == (p.name, p.form) else f"{name} = {p.name} {p.form}".strip()
            for name, p in {**inputs, **outputs}.items()
            if p.by_name == by_name
        ]
        if pairs:
            yield f"Paired by {how}: {', '.join(pairs)}."
    own = Recorder(part.module).run(part.feeds.example)[1]
    if lacking := [name for name in own if name not in {p.name for p in outputs.values()}]:
        yield f"The graph does not give these outputs of the model: {', '.join(lacking)}."
