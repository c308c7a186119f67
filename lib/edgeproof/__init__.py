"""Prove that a converted graph is still the same model. The public names are in `__all__`."""

import os
from typing import TYPE_CHECKING, Any

from edgeproof.steps.startup import guard_a_script
from edgeproof.version import __version__ as __version__

# Set before any runtime loads: onnxruntime sends its first event while it is imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

guard_a_script()

__all__ = ["assert_graph_matches", "record_reference"]

if TYPE_CHECKING:
    from edgeproof.api import assert_graph_matches, record_reference


def __getattr__(name: str) -> Any:
    # Loaded on use, so that a step which needs no arrays does not pay for numpy.
    if name in __all__:
        from edgeproof import api

        return getattr(api, name)
    raise AttributeError(name)
