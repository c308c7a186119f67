"""CSV and TSV as people save them: any separator, a title above the header, joined files."""

import csv
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

from edgeproof.errors import StepError

_LINES_ABOVE_HEADER = 20


@dataclass(frozen=True)
class Header:
    line: int
    separator: str
    names: list[str]  # in lower case

    @classmethod
    def find(
        cls, lines: Iterator[str], fits: Callable[[set[str]], object], separators: str = ",;\t|"
    ) -> "Header | None":
        """The first line whose names fit, under whichever separator shows them."""
        for number, line in enumerate(islice(lines, _LINES_ABOVE_HEADER), 1):
            for separator in separators:
                with suppress(csv.Error):
                    cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
                    names = [cell.strip().lower() for cell in cells]
                    if fits(set(names)) and not line.lstrip().startswith("{"):  # JSON may quote it
                        return cls(number, separator, names)
        return None

    def rows(
        self, lines: Iterator[str], source: object, used: Collection[str]
    ) -> Iterator[tuple[str, dict[str, str]]]:
        """The place and the cells of each row below it that is not empty."""
        if twice := [name for name in used if self.names.count(name) > 1]:
            raise StepError(
                f"{source}, line {self.line}: two columns are {twice[0]!r}. Rename one."
            )
        table = csv.reader(lines, delimiter=self.separator, skipinitialspace=True, strict=True)
        try:
            for row in table:
                cells = [cell.strip() for cell in row] + [""] * len(self.names)
                if any(cells[len(self.names) :]):
                    raise csv.Error(f"{len(row)} cells under {len(self.names)} headings")
                named = dict(zip(self.names, cells, strict=False))
                if any(cells) and any(named[name].lower() != name for name in named):
                    yield f"{source}, line {self.line + table.line_num}", named
        except csv.Error as error:
            raise StepError(
                f"{source}, line {self.line + table.line_num}: {error}. Fix or remove that row; a "
                f"cell that holds {self.separator!r} or a quote goes in double quotes."
            ) from None
