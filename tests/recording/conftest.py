import pytest


@pytest.fixture
def torch():
    module = pytest.importorskip("torch")
    module.set_num_threads(1)
    module.manual_seed(0)
    return module


@pytest.fixture
def ref(tmp_path):
    return tmp_path / "the reference"


@pytest.fixture
def port(tmp_path):
    return tmp_path / "port"
