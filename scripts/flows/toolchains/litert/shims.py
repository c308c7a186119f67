"""What litert-torch's `export_hf` needs in order to import. A test says when each can go."""

import importlib
import os
import sys
from importlib.machinery import ModuleSpec
from importlib.util import find_spec, module_from_spec
from typing import Any

from edgeproof.errors import require

EXPORTER = "litert_torch.generative.export_hf.export"


def hide_kernels() -> None:
    """The exporter's RMSNorm clashes with the one that `kernels` puts in. Before transformers."""
    os.environ["USE_HUB_KERNELS"] = "0"
    sys.modules["kernels"] = None  # type: ignore[assignment]


def import_without_tensorflow() -> Any:
    """One of its modules imports tensorflow for the flatbuffer schema, which LiteRT has too."""
    require("litert_torch", "litert-decode")  # first, as it would take the stand-in for real
    names = (
        []
        if find_spec("tensorflow")
        else ["tensorflow", "tensorflow.lite", "tensorflow.lite.python"]
    )
    for name in names:
        sys.modules[name] = module = module_from_spec(ModuleSpec(name, None, is_package=True))
        vars(module)["schema_py_generated"] = require(
            "ai_edge_litert.schema_py_generated", "litert"
        )
    try:
        return importlib.import_module(EXPORTER)
    finally:
        for name in names:
            del sys.modules[name]
