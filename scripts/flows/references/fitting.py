"""Fit a model to a graph that anybody converted: to its shapes, and to its tensors' names."""

from collections import ChainMap
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import wraps
from itertools import islice
from pathlib import Path
from typing import Any

from edgeproof.backends.options import RunOptions
from edgeproof.compare.cases import OutputOptions
from edgeproof.compare.reference import Reference
from edgeproof.errors import require
from edgeproof.graphs import Graph, Tensor
from edgeproof.graphs.sizes import free_sizes, parse_bounds
from edgeproof.graphs.state import state_of
from edgeproof.recording.recorder import Recorder
from edgeproof.recording.unseen import Unseen
from edgeproof.running.runner import Runner
from edgeproof.steps.step import Step
from edgeproof.storage.arrays import Arrays
from flows.models import sentences, tasks
from flows.models.feeds import feeds_for
from flows.models.opening import AnyModel, parts_of
from flows.models.parts import Case, Feed, Lazy, Part, Wanted, as_module
from flows.models.pretrained import Pretrained
from flows.references import recording
from flows.references.partners import HIDDEN, MASK, ModelSide, Pairer, Pairing, Partner

_OWN = "model."  # before the stored names of the model's own inputs, if the graph's differ


@dataclass(frozen=True)
class Fitted:
    part: Part  # which gives the graph's outputs
    cases: Mapping[str, Case]  # they hold the graph's inputs beside the model's
    about: dict[str, Any]  # for the reference
    unseen: Unseen


def wanted_by(graph: Graph, inputs: Path | None, column: str | None) -> Wanted:
    """The sizes that the graph fixes, read from its input with the most axes."""
    needed = [tensor for tensor in graph.inputs.values() if not tensor.optional and tensor.shape]
    main = max(needed, key=lambda tensor: len(tensor.shape or ()), default=Tensor("", ("?",)))
    sizes = _fixed_sizes(main)
    wanted = Wanted(inputs, column, batch=sizes[0])
    tokens = [tensor for tensor in needed if _holds_tokens(tensor)]
    if tokens:
        wanted = replace(wanted, length=_fixed_sizes(tokens[0])[1])
    if tokens and len(needed) == 1:  # with no mask, it can take no padding
        wanted = replace(wanted, batch=sizes[0] or 1)
    if len(sizes) == 2 and "float" in main.dtype:
        wanted = replace(wanted, sound=sizes[1])
    if len(sizes) == 4:
        wanted = replace(wanted, picture=_picture_size(sizes))
    return wanted


def _fixed_sizes(tensor: Tensor) -> list[int | None]:
    return [size if isinstance(size, int) else None for size in tensor.shape or ()]


def _holds_tokens(tensor: Tensor) -> bool:
    return "int" in tensor.dtype and len(tensor.shape or ()) == 2


def _picture_size(sizes: list[int | None]) -> tuple[int, int] | None:
    has_channels_last = sizes[3] in (1, 3) and sizes[1] not in (1, 3)
    height, width = sizes[1:3] if has_channels_last else sizes[2:]
    return (height, width) if height and width else None


def fit(
    step: Step, model: AnyModel, graph: Graph, wanted: Wanted, options: OutputOptions
) -> Fitted:
    part = _with_inner_outputs(model, _part_for(model, graph, wanted))
    cases: Mapping[str, Case] = ChainMap(part.feeds.held_out, part.feeds.search)  # type: ignore[arg-type]
    left_out = {name for names in options.excluded(graph.outputs).values() for name in names}
    # The most varied case, as only padding tells a mask from a constant.
    trial = max(islice(cases.values(), 8), key=lambda case: _variety(case.feed))
    side = _model_side(model, part, trial.feed)
    with Runner(graph, RunOptions(), step.log("pairing.runtime.log")) as runner:
        pairing = Pairer(runner, graph, side, options.rename, left_out).pair()
    inputs = pairing.inputs
    outputs = {name: partner for name, partner in pairing.outputs.items() if name not in left_out}
    mask = next((name for name, partner in inputs.items() if partner.name == MASK), None)
    paired = {partner.name: name for name, partner in outputs.items()}
    # We make the padding of a checkpoint's cases. The user's own cases stay as they are.
    hides_padding = isinstance(model, Pretrained) and MASK in trial.feed and not mask
    notes = [*part.feeds.notes, *_told(pairing, side, hides_padding), *pairing.notes]
    about: dict[str, Any] = {"notes": notes}
    if model.task is tasks.EMBEDDING and sentences.OUTPUT not in paired and HIDDEN in paired:
        outputs[sentences.OUTPUT] = Partner(sentences.OUTPUT)
        about["tail"] = {"tokens": paired[HIDDEN], "mask": mask}

    def own(feed: Feed) -> Feed:
        apart = {name.removeprefix(_OWN): x for name, x in feed.items() if name.startswith(_OWN)}
        return apart or feed

    def renamed(tensors: Mapping[str, Any]) -> dict[str, Any]:
        return {name: p.of(tensors) for name, p in outputs.items() if p.name in tensors}

    def both(case: Case) -> Case:
        feed = dict(case.feed)
        if hides_padding:  # the graph cannot know of padding, so nor may the model
            feed[MASK] = feed[MASK].new_ones(feed[MASK].shape)
        with_implied = feed | _implied(feed)
        theirs = {name: partner.of(with_implied) for name, partner in inputs.items()}
        if theirs.keys() == feed.keys() and all(theirs[name] is feed[name] for name in feed):
            return replace(case, feed=theirs)
        return replace(case, feed=theirs | {_OWN + name: x for name, x in feed.items()})

    def library(case: Case) -> Mapping[str, Any]:
        sees_padding = mask or not wanted.length
        return renamed(part.library(replace(case, feed=own(case.feed)))) if sees_padding else {}

    known = recording.meanings_of(part)
    meanings = {
        name: _renamed_meaning(known[partner.name], mask, paired)
        for name, partner in outputs.items()
        if partner.name in known
    }
    module = as_module(lambda **feed: renamed(part.module(**own(feed))), part.module)
    fitted = replace(part, module=module, meanings=meanings, library=library)

    def as_case(feed: Feed) -> Feed:
        return both(Case(feed)).feed

    def sizes_in_the_graph(feed: Feed) -> dict[str, int] | None:
        return free_sizes(graph, {name: values.shape for name, values in as_case(feed).items()})

    pairs = state_of(graph, options.state).items()
    state = {
        out: inputs[name].name for out, name in pairs if out in outputs and not inputs[name].form
    }
    order = list(part.feeds.order or cases) if state else list(cases)
    unseen = Unseen(
        Lazy(order, lambda name: cases[name].feed),
        as_case,
        state,
        sizes_in_the_graph,
        parse_bounds(options.sizes, graph),
        has_free_axes=bool(sizes_in_the_graph(trial.feed)),
    )
    return Fitted(fitted, Lazy(order, lambda name: both(cases[name])), about, unseen)


def _part_for(model: AnyModel, graph: Graph, wanted: Wanted) -> Part:
    """Of a model of several graphs, the one that takes what this graph does."""
    if model.task is tasks.TWO_TOWERS and isinstance(model, Pretrained):
        sees = any(len(tensor.shape or ()) == 4 for tensor in graph.inputs.values())
        reads = any(map(_holds_tokens, graph.inputs.values()))
        if sees and reads:
            return Part("", model.module, feeds_for(model, wanted), model.meanings)
        return parts_of(model, wanted)[not sees]
    is_ours = any(name.startswith("cross.") for name in (*graph.inputs, *graph.outputs))
    parts = parts_of(model, replace(wanted, together=is_ours))
    return parts[-1 if {"encoder_hidden_states", "cross.0.key"} & graph.inputs.keys() else 0]


def _renamed_meaning(meaning: str, mask: str | None, paired: Mapping[str, str]) -> str:
    """In the graph's names. Half a detector's outputs make no detections."""
    if meaning.startswith(("detections", "intermediate")) and "logits" not in paired:
        return "values"
    if meaning.startswith("detections") and "pred_boxes" not in paired:
        return "values"
    meaning = meaning.replace("boxes=pred_boxes", f"boxes={paired.get('pred_boxes')}")
    return meaning.replace(f"valid={MASK}", f"valid={mask or 'none'}")


def module_for(model: AnyModel, graph: Graph) -> Any:
    if model.task not in (tasks.GENERATION, tasks.TWO_TOWERS):
        return model.module
    return _part_for(model, graph, Wanted()).module


def own_inputs(reference: Reference, case: str) -> Arrays:
    """By the model's names for them, which a fitted reference holds beside the graph's."""
    stored = {reference.stored_input(name): x for name, x in reference.inputs(case).items()}
    return reference.others(case, _OWN) or stored


def _variety(feed: Feed) -> int:
    return sum(min(len(values.unique()), 3) for values in feed.values())


def _implied(feed: Feed) -> Feed:
    """The inputs that the model makes for itself, and that a graph may ask for."""
    if "input_ids" not in feed:
        return {}
    ids = feed["input_ids"]
    positions = (feed.get(MASK, ids.new_ones(ids.shape)).cumsum(1) - 1).clamp(min=0)
    made = {"token_type_ids": ids.new_zeros(ids.shape), "position_ids": positions}
    return {name: values for name, values in made.items() if name not in feed}


def _model_side(model: AnyModel, part: Part, feed: Feed) -> ModelSide:
    torch, outputs = require("torch", "torch"), Recorder(part.module).outputs(feed)
    in_order = [name for name in model.parameters if name in feed and not part.name]
    return ModelSide(
        inputs={name: feed[name] for name in (*in_order, *feed)},
        implied=_implied(feed),
        outputs={name: torch.tensor(values) for name, values in outputs.items()},
        order_is_known=not isinstance(model, Pretrained),
    )


def _with_inner_outputs(model: AnyModel, part: Part) -> Part:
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


def _told(pairing: Pairing, model: ModelSide, hides_padding: bool) -> Iterator[str]:
    for by_name, how in ((True, "name"), (False, "shape and position")):
        pairs = [
            name if (name, "") == (p.name, p.form) else f"{name} = {p.name} {p.form}".strip()
            for name, p in {**pairing.inputs, **pairing.outputs}.items()
            if p.by_name == by_name
        ]
        if pairs:
            yield f"Paired by {how}: {', '.join(pairs)}."
    if lacking := _unpaired(model.inputs, pairing.inputs):
        yield f"The graph does not take these inputs of the model: {lacking}."
    if hides_padding:
        yield "With no attention mask, it is compared as if no token were padding."
    if lacking := _unpaired(model.outputs, pairing.outputs):
        yield f"The graph does not give these outputs of the model: {lacking}."


def _unpaired(tensors: Feed, partners: Mapping[str, Partner]) -> str:
    paired = {partner.name for partner in partners.values()}
    return ", ".join(name for name in tensors if name not in paired)
