"""The runtime and processor of this machine. Results of unlike identities never merge."""

from pathlib import Path
from typing import Any

from edgeproof import machine
from edgeproof.backends.options import RunOptions
from edgeproof.backends.protocol import Backend
from edgeproof.errors import missing_extra
from edgeproof.running.emulator import Emulator


def runtime_identity(backend: Backend, options: RunOptions | None = None) -> dict[str, Any]:
    options = options or RunOptions()
    if options.emulate:
        arm = Emulator(Path(options.emulator), options.emulate, backend)
        runtime = {"runtime": arm.runtime, "version": arm.version}
        return {**runtime, "cpu": arm.cpu(), "emulated": options.emulate}
    identity = backend.identity(options)
    if not identity["version"]:
        raise missing_extra(identity["runtime"], backend.name)
    return {**identity, "cpu": machine.cpu()}
