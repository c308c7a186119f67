"""What both steps do under the private root: hash inputs, cut bands, keep finished work."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from edgeproof.errors import StepError
from edgeproof.machine import package_version
from edgeproof.steps.step import Step
from edgeproof.storage.files import HashedFile
from edgeproof.storage.keys import content_key
from flows.frontier import ROLES, bands
from flows.frontier.private import same_file
from flows.frontier.tokens import Encoder
from flows.sources import checkpoints, hub


class Workspace:
    def __init__(self, step: Step, tokenizer: checkpoints.Source | None) -> None:
        self.step = step
        self.encoder = Encoder(tokenizer.folder if tokenizer else None, step.log())
        self._tools = {
            "tokenizer": tokenizer and tokenizer.hashes(step, tokenizer.files(hub.TOKENIZER_FILES)),
            "versions": [package_version(name) for name in ("transformers", "tokenizers")],
        }

    def cached(self, build: Callable[[], tuple[Iterable[Path], Any]], **inputs: Any) -> Any:
        key = content_key(**self._tools, **inputs)
        return self.step.cached(key, lambda: self.encoder.settled(build))

    def cut_bands(self, window: bands.Window) -> dict[str, HashedFile]:
        root = self.step.root

        def build() -> tuple[list[Path], bool]:
            return bands.files_of(root), bands.cut_bands(window, root, self.encoder)

        trace = self.step.input(window.trace, "Check the path of the trace.")
        if self.cached(build, trace=trace, format=window.format, bands=window.bands):
            self.step.notes.append(
                f"{window.trace.name} has blank lines, and rows without a session_id are sampled "
                "by line number: without those lines, other requests would be selected"
            )
        return {role: self.step.output(bands.band_file(root, role)) for role in ROLES}


def refuse_overwrite(inputs: Iterable[Path | None], outputs: list[Path]) -> None:
    for path in filter(None, inputs):
        if any(same_file(path, output) for output in outputs):
            raise StepError(
                f"{path.name} is an input, and this step would write over it. "
                "Rename it, or give another --private-root."
            )
