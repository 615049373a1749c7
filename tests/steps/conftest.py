import pytest


@pytest.fixture
def ref(tmp_path):
    return tmp_path / "the reference"


@pytest.fixture
def port(tmp_path):
    return tmp_path / "port"
