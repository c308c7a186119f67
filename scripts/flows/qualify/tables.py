"""qualify.json and qualify.md are those of a model's last run. Each other runtime and processor
keeps its own last pair beside them, under the name of its folder."""

import os
from contextlib import suppress

from edgeproof.errors import StepError
from edgeproof.storage import strict_json
from edgeproof.storage.files import discard, exclusive, move_aside, write_bytes
from flows.qualify.folder import Folder

_OF_OUR_CARD = b"Checked by edgeproof"


def make_room(folder: Folder) -> None:
    """For a new run, whose own earlier table stays in `earlier` in case it ends with none."""
    with exclusive(folder.summary):
        if (owner := _folder_of_the_last_run(folder)) and owner != folder.own.name:
            for path in filter(os.path.exists, (folder.summary, folder.card)):
                os.replace(path, path.with_stem(owner))
            return
        if folder.card.is_file() and _OF_OUR_CARD in folder.card.read_bytes():
            move_aside(folder.card, "last")


def write_card(folder: Folder, text: str) -> None:
    discard(folder.card, _OF_OUR_CARD)
    write_bytes(folder.card, text.encode())
    discard(folder.summary.with_stem(folder.own.name), b'"edgeproof"')
    discard(folder.card.with_stem(folder.own.name), _OF_OUR_CARD)


def _folder_of_the_last_run(folder: Folder) -> str | None:
    """None if that run left no table."""
    with suppress(StepError, OSError, LookupError, TypeError):
        report = strict_json.read(folder.summary)
        if report["variants"]:
            name = report.get("folder") or f"qualify_{report['runtime']}"
            return str(name) if name.isidentifier() else None
    return None
