"""The layout of results/<model name>/, as far as `make qualify` writes it."""

from dataclasses import dataclass
from pathlib import Path

from edgeproof.backends.registry import BACKENDS


@dataclass(frozen=True)
class Folder:
    """A part is empty, but for a model of several graphs."""

    model: Path
    runtime: str
    place: str = ""  # where its graphs are checked, if not on this machine's CPU

    @property
    def own(self) -> Path:
        return self.model / self._named("qualify", self.runtime, self.place)

    @property
    def summary(self) -> Path:
        return self.model / "qualify.json"

    @property
    def card(self) -> Path:
        return self.model / "qualify.md"

    def _named(self, *words: str) -> str:
        return "_".join(filter(None, words))

    def graph(self, part: str, precision: str) -> Path:
        suffix = BACKENDS[self.runtime].suffixes[0]
        return self.own / (self._named(self.model.name, part, precision) + suffix)

    def search(self, part: str) -> Path:
        return self.own / f"{self._named(part, 'search')}.npz"

    def reference(self, part: str) -> Path:
        return self.own / f"{self._named(part, 'reference')}.npz"

    def report(self, *words: str) -> Path:
        return self.own / f"{self._named(*words)}.json"

    def bundle(self, variant: str) -> Path:
        return self.own / f"bundle_{variant}"

    @property
    def whole(self) -> Path:
        """The reference of an encoder-decoder's whole outputs."""
        return self.own / "whole.npz"

    @property
    def app(self) -> Path:
        """What each bundle holds for an application, beside the graph."""
        return self.own / "app"
