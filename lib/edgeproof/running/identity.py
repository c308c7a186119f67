"""The runtime and processor of this machine. Results of unlike identities never merge."""

import os
from pathlib import Path
from typing import Any

from edgeproof import machine
from edgeproof.backends.onnx.npu_driver import npu_driver
from edgeproof.backends.onnx.profiles import NPU
from edgeproof.backends.onnx.providers import find_plugin
from edgeproof.backends.options import RunOptions
from edgeproof.backends.processors import is_simulated
from edgeproof.errors import missing_extra
from edgeproof.running.emulator import Emulator
from edgeproof.storage.files import sha256_file


def runtime_identity(graph_format: str, options: RunOptions | None = None) -> dict[str, Any]:
    onnx, options = graph_format == "onnx", options or RunOptions()
    if options.emulate:
        arm = Emulator(Path(options.emulator), options.emulate, graph_format)
        found = {"runtime": arm.runtime, "version": arm.version, "cpu": arm.cpu()}
        return {**found, "emulated": options.emulate}
    if onnx:
        name, version = machine.onnxruntime_build()
    else:
        name, version = "ai-edge-litert", machine.package_version("ai-edge-litert")
    if not version:
        raise missing_extra(name, "onnx" if onnx else "litert")
    identity: dict[str, Any] = {"runtime": name, "version": version, "cpu": machine.cpu()}
    if onnx and not options.on_cpu:
        if plugin := find_plugin(options.provider, options.provider_library):
            identity["plugin_sha256"] = sha256_file(plugin)
        if options.target("onnx") == NPU:
            identity["npu_driver"] = npu_driver()
        if is_simulated(options.provider, options.provider_options):
            identity["simulated"] = options.target("onnx")
    # Such as AMD's xclbin and config_file, which lie on the machine that runs the graph.
    for key, value in options.provider_options.items():
        if os.path.isfile(value):
            identity[f"{key}_sha256"] = sha256_file(Path(value))
    return identity
