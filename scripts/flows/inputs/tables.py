"""CSV and TSV as people save them: any separator, a title above the header, joined files."""

import csv
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

from edgeproof.errors import StepError

_LINES_ABOVE_HEADER = 20


def folded(heading: str) -> str:
    """`Context Tokens`, `context_tokens` and `ContextTokens` are one name."""
    return re.sub(r"[\s_-]+", "", heading.lower())


def cells_of(line: str, separator: str) -> list[str]:
    with suppress(csv.Error):
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
        return [cell.strip() for cell in cells]
    return []


@dataclass(frozen=True)
class Header:
    line: int
    separator: str
    names: list[str]  # folded

    @classmethod
    def find(
        cls, lines: Iterator[str], fits: Callable[[set[str]], object], separators: str = ",;\t|"
    ) -> "Header | None":
        """The first line whose names fit, under whichever separator shows them."""
        for number, line in enumerate(islice(lines, _LINES_ABOVE_HEADER), 1):
            for separator in separators:
                names = list(map(folded, cells_of(line, separator)))
                if fits(set(names)) and not line.lstrip().startswith(("{", "[")):  # JSON quotes it
                    return cls(number, separator, names)
        return None

    def rows(
        self, lines: Iterator[str], source: object, used: Collection[str], quoted: bool = True
    ) -> Iterator[tuple[str, dict[str, str]]]:
        """The place and the cells of each row below it that is not empty."""
        if twice := [name for name in used if self.names.count(name) > 1]:
            raise StepError(
                f"{source}, line {self.line}: two columns are {twice[0]!r}. Rename one."
            )
        quote = '"' if quoted else None
        table = csv.reader(
            lines, delimiter=self.separator, quotechar=quote, skipinitialspace=True, strict=True
        )
        try:
            for row in table:
                cells = [cell.strip() for cell in row] + [""] * len(self.names)
                if any(cells[len(self.names) :]):
                    raise csv.Error(f"{len(row)} cells under {len(self.names)} headings")
                if self.separator == "\t" and any("\t" in c and "\n" in c for c in cells):
                    raise csv.Error("a quote joins several rows into one cell")
                named = dict(zip(self.names, cells, strict=False))
                if any(cells) and any(folded(named[name]) != name for name in named):
                    yield f"{source}, line {self.line + table.line_num}", named
        except csv.Error as error:
            raise StepError(
                f"{source}, line {self.line + table.line_num}: {error}. Fix or remove that row; a "
                f"cell that holds {self.separator!r} or a quote goes in double quotes."
            ) from None
