"""What this machine has, and which targets that allows. It works with nothing installed."""

import platform
import shutil
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from edgeproof import machine
from edgeproof.backends.options import emulator_folder
from edgeproof.console import say
from edgeproof.errors import StepError, first_line
from edgeproof.running import emulator
from flows.hosts.agent import pip_command

# Work, the extra that brings it, and the modules that it needs.
_NEEDS = {
    "cpu-check, check of a .tflite (checking)": ("litert", ["numpy", "ai_edge_litert"]),
    "cpu-check (exporting)": ("litert-export", ["torch", "transformers", "litert_torch"]),
    "check, onnx-check, npu-probe (checking)": ("onnx", ["numpy", "onnxruntime"]),
    "onnx-check, encoder-check, bundle (exporting)": (
        "onnx-export",
        ["torch", "transformers", "onnx", "onnxscript", "onnxruntime"],
    ),
    "decode-check of a .litertlm (its engine)": ("litert-engine", ["litert_lm"]),
    "decode-check of a GenAI folder (its engine)": ("onnx-engine", ["onnxruntime_genai"]),
    "qualify": ("qualify", ["torch", "transformers", "onnxscript", "PIL", "soundfile"]),
    "locate": ("onnx-tools", ["onnx", "onnx_ir", "onnxruntime"]),
    "fixtures": ("fixtures", ["transformers", "jinja2"]),
    "report": ("report", ["jinja2", "matplotlib"]),
    "CLUSTER=": ("cluster", ["distributed"]),
    "PROVIDER=qnn": ("qnn", ["onnxruntime_qnn"]),
}
_VERSIONS = ("numpy", "ai-edge-litert", "torch", "transformers", "litert-torch", "distributed")


def inspect(root: Path, ep_dir: str | None) -> dict[str, Any]:
    targets = {}
    for work, (extra, modules) in _NEEDS.items():
        missing = [name.replace("_", "-") for name in modules if not find_spec(name)]
        fix = pip_command(missing) if missing else None
        targets[work] = {"ready": not missing, "extra": extra, "fix": fix}
    psutil = __import__("psutil") if find_spec("psutil") else None
    return {
        "os": platform.platform(),
        "python": platform.python_version(),
        "packages": {name: machine.package_version(name) for name in _VERSIONS},
        "cpu": machine.cpu() if find_spec("numpy") else None,
        "cores": machine.default_threads(sys.maxsize),
        "memory_gib": round(psutil.virtual_memory().total / 2**30, 1) if psutil else None,
        "disk_free_gib": round(shutil.disk_usage(root).free / 2**30, 1),
        "onnxruntime": _onnx_runtime(ep_dir) if find_spec("onnxruntime") else None,
        "emulator": _emulator(emulator_folder(root)),
        "targets": targets,
    }


def _emulator(folder: Path) -> str:
    if cause := emulator.obstacle(folder):
        return f"not usable: {cause}"
    state = "is set up" if emulator.is_set_up(folder) else "sets itself up on first use"
    return f"Arm under QEMU {state}, for EMULATE=cortex-a76"


def _is_makes_own() -> bool:
    return Path(sys.prefix).resolve() == Path(__file__).resolve().parents[3] / ".venv"


def _onnx_runtime(ep_dir: str | None) -> dict[str, Any]:
    import onnxruntime as ort

    from edgeproof.backends.onnx.npu_driver import npu_driver
    from edgeproof.backends.onnx.providers import attach_provider
    from edgeproof.backends.options import RunOptions

    try:
        attach_provider(ort, ort.SessionOptions(), RunOptions(1, "vitisai", ep_dir))
        npu = "the VitisAI provider loads; `make npu-probe` shows whether it takes a graph"
    except (StepError, OSError) as error:
        npu = f"not usable: {first_line(error)}"
    devices = ort.get_ep_devices() if hasattr(ort, "get_ep_devices") else []
    return {
        "version": ort.__version__,
        "providers": ort.get_available_providers(),
        "devices": [f"{device.ep_name} on {device.device.type.name}" for device in devices],
        "npu": npu,
        "npu_driver": npu_driver(),
    }


def _int8_remark(features: list[str]) -> str:
    if {"AVX512VNNI", "ASIMDDP"}.intersection(features):
        return "has int8 dot products"
    return "no AVX-512 VNNI or Arm dot products: int8 activations can saturate here"


def show(facts: dict[str, Any]) -> None:
    cpu, ort, memory = facts["cpu"], facts["onnxruntime"], facts["memory_gib"]
    lines = {
        "system": f"{facts['os']}, Python {facts['python']}",
        "processor": f"{facts['cores']} cores"
        + (f", {' '.join(cpu['features'])} ({_int8_remark(cpu['features'])})" if cpu else ""),
        "memory": f"{memory} GiB" if memory else "unknown without psutil",
        "disk": f"{facts['disk_free_gib']} GiB free",
        "packages": ", ".join(f"{n} {v}" for n, v in facts["packages"].items() if v) or "none",
        "emulator": facts["emulator"],
    }
    if ort:
        lines["onnxruntime"] = f"{ort['version']}, with {', '.join(ort['providers'])}"
        lines["devices"] = ", ".join(ort["devices"]) or "not listed by this version"
        lines["NPU"] = f"{ort['npu']} (driver: {ort['npu_driver'] or 'none found'})"
    for name, text in lines.items():
        say(f"  {name:<12}{text}")
    for work, state in facts["targets"].items():
        if state["ready"]:
            say(f"  can run     {work}")
        elif _is_makes_own():
            say(f"  can run     {work}: Make installs its packages on first use")
        else:
            say(f"  cannot run  {work}: {state['fix']}")
