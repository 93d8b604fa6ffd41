import pytest


@pytest.fixture
def cache_folder(tmp_path, monkeypatch):
    """An empty cache for one test."""
    monkeypatch.setenv("WELDNN_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"
