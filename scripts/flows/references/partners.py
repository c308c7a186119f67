"""Which of a model's tensors each input and output of a graph stands for.

Tensors are paired by name, or else by their position among those of a fitting shape. Values never
decide, as a search for the pairing that passes would hide tensors that have traded places.
"""

import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice, permutations
from typing import Any

import numpy as np

from edgeproof.compare.metrics import agreement_db
from edgeproof.errors import StepError
from edgeproof.graphs import Graph
from edgeproof.graphs.sizes import fits
from edgeproof.running.feeds import converted
from edgeproof.running.runner import Runner
from edgeproof.storage.arrays import Arrays
from flows.models import sentences
from flows.models.parts import Feed

HIDDEN, MASK = "last_hidden_state", "attention_mask"
# What other exporters call them.
_ALIASES = {
    sentences.TOKENS: HIDDEN,
    "encoder_attention_mask": MASK,
    "input_ids": "decoder_input_ids",
    "boxes": "pred_boxes",
}
_CHANNELS_LAST = "with its channels last"
_FORMS: dict[str, Callable[[Any], Any]] = {
    "": lambda x: x,
    _CHANNELS_LAST: lambda x: x.permute(0, *range(2, max(x.ndim, 3)), 1),
    "without its last axis": lambda x: x.squeeze(-1),
}
_NUMBERED = re.compile(r"(?:.*_)?(?:args?|inputs?|outputs?)_?(\d+)(?::0)?|.*PartitionedCall:(\d+)")
_MOST_OTHER_ORDERS = 24
_AGREES_DB = 15  # and by as much, another pairing must be better to be worth a word


@dataclass(frozen=True)
class Partner:
    """The model's tensor that a graph's stands for."""

    name: str
    form: str = ""
    by_name: bool = True

    def of(self, tensors: Mapping[str, Any]) -> Any:
        return _FORMS[self.form](tensors[self.name])


Partners = dict[str, Partner]  # by the names of the graph's tensors


@dataclass(frozen=True)
class ModelSide:
    """The model's tensors on one case, each side in the order of a call by position."""

    inputs: Feed
    implied: Feed  # inputs that it makes for itself, and that a graph may ask for
    outputs: Feed
    order_is_known: bool  # the graph was converted from this very `forward`, not from a wrapper

    @property
    def all_inputs(self) -> Feed:
        return {**self.inputs, **self.implied}


@dataclass
class Pairing:
    inputs: Partners
    outputs: Partners
    notes: list[str] = field(default_factory=list)


class Pairer:
    """`stated` holds the user's own pairs. The outputs that are `left_out` need no partner."""

    def __init__(
        self,
        runner: Runner,
        graph: Graph,
        model: ModelSide,
        stated: Mapping[str, str],
        left_out: Collection[str],
    ) -> None:
        self._runner, self._graph, self._model = runner, graph, model
        self._stated, self._left_out = stated, left_out

    def pair(self) -> Pairing:
        self._refuse_unknown_names()
        inputs = self._pair_inputs()
        try:
            results = self._run(inputs)
        except StepError as error:
            self._refuse_a_doubtful_order(inputs, self._better_inputs(inputs, -np.inf))
            raise self._misfit(f" ({error})") from error
        pairing = Pairing(inputs, self._pair_outputs(inputs, results))
        agreement = self._agreement(pairing.outputs, results)
        better = self._better_inputs(inputs, agreement)
        better = better or self._better_outputs(pairing.outputs, results)
        self._refuse_a_doubtful_order(inputs | pairing.outputs, better)
        if better:
            pairing.notes.append(
                f"It would agree with {_as_pairs(better)}, so these have traded places. Fix the "
                f"export; or, if applications call it so, say that with {_as_flags(better)}."
            )
        return pairing

    def _refuse_unknown_names(self) -> None:
        graph, model = self._graph, self._model
        for name, own in self._stated.items():
            known = model.all_inputs if name in graph.inputs else model.outputs
            if name not in {*graph.inputs, *graph.outputs} or own not in known:
                raise StepError(
                    f"--rename {name}={own} names no pair. {graph.path} has "
                    f"{', '.join([*graph.inputs, *graph.outputs])}, and the model has "
                    f"{', '.join([*model.inputs, *model.outputs])}."
                )

    def _named(self, name: str, tensors: Mapping[str, Any]) -> str | None:
        names = self._stated.get(name), name, _ALIASES.get(name)
        return next((known for known in names if known in tensors), None)

    def _pair_inputs(self) -> Partners:
        model, named, unnamed = self._model, Partners(), list[str]()
        for name, tensor in self._graph.inputs.items():
            if known := self._named(name, model.all_inputs):
                named[name] = self._input_partner(name, known, by_name=True) or Partner(known)
            elif not tensor.optional:
                unnamed.append(name)
        taken = {partner.name for partner in named.values()}
        free = [name for name in model.inputs if name not in taken]
        if len(unnamed) > len(free):
            free += [name for name in model.implied if name not in taken]
        by_position = self._first_fit(_in_position(unnamed), free)
        if by_position is None:
            raise self._misfit()
        self._refuse_an_invented_input(named | by_position)
        return named | by_position

    def _first_fit(self, names: Sequence[str], free: Sequence[str]) -> Partners | None:
        """Each of the graph's inputs takes the first of the model's that is left and fits it."""
        partners = Partners()
        for name in names:
            left = (own for own in free if own not in {p.name for p in partners.values()})
            fitting = (self._input_partner(name, own, by_name=False) for own in left)
            if not (partner := next(filter(None, fitting), None)):
                return None
            partners[name] = partner
        return partners

    def _input_partner(self, name: str, own: str, by_name: bool) -> Partner | None:
        tensor = self._graph.inputs[name]
        for form, values in _in_each_form(self._model.all_inputs[own]):
            if fits(tuple(values.shape), tensor):
                with suppress(StepError):  # its values do not fit the graph's type
                    converted(values.numpy(), tensor, name)
                    return Partner(own, form, by_name)
        return None

    def _refuse_an_invented_input(self, inputs: Partners) -> None:
        used = {partner.name for partner in inputs.values()}
        left_over = [name for name in self._model.inputs if name not in used]
        invented = [
            name
            for name, partner in inputs.items()
            if partner.name in self._model.implied and name not in self._stated
        ]
        if invented and left_over:
            raise StepError(
                f"{self._graph.path} takes {invented[0]}, which the model is not given, and lacks "
                f"the model's {left_over[0]}. If they are one tensor, say so with --rename "
                f"{invented[0]}={left_over[0]}; if not, with --rename "
                f"{invented[0]}={inputs[invented[0]].name}."
            )

    def _misfit(self, cause: str = "") -> StepError:
        return StepError(
            f"{self._graph.path} takes {_listed(self._graph.inputs)}, and the model's inputs, "
            f"{_listed(self._model.inputs)}, do not fit those{cause}. Check that MODEL= is its "
            "model, or give a REFERENCE= that you record."
        )

    def _run(self, inputs: Partners) -> Arrays:
        """The graph's outputs, as floats where they are quantized."""
        graph, given = self._graph, self._model.all_inputs
        feed = {
            name: converted(partner.of(given).numpy(), graph.inputs[name], f"the input {name}")
            for name, partner in inputs.items()
        }
        results = dict(self._runner.run(feed).outputs)
        for name, tensor in graph.outputs.items():
            if tensor.quantization:
                scale, zero_point = tensor.quantization
                results[name] = (results[name].astype(np.float32) - zero_point) * scale
        return results

    @property
    def _counts_outputs_from_one(self) -> bool:
        """The model's outputs are then only numbered, from 0, and a like name is no partner."""
        count = len(self._model.outputs)
        own, graphs = ({f"output_{n + first}" for n in range(count)} for first in (0, 1))
        return set(self._model.outputs) == own and set(self._graph.outputs) == graphs

    def _pair_outputs(self, inputs: Partners, results: Arrays) -> Partners:
        """With those that are left out, as they too take a position."""
        channels_last = any(partner.form == _CHANNELS_LAST for partner in inputs.values())
        partners = Partners()
        for name in self._graph.outputs:
            if self._counts_outputs_from_one and name not in self._stated:
                continue
            if known := self._named(name, self._model.outputs):
                fitting = self._output_partners(results[name], [known], channels_last, True)
                partners[name] = next(fitting, Partner(known))
        for name in _in_position([name for name in self._graph.outputs if name not in partners]):
            taken = {partner.name for partner in partners.values()}
            free = [own for own in self._model.outputs if own not in taken]
            if partner := next(self._output_partners(results[name], free, channels_last), None):
                partners[name] = partner
            elif name not in self._left_out:
                raise StepError(
                    f"{self._graph.path} gives {name} {list(results[name].shape)}, and no output "
                    f"of the model that is left has that name or shape (it gives "
                    f"{_listed(self._model.outputs)}). Check that MODEL= is its model, or leave "
                    f"that output out with --exclude {name}."
                )
        return partners

    def _output_partners(
        self, result: np.ndarray, names: Sequence[str], channels_last: bool, by_name: bool = False
    ) -> Iterator[Partner]:
        """Those of a fitting shape. Where several forms fit, an output has the inputs' layout."""
        for own in names:
            forms = [
                form
                for form, values in _in_each_form(self._model.outputs[own])
                if tuple(values.shape) == result.shape
            ]
            if channels_last and _CHANNELS_LAST in forms:
                yield Partner(own, _CHANNELS_LAST, by_name)
            elif forms and (forms[0], result.ndim) != (_CHANNELS_LAST, 3):  # that may be a fault
                yield Partner(own, forms[0], by_name)

    def _agreement(self, outputs: Partners, results: Arrays) -> float:
        """In dB, of the worst output that is compared."""
        figures = [
            agreement_db(partner.of(self._model.outputs).numpy(), results[name])
            for name, partner in outputs.items()
            if name not in self._left_out
        ]
        return min(figures, default=np.inf)

    def _better_inputs(self, inputs: Partners, agreement: float) -> dict[str, str]:
        """The same inputs in another order, if the graph agrees with the model only then."""
        names = [name for name, partner in inputs.items() if not partner.by_name]
        orders = permutations([inputs[name].name for name in names])
        for order in islice(orders, 1, _MOST_OTHER_ORDERS if agreement < 2 * _AGREES_DB else 1):
            pairs = dict(zip(names, order, strict=True))
            fitting = {name: self._input_partner(name, own, False) for name, own in pairs.items()}
            other = {name: partner for name, partner in fitting.items() if partner}
            with suppress(StepError):
                if len(other) == len(names):
                    results = self._run(inputs | other)
                    outputs = self._pair_outputs(inputs | other, results)
                    if _is_much_better(self._agreement(outputs, results), agreement):
                        return {n: own for n, own in pairs.items() if own != inputs[n].name}
        return {}

    def _better_outputs(self, outputs: Partners, results: Arrays) -> dict[str, str]:
        """For each output that agrees only with another of the model's, that one's name."""
        better = {}
        for name, partner in outputs.items():
            if partner.by_name or name in self._left_out:
                continue
            agreement = self._agreement({name: partner}, results)
            channels_last = partner.form == _CHANNELS_LAST
            for other in self._output_partners(
                results[name], [*self._model.outputs], channels_last
            ):
                if _is_much_better(self._agreement({name: other}, results), agreement):
                    better[name] = other.name
                    break
        return better

    def _refuse_a_doubtful_order(self, partners: Partners, better: Mapping[str, str]) -> None:
        """Only a numbered tensor of a known `forward` has a position that can be wrong."""
        if better and not (self._model.order_is_known and all(map(_NUMBERED.fullmatch, better))):
            by_position = {name: partners[name].name for name in better}
            raise StepError(
                f"the names in {self._graph.path} do not say which tensor is which. By position, "
                f"{_as_pairs(by_position)}, but the graph agrees with the model only with "
                f"{_as_pairs(better)}. If that is meant, say so with {_as_flags(better)}."
            )


def _in_position(names: list[str]) -> list[str]:
    """By the numbers in their names, if all have one; or else as the graph lists them."""
    numbered = [found for name in names if (found := _NUMBERED.fullmatch(name))]
    if len(numbered) < len(names):
        return names
    return [found[0] for found in sorted(numbered, key=lambda found: int(found[1] or found[2]))]


def _in_each_form(values: Any) -> Iterator[tuple[str, Any]]:
    for form, change in _FORMS.items():
        with suppress(RuntimeError, IndexError):  # it has another number of axes
            yield form, change(values)


def _is_much_better(other_db: float, own_db: float) -> bool:
    return other_db > max(own_db, 0) + _AGREES_DB


def _as_pairs(pairs: Mapping[str, str]) -> str:
    return " and ".join(f"{name} as {own}" for name, own in pairs.items())


def _as_flags(pairs: Mapping[str, str]) -> str:
    return " ".join(f"--rename {name}={own}" for name, own in pairs.items())


def _listed(tensors: Mapping[str, Any]) -> str:
    return ", ".join(f"{name} {list(x.shape or ())}" for name, x in tensors.items())
