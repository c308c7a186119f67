"""Where our own code lies, and that code as one archive, so that a host needs no checkout."""

import io
import zipfile
from pathlib import Path

LIBRARY = Path(__file__).resolve().parent
IS_INSTALLED = (LIBRARY / "kit").is_dir()
# It holds the Makefile and scripts/: inside a wheel, or else the checkout.
KIT = LIBRARY / "kit" if IS_INSTALLED else LIBRARY.parents[1]
SCRIPTS = KIT / "scripts"


def pack_code(scripts: Path | None = None) -> bytes:
    """lib/edgeproof, and the scripts if they are given. The same code gives the same bytes."""
    packed = io.BytesIO()
    folders = {"lib/edgeproof": LIBRARY, **({"scripts": scripts} if scripts else {})}
    with zipfile.ZipFile(packed, "w") as archive:
        for prefix, folder in folders.items():
            for path in sorted(folder.rglob("*")):
                name = path.relative_to(folder)
                if path.is_file() and not {"__pycache__", "kit"}.intersection(name.parts):
                    info = zipfile.ZipInfo(f"{prefix}/{name.as_posix()}")
                    archive.writestr(info, path.read_bytes())
    return packed.getvalue()
