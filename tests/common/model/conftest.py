import pytest

from tests.support.hub import running_hub


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with running_hub(tmp_path / "hub-cache", monkeypatch) as server:
        yield server
