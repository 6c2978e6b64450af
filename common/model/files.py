"""Finds a model's files, in a folder or on Hugging Face, and reads the text and JSON among them."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kvrelay.common.errors import ConfigError

WEIGHTS_INDEX = "model.safetensors.index.json"
# The files in which older checkpoints declare their quantization, and the method of each.
QUANTIZATION_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}
_SINGLE_FILE = "model.safetensors"
_ADAPTER_CONFIG = "adapter_config.json"
_HUB_TIMEOUT_S = 30
_SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/tool_use.jinja",
    *("added_tokens.json", "tokenizer.model", "vocab.json", "merges.txt"),
    _ADAPTER_CONFIG,
    WEIGHTS_INDEX,
    *QUANTIZATION_FILES,
]


def read_text(path: Path) -> str:
    """Read a text file in UTF-8, or in an encoding that its byte-order mark names."""
    try:
        data = path.read_bytes()
        return data.decode(json.detect_encoding(data))
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise ConfigError(f"{path} is not UTF-8 text: {error}") from error


def read_json(path: Path, *, required: bool = True) -> dict[str, Any]:
    """Read a JSON object. A missing file that is not `required` reads as an empty object."""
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
    """The safetensors files that the model consists of, whether or not they are downloaded."""
    if (folder / _SINGLE_FILE).is_file():  # As in transformers, it overrules a leftover index.
        return [folder / _SINGLE_FILE]
    shards = read_json(folder / WEIGHTS_INDEX, required=False).get("weight_map", {})
    if not isinstance(shards, dict) or not all(isinstance(name, str) for name in shards.values()):
        raise ConfigError(f"{folder / WEIGHTS_INDEX}: weight_map must map tensors to file names")
    return [folder / name for name in sorted(set(shards.values())) or [_SINGLE_FILE]]


def is_gguf_name(model: str) -> bool:
    """Whether `model` names a GGUF file, or has the form `REPOSITORY:TAG`."""
    if (path := Path(model).expanduser()).is_dir():
        return False
    if not path.is_file():
        return ":" in model or model.lower().endswith(".gguf")
    with contextlib.suppress(OSError), path.open("rb") as file:
        if file.read(4) == b"GGUF":  # Some programs store GGUF files under other names.
            return True
    return path.suffix.lower() == ".gguf"


def is_hub_name(model: str) -> bool:
    return not Path(model).expanduser().exists() and not model.startswith(("/", ".", "~"))


def find_model(model: str, revision: str | None) -> Path:
    """Return the folder with the model's configuration and tokenizer. Download no weights."""
    if (folder := Path(model).expanduser()).is_dir():
        return folder.resolve()
    if folder.exists():
        raise ConfigError(f"{model} is a file. Name a GGUF file, or the folder with config.json.")
    if model.startswith(("/", ".", "~")):
        raise ConfigError(f"the model folder {model} does not exist")
    return _find_on_hub(model, revision)


def fetch_weights(model: str, folder: Path) -> None:
    """Download whichever weights are missing from the folder that `find_model` returned."""
    missing = [path.name for path in weight_files(folder) if not path.is_file()]
    if missing and not Path(model).expanduser().is_dir():
        if _SINGLE_FILE not in missing and _SINGLE_FILE in list_hub_files(model, folder.name):
            missing = [_SINGLE_FILE]  # The index is left over from an earlier save.
        # The folder's name is its commit, so the weights come from the same commit as the config.
        _download(model, folder.name, missing)
    for path in weight_files(folder):
        if not path.is_file():
            raise ConfigError(
                f"{model} has no {path.name}. Only safetensors weights are read from a folder. "
                "For GGUF weights, name the file, or write REPOSITORY:TAG."
            )


def refuse_adapter(model: str, folder: Path) -> None:
    """Raise if the folder has a LoRA adapter, which transformers would apply and we would not."""
    if (folder / _ADAPTER_CONFIG).exists():
        raise ConfigError(
            f"{model} holds a LoRA adapter ({_ADAPTER_CONFIG}), and adapters are not applied. "
            "Merge it into its base model with PEFT's merge_and_unload(), save the result to a new "
            "folder, and serve that folder. If the weights are merged already, remove the adapter."
        )


def list_hub_files(repository: str, revision: str | None) -> list[str]:
    """The path of each file that a repository on Hugging Face has."""
    import huggingface_hub as hub

    with hub_errors_as_config_errors(repository):
        info = hub.HfApi().model_info(repository, revision=revision, timeout=_HUB_TIMEOUT_S)
    return [sibling.rfilename for sibling in info.siblings or []]


def _find_on_hub(model: str, revision: str | None) -> Path:
    """Return the model's folder in Hugging Face's cache, and download any missing small files.

    Another program may have cached only those files that it needed.
    """
    import huggingface_hub as hub  # Imported late, since a model in a folder does not need it.
    from huggingface_hub.utils.tqdm import disable_progress_bars

    with hub_errors_as_config_errors(model):
        # For each file: its path, a sentinel if the model has no such file, or None if not cached.
        cached = {n: hub.try_to_load_from_cache(model, n, revision=revision) for n in _SMALL_FILES}
    if not isinstance(config := cached["config.json"], str):
        return _download(model, revision, _SMALL_FILES)
    folder = Path(config).parent
    if (folder / _SINGLE_FILE).is_file():
        del cached[WEIGHTS_INDEX]
    if None not in cached.values():
        return folder
    with disable_progress_bars():  # Nearly always there is nothing to fetch.
        return _download(model, folder.name, _SMALL_FILES)


def _download(model: str, revision: str | None, names: list[str]) -> Path:
    """Download those of the named files that the commit has, and return their folder."""
    import huggingface_hub as hub

    with hub_errors_as_config_errors(model):
        return Path(str(hub.snapshot_download(model, revision=revision, allow_patterns=names)))


@contextlib.contextmanager
def hub_errors_as_config_errors(model: str) -> Iterator[None]:
    """Turn any failure of Hugging Face's client into a `ConfigError` of one line."""
    try:
        yield
    except Exception as error:  # The client lets its HTTP library's errors through as they are.
        cause = str(error).strip().splitlines() or [type(error).__name__]
        raise ConfigError(
            f"the model {model} is not a folder, and Hugging Face did not provide it ({cause[0]}). "
            "Check the name, --revision and the network; a gated model needs HF_TOKEN."
        ) from error
