"""LiteRT's Interpreter on XNNPACK, for graphs with state or with sizes that follow the values."""

import time
from pathlib import Path
from typing import Any

from edgeproof.backends.litert.delegation import delegated_share, parse_log
from edgeproof.backends.litert.verbose_log import enable_verbose_logging
from edgeproof.backends.options import RunOptions
from edgeproof.errors import StepError, require
from edgeproof.graphs import Graph
from edgeproof.storage.arrays import Arrays

litert = require("ai_edge_litert.interpreter", "litert")


class InterpretedGraph:
    def __init__(self, graph: Graph, options: RunOptions, log: Path) -> None:
        if not options.on_cpu:
            raise StepError("its state or its varying sizes need the Interpreter, and so the CPU")
        self._graph, self._threads, self._log = graph, options.threads, log
        verbose = enable_verbose_logging()
        started = time.perf_counter()
        self._interpreter: Any = self._load()
        self.facts: dict[str, Any] = {
            "load_seconds": time.perf_counter() - started,
            "logger": verbose,
            "given_back": graph.outputs_given_back,
        }

    def _load(self) -> Any:
        content = self._graph.read_section() if self._graph.section else None
        path = None if content else str(self._graph.path)
        return litert.Interpreter(path, content, num_threads=self._threads)

    def run(self, feed: Arrays) -> tuple[Arrays, float]:
        """Each case starts from the graph's first state, which only a new load restores whole."""
        interpreter = self._interpreter or self._load()
        self._interpreter = None if self._graph.stateful else interpreter
        started = time.perf_counter()
        if self._graph.signature:
            outputs = interpreter.get_signature_runner(self._graph.signature)(**feed)
        else:
            outputs = _run_unsigned(interpreter, feed)
        return outputs, time.perf_counter() - started

    def end_profile(self) -> dict[str, Any]:
        """The delegate is applied at the first run."""
        found = parse_log(self._log.read_text(encoding="utf-8", errors="replace"))
        return {"placement": {**found, "is_fully_accelerated": delegated_share(found) == 1}}

    def close(self) -> None:
        self._interpreter = None


def _run_unsigned(interpreter: Any, feed: Arrays) -> Arrays:
    places = {tensor["name"]: tensor["index"] for tensor in interpreter.get_input_details()}
    for name, values in feed.items():
        interpreter.resize_tensor_input(places[name], values.shape, strict=True)
    interpreter.allocate_tensors()
    for name, values in feed.items():
        interpreter.set_tensor(places[name], values)
    interpreter.invoke()
    return {t["name"]: interpreter.get_tensor(t["index"]) for t in interpreter.get_output_details()}
