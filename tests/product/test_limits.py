"""Input past a stated limit is refused at once, with far less memory than it asks for."""

import io
import resource
import zipfile
from pathlib import Path

import numpy as np
import pytest

from support.graphs import random_values, table_graph
from support.steps import last_line, run_script


def capped(*words):
    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (200 << 20, 200 << 20))

    return run_script(*words, preexec_fn=cap, env={"OPENBLAS_NUM_THREADS": "1"}, timeout=60)


def sparse(name, size):
    Path(name).parent.mkdir(exist_ok=True)
    with open(name, "wb") as stream:
        stream.truncate(size)


@pytest.mark.parametrize("values, said", [(1 << 40, "over 4 GiB"), (1 << 29, "cut short")])
def test_an_array_that_announces_more_than_it_holds(values, said):
    table_graph("model.onnx", y=random_values(2, 3))
    header, announced = io.BytesIO(), {"descr": "<f4", "fortran_order": False, "shape": (values,)}
    np.lib.format.write_array_header_1_0(header, announced)
    np.savez("reference.npz", index=0)
    with zipfile.ZipFile("reference.npz", "a") as archive:
        archive.writestr("y.npy", header.getvalue())
    files = "--graph=model.onnx", "--reference=reference.npz", "--report=r.json"
    result = capped("check_graph.py", *files)
    assert result.returncode == 2 and said in last_line(result)


def test_a_manifest_that_is_too_large_or_too_deep():
    sparse("bundle/manifest.json", 1 << 32)
    assert "over the limit of 256 MiB" in last_line(capped("verify_bundle.py", "bundle"))
    Path("bundle/manifest.json").write_text("[" * 10**6)
    assert "nested deeper than 100" in last_line(capped("verify_bundle.py", "bundle"))


@pytest.mark.slow
def test_texts_that_are_too_large():
    sparse("texts.txt", 1 << 32)
    assert "over the limit of 256 MiB" in last_line(capped("record_rows.py", "--records=texts.txt"))
