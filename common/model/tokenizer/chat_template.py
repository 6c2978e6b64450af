"""Finds the chat template of a model whose tokenizer's own files have none."""

from pathlib import Path

from kvrelay.common.errors import ConfigError
from kvrelay.common.model.files import read_json, read_text

# By `model_type`: the files in `templates/`, for models that are published without a template.
_BUILT_IN_TEMPLATES = {"deepseek_v32": "deepseek_v32.jinja"}


def find_fallback_template(folder: Path) -> str | None:
    """The template of a vision model's processor, or else a built-in one, or else None."""
    if (path := folder / "chat_template.json").exists():
        if not isinstance(template := read_json(path).get("chat_template"), str):
            raise ConfigError(f"{path}: chat_template must be the text of a Jinja template")
        return template
    model_type = read_json(folder / "config.json", required=False).get("model_type")
    return built_in_template(str(model_type))


def built_in_template(model_type: str) -> str | None:
    name = _BUILT_IN_TEMPLATES.get(model_type)
    return read_text(Path(__file__).parent / "templates" / name) if name else None
