"""onnxruntime-genai's builder, as a program of its own, with the one fix that it needs.

It reads Gemma 3's two rope bases as older transformers wrote them.
"""

import copy
import importlib
import runpy
import sys
from typing import Any

BUILDER = "onnxruntime_genai.models.builder"


def _with_flat_rope(config: Any) -> Any:
    nested = getattr(config, "rope_parameters", None) or {}
    if "sliding_attention" not in nested:
        return config
    flat = copy.copy(config)
    flat.rope_parameters = dict(nested["full_attention"])
    flat.rope_local_base_freq = nested["sliding_attention"]["rope_theta"]
    return flat


def main() -> None:
    del sys.path[0]  # this folder, whose modules would hide others of their names
    gemma = importlib.import_module(BUILDER).Gemma3Model
    plain = gemma.__init__

    def patched(self: Any, config: Any, *more: Any) -> None:
        plain(self, _with_flat_rope(config) if type(self) is gemma else config, *more)

    gemma.__init__ = patched
    runpy.run_module(BUILDER, run_name="__main__")


if __name__ == "__main__":
    main()
