"""Give a session the execution provider that was asked for, or refuse.

A provider is either built into the installed onnxruntime, or a plugin library. A plugin may be
registered only once in a process, which holds because each session has a child of its own.
"""

import importlib
import os
import re
import sys
from collections.abc import Callable, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from edgeproof.backends.options import RunOptions
from edgeproof.backends.processors import (
    CPU,
    CPU_PROVIDER,
    DEVICE_TYPES,
    NPU,
    device_of,
    is_simulated,
    short_name,
    traits_of,
)
from edgeproof.errors import StepError, first_line

_FIND_VITISAI = (
    "Have Windows ML download it and set NPU_EP_DIR (--ep-dir), as docs/npu.md shows, or use the "
    "Python of AMD's Ryzen AI installer"
)
_PACKAGE_VERSION = re.compile(r"_(\d+(?:\.\d+){3})_")  # in the folder name of a Windows package
_SIMULATOR = "a simulated HTP, on the CPU"
_CACHE_FOLDER = re.compile("cache_?(dir|path)", re.IGNORECASE)
_dll_folders: list[Any] = []  # a folder is searched only while its handle is open


def find_plugin(provider: str, location: str | None) -> Path | None:
    """The provider's library: at `location`, or else from its package."""
    name = short_name(provider)
    if not location:
        for package in (f"onnxruntime_ep_{name}", f"onnxruntime_{name}"):
            found = package.isidentifier() and find_spec(package)
            if found and hasattr(module := importlib.import_module(package), "get_library_path"):
                return Path(module.get_library_path())
        return None
    path = Path(location).expanduser().resolve()
    if path.is_file():
        return path
    # By name, since onnxruntime_providers_ryzenai.dll lists the NPU too, and then takes no node.
    stems = (f"onnxruntime_{name}_ep", f"onnxruntime_providers_{name}")
    for folder in (path, path / "ExecutionProvider"):
        for stem in (*stems, f"{stems[1]}_plugin"):
            for file in (f"{stem}.dll", f"lib{stem}.so", f"lib{stem}.dylib"):
                if (folder / file).is_file():
                    return folder / file
    problem = f"holds no {stems[0]} or {stems[1]} library" if path.is_dir() else "does not exist"
    remedy = _FIND_VITISAI if name == NPU else "Give --ep-dir the plugin library itself"
    raise StepError(f"the provider {provider} is missing: {location} {problem}. {remedy}.")


class ProviderMissing(StepError):
    """Nothing on this host offers the provider, and no library was named."""


def locate_provider(ort: Any, options: RunOptions) -> str | Path:
    """A built-in provider's own name, or a plugin's library. Nothing is loaded."""
    wanted, available = short_name(options.provider), ort.get_available_providers()
    if wanted == CPU and options.provider_library:
        raise StepError("--ep-dir names a plugin, but the provider is the CPU. Set --provider.")
    if wanted == NPU and options.device_type not in (None, "NPU"):
        raise StepError("VitisAI counts only on an NPU. Leave --device-type out.")
    built_in = next((name for name in available if short_name(name) == wanted), None)
    if built_in and not options.provider_library:
        if options.device_type and wanted != NPU and not traits_of(wanted).device_option:
            raise StepError(f"{built_in} takes no --device-type. Use its own --provider-option.")
        return str(built_in)
    if library := find_plugin(options.provider, options.provider_library):
        return library
    # ONNX Runtime itself would only warn, and run on the CPU.
    remedies = {NPU: _FIND_VITISAI, "qnn": "Run `python -m pip install onnxruntime-qnn`"}
    remedy = remedies.get(wanted, "Install the build that has it, or give --ep-dir")
    raise ProviderMissing(
        f"this onnxruntime has no provider {options.provider} (found: {', '.join(available)}). "
        f"{remedy}."
    )


def attach_provider(
    ort: Any, settings: Any, options: RunOptions, digest: Callable[[], str] = lambda: "unused"
) -> tuple[list[Any] | None, dict[str, Any]]:
    """Return the session's `providers` argument, and facts that name the provider in profiles.

    `digest` gives that of the graph's files and these options, for the provider's cache.
    """
    name, location = short_name(options.provider), locate_provider(ort, options)
    given = with_own_cache(name, options.provider_options, digest)
    if name == "qnn" and given.keys().isdisjoint(traits_of(name).backend_options):
        given["backend_type"] = {"CPU": "cpu", "GPU": "gpu"}.get(options.device_type or "", "htp")
    if name in ("cuda", "tensorrt") and hasattr(ort, "preload_dlls"):
        ort.preload_dlls()  # CUDA's libraries from pip are not on the loader's path
    if isinstance(location, Path):
        return None, _attach_plugin(ort, settings, location, options, given)

    _set_device_option(name, options.device_type, given)
    device = _SIMULATOR if is_simulated(name, given) else device_of(name, given)
    facts = {"provider": location, "provider_version": ort.__version__, "device": device}
    if name == CPU:
        return [CPU_PROVIDER], facts
    return [(location, given), CPU_PROVIDER], facts


def _set_device_option(name: str, device_type: str | None, given: dict[str, str]) -> None:
    traits = traits_of(name)
    if key := traits.device_option:
        given.setdefault(key, device_type or traits.defaults[key])
        if device_type not in (None, given[key].partition(".")[0]):
            raise StepError(f"--device-type and the option {key} differ. Give one of them")


def _attach_plugin(
    ort: Any, settings: Any, library: Path, options: RunOptions, given: dict[str, str]
) -> dict[str, Any]:
    name = short_name(options.provider)
    _register(ort, name, library)
    kind = _kind_of_device(name, options.device_type, given)
    devices = _choose_devices(ort, name, kind, library)
    settings.add_provider_for_devices(devices, given)

    first = devices[0].device
    words = first.type.name, first.vendor, first.metadata.get("Description")
    device: str | None = ", ".join(filter(None, words))
    if is_simulated(name, given):
        device = _SIMULATOR
    elif traits_of(name).backend_options and not kind:
        device = None
    packaged = _PACKAGE_VERSION.search(str(library))
    return {
        "provider": devices[0].ep_name,
        "provider_version": packaged[1] if packaged else devices[0].ep_metadata.get("version"),
        "provider_library": library.name,
        "devices": [{"type": d.device.type.name, "vendor": d.device.vendor} for d in devices],
        "device": device,
    }


def _kind_of_device(name: str, asked: str | None, given: Mapping[str, str]) -> str | None:
    if name == NPU:
        return "NPU"
    if not traits_of(name).backend_options:
        return asked
    # Its backend decides where it runs, whichever device is picked.
    simulated = is_simulated(name, given)
    kind = "CPU" if simulated else device_of(name, given)
    if asked not in (None, kind):
        place = _SIMULATOR if simulated else kind
        raise StepError(f"{name} would run on {place}. Leave --device-type out")
    return kind


def _register(ort: Any, name: str, library: Path) -> None:
    # The plugin loads further libraries from its own folder, by both of Windows' searches.
    os.environ["PATH"] = f"{library.parent}{os.pathsep}{os.environ.get('PATH', '')}"
    if sys.platform == "win32":
        _dll_folders.append(os.add_dll_directory(str(library.parent)))
    try:
        ort.register_execution_provider_library(name, str(library))
    except Exception as error:  # the binding's errors share no narrower base class
        raise StepError(
            f"onnxruntime {ort.__version__} cannot load the provider {library.name} "
            f"({first_line(error)}). Use plain onnxruntime 1.25 or later, and a library built "
            "for this system."
        ) from error


def _choose_devices(ort: Any, name: str, kind: str | None, library: Path) -> list[Any]:
    listed = ort.get_ep_devices()
    offered = [device for device in listed if short_name(device.ep_name) == name]
    for wanted in [kind] if kind else DEVICE_TYPES:
        if devices := [device for device in offered if device.device.type.name == wanted]:
            return devices if name == NPU else devices[:1]  # most plugins take one device only
    seen = ", ".join(f"{device.ep_name} on {device.device.type.name}" for device in listed)
    remedy = "the NPU driver (WSL2 cannot reach the NPU)" if name == NPU else "the device's driver"
    raise StepError(
        f"{library.name} offers no {kind or 'usable'} device for {name} (found: {seen}). "
        f"Check --provider, and {remedy}."
    )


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
