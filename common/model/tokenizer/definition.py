"""Reads a tokenizer's *definition*: a tokenizer.json with all the tokens that transformers loads.

Nearly always that is the folder's own tokenizer.json. But other files may add tokens to it, and
older models have only a SentencePiece model, or a vocabulary and its merges. transformers then
writes the definition in a child process, so that a worker does not have to import transformers.
"""

import json
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kvrelay.common.errors import ConfigError
from kvrelay.common.model.files import read_json, read_text

_TIMEOUT_S = 120


def read_tokenizer_definition(folder: Path) -> str:
    """Return the text of the definition, or "" if the folder has no tokenizer."""
    if (path := folder / "tokenizer.json").exists():
        text = read_text(path)
        return _export_with_transformers(folder) if _lacks_tokens(text, folder) else text
    has_vocabulary = any((folder / name).exists() for name in ("tokenizer.model", "vocab.json"))
    return _export_with_transformers(folder) if has_vocabulary else ""


def _lacks_tokens(tokenizer_json: str, folder: Path) -> bool:
    """Whether the folder's other files add a token to tokenizer.json, or make one special."""
    try:
        added = json.loads(tokenizer_json).get("added_tokens", [])
        is_special = {token["content"]: token["special"] for token in added}
        return any(
            text not in is_special or (special and not is_special[text])
            for text, special in _declared_tokens(folder)
        )
    except (AttributeError, LookupError, TypeError, ValueError):
        return False  # A file is malformed, which the router reports when it loads the tokenizer.


def _declared_tokens(folder: Path) -> Iterator[tuple[str, bool]]:
    """Each token that a file other than tokenizer.json declares, and whether it is special."""
    for text in read_json(folder / "added_tokens.json", required=False):
        yield text, False
    for name in ("tokenizer_config.json", "special_tokens_map.json"):
        for key, value in read_json(folder / name, required=False).items():
            if not isinstance(value, str | list | dict):  # Such as `"add_bos_token": true`.
                continue
            if key == "added_tokens_decoder":
                yield from (
                    (each["content"], each.get("special", False)) for each in _as_list(value)
                )
            elif key.endswith(("_token", "_special_tokens")):
                for token in _as_list([value] if key.endswith("_token") else value):
                    yield token if isinstance(token, str) else token["content"], True


def _as_list(tokens: Any) -> list[Any]:
    return list(tokens.values() if isinstance(tokens, dict) else tokens)


def _export_with_transformers(folder: Path) -> str:
    command = [sys.executable, "-P", "-m", f"{__package__}.auto", str(folder)]
    try:
        child = subprocess.run(command, capture_output=True, timeout=_TIMEOUT_S, encoding="utf-8")
    except subprocess.TimeoutExpired:
        raise ConfigError(f"the tokenizer in {folder} did not load in {_TIMEOUT_S} s") from None
    if child.returncode:
        last_line = child.stderr.strip().rpartition("\n")[2]
        raise ConfigError(last_line or f"loading the tokenizer in {folder} was interrupted")
    return child.stdout
