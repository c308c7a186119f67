"""Facts about the machine that a result depends on."""

import os
import platform
import re
import sys
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from edgeproof.version import __version__

# The instruction sets by which the runtimes choose kernels, and so round differently.
_KERNEL_FEATURES = (
    "SSE41", "AVX", "AVX2", "FMA3", "F16C", "AVX512F", "AVX512BW", "AVX512VNNI", "AVX512FP16",
    "ASIMD", "ASIMDHP", "ASIMDDP", "ASIMDFHM", "SVE",
)  # fmt: skip
_REPORTED_PACKAGES = ("numpy", "torch", "transformers", "onnx", "onnxruntime", "litert_torch")


@cache
def package_version(name: str) -> str | None:
    """The installed version of a distribution, found without importing it."""
    from importlib import metadata  # slow to import, and many steps never ask

    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


@cache
def onnxruntime_build() -> tuple[str, str | None]:
    """The distribution and version that an import would load. Builds share one folder, and pip
    goes on listing one that another has overwritten, so the folder itself is asked."""
    spec, said = find_spec("onnxruntime"), dict[str, str]()
    for name in ("capi/build_and_package_info.py", "__init__.py") if spec and spec.origin else ():
        assert spec and spec.origin
        if (path := Path(spec.origin).parent / name).is_file():
            said |= dict(re.findall(r"^(\w+) = ['\"](.+)['\"]", path.read_text("utf-8"), re.M))
    return said.get("package_name", "onnxruntime"), said.get("__version__")


def cpu() -> dict[str, Any]:
    from numpy._core._multiarray_umath import __cpu_features__ as present

    return {
        "os": platform.system(),
        "machine": platform.machine(),
        "features": [name for name in _KERNEL_FEATURES if present.get(name)],
    }


def default_threads(most: int) -> int:
    return min(most, os.cpu_count() or 1)


def environment() -> dict[str, Any]:
    """The `env` of a report. It names the packages that this process has used."""
    used = {name: package_version(name) for name in _REPORTED_PACKAGES if name in sys.modules}
    if "onnxruntime" in used:
        used["onnxruntime"] = onnxruntime_build()[1]
    return {
        "os": f"{platform.system()} {platform.release()}",
        "cpu": cpu(),
        "python": platform.python_version(),
        "packages": {"edgeproof": __version__, **used},
        "threads": None,
    }


def memory() -> dict[str, int | None]:
    """This process's memory in bytes; null without psutil."""
    usage: dict[str, int | None] = {"rss": None}
    if find_spec("psutil"):
        import psutil

        own = psutil.Process().memory_info()
        usage.update(rss=own.rss, peak_rss=getattr(own, "peak_wset", None))
    if sys.platform == "linux" and (
        peak := re.search(
            r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text("utf-8", "replace")
        )
    ):
        usage["peak_rss"] = 1024 * int(peak[1])
    if sys.platform == "darwin":
        usage["phys_footprint"] = _phys_footprint()
    return usage


def _phys_footprint() -> int | None:
    """What Activity Monitor shows. Unlike RSS, it counts compressed pages."""
    import ctypes

    # rusage_info_v0: a 16-byte uuid, then ten counters, of which the footprint is the eighth.
    info = (ctypes.c_uint64 * 12)()
    failed = ctypes.CDLL("/usr/lib/libSystem.B.dylib").proc_pid_rusage(os.getpid(), 0, info)
    return None if failed else int(info[9])
