import pytest

from tuner.store.reader import Store


@pytest.fixture(params=["sqlite", "postgresql"])
def database(request, tmp_path, monkeypatch):
    """What `--db` would be given. Nothing has opened it yet."""
    monkeypatch.setenv("SPECTUNE_HOME", str(tmp_path / "home"))
    if request.param == "sqlite":
        return str(tmp_path / "a 100% odd?name.db")
    return request.getfixturevalue("postgres").database()


@pytest.fixture
def store(database):
    store = Store(database, create=True)
    yield store
    store.engine.dispose()
