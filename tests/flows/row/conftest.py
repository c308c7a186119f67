import pytest

from support.row_rig import Rig


@pytest.fixture
def rig(tmp_path):
    return Rig(tmp_path / "lab")
