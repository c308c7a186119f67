"""Round a model's matrices with error feedback, and give 8 bits to those where they buy the most.

Both are fitted on texts that the model samples itself, so no data set is needed.
"""

import hashlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from edgeproof.console import progress
from edgeproof.errors import require
from flows.inputs.texts import Text
from flows.sources.checkpoints import Source
from flows.sources.loading import load_model, load_tokenizer
from flows.toolchains.rounding import grids
from flows.toolchains.rounding.grids import BLOCK, Rounded, Storage

RECIPE = "int4 with error feedback"
_TEXTS, _TOKENS, _TEXTS_AT_ONCE, _TEXTS_FOR_GRADIENTS = 32, 160, 8, 4
_SHARE_IN_8_BITS = 0.1  # of the layers' weights. The embeddings and the head always are.
_MOST_MOMENT_BYTES = 2 << 30


class Tuned:
    """Gives a graph's matrix, as [output, input], in the pieces that it was fused from."""

    def __init__(self, storage: Storage) -> None:
        self.storage = storage
        self._known: dict[bytes, list[tuple[bytes, Rounded]]] = defaultdict(list)

    def add(self, original: np.ndarray, rounded: Rounded) -> None:
        self._known[original[0].tobytes()].append((_digest(original), rounded))

    def pieces(self, weight: np.ndarray, bits: int = 4) -> Iterator[Rounded]:
        """Rows that the model does not have in this form go to the nearest step of `bits`."""
        while len(weight):
            alike = self._known.get(weight[0].tobytes(), ())
            own = (r for digest, r in alike if digest == _digest(weight[: len(r.levels)]))
            piece = next(own, None) or grids.rounded(weight, bits, self.storage)
            weight = weight[len(piece.levels) :]
            yield piece


def _digest(values: np.ndarray) -> bytes:
    return hashlib.sha256(np.ascontiguousarray(values).data).digest()


def tune(source: Source, records: Sequence[Text], storage: Storage) -> Tuned:
    torch, model = require("torch", "torch"), load_model(source, "AutoModelForCausalLM")
    tuned, head = Tuned(storage), model.get_output_embeddings()
    for table in {
        id(m.weight): m.weight.numpy() for m in (model.get_input_embeddings(), head)
    }.values():
        if grids.suits(table):
            tuned.add(table, grids.rounded(table, 8, storage))
    layers = [m for m in model.modules() if isinstance(m, torch.nn.Linear) and m is not head]
    layers = [layer for layer in layers if grids.suits(layer.weight.numpy())]
    length = min(_TOKENS, (source.config.positions or _TOKENS) - 1)
    texts = _sampled(model, _starts(load_tokenizer(source), records), length)
    wide = _most_harmed(layers, _harm(model, layers, texts[:_TEXTS_FOR_GRADIENTS]))
    for group in _groups(layers):
        moments = _moments(model, group, texts)
        with progress("tuning the int4 weights", len(group)) as advance:
            for layer in group:
                weight = layer.weight.numpy()
                rounded = grids.rounded(
                    weight, 8 if layer in wide else 4, storage, moments.get(layer)
                )
                tuned.add(weight, rounded)
                # As later groups will see it.
                layer.weight.copy_(torch.from_numpy(rounded.values()))
                advance(1)
    return tuned


def _starts(tokenizer: Any, records: Sequence[Text]) -> list[list[int]]:
    """Of each text: a user's record, the start of a chat, or the start of any text."""

    def ids(text: Text, mark: str = "\0") -> list[int]:
        if not (text.messages and tokenizer.chat_template):
            return list(tokenizer(text.text, verbose=False).input_ids)
        answers = text.messages[-1]["role"] != "assistant"
        written = tokenizer.apply_chat_template(
            text.messages, tokenize=False, add_generation_prompt=answers
        )
        return list(tokenizer(written.partition(mark)[0], add_special_tokens=False).input_ids)

    first = next(n for n in (tokenizer.bos_token_id, tokenizer.eos_token_id, 0) if n is not None)
    chat = ids(Text("", "", [{"role": "user", "content": "<here>"}]), "<here>")
    own = [[first], chat or [first], ids(Text("", "The")) or [first]]
    starts = [ids(record) or [first] for record in records]
    return [*starts, *(own[n % len(own)] for n in range(_TEXTS - len(starts)))]


def _sampled(model: Any, starts: list[list[int]], length: int) -> Any:
    """On past any stop token, so that a chat gets both its sides."""
    torch = require("torch", "torch")
    random, cache = torch.Generator().manual_seed(0), None
    tokens = torch.tensor([[*start, *[-1] * length][:length] for start in starts])
    with torch.no_grad(), progress("sampling texts", length - 1) as advance:
        for place in range(1, length):
            result = model(tokens[:, place - 1 : place], cache=cache, use_cache=True)
            drawn = torch.multinomial(result.logits[:, -1].softmax(-1), 1, generator=random)[:, 0]
            tokens[:, place] = torch.where(tokens[:, place] < 0, drawn, tokens[:, place])
            cache = result.cache
            advance(1)
    return tokens


def _harm(model: Any, layers: Sequence[Any], texts: Any) -> Mapping[Any, float]:
    """What rounding each layer would add to the KL divergence, by Fisher's information: its noise
    in each output, times the square of the loss's gradient there."""
    torch, harm = require("torch", "torch"), defaultdict[Any, float](float)

    def watch(layer: Any, inputs: Any, output: Any) -> None:
        blocks = layer.weight.reshape(len(layer.weight), -1, BLOCK)
        powers = inputs[0].detach().square().reshape(-1, *blocks.shape[1:]).sum(2)

        def add(gradient: Any) -> None:
            noise = powers @ (blocks.amax(2) - blocks.amin(2)).square().T
            harm[layer] += float((noise * gradient.reshape(noise.shape).square()).sum())

        if output.requires_grad:
            output.register_hook(add)

    hooks = [layer.register_forward_hook(watch) for layer in layers]
    table = model.get_input_embeddings()
    hooks.append(table.register_forward_hook(lambda _, __, output: output.requires_grad_()))
    for text in texts:
        logits = model(text[None, :-1], use_cache=False).logits[0]
        torch.nn.functional.cross_entropy(logits, text[1:], reduction="sum").backward()
    for hook in hooks:
        hook.remove()
    return harm


def _most_harmed(layers: Sequence[Any], harm: Mapping[Any, float]) -> set[Any]:
    left, chosen = _SHARE_IN_8_BITS * sum(layer.weight.numel() for layer in layers), set()
    for layer in sorted(layers, key=lambda layer: -harm[layer] / layer.weight.numel()):
        if layer.weight.numel() <= left:
            chosen.add(layer)
            left -= layer.weight.numel()
    return chosen


def _groups(layers: Sequence[Any]) -> Iterator[list[Any]]:
    """As many as have room for their moments."""
    group: list[Any] = []
    for layer in layers:
        if 4 * sum(x.in_features**2 for x in (*group, layer)) > _MOST_MOMENT_BYTES and group:
            yield group
            group = []
        group.append(layer)
    yield group


def _moments(model: Any, layers: Sequence[Any], texts: Any) -> dict[Any, np.ndarray]:
    torch, sums, last = require("torch", "torch"), dict[Any, Any](), [None, None]

    def watch(layer: Any, inputs: Any) -> None:
        if inputs[0] is not last[0]:  # queries, keys and values share theirs
            rows = inputs[0].reshape(-1, layer.in_features)
            last[:] = inputs[0], rows.T @ rows
        sums[layer] = sums.get(layer, 0) + last[1]

    hooks = [layer.register_forward_pre_hook(watch) for layer in layers]
    with torch.no_grad(), progress("measuring the layers' inputs", len(texts)) as advance:
        for batch in texts.split(_TEXTS_AT_ONCE):
            model.base_model(batch, use_cache=False)
            advance(len(batch))
    for hook in hooks:
        hook.remove()
    return {layer: total.numpy() for layer, total in sums.items()}
