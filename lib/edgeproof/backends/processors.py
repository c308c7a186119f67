"""What is known of each processor: its name, its device and its arithmetic."""

import platform
import re
from collections.abc import Mapping
from dataclasses import dataclass, field

CPU, NPU = "cpu", "vitisai"  # as `short_name` gives them
CPU_PROVIDER = "CPUExecutionProvider"
DEVICE_TYPES = ("NPU", "GPU", "CPU")  # in order of preference


def short_name(provider: str) -> str:
    """One spelling for `VitisAIExecutionProvider`, `vitisai` and `NPU`, and likewise the rest."""
    name = provider.strip().lower().removesuffix("executionprovider")
    return NPU if name == "npu" else name


@dataclass(frozen=True)
class Traits:
    device: str | None = None  # a kind, or a pattern filled from the provider's options
    defaults: Mapping[str, str] = field(default_factory=dict)  # the provider's own
    device_option: str | None = None  # which --device-type sets
    computes_in: str | None = None  # the coarsest precision to which it may take an fp32 graph
    exact_with: str | None = None  # the options that keep it from that
    takes_qdq: bool = False  # an NPU, which needs fixed shapes and QDQ nodes
    backend_options: tuple[str, ...] = ()  # which can move it to another kind of device


# By `short_name`, or by `Backend.target`.
TRAITS = {
    "cpu": Traits("CPU"),
    "xnnpack": Traits("CPU"),
    "cuda": Traits("GPU {device_id}", {"device_id": "0"}, None, "tf32", "use_tf32=0"),
    "tensorrt": Traits("GPU {device_id}", {"device_id": "0"}, None, "tf32"),
    "dml": Traits("GPU"),
    "migraphx": Traits("GPU"),
    "webgpu": Traits("GPU"),
    "vitisai": Traits("NPU", computes_in="bf16", takes_qdq=True),
    "qnn": Traits(
        "NPU",
        computes_in="fp16",
        takes_qdq=True,
        backend_options=("backend_type", "backend_path"),
    ),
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
    "litert_npu": Traits(
        "NPU",
        computes_in="fp16",
        backend_options=("intel_openvino.graph_backend", "qualcomm.backend"),
    ),
}


def traits_of(name: str) -> Traits:
    return TRAITS.get(name, Traits())


def device_of(name: str, options: Mapping[str, str]) -> str | None:
    """The kind of device that those options mean. A backend that is not known means none."""
    traits = traits_of(name)
    for key in options.keys() & set(traits.backend_options):
        backend = re.split(r"[\\/]", options[key])[-1].lower()
        kinds = {"cpu": "CPU", "gpu": "GPU", "htp": "NPU", "npu": "NPU"}
        return next((kind for word, kind in kinds.items() if word in backend), None)
    return traits.device and traits.device.format_map({**traits.defaults, **options})


def is_simulated(provider: str, options: Mapping[str, str]) -> bool:
    """An x86 machine has no Hexagon, and QNN's backend for one simulates it there."""
    on_x86 = platform.machine().lower() in ("x86_64", "amd64")
    return on_x86 and short_name(provider) == "qnn" and device_of("qnn", options) == "NPU"
