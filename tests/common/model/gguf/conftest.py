import pytest

from kvrelay.common.model.gguf import tokenizer_folder


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """Keeps the rebuilt tokenizers out of the user's cache."""
    monkeypatch.setattr(tokenizer_folder, "cache_folder", lambda: tmp_path / "cache")
    return tmp_path / "cache"
