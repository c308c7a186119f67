"""The labels of a file of texts, as arrays that the model's outputs are scored on."""

import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from edgeproof.console import excerpt
from edgeproof.errors import StepError
from flows.inputs.classes import Classes, as_number, as_text
from flows.inputs.texts import Text

_YES, _NO = ("1", "true"), ("0", "false")
# Each with the marks that set thousands and decimals apart.
_NOTATIONS = (
    (re.compile(r"[+-]?(\d{1,3}(,\d{3})+|\d*)(\.\d*)?(e[+-]?\d+)?", re.I), ",", "."),
    (re.compile(r"[+-]?(\d{1,3}(\.\d{3})+|\d*)(,\d*)?(e[+-]?\d+)?", re.I), ".", ","),
)
Placed = list[tuple[Any, str]]  # each label as it is stored, and where it stands


def labels_of(kind: str, texts: Sequence[Text], classes: Classes, path: object) -> list[np.ndarray]:
    """Of tags, one for each word."""
    labels = [(text.label, f"{path}, {excerpt(text.text)!r}") for text in texts]
    for label, where in labels:
        if label is None or (label == "" and kind != "classes"):
            raise StepError(
                f"{where} has no label, and other texts have one. Add it, or remove it."
            )
    if kind == "classes":
        return _several_classes(labels, classes)
    if kind == "number":
        return [np.array(number) for number in _numbers(labels)]
    if kind == "transcript":
        return [np.array(str(label)) for label, _ in labels]
    if kind == "tags":
        return _tags(labels, texts, classes)
    if len(classes.names) == 1:  # a lone logit is a yes or no
        classes = Classes(["false", "true"])
    class_of = classes.read(labels)
    return [np.array(class_of(label)) for label, _ in labels]


def on_tokens(tags: np.ndarray, text: Text, encoding: Any) -> np.ndarray:
    """Each word's tag at its first token, and -1 at all others."""
    placed = np.full(len(encoding.ids), -1)
    for tag, word in zip(tags, re.finditer(r"\S+", text.text), strict=True):
        if (token := encoding.char_to_token(word.start())) is not None:
            placed[token] = tag
    return placed


def _several_classes(labels: Placed, classes: Classes) -> list[np.ndarray]:
    """Lists of names or numbers; or, in every row, a 0 or 1 for each of the model's classes."""
    lists = [(_items(label, classes), where) for label, where in labels]
    marks = [_as_marks(items, len(classes.names)) for items, _ in lists]
    if all(row is not None for row in marks):
        return [np.array(row) for row in marks]
    for items, where in lists:
        if len({*map(as_text, items)}) < len(items):
            raise StepError(
                f"{where} repeats a label. Give each row a list of its labels, or each row a 0 or "
                f"1 for all {len(classes.names)} of the model's."
            )
    class_of = classes.read((item, where) for items, where in lists for item in items)
    every_class = np.arange(len(classes.names))
    return [np.isin(every_class, [class_of(item) for item in items]) for items, _ in lists]


def _items(label: Any, classes: Classes) -> list[Any]:
    """Of a list, which a table holds as text."""
    if isinstance(label, list):
        return label
    if classes.by_name(as_text(label)) is not None:  # a name may hold a comma
        return [label]
    items = re.findall(r"[^\s,;|'\"\[\]][^,;|'\"\[\]]*", as_text(label))
    words = [word.removesuffix(".") for item in items for word in item.split()]
    are_numbers = all(as_number(word) is not None or word.lower() in _YES + _NO for word in words)
    return words if are_numbers else items


def _as_marks(items: list[Any], count: int) -> list[bool] | None:
    marks = [as_text(item).lower().removesuffix(".0") for item in items]
    if len(marks) != count or not {*marks} <= {*_YES, *_NO}:
        return None
    return [mark in _YES for mark in marks]


def _tags(labels: Placed, texts: Sequence[Text], classes: Classes) -> list[np.ndarray]:
    lists = []
    for (label, where), text in zip(labels, texts, strict=True):
        tags = label if isinstance(label, list) else re.findall(r"[^\s,'\"\[\]]+", str(label))
        if isinstance(label, str) and not label.lstrip().startswith("["):
            tags = label.split()  # a tag may be a comma
        if len(tags) != len(text.text.split()):
            raise StepError(f"{where} has {len(tags)} tags. Give one for each word.")
        lists.append((tags, where))
    class_of = classes.read((tag, where) for tags, where in lists for tag in tags)
    return [np.array([class_of(tag) for tag in tags]) for tags, _ in lists]


def _numbers(labels: Placed) -> list[float]:
    """All with a decimal point, or all with a decimal comma."""
    texts = [as_text(label) for label, _ in labels]
    if all(text.endswith("%") for text in texts):
        texts = [text.removesuffix("%").strip() for text in texts]
    with_points, with_commas = ([_number(text, *way) for text in texts] for way in _NOTATIONS)
    for (label, where), *readings in zip(labels, with_points, with_commas, strict=True):
        if all(map(math.isnan, readings)):
            raise StepError(f"{where}: the label {label!r} is no number. Fix it.")
    points_fit, commas_fit = (not np.isnan(way).any() for way in (with_points, with_commas))
    first_with_a_comma = next((placed for placed in labels if "," in str(placed[0])), None)
    if first_with_a_comma and points_fit == commas_fit:
        label, where = first_with_a_comma
        raise StepError(
            f"{where}: the file does not show whether the comma of {label!r} marks decimals or "
            "thousands. Write every label with a decimal point, and no other mark."
        )
    return with_points if points_fit else with_commas


def _number(text: str, form: re.Pattern[str], thousands: str, decimals: str) -> float:
    """NaN if it is none in that notation."""
    has_digits = re.match(r"[+-]?[.,]?\d", text)
    if not (has_digits and form.fullmatch(text)) or re.match(rf"[+-]?0\{thousands}", text):
        return math.nan
    number = float(text.replace(thousands, "").replace(decimals, "."))
    return number if math.isfinite(number) else math.nan
