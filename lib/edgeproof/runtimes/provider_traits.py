"""What is known of each accelerator: its device, its arithmetic, and where it caches graphs."""

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from edgeproof.errors import StepError

_CACHE_FOLDER = re.compile("cache_?(dir|path)", re.IGNORECASE)


@dataclass(frozen=True)
class Traits:
    device: str | None = None  # a kind, or a pattern filled from the provider's options
    defaults: Mapping[str, str] = field(default_factory=dict)  # the provider's own
    device_option: str | None = None  # which --device-type sets
    computes_in: str | None = None  # the coarsest precision to which it may take an fp32 graph
    exact_with: str | None = None  # the options that keep it from that


# By `short_name`, or `litert_target`.
TRAITS = {
    "cpu": Traits("CPU"),
    "xnnpack": Traits("CPU"),
    "cuda": Traits("GPU {device_id}", {"device_id": "0"}, None, "tf32", "use_tf32=0"),
    "tensorrt": Traits("GPU {device_id}", {"device_id": "0"}, None, "tf32"),
    "dml": Traits("GPU"),
    "migraphx": Traits("GPU"),
    "webgpu": Traits("GPU"),
    "vitisai": Traits("NPU", computes_in="bf16"),
    "qnn": Traits(computes_in="fp16"),
    "coreml": Traits(
        "Core ML's choice among {MLComputeUnits}",
        {"MLComputeUnits": "ALL"},
        computes_in="fp16",
        exact_with="ModelFormat=MLProgram MLComputeUnits=CPUAndGPU",
    ),
    "openvino": Traits(
        "{device_type}", {"device_type": "CPU"}, "device_type", "bf16", "precision=ACCURACY"
    ),
    "litert_gpu": Traits("GPU", computes_in="fp16", exact_with="enforce_f32=1"),
    "litert_npu": Traits("NPU", computes_in="fp16"),
}


def traits_of(name: str) -> Traits:
    return TRAITS.get(name, Traits())


def with_own_cache(
    name: str, given: Mapping[str, str], digest: Callable[[], str]
) -> dict[str, str]:
    """Provider options under which no cache can hold another graph's weights.

    VitisAI, TensorRT and Core ML key a compiled graph by its names, shapes or path. So each cache
    folder gets a subfolder named by the `digest` of all that is compiled.
    """
    options = dict(given)
    if name == "vitisai":
        if key := next((key for key in options if key in ("cache_key", "cacheKey")), None):
            raise StepError(f"{key} would let a cache serve another graph's weights. Leave it out")
        options["cache_key"] = digest()
    cached = {"vitisai": "cache_dir", "tensorrt": "trt_engine_cache_path"}.get(name)
    if cached and not {cached, "cacheDir"} & options.keys():
        options[cached] = os.environ["TMPDIR"]  # the child's own, which goes with it
    for key in filter(_CACHE_FOLDER.search, options):
        if options[key]:
            (folder := Path(options[key]).expanduser() / digest()).mkdir(
                parents=True, exist_ok=True
            )
            options[key] = str(folder)
    return options
