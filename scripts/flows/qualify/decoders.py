"""The variants of a causal language model, which goes through the steps of decode-check."""

import shutil
from pathlib import Path
from typing import Any

from edgeproof.compare.limits import BUDGET_FLAGS, FLAGS
from edgeproof.errors import StepError
from edgeproof.storage import strict_json
from edgeproof.storage.files import atomic_folder, relative
from flows.bundle.app import CARD
from flows.figures.cost import Cost
from flows.figures.variants import Variant
from flows.models import tasks
from flows.qualify.run import Run

_LIMITS = ("max_drop", "max_excess", *BUDGET_FLAGS)


class DecoderRun(Run):
    def export(self) -> None:
        """Each variant has an export of its own."""
        unread = [n for n in (*FLAGS, "int8_recipe") if n not in _LIMITS and getattr(self.flags, n)]
        if unread:
            flag = f"--{unread[0].replace('_', '-')}"
            raise StepError(f"a language model takes no {flag}. Leave it out.")
        assert self.source
        with atomic_folder(self.folder.app) as app:
            strict_json.write(app / CARD, {"task": tasks.CAUSAL.name})
            for settings in self.source.folder.glob("generation_config.json"):
                shutil.copyfile(settings, app / settings.name)
        self.add_licence()

    def variant(self, name: str) -> list[Variant]:
        if name in ("fp16", "a16w8"):
            self.step.notes.append(f"The exporters of language models write no {name} for a CPU.")
            return []
        flags, folder, step = self.flags, self.folder, self.step
        stem = f"decode_{folder.runtime}_{name}"
        records = [f"--records={flags.inputs}", *self.column] if flags.inputs else []
        exported = self.steps.must(
            f"{name}: exporting",
            "export_decode",
            folder.model / f"export_{stem}.json",
            *self.exported_as,
            *records,
            f"--precision={name}",
        )
        graph = Path(exported["graph"])
        report = folder.model / ("_".join(filter(None, (stem, folder.place))) + ".json")
        words = [f"--graph={graph}", f"--report={report}", *self.named, f"--precision={name}"]
        words += [f"--threads={self.threads}", *records, *self.limits(name, _LIMITS)]
        doing = f"{name}: checking"
        document = self.steps.run(doing, "check_decode", report, *words, place=self.place)
        variant = Variant.of_report("", name, document)
        variant.graph = relative(step.input(graph).path, folder.model)
        left = [f"Not checked in {name}: {part}." for part in document.get("not_checked", ())]
        step.notes += left
        self.public_notes += [note.partition(" (")[0] for note in left]
        step.unchecked += [p for p in document.get("not_checked", ()) if p not in step.unchecked]
        variant.cost = _cost(exported, document.get("speed"))
        report = self.place.home_of(report, step.root)
        self.bundle([variant], self.place, f"--graph={graph}", f"--validation-report={report}")
        return [variant]


def _cost(exported: dict[str, Any], speed: dict[str, Any] | None) -> Cost:
    """Its latency is that of one token."""
    size = sum(file["bytes"] for file in exported["edgeproof"]["outputs"])
    if not (speed and speed["tokens_per_second"]):
        return Cost(bytes=size)
    return Cost(1000 / speed["tokens_per_second"], speed["memory_bytes"], size)
