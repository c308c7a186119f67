"""Judge arrays in process, with nudged copies that move them by as much as a test wants."""

from pathlib import Path

import numpy as np

from edgeproof.compare.cases import Cases, OutputOptions
from edgeproof.compare.judge import Judge
from edgeproof.compare.limits import Limits
from edgeproof.graphs import Tensor
from edgeproof.running.examination import Examination


class Listed(Cases):
    def __init__(self, name, outputs, inputs=None, rounding=None):
        self.path, self.output_names = Path("reference.npz"), [name]
        self._outputs = {f"c{place}": values for place, values in enumerate(outputs)}
        self.cases, self._inputs, self._rounding = list(self._outputs), inputs or {}, rounding

    def output(self, case, name):
        return self._outputs[case]

    def inputs(self, case):
        return self._inputs

    def rounding(self, case, name):
        return self._rounding


def changed(values, index, value):
    values = np.array(values)
    values[index] = value
    return values


def rounded(values, noise, seed):
    """Each value off by about `noise` of its own size."""
    if values.dtype.kind != "f":
        return values
    draws = np.random.default_rng(1000 + seed).standard_normal(values.shape)
    return (values * (1 + noise * draws)).astype(values.dtype)


def judge_of(expected, got):
    return Judge({"y": Tensor(str(got[0].dtype), None)}, Listed("y", expected), Limits.of("fp32"))


def judged(
    expected, got, precision="fp32", name="y", *, noise=None, tensor=None, meaning=None,
    logits=None, inputs=None, rounding=None, **limits,
):  # fmt: skip
    """`expected` and `got` hold an array for each case. With no `noise`, fixed limits decide."""
    cases = Listed(name, expected, inputs, rounding)
    options = OutputOptions(logits, meanings={name: meaning} if meaning else {})
    tensors = {name: Tensor(str(got[0].dtype), None, **tensor or {})}
    judge = Judge(tensors, cases, Limits.of(precision, **limits), options)
    outputs = dict(zip(cases.cases, got, strict=True))

    def runs(case):
        own = outputs[case]
        return {name: own}, [{name: rounded(own, noise, seed)} for seed in range(101, 109)]

    if noise is not None:
        judge.learn_noise(cases.cases, runs)
    compared = ((case, judge.compare(case, {name: values})) for case, values in outputs.items())
    return Examination().take(judge, compared)
