"""Recipes that make every tensor of a LiteRT graph an integer, with calibrated ranges."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from edgeproof.errors import StepError, first_line, require
from edgeproof.graphs import Graph
from flows.toolchains.litert.litert_export import EXTRA, Ranges
from flows.toolchains.protocol import Calibration

_CALIBRATED_CASES = 64


@dataclass(frozen=True)
class StaticRecipe:
    scheme: str  # ai-edge-quantizer's recipe
    percentile: float  # of the cases' extremes, at which a range ends
    room: float = 1.0  # times that, for inputs that go further


STATIC_RECIPES = {
    "int8": {
        "static": StaticRecipe("static_wi8_ai8", 100),
        "static-percentile": StaticRecipe("static_wi8_ai8", 90),
        "static-median": StaticRecipe("static_wi8_ai8", 50),
    },
    "a16w8": {"a16w8": StaticRecipe("static_wi8_ai16", 100, room=2)},
}


class Calibrator:
    """ai-edge-quantizer's own ranges are a moving average, which stays near the first case's."""

    def __init__(self, graph: Graph, calibration: Calibration) -> None:
        self._graph, self._calibration = graph, calibration

    @cached_property
    def _of_each_case(self) -> list[Ranges]:
        recipe = require("ai_edge_quantizer.recipe", EXTRA).static_wi8_ai8()
        job = require("ai_edge_quantizer.quantizer", EXTRA).Quantizer(str(self._graph.path), recipe)
        cases = self._calibration.cases
        feeds = map(self._calibration.feed, cases[:: -(-len(cases) // _CALIBRATED_CASES)])
        try:
            return [job.calibrate({self._graph.signature: [feed]}, num_threads=1) for feed in feeds]
        except (ValueError, RuntimeError, LookupError) as error:
            cause = first_line(error)
            raise StepError(
                f"ai-edge-quantizer cannot calibrate {self._graph.path}: {cause}"
            ) from error

    def ranges(self, recipe: StaticRecipe) -> Ranges:
        def end(name: str, side: str) -> np.ndarray:
            extremes = [case[name][side] for case in self._of_each_case]
            percentile = recipe.percentile if side == "max" else 100 - recipe.percentile
            return np.asarray(recipe.room * np.percentile(extremes, percentile, 0), np.float32)

        return {
            name: own | {side: end(name, side) for side in ("min", "max") if side in own}
            for name, own in self._of_each_case[0].items()
        }
