"""What `qualify` and a bundle agree on. The application's files of a bundle lie in a folder, and
two of them only feed its README."""

import re
from pathlib import Path
from typing import Any

from edgeproof.backends.processors import NPU
from flows.toolchains.example_code import part_of

CARD = "card.json"  # `task`, and where they are known `longest_input` and `code`
LICENCE_NAME = "licence.name"  # as the model's card on the hub gives it


def name_suffix(target: str, unreal: str) -> str:
    """Of a bundle's name, which is all that many readers see."""
    if target == NPU:
        return "_amd_npu"
    return "_" + re.sub("[^a-z0-9]+", "_", f"{unreal} {target} only".strip())


def example(name: str, **settings: Any) -> str:
    """A part of a README's code, from `examples/`."""
    return part_of(Path(__file__).with_name("examples") / f"{name}.py", **settings)
