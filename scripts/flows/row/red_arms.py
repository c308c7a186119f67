"""Find records with one token changed, for which PyTorch's own answer moves."""

from collections.abc import Iterator
from itertools import cycle

from edgeproof.compare import metrics
from flows.row.torch_model import TorchModel, Wanted

RED_ARMS = 3
_CLEAR_MOVE = 0.2  # a change that moves a probability so far needs no better one
_LOGITS = frozenset(["logits"])


class ArmSearch:
    """The result is that of trying one change after another. They are computed several at a time,
    because each pass reads all the weights."""

    def __init__(self, model: TorchModel, records: list[list[int]]) -> None:
        self._model, self._records = model, records
        self._bases = range(len(records))[:: max(len(records) // (2 * RED_ARMS), 1)][: 2 * RED_ARMS]
        self._at_once = 1 if model.decoder.is_resident else 3

    def first_needs(self) -> list[Wanted]:
        changes = (list(self._changes(base))[: self._at_once] for base in self._bases[:RED_ARMS])
        return [change for some in changes for change in some]

    def run(self) -> list[tuple[float, int, list[int]]]:
        """For each record that was tried: the largest move, its place, and the changed tokens."""
        while True:
            tried, needs, hopeful = [], [], 0
            for base in self._bases:
                moved, ids, untried = self._best_change(base)
                tried.append((moved, base, ids))
                needs += untried[: self._at_once]
                hopeful += moved > _CLEAR_MOVE or bool(untried)
                if hopeful == RED_ARMS:
                    break
            if not needs:
                return tried
            self._model.compute(needs)

    def _best_change(self, base: int) -> tuple[float, list[int], list[Wanted]]:
        """So far. The last are the changes that are still to be computed."""
        original, changes = (
            self._model[Wanted(tuple(self._records[base]))],
            list(self._changes(base)),
        )
        expected = metrics.softmax(original["option_logits"])
        best: tuple[float, list[int]] = -1.0, []
        for place, change in enumerate(changes):
            if not (found := self._model.read(change)):
                return *best, changes[place:]
            answer = metrics.softmax(found["logits"][original["options"]])
            best = max(best, (metrics.max_abs_difference(expected, answer), list(change.ids)))
            if best[0] > _CLEAR_MOVE:
                break
        return *best, []

    def _changes(self, base: int) -> Iterator[Wanted]:
        ids = self._records[base]
        # The last token comes last: a change before it reaches the answer only through attention.
        for back, other in zip((2, 3, 2, 1, 1, 1), cycle(self._records[::-1]), strict=False):
            place, token = max(len(ids) - back, 0), other[len(other) // 2]
            token = (token + 1) % self._model.decoder.vocabulary if token == ids[place] else token
            yield Wanted((*ids[:place], token, *ids[place + 1 :]), _LOGITS)
