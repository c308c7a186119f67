"""Many small cases are judged and stored in groups, with the results that each would get alone."""

import time
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from edgeproof.compare.cases import OutputOptions
from edgeproof.compare.groups import Group
from edgeproof.compare.judge import Judge
from edgeproof.compare.limits import Limits
from edgeproof.graphs import Tensor
from edgeproof.running.examination import Examination
from edgeproof.running.examine import judge_as_cost
from edgeproof.storage.packs import Packs
from support.judging import Listed, rounded
from support.proving import check, convert

CASES = 70


def examined(expected, got, meaning, grouped, as_cost=False):
    reference = Listed("y", expected)
    reference.may_be_grouped = grouped
    options, limits = OutputOptions(meanings={"y": meaning}), Limits.of("fp16", max_drop=20)
    judge = Judge({"y": Tensor("float32", None)}, reference, limits, options)
    assert any(isinstance(case, Group) for case in judge.in_groups(reference.cases)) == grouped
    outputs = {case: {"y": values} for case, values in zip(reference.cases, got, strict=True)}

    def runs(case):
        seeds = (7, 8) if case in reference.cases[::30] else ()
        return outputs[case], [{"y": rounded(outputs[case]["y"], 1e-3, seed)} for seed in seeds]

    judge.learn_noise(reference.cases[::30], runs)
    found = Examination(entries=outputs, outputs_of=outputs.get)
    judge_as_cost(judge, found) if as_cost else found.judge_all(judge)
    found.add_scores(judge)
    return found


@settings(max_examples=30, deadline=None, derandomize=True)
@given(
    st.sampled_from(["logits", "logits,axis=none", "values", "embedding"]),
    st.sampled_from([(1, 2), (3, 5), (2, 3, 4)]),
    st.sampled_from([0, 0.02, 1, np.nan]),
    st.booleans(),
    st.integers(0, 99),
)
def test_a_group_gives_each_case_its_own_figures_and_verdict(meaning, shape, fault, as_cost, seed):
    random = np.random.default_rng(seed)
    loudness = 10 ** random.uniform(-3, 1, CASES) * (np.arange(CASES) != 5)
    expected = [np.float32(size * random.standard_normal(shape)) for size in loudness]
    got = [rounded(values, 3e-4, number) for number, values in enumerate(expected)]
    got[int(np.argsort(loudness)[3])].flat[0] *= 1 + fault  # in a quiet case

    alone, grouped = (examined(expected, got, meaning, way, as_cost) for way in (False, True))
    for case, own in alone.cases.items():
        assert grouped.cases[case].passed == own.passed
        figures, own_figures = grouped.cases[case].outputs["y"], own.outputs["y"]
        assert figures.pop("shape") == own_figures.pop("shape")
        assert figures == pytest.approx(own_figures, nan_ok=True)
    assert list(map(str, grouped.whole.unexplained)) == list(map(str, alone.whole.unexplained))
    assert (grouped.whole.passed, grouped.scores) == (alone.whole.passed, alone.scores)


def many_cases():
    torch.manual_seed(0)
    return torch.nn.Linear(16, 16), list(torch.randn(200, 1, 16))


@pytest.mark.slow
def test_packed_cases_are_found_again_and_a_damaged_pack_is_run_again():
    convert("dynamic", build=many_cases)
    first = check("int8", "--max-drop=5")[2]
    folder = Path("cache/rows", first["edgeproof"]["key"][:20])
    assert not (folder / "rows").exists() and len(first["cases"]) == 200
    assert check("int8", "--max-drop=5")[2]["cases"] == first["cases"]  # with the same times

    for pack in folder.glob("packs/*.npz"):
        content = bytearray(pack.read_bytes())
        content[-400] ^= 1
        pack.write_bytes(content)
    code, finding, again = check("int8", "--max-drop=5")
    assert (code, finding) == (0, "same") and again["cases"] != first["cases"]
    assert [c["outputs"] for c in again["cases"]] == [c["outputs"] for c in first["cases"]]


def test_a_case_waits_only_seconds_for_its_pack(monkeypatch):
    packs, now = Packs(Path("packs")), time.monotonic()
    for second, case in enumerate("abcde"):
        monkeypatch.setattr(time, "monotonic", lambda second=second: now + second)
        packs.add({"id": case, "input_key": "", "control": False}, {"y": np.float32([second])})
    after_a_kill = Packs(Path("packs"))
    assert [case for case in "abcde" if after_a_kill.entry(case, "", False)] == list("abcd")
    assert after_a_kill.outputs(after_a_kill.entry("c", "", False))["y"] == [2]
