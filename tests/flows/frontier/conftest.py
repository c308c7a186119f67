import pytest

from support.frontier import Site, save_tokenizer, token_rows


@pytest.fixture
def site(tmp_path):
    return Site(tmp_path / "site")


@pytest.fixture
def passed(site):
    """A site whose last run was a PASS."""
    assert site.both(token_rows()).returncode == 0
    return site


@pytest.fixture(scope="session")
def tokenizer(tmp_path_factory):
    return save_tokenizer(tmp_path_factory.mktemp("tiny-tokenizer"))
