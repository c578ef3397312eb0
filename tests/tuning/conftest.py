import pytest

from rocke import _native, tuning


@pytest.fixture
def store(tmp_path, monkeypatch):
    """An empty store, which the dispatcher reads."""
    monkeypatch.setenv("ROCKE_TUNING", str(tmp_path / "my results" / "tuning.jsonl"))
    _native.reload_tuning()
    yield tuning.Store()
    monkeypatch.undo()
    _native.reload_tuning()
