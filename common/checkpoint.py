"""A model's files: finding them, by folder or hub name, and reading the JSON among them."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from kvrelay.common.errors import ConfigError

WEIGHTS_INDEX = "model.safetensors.index.json"
_SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    WEIGHTS_INDEX,
]


def read_text(path: Path) -> str:
    """Also takes the byte-order marks that Windows editors add."""
    try:
        data = path.read_bytes()
        return data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise ConfigError(f"{path} is not UTF-8 text: {error}") from error


def read_json(path: Path, *, required: bool = True) -> dict[str, Any]:
    if not required and not path.exists():
        return {}
    try:
        content = json.loads(read_text(path))
    except ValueError as error:
        raise ConfigError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise ConfigError(f"{path} must hold a JSON object")
    return content


def weight_files(folder: Path) -> list[Path]:
    shards = read_json(folder / WEIGHTS_INDEX, required=False).get("weight_map", {})
    if not isinstance(shards, dict) or not all(isinstance(name, str) for name in shards.values()):
        raise ConfigError(f"{folder / WEIGHTS_INDEX}: weight_map must map tensors to file names")
    return [folder / name for name in sorted(set(shards.values())) or ["model.safetensors"]]


def find_model(model: str, revision: str | None) -> Path:
    """The folder with the model's configuration and tokenizer. Downloads no weights."""
    if (folder := Path(model).expanduser()).is_dir():
        return folder.resolve()
    if folder.exists():
        raise ConfigError(f"{model} is a file. Name the folder that holds config.json.")
    if model.startswith(("/", ".", "~")):
        raise ConfigError(f"the model folder {model} does not exist")
    needed = ["config.json", "tokenizer.json", "tokenizer_config.json"]
    return _snapshot(model, revision, _SMALL_FILES, lambda at: [at / name for name in needed])


def fetch_weights(model: str, folder: Path) -> None:
    """Makes sure that the folder from `find_model` holds the weights too."""
    missing = [path.name for path in weight_files(folder) if not path.is_file()]
    if missing and not Path(model).expanduser().is_dir():
        # A snapshot is named after its commit, so the weights cannot come from a newer one.
        _snapshot(model, folder.name, missing, weight_files)
    for path in weight_files(folder):
        if not path.is_file():
            raise ConfigError(f"{model} has no {path.name}. Only safetensors weights are read.")


def _snapshot(
    model: str, revision: str | None, names: list[str], needed: Callable[[Path], list[Path]]
) -> Path:
    """Asks the hub only if the local copy lacks a needed file."""
    import huggingface_hub as hub  # A model in a folder needs no hub client.

    try:
        config = hub.try_to_load_from_cache(model, "config.json", revision=revision)
        if isinstance(config, str) and all(map(Path.is_file, needed(Path(config).parent))):
            return Path(config).parent
        folder = hub.snapshot_download(model, revision=revision, allow_patterns=names)
    except Exception as error:  # The client lets its HTTP library's errors through as they are.
        cause = str(error).strip().splitlines() or [type(error).__name__]
        raise ConfigError(
            f"the model {model} is not a folder, and Hugging Face did not provide it ({cause[0]}). "
            "Check the name, --revision and the network; a gated model needs HF_TOKEN."
        ) from error
    return Path(str(folder))
