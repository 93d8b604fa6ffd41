import pytest


@pytest.fixture(autouse=True)
def _own_cache(monkeypatch, tmp_path):
    """These tests force choices that the cache's key knows nothing of."""
    monkeypatch.setenv("WELDNN_CACHE_DIR", str(tmp_path / "cache"))
