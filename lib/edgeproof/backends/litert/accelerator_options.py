"""Turn a provider and its options into LiteRT's own, inside the runner's child."""

import enum
import typing
from collections.abc import Mapping
from typing import Any

from edgeproof.errors import StepError, require

_TRUTHS = {"1": True, "true": True, "0": False, "false": False}
_GROUPS = {
    "litert_gpu": {"": "gpu_options"},
    "litert_npu": {"qualcomm.": "qualcomm_options", "intel_openvino.": "intel_openvino_options"},
}


def on_accelerator(target: str, given: Mapping[str, str]) -> Any:
    """With the CPU allowed too, so that the log says what the accelerator left to it."""
    litert = require("ai_edge_litert.compiled_model", "litert")
    kinds = litert.HardwareAccelerator
    settings = litert.Options(kinds[target.removeprefix("litert_").upper()] | kinds.CPU)
    known = {
        prefix + name: (group, name, kind)
        for prefix, group in _GROUPS[target].items()
        for name, kind in typing.get_type_hints(type(getattr(litert.Options(), group))).items()
    }
    for key, text in given.items():
        if key not in known:
            raise StepError(f"LiteRT has no such option as {key}. Choose of {', '.join(known)}")
        group, name, kind = known[key]
        try:
            setattr(getattr(settings, group), name, _typed(text, kind))
        except (KeyError, ValueError, TypeError):
            raise StepError(f"the option {key} does not take {text!r}") from None
    return settings


def _typed(text: str, kind: Any) -> Any:
    kind = typing.get_args(kind)[0] if typing.get_origin(kind) is typing.Union else kind
    if kind is bool:
        return _TRUTHS[text.lower()]
    return kind[text.upper()] if issubclass(kind, enum.Enum) else kind(text)
