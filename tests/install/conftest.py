import pytest

from tests.install.support import copy_source


@pytest.fixture(autouse=True)
def outside_the_checkout(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.setenv("LIFTMQ_RUN_DIR", str(tmp_path / "run"))


@pytest.fixture
def source(tmp_path):
    return copy_source(tmp_path / "source")
