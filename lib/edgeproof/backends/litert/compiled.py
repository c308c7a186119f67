"""LiteRT's CompiledModel on XNNPACK or an accelerator, inside the runner's child."""

import math
import os
import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import numpy as np

from edgeproof.backends.litert.accelerator_options import on_accelerator
from edgeproof.backends.litert.delegation import accelerated_share, litert_target, parse_log
from edgeproof.backends.litert.verbose_log import enable_verbose_logging
from edgeproof.backends.options import RunOptions
from edgeproof.backends.processors import device_of
from edgeproof.errors import StepError, require
from edgeproof.graphs import Graph
from edgeproof.storage.arrays import Arrays

litert = require("ai_edge_litert.compiled_model", "litert")


def _compile(graph: Graph, settings: Any = None, **cpu_options: Any) -> Any:
    settings = settings or litert.Options(litert.HardwareAccelerator.CPU)
    for name, value in cpu_options.items():
        setattr(settings.cpu_options, name, value)
    if graph.section:
        content = graph.read_section()
        model = litert.CompiledModel.from_buffer(content, options=settings)
        model.content = content  # which the runtime reads in place
        return model
    return litert.CompiledModel.from_file(str(graph.path), options=settings)


@contextmanager
def _weight_cache(graph: Graph) -> Iterator[str]:
    """A file into which XNNPACK packs the weights, once for all signatures, in place of the heap.

    XNNPACK does not check whose cache it is given, and a stale one makes a wrong graph give right
    numbers. So each load builds its own, under a new name, and nothing else can open it later.
    """
    folder = Path(os.environ["TMPDIR"])
    needed, free = 4 * sum(graph.weights.values()), shutil.disk_usage(folder).free
    if needed > free:
        raise StepError(
            f"its packed weights need {needed / 2**30:.1f} GiB of disk in {folder.parent}, which "
            f"has {free / 2**30:.1f} GiB free. Free some space, as with `make trim`"
        )
    path = folder / f"{uuid.uuid4().hex}.xnnpack_cache"
    try:
        yield str(path)
    finally:
        with suppress(OSError):  # Windows keeps a mapped file, which then goes with its folder
            path.unlink()


class CompiledGraph:
    def __init__(self, graph: Graph, options: RunOptions, log: Path) -> None:
        verbose = enable_verbose_logging()
        started = time.perf_counter()
        target = litert_target(options.provider)
        settings = None if options.on_cpu else on_accelerator(target, options.provider_options)
        on_disk = options.on_cpu and (graph.is_large or options.weights_in_place)
        with _weight_cache(graph) if on_disk else nullcontext("") as cache:
            self._model = _compile(
                graph, settings, num_threads=options.threads, xnnpack_weight_cache_path=cache
            )
        seconds = time.perf_counter() - started
        compile_log = log.read_text(encoding="utf-8", errors="replace")
        self._graph = graph
        self._signature = graph.signature or next(iter(self._model.get_signature_list()))
        self._buffers: tuple[dict[str, Any], dict[str, Any]] = {}, {}
        self._shapes: dict[str, tuple[int, ...]] | None = None
        self.facts: dict[str, Any] = {
            "load_seconds": seconds,
            "inputs": self._model.get_input_tensor_details(self._signature),
            "outputs": self._model.get_output_tensor_details(self._signature),
            "logger": verbose,
            "weight_cache": Path(cache).name,
            "runtime_log_lines": len(compile_log.splitlines()),
            "placement": _placement(self._model, compile_log),
            "placement_control": self._placement_control(log, len(compile_log)),
        }
        if accelerated_share(placed := self.facts["placement"], target) and not options.on_cpu:
            self.facts["device"] = placed["adapter"] or device_of(target, options.provider_options)

    def _placement_control(self, log: Path, logged: int) -> dict[str, Any]:
        """The same evidence for a compilation with no delegate."""
        with _compile(self._graph, kernel_mode=litert.CpuKernelMode.BUILTIN) as model:
            return _placement(model, log.read_text(encoding="utf-8", errors="replace")[logged:])

    def run(self, feed: Arrays) -> tuple[Arrays, float]:
        shapes = {name: array.shape for name, array in feed.items()}
        if shapes != self._shapes:
            self._allocate(shapes)
        inputs, outputs = self._buffers
        for name, array in feed.items():
            if array.dtype != self._graph.inputs[name].dtype:
                raise StepError(f"{name} is {array.dtype}, not {self._graph.inputs[name].dtype}")
            # As bytes, because the binding knows only some of the types that graphs use.
            inputs[name].write(np.ascontiguousarray(array).reshape(-1).view(np.uint8))
        started = time.perf_counter()
        self._model.run_by_name(self._signature, inputs, outputs)
        seconds = time.perf_counter() - started
        return {name: self._read(name, buffer) for name, buffer in outputs.items()}, seconds

    def end_profile(self) -> dict[str, Any]:
        return {}  # placement is known from the compilation

    def close(self) -> None:
        self._release()
        self._model.close()

    def _allocate(self, shapes: dict[str, tuple[int, ...]]) -> None:
        """LiteRT itself accepts a missing input or a short array, and computes on garbage."""
        if shapes.keys() != self._graph.inputs.keys():
            raise StepError(f"it takes {sorted(self._graph.inputs)}, not {sorted(shapes)}")
        self._release()
        for name, shape in shapes.items():
            declared = self._graph.inputs[name].shape or ()
            if "?" in declared:
                self._model.resize_input_tensor_by_name(self._signature, name, list(shape))
            elif shape != declared:
                raise StepError(f"{name} has the shape {list(shape)}, not {list(declared)}")
        model, signature = self._model, self._signature
        self._buffers = (
            {n: model.create_input_buffer_by_name(signature, n) for n in self._graph.inputs},
            {n: model.create_output_buffer_by_name(signature, n) for n in self._graph.outputs},
        )
        self._shapes = shapes

    def _read(self, name: str, buffer: Any) -> np.ndarray:
        dtype = np.dtype(self._graph.outputs[name].dtype)
        shape = buffer.get_tensor_details()["shape"]
        return buffer.read(math.prod(shape) * dtype.itemsize, np.uint8).view(dtype).reshape(shape)

    def _release(self) -> None:
        for buffers in self._buffers:
            for buffer in buffers.values():
                buffer.destroy()
        self._buffers, self._shapes = ({}, {}), None


def _placement(model: Any, log: str) -> dict[str, Any]:
    return {**parse_log(log), "is_fully_accelerated": bool(model.is_fully_accelerated())}
