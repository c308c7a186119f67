"""The version of this host's AMD NPU driver."""

import subprocess
import sys
from contextlib import suppress
from pathlib import Path

# A whole word, since "input" holds "npu" too.
QUERY = (
    "(Get-CimInstance Win32_PnPSignedDriver | Where-Object DeviceName -Match '\\b[NI]PU\\b' "
    "| Select-Object -First 1).DriverVersion"
)
_LINUX_VERSION = Path("/sys/module/amdxdna/version")


def npu_driver() -> str | None:
    """None where there is no such driver, or the system does not tell."""
    with suppress(OSError, subprocess.SubprocessError):
        if sys.platform != "win32":
            return _LINUX_VERSION.read_text(encoding="utf-8").strip()
        command = ["powershell", "-NoProfile", "-NonInteractive", "-Command", QUERY]
        asked = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL, timeout=60)
        return asked.stdout.decode(errors="replace").strip() or None
    return None
