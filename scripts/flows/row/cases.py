"""A ref/ folder as cases for the judge, with each record's own rounding where it is known."""

from contextlib import suppress
from dataclasses import astuple
from functools import cached_property, lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from edgeproof.compare.cases import Cases
from edgeproof.compare.judge import Judge
from edgeproof.compare.limits import PREFILL
from edgeproof.compare.noise import Rounding
from edgeproof.compare.reference import stored_rounding
from edgeproof.console import say
from edgeproof.errors import StepError
from edgeproof.graphs import Tensor
from edgeproof.steps.step import Step
from edgeproof.storage import strict_json
from edgeproof.storage.keys import code_key, content_key
from flows.row.records import FLOAT64_RUNS, Record, Records
from flows.row.torch_model import TorchModel
from flows.sources.checkpoints import Source

HIDDEN = {"hidden": Tensor("float32", None)}


class RecordCases(Cases):
    def __init__(
        self, step: Step, records: Records, model: Source, runs_torch: bool = True
    ) -> None:
        self.path, self.output_names = records.folder.listing, list(HIDDEN)
        self.cases = [record.id for record in records.fitting]
        self.records = {r.id: r for r in [*records.fitting, *(a.base for a in records.red_arms)]}
        # Only a model that we recorded from is known to be whole, and to load.
        self._step, self._source = step, model if records.model and runs_torch else None
        self._hidden = lru_cache(1)(lambda case: self.records[case].hidden())
        self._rounding: dict[str, Rounding | None] = {}

    def judge(self, precision: str) -> Judge:
        return Judge(HIDDEN, self, PREFILL[precision])

    def output(self, case: str, name: str) -> np.ndarray:
        return self._hidden(case)

    def where(self, case: str, name: str) -> str:
        text = self.records[case].text
        return f"record {case}" + (f" ({text!r})" if text else "")

    def stated_meaning(self, name: str) -> dict[str, Any]:
        return {"kind": "embedding"}

    def rounding(self, case: str, name: str) -> Rounding | None:
        if case not in self._rounding:
            record = self.records[case]
            self._rounding[case] = record.rounding()
            if not self._rounding[case] and (self._step.root / FLOAT64_RUNS).is_dir():
                with suppress(StepError):
                    self._rounding[case] = stored_rounding(
                        strict_json.read_cached(self._kept_in(record))
                    )
        return self._rounding[case]

    def run_in_float64(self, case: str) -> bool:
        if self.rounding(case, "hidden") or not self._model:
            return False
        record = self.records[case]
        say(f"running {case} in float64, to see how far PyTorch's own rounding moves it")
        (found,) = self._model.own_rounding([record.ids]) or [Rounding()]
        strict_json.write_cached(self._kept_in(record), {"rounding": astuple(found)})
        self._rounding[case] = found
        return True

    def _kept_in(self, record: Record) -> Path:
        key = content_key(ids=record.ids, hidden=self._hidden(record.id), code=code_key())
        return self._step.root / FLOAT64_RUNS / f"{key[:32]}.json"

    @cached_property
    def _model(self) -> TorchModel | None:
        if self._source and find_spec("torch") and find_spec("transformers"):
            with suppress(StepError, OSError):
                if (model := TorchModel(self._step, self._source)).decoder:
                    return model
        if self._source:
            self._step.notes.append(
                "PyTorch is not here to show its own rounding on the failing records. If they "
                "miss narrowly, run merge_parts.py on the machine that recorded them."
            )
        return None
