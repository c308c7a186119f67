"""ONNX Runtime, inside the runner's child."""

import ctypes
import json
import os
import tempfile
import time
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from edgeproof import machine
from edgeproof.backends.onnx import in_float, provider_log
from edgeproof.backends.onnx.identity import onnx_identity
from edgeproof.backends.onnx.profiles import read_profile, summarize_profile
from edgeproof.backends.onnx.providers import attach_provider
from edgeproof.backends.options import RunOptions
from edgeproof.backends.processors import CPU_PROVIDER
from edgeproof.errors import StepError, require
from edgeproof.graphs import Graph, Tensor
from edgeproof.graphs.copies import RANGES
from edgeproof.storage import strict_json
from edgeproof.storage.arrays import Arrays, from_bfloat16, stacked
from edgeproof.storage.keys import content_key

ort = require("onnxruntime", "onnx")
_BFLOAT16 = 16  # its code in onnx.proto; NumPy has no such type
_SWITCHES = ("enable_cpu_mem_arena", "enable_mem_pattern", "use_deterministic_compute")
_PROFILED_RUNS = 4  # at least: a warm-up, and enough after it for a median


class OnnxSession:
    def __init__(self, graph: Graph, options: RunOptions, log: Path) -> None:
        if graph.is_compiled and options.on_cpu:
            raise StepError("it holds a provider's compiled graph, so it needs that PROVIDER")
        model = str(graph.path)
        if options.float_activations:
            model = str(in_float.with_float_activations(graph.path, Path(tempfile.mkdtemp())))
            config = {**options.session_config, **in_float.SESSION_CONFIG}
            settings = session_options(replace(options, session_config=config))
        else:
            settings = session_options(options)
        if RANGES in graph.outputs:  # that copy's rounding must stay
            settings.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        self._profiled = options.profile or not options.on_cpu
        settings.enable_profiling = self._profiled
        settings.profile_file_prefix = os.path.join(os.environ["TMPDIR"], "profile")

        @cache
        def digest() -> str:
            runtime = onnx_identity(options) | {"cpu": machine.cpu()}
            return content_key(files=graph.files, options=options.describe(), by=runtime)[:32]

        providers, self.facts = attach_provider(ort, settings, options, digest)
        started = time.perf_counter()
        # With the fallback on, a provider that fails is replaced by the CPU, with only a warning.
        self._session = ort.InferenceSession(
            model, settings, providers=providers, enable_fallback=0
        )
        self.facts["load_seconds"] = time.perf_counter() - started
        self.facts["session_providers"] = self._session.get_providers()
        if providers and self.facts["provider"] not in self._session.get_providers():
            raise StepError(f"{self.facts['provider']} did not start: check its device and options")
        metadata = self._session.get_modelmeta().custom_metadata_map
        if note := metadata.get("edgeproof"):
            self.facts["exporter_note"] = note
        if RANGES in graph.outputs:
            self.facts["ranges"] = json.loads(metadata[RANGES])
        self._graph, self._log = graph, log
        self.settings = {tensor.name for tensor in self._session.get_overridable_initializers()}
        self._chosen = {name: np.array(x, np.float32) for name, x in options.settings.items()}
        self._runs, self._last_feed = 0, Arrays()
        self._outputs = list(graph.outputs)
        tensors = [*graph.inputs.values(), *graph.outputs.values()]
        self._has_bfloat16 = any(tensor.dtype == "bfloat16" for tensor in tensors)

    def run(self, feed: Arrays) -> tuple[Arrays, float]:
        feed = {name: x for name, x in self._chosen.items() if name in self.settings} | feed
        started = time.perf_counter()
        if self._has_bfloat16:
            wrapped = {name: self._wrap(name, array) for name, array in feed.items()}
            values = map(_unwrap, self._session.run_with_ort_values(self._outputs, wrapped))
        else:
            values = self._session.run(self._outputs, feed)
        seconds = time.perf_counter() - started
        self._runs, self._last_feed = self._runs + 1, feed
        named = zip(self._graph.outputs.items(), values, strict=True)
        return {name: _as_array(value, tensor) for (name, tensor), value in named}, seconds

    def close(self) -> None:
        del self._session

    def end_profile(self) -> dict[str, Any]:
        if not self._profiled:
            return {}
        while self.facts["provider"] != CPU_PROVIDER and 0 < self._runs < _PROFILED_RUNS:
            self.run(self._last_feed)
        self._profiled = False
        written = Path(self._session.end_profiling())
        events = read_profile(written)
        kept = self._log.with_suffix(".profile.json")
        strict_json.write(kept, events)
        written.unlink()
        profile = summarize_profile(events, kept, sum(self._graph.weights.values()))
        if said := provider_log.parse_log(self._log.read_text(encoding="utf-8", errors="replace")):
            profile["provider_log"] = said
        return {"profile": profile, "profile_file": kept.name}

    def _wrap(self, name: str, array: np.ndarray) -> Any:
        if self._graph.inputs[name].dtype != "bfloat16":
            return ort.OrtValue.ortvalue_from_numpy(array)
        bits = array.astype(np.float32).view(np.uint32)
        rounded = np.asarray((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, np.uint16)
        return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(rounded, _BFLOAT16)


def session_options(options: RunOptions) -> Any:
    settings = ort.SessionOptions()
    settings.intra_op_num_threads, settings.inter_op_num_threads = options.threads, 1
    settings.execution_mode = ort.ExecutionMode.ORT_SEQUENTIAL
    # Between cases the parent needs the cores. This changes no result.
    settings.add_session_config_entry("session.force_spinning_stop", "1")
    for name, value in options.session_config.items():
        _set(settings, name, value)
    if options.weights_in_place:
        settings.add_session_config_entry("session.disable_prepacking", "1")
    if not options.optimize:
        settings.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return settings


def _set(settings: Any, name: str, value: str) -> None:
    """A field of SessionOptions, or else a config entry."""
    if name == "graph_optimization_level":
        levels = ort.GraphOptimizationLevel.__members__
        if not (
            level := [n for n in levels if n == value.upper() or value.upper() in n.split("_")]
        ):
            raise StepError(f"{name} is one of {', '.join(levels)}")
        settings.graph_optimization_level = levels[level[-1]]
    elif name in _SWITCHES:
        setattr(settings, name, value.lower() not in ("0", "false"))
    elif "." in name:
        settings.add_session_config_entry(name, value)
    else:  # onnxruntime would take it, and ignore it
        raise StepError(
            f"{name} is no session option. Give graph_optimization_level, {', '.join(_SWITCHES)}, "
            "or a config entry such as session.disable_prepacking"
        )


def _as_array(value: Any, tensor: Tensor) -> np.ndarray:
    """A map gives its values, in the order of the graph's labels; a sequence, one more axis."""
    if isinstance(value, dict):
        return np.array([value[key] for key in tensor.keys or value], np.float32)
    if value is None or isinstance(value, list):
        return stacked([_as_array(item, tensor) for item in value or ()])
    return value.astype(str) if value.dtype == object else value


def _unwrap(value: Any) -> np.ndarray:
    if value.element_type() != _BFLOAT16:
        return value.numpy()
    raw = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
    return from_bfloat16(np.frombuffer(raw, np.uint16)).reshape(value.shape())
