"""What an output stands for, as far as its name and its reference values tell."""

import re
from dataclasses import dataclass

import numpy as np

from edgeproof.scale import as_rows, is_distribution, masks

LOGIT_NAME = re.compile("logit", re.IGNORECASE)
_LABEL_NAME = re.compile("score|class|label|prob", re.IGNORECASE)
_OTHER_NAME = re.compile("emb|hidden|feat|latent|pool|state|att[en]|box|coord|point", re.IGNORECASE)
_FEW_CLASSES = range(2, 17)
_LARGEST_LOGIT = 100.0


@dataclass
class Role:
    """Learned from every case of the reference. A flag holds only if each case bears it out."""

    name: str
    filled: bool = False
    floats: bool = False
    all_zero: bool = True
    distribution: bool = True
    few_classes: bool = True
    whole_numbers: bool = True
    lowest: float = 0.0
    highest: float = 0.0

    def learn(self, values: np.ndarray) -> None:
        if not values.size:
            return
        if values.dtype.kind != "f":
            self.filled = True
            self.all_zero &= values.dtype.kind in "biu" and not values.any()
            return
        rows = as_rows(values)
        signal = rows[~masks(rows)]
        self.floats = True
        self.filled |= not np.isneginf(rows).all()
        self.all_zero &= not signal.any()
        self.distribution &= is_distribution(rows)
        self.few_classes &= values.ndim == 2 and values.shape[1] in _FEW_CLASSES
        self.whole_numbers &= bool((signal == np.round(signal)).all())
        self.lowest = float(signal.min(initial=self.lowest))
        self.highest = float(signal.max(initial=self.highest))

    def looks_like_logits(self, sole_output: bool) -> bool:
        if LOGIT_NAME.search(self.name):
            return True
        if _OTHER_NAME.search(self.name) or max(self.highest, -self.lowest) > _LARGEST_LOGIT:
            return False
        named = bool(_LABEL_NAME.search(self.name))
        return named or self.distribution or (sole_output and self.few_classes)

    @property
    def holds_ids(self) -> bool:
        """Floats that carry ids. Above these, a float is a whole number by its own coarseness."""
        return self.whole_numbers and 100 < self.highest < 2**21

    @property
    def within_0_and_1(self) -> bool:
        """And not so small throughout that they are on a scale of their own."""
        return self.lowest >= 0 and 1e-4 < self.highest <= 1
