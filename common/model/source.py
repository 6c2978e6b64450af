"""Opens a model: finds its folder, and reads its configuration and its tokenizer's file.

The configuration is read without transformers, whose import would cost each worker seconds of
start-up. The tests compare the results with transformers'.
"""

import hashlib
import json
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from kvrelay.common.config.settings import ModelSettings
from kvrelay.common.errors import ConfigError
from kvrelay.common.model.config import ModelConfig
from kvrelay.common.model.files import (
    fetch_weights,
    find_model,
    is_gguf_name,
    is_hub_name,
    read_json,
    read_text,
    refuse_adapter,
)
from kvrelay.common.model.quantization import read_quantization
from kvrelay.common.model.registry import read_model_config
from kvrelay.common.model.tokenizer.definition import read_tokenizer_definition

if TYPE_CHECKING:
    from kvrelay.common.model.gguf.model import GgufModel


@dataclass(frozen=True)
class ModelSource:
    """A model that has been found and can be served. Its weights may still need downloading."""

    name: str  # As the user gave it: a folder, a GGUF file, or a name on Hugging Face.
    folder: Path  # Holds the tokenizer's files. Unless the model is GGUF, it holds the rest too.
    config: ModelConfig
    context_length: int
    # The text of tokenizer.json with any tokens that other files add, or "" without a tokenizer. It
    # is read once, because the files may be replaced while the model is being served.
    tokenizer: str = field(default="", repr=False)
    commit: str | None = None  # Set if the model comes from Hugging Face.
    gguf: "GgufModel | None" = field(default=None, repr=False)

    @property
    def path(self) -> Path:
        """The folder or file by which another process on this machine opens the same model."""
        return self.gguf.files[0].path if self.gguf else self.folder

    def fetch_weights(self) -> None:
        """Download any weights that are missing. `open_model` has downloaded a GGUF model's."""
        if not self.gguf:
            fetch_weights(self.name, self.folder)

    @property
    def vocabulary_digest(self) -> str:
        """A hash of the tokenizer's mapping from tokens to ids, or "" without a tokenizer."""
        if not self.tokenizer:
            return ""
        try:
            definition = json.loads(self.tokenizer)
            added = {token["content"]: token["id"] for token in definition.get("added_tokens", [])}
            tokens = json.dumps([definition["model"]["vocab"], added], sort_keys=True)
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            path = self.folder / "tokenizer.json"
            raise ConfigError(f"{path} is not a tokenizer: {error!r}") from error
        return hashlib.sha256(tokens.encode()).hexdigest()[:16]


def open_model(settings: ModelSettings) -> ModelSource:
    """Find the model that `settings` names, and check that it can be served."""
    gguf = None
    if is_gguf_name(settings.model):
        gguf, commit = _open_gguf(settings)
        folder, config = gguf.folder, gguf.config
        tokenizer = read_text(folder / "tokenizer.json")
    else:
        folder = find_model(settings.model, settings.revision)
        commit = folder.name if is_hub_name(settings.model) else None
        refuse_adapter(settings.model, folder)
        tokenizer = read_tokenizer_definition(folder)
        if not (tokenizer and (folder / "config.json").exists()):
            _refuse_gguf_collection(settings.model, folder, commit)
        config = read_config(folder / "config.json")
    config = replace(config, suppressed_tokens=_read_suppressed_tokens(folder, config.vocab_size))
    context_length = settings.context_length or config.max_context
    if context_length > config.max_context:
        raise ConfigError(
            f"--context-length {context_length} is more than the {config.max_context} positions "
            f"that {settings.model} supports"
        )
    return ModelSource(settings.model, folder, config, context_length, tokenizer, commit, gguf)


def _read_suppressed_tokens(folder: Path, vocab_size: int) -> tuple[int, ...]:
    """As in transformers, an id beyond the vocabulary has no effect."""
    path = folder / "generation_config.json"
    tokens = read_json(path, required=False).get("suppress_tokens") or []
    if not isinstance(tokens, list) or any(type(token) is not int or token < 0 for token in tokens):
        raise ConfigError(f"{path}: suppress_tokens must be a list of token ids")
    return tuple(sorted({token for token in tokens if token < vocab_size}))


def _open_gguf(settings: ModelSettings) -> "tuple[GgufModel, str | None]":
    """Return the model and its commit. The imports are late, as other models need none of them."""
    from kvrelay.common.model.gguf.model import open_gguf

    if is_hub_name(settings.model) and ":" in settings.model:
        from kvrelay.common.model.gguf.hub import find_on_hub

        path, commit = find_on_hub(settings.model, settings.revision)
        return open_gguf(path), commit
    if not (path := Path(settings.model).expanduser()).exists():
        raise ConfigError(
            f"the model file {settings.model} does not exist. "
            "For a GGUF model on Hugging Face, write REPOSITORY:TAG, such as maker/model:Q4_K_M."
        )
    # Links are not resolved, because a split model's other parts lie beside the link.
    return open_gguf(path.absolute()), None


def _refuse_gguf_collection(model: str, folder: Path, commit: str | None) -> None:
    """Say how to name one model, if the folder or repository holds GGUF files."""
    if commit:
        from kvrelay.common.model.gguf.hub import refuse_untagged

        refuse_untagged(model, commit)
    elif files := sorted(folder.glob("*.gguf")):
        raise ConfigError(f"{model} holds GGUF files. Name one of them, such as {files[0]}.")


def read_config(path: Path) -> ModelConfig:
    """Read a `config.json` with its family's reader. Raise `ConfigError` if it is unsupported."""
    raw = read_json(path)
    try:
        config = read_model_config(raw)
        return replace(config, quantization=read_quantization(raw, path.parent))
    except (AttributeError, TypeError, ValueError) as error:
        raise ConfigError(f"{path}: {error}") from error
