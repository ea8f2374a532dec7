import pytest


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    """An empty folder, where Minari keeps its datasets."""
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    return tmp_path
