import pytest

from support.site import Site


@pytest.fixture
def site(tmp_path, cleanup, monkeypatch):
    """Stores in this process, whose bookkeeper does in milliseconds what it otherwise does in seconds."""
    monkeypatch.setattr("bridge.books.bookkeeper._ROUND_SECONDS", 0.02)
    monkeypatch.setattr("bridge.books.shift._SAVE_SECONDS", 0)
    monkeypatch.setattr("bridge.books.shift._AUDIT_SECONDS", 0)
    monkeypatch.setattr("bridge.books.bookkeeper._STANDBY_SECONDS", 0.05)
    monkeypatch.setattr("bridge.books.index.database._COMMIT_SECONDS", 0)
    monkeypatch.setattr("bridge.timing.DUTY_PING_SECONDS", 0.5)
    monkeypatch.setattr("bridge.books.waiting.PAUSE_SECONDS", 0)
    return Site(tmp_path, cleanup)
