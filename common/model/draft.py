"""Opens `--speculative-draft-model-path`, and checks that it can draft for the served model."""

from kvrelay.common.config.settings import EngineSettings, ModelSettings
from kvrelay.common.errors import ConfigError
from kvrelay.common.model.source import ModelSource, open_model

# Models of one family pad their vocabularies differently, and some add a few tokens at the end.
_MAX_UNSHARED_TOKENS = 1024


def open_draft_model(target: ModelSource, settings: EngineSettings) -> ModelSource | None:
    """The draft model for `target`, or None if the flags ask for none. Reads no weights."""
    name = settings.speculative_draft_model_path
    if not name or settings.speculative_algorithm in ("off", "ngram"):
        return None
    try:
        draft = open_model(ModelSettings(name))
        if draft.config.recurrent:
            raise ConfigError(
                f"{name} has recurrent layers, whose state cannot forget a rejected token"
            )
        _check_same_vocabulary(target, draft)
    except ConfigError as error:
        raise ConfigError(f"--speculative-draft-model-path: {error}") from error
    return draft


def _check_same_vocabulary(target: ModelSource, draft: ModelSource) -> None:
    ours, theirs = _tokens_by_id(target), _tokens_by_id(draft)
    problem = f"{draft.name} has another vocabulary than {target.name}"
    advice = "Name a smaller model of the same family."
    # Without a tokenizer, a model's vocabulary size comes from its configuration.
    sizes = len(theirs) or draft.config.vocab_size, len(ours) or target.config.vocab_size
    if abs(sizes[0] - sizes[1]) > _MAX_UNSHARED_TOKENS:
        raise ConfigError(f"{problem}: it has {sizes[0]} tokens, not {sizes[1]}. {advice}")
    if different := [id_ for id_, text in ours.items() if theirs.get(id_, text) != text]:
        id_ = min(different)
        raise ConfigError(
            f"{problem}: its token {id_} is {theirs[id_]!r}, not {ours[id_]!r}. {advice}"
        )


def _tokens_by_id(source: ModelSource) -> dict[int, str]:
    if not source.tokenizer:
        return {}
    from tokenizers import Tokenizer  # Imported late, since the engine must run without it.

    try:
        tokenizer = Tokenizer.from_str(source.tokenizer)
    except Exception as error:  # The library raises no narrower type.
        raise ConfigError(f"the tokenizer of {source.name} cannot be read: {error}") from error
    return {id_: text for text, id_ in tokenizer.get_vocab(with_added_tokens=True).items()}
