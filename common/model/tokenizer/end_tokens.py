"""Finds the tokens that end a model's reply."""

from pathlib import Path

from kvrelay.common.errors import ConfigError
from kvrelay.common.model.files import read_json


def read_eos_token_ids(folder: Path, tokenizer_eos_id: int | None) -> list[int]:
    """Every end token that the checkpoint names, in order, since its files do not always agree.

    A vision model may name its end token only in the `text_config` of its config.json.
    """
    found = {tokenizer_eos_id}
    for path in (folder / "generation_config.json", folder / "config.json"):
        settings = read_json(path, required=False)
        for section in (settings, settings.get("text_config")):
            named = section.get("eos_token_id") if isinstance(section, dict) else None
            for token in named if isinstance(named, list) else [named]:
                if token is not None and (type(token) is not int or token < 0):
                    raise ConfigError(f"{path}: eos_token_id {token!r} is not a token id")
                found.add(token)
    return sorted(token for token in found if token is not None)
