"""The build of ONNX Runtime, and the provider, by which results are told apart."""

from typing import Any

from edgeproof import machine
from edgeproof.backends.onnx.npu_driver import npu_driver
from edgeproof.backends.onnx.providers import find_plugin
from edgeproof.backends.options import RunOptions
from edgeproof.backends.processors import NPU, is_simulated, short_name
from edgeproof.storage.files import sha256_file


def onnx_identity(options: RunOptions) -> dict[str, Any]:
    name, version = machine.onnxruntime_build()
    identity: dict[str, Any] = {"runtime": name, "version": version}
    if options.on_cpu or not version:
        return identity
    target = short_name(options.provider)
    if plugin := find_plugin(options.provider, options.provider_library):
        identity["plugin_sha256"] = sha256_file(plugin)
    if target == NPU:
        identity["npu_driver"] = npu_driver()
    if is_simulated(options.provider, options.provider_options):
        identity["simulated"] = target
    return identity | options.hashes_of_named_files()
