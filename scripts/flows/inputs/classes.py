"""Match the labels of one file with a model's classes, in one way for all of them."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from edgeproof.errors import StepError, nearest
from flows.inputs.tables import folded

_NUMBER = re.compile(r"[+-]?\d+(?:[.,]\d+)?")
_SHOWN_NAMES = 8
Reading = Callable[[str], int | None]  # gives a label's class, if it has one


def as_text(label: Any) -> str:
    """macOS stores the accents of a folder's name apart, and a spreadsheet may set a true minus."""
    return unicodedata.normalize("NFC", str(label)).strip().replace("\u2212", "-")


def as_number(text: str) -> float | None:
    """As a spreadsheet may save it: 3, 3.0, 3,0, +3 or 03."""
    return float(text.replace(",", ".")) if _NUMBER.fullmatch(text) else None


class Classes:
    def __init__(self, names: Sequence[str]) -> None:
        self.names = list(names)
        self.notes: list[str] = []
        self._exact: dict[str, int] = {}
        self._loose: dict[Any, set[int]] = defaultdict(set)
        self._synonyms: dict[Any, set[int]] = defaultdict(set)
        for number, name in enumerate(map(as_text, names)):
            self._exact.setdefault(name, number)
            self._loose[_loosely(name)].add(self._exact[name])
            for part in name.split(","):  # ImageNet's names are lists of synonyms
                self._synonyms[_loosely(part.strip())].add(self._exact[name])

    def by_name(self, text: str) -> int | None:
        """Letter case, spaces and hyphens count only where they tell two names apart."""
        if text in self._exact:
            return self._exact[text]
        fitting = self._loose.get(_loosely(text)) or self._synonyms.get(_loosely(text)) or set()
        return min(fitting) if len(fitting) == 1 else None

    def by_number(self, text: str) -> int | None:
        if len(self.names) == 2 and text.lower() in ("false", "true"):
            return int(text.lower() == "true")
        number = as_number(text)
        if number is None or number != int(number) or not 0 <= number < len(self.names):
            return None
        return int(number)

    def knows(self, label: Any) -> bool:
        return (
            self.by_name(as_text(label)) is not None or self.by_number(as_text(label)) is not None
        )

    def read(self, labels: Iterable[tuple[Any, object]]) -> Callable[[Any], int]:
        """Takes every label of a file, each with its place. Returns what gives a label's class."""
        places: dict[str, object] = {}
        for label, place in labels:
            places.setdefault(as_text(label), place)
        named, numbered = (_all_of(places, way) for way in (self.by_name, self.by_number))
        if named is not None and numbered is not None and named != numbered:
            self.notes.append(
                "The labels are read as the model's names for its classes, which are numbers "
                "too, and not as places in its list of classes."
            )
        classes = numbered if named is None else named
        if classes is None:
            raise self._unreadable(places)
        return lambda label: classes[as_text(label)]

    def _unreadable(self, places: Mapping[str, object]) -> StepError:
        listed = ", ".join(self.names[:_SHOWN_NAMES]) + ", ..." * (len(self.names) > _SHOWN_NAMES)
        numbers = f"0 to {len(self.names) - 1}"
        for text, place in places.items():
            if not self.knows(text):
                return StepError(
                    f"{place}: the model has no label {text!r}.{nearest(text, self.names)} "
                    f"Give one of {listed}, or its number from {numbers}."
                )
        name = next(text for text in places if self.by_number(text) is None)
        number = next(text for text in places if self.by_name(text) is None)
        return StepError(
            f"{places[name]}: the label {name!r} is a name of the model's, but {number!r} "
            f"({places[number]}) is a class's number. Give names throughout ({listed}), or "
            f"numbers throughout ({numbers})."
        )


def _all_of(texts: Iterable[str], reading: Reading) -> dict[str, int] | None:
    classes = {text: number for text in texts if (number := reading(text)) is not None}
    return classes if all(text in classes for text in texts) else None


def _loosely(name: str) -> Any:
    """A sign at either end is part of a name, as in A- and -1."""
    if (number := as_number(name)) is not None:
        return number
    return name.startswith("-"), folded(name), name.endswith("-")
