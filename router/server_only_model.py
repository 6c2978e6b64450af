"""A model that kvrelay's own workers cannot run, but that other engines' servers serve.

The router needs only such a model's tokenizer and two numbers of its `config.json`.
"""

import logging
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from kvrelay.common.config.settings import ModelSettings
from kvrelay.common.errors import ConfigError
from kvrelay.common.model.files import find_model, is_gguf_name, read_json
from kvrelay.common.model.source import ModelSource, open_model
from kvrelay.common.model.tokenizer.definition import read_tokenizer_definition

logger = logging.getLogger(__name__)


class _Sizes(msgspec.Struct):
    vocab_size: int
    max_position_embeddings: int | None = None


@dataclass(frozen=True)
class ServerOnlyModel:
    """The fields of a `ModelSource` that a router reads."""

    name: str
    folder: Path
    config: _Sizes
    context_length: int
    tokenizer: str = field(repr=False)


RouterModel = ModelSource | ServerOnlyModel


def open_model_for_servers(settings: ModelSettings) -> RouterModel:
    """Like `open_model`, but also open a family, a quantization or a context that kvrelay lacks."""
    try:
        return open_model(settings)
    except ConfigError as error:
        if is_gguf_name(settings.model):
            raise
        folder = find_model(settings.model, settings.revision)
        if not (tokenizer := read_tokenizer_definition(folder)):
            raise
        raw = read_json(folder / "config.json")
        try:
            sizes = msgspec.convert(raw.get("text_config") or raw, _Sizes)
        except msgspec.ValidationError:
            raise error from None
        if not (context_length := settings.context_length or sizes.max_position_embeddings):
            raise ConfigError(
                f"{settings.model} names no context. Give --context-length."
            ) from None
        logger.info("only other engines' servers can be workers, because: %s", error)
        return ServerOnlyModel(settings.model, folder, sizes, context_length, tokenizer)
