import gc
import os

import pytest
from hypothesis import HealthCheck, settings

from support.steps import PUBLIC_DATA

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=50,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
gc.set_threshold(50_000)  # as the scripts do
os.environ.pop(
    "EDGEPROOF_TYPED", None
)  # `make test` sets it, and the tests type commands themselves
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each script would compile our code again
# Two workers share the cores, so no thread may spin.
os.environ.update(OMP_WAIT_POLICY="PASSIVE", OPENBLAS_NUM_THREADS="1")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests that need a language model exported or recorded are slow, and share a worker."""
    for item in items:
        if {"exported", "chat_model", "known_reference"}.intersection(item.fixturenames):
            item.add_marker(pytest.mark.slow)
        sweep = item.get_closest_marker("sweep")
        if sweep and not any(kept in item.name for kept in sweep.args):
            item.add_marker(pytest.mark.long)
    for item in (item for item in items if item.get_closest_marker("slow")):
        shared = next((n for n in ("default_runs", "chat_model") if n in item.fixturenames), None)
        item.add_marker(pytest.mark.xdist_group(shared or item.path.stem))


@pytest.fixture(autouse=True)
def own_working_folder(tmp_path, monkeypatch):
    """Steps write results/, logs/ and cache/ into the working folder."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def public_data():
    """Look up a public sample, or skip the test where the samples are absent."""

    def find(name):
        if not (PUBLIC_DATA / name).exists():
            pytest.skip(f"the public sample {name} is absent; set EDGEPROOF_TEST_DATA")
        return PUBLIC_DATA / name

    return find


@pytest.fixture
def default_runs(own_working_folder, tmp_path_factory, monkeypatch):
    """Work in one folder with the other tests of default models, so that each is exported once."""
    (folder := tmp_path_factory.getbasetemp() / "default runs").mkdir(exist_ok=True)
    monkeypatch.chdir(folder)
