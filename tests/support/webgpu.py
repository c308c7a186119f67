"""A real non-CPU provider with no hardware: the WebGPU plugin on Mesa's software Vulkan."""

import os
from importlib.util import find_spec
from pathlib import Path

import pytest

WEBGPU = "WebGpuExecutionProvider"


def webgpu_env() -> dict[str, str]:
    """The variables under which `--provider webgpu` finds a device. Skips where it cannot."""
    if not find_spec("onnxruntime_ep_webgpu"):
        pytest.skip("onnxruntime-ep-webgpu is not installed; it needs Python 3.11 or later")
    tools = os.environ.get("EDGEPROOF_TEST_TOOLS")
    if not tools:
        pytest.skip("set EDGEPROOF_TEST_TOOLS to a conda prefix with mesa-lavapipe in it")
    drivers = sorted(Path(tools, "share", "vulkan", "icd.d").glob("lvp_icd.*.json"))
    assert drivers, f"{tools} lacks mesa-lavapipe"
    return {
        "LD_LIBRARY_PATH": str(Path(tools, "lib")),
        "VK_ICD_FILENAMES": str(drivers[0]),
        "ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER": "1",
    }
