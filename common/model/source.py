"""Opens a model: finds its folder, and reads its configuration and its tokenizer's file.

The configuration is read without transformers, whose import would cost each worker seconds of
start-up. The tests compare the results with transformers'.
"""

import hashlib
import json
from dataclasses import dataclass, field, replace
from pathlib import Path

from kvrelay.common.config.settings import ModelSettings
from kvrelay.common.errors import ConfigError
from kvrelay.common.model.config import ModelConfig
from kvrelay.common.model.files import find_model, read_json
from kvrelay.common.model.quantization import read_quantization
from kvrelay.common.model.registry import find_family
from kvrelay.common.model.tokenizer.definition import read_tokenizer_definition


@dataclass(frozen=True)
class ModelSource:
    """A model that has been found and can be served. Its weights may still need downloading."""

    name: str  # As the user gave it: a folder, or a name on Hugging Face.
    folder: Path
    config: ModelConfig
    context_length: int
    # The text of tokenizer.json with any tokens that other files add, or "" without a tokenizer. It
    # is read once, because the files may be replaced while the model is being served.
    tokenizer: str = field(default="", repr=False)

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
    folder = find_model(settings.model, settings.revision)
    config = read_config(folder / "config.json")
    context_length = settings.context_length or config.max_context
    if context_length > config.max_context:
        raise ConfigError(
            f"--context-length {context_length} is more than the {config.max_context} positions "
            f"that {settings.model} supports"
        )
    tokenizer = read_tokenizer_definition(folder)
    return ModelSource(settings.model, folder, config, context_length, tokenizer)


def read_config(path: Path) -> ModelConfig:
    """Read a `config.json` with its family's reader. Raise `ConfigError` if it is unsupported."""
    raw = read_json(path)
    try:
        config = find_family(raw).read_config(raw)
        return replace(config, quantization=read_quantization(raw, path.parent))
    except (AttributeError, TypeError, ValueError) as error:
        raise ConfigError(f"{path}: {error}") from error
