"""Loads a model's tokenizer with transformers' `AutoTokenizer`, which is imported on first use.

Run as a program with a model's folder, this file prints the loaded tokenizer as a tokenizer.json.
"""

import importlib
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

from kvrelay.common.errors import ConfigError
from kvrelay.common.model.files import read_json, read_text
from kvrelay.common.model.tokenizer.chat_template import find_fallback_template

_JSON_FILES = (
    "config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
)
_TEXT_FILES = ("merges.txt", "chat_template.jinja", "additional_chat_templates/*.jinja")
_SENTENCEPIECE_FILE = "tokenizer.model"


def import_transformers_without_torch() -> None:
    """Import transformers as if torch were not installed, which saves 1.5 s and 240 MB.

    transformers can then load no model in this process, so only a program's start-up may call this.
    """
    if "torch" in sys.modules:
        return
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # "PyTorch was not found."
    sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        importlib.import_module("transformers")  # It looks for torch once, and keeps the answer.
    finally:
        del sys.modules["torch"]


def load_auto_tokenizer(folder: Path, tokenizer_json: str = "") -> Any:
    """Return the `TokenizersBackend` of the model in `folder`. The model's own code is never run.

    `tokenizer_json`, if given, is used as the text of the folder's tokenizer.json.
    """
    with tempfile.TemporaryDirectory(prefix="kvrelay-tokenizer-") as copy:
        _copy_as_utf8(folder, Path(copy), tokenizer_json)
        try:
            tokenizer = _load(Path(copy))
        except Exception as error:  # transformers and tokenizers have no narrower class.
            cause = " ".join(str(error).replace(copy, str(folder)).split())
            raise ConfigError(
                f"the tokenizer in {folder} is missing or malformed: {cause:.500}"
            ) from error
    tokenizer.chat_template = tokenizer.chat_template or find_fallback_template(folder)
    return tokenizer


def _load(folder: Path) -> Any:
    import transformers

    options: dict[str, Any] = {"local_files_only": True, "trust_remote_code": False}
    try:
        tokenizer: Any = transformers.AutoTokenizer.from_pretrained(folder, **options)
        tokenizer.backend_tokenizer.encode("A sample: é 世")
    except Exception:
        # The class that transformers chose is the model's own code, or does not fit the vocabulary.
        # tokenizer.json describes a whole tokenizer without any class.
        if not (folder / "tokenizer.json").exists():
            raise
        tokenizer = transformers.TokenizersBackend.from_pretrained(folder, **options)
    return tokenizer


def _copy_as_utf8(folder: Path, copy: Path, tokenizer_json: str) -> None:
    """Copy the tokenizer's files, since transformers cannot read one with a byte-order mark."""
    if not tokenizer_json and (folder / "tokenizer.json").exists():
        tokenizer_json = read_text(folder / "tokenizer.json")
    if tokenizer_json:
        (copy / "tokenizer.json").write_text(tokenizer_json, "utf-8")
    for name in _JSON_FILES:
        read_json(folder / name, required=False)  # Its error names the file, unlike transformers'.
    for path in (path for pattern in _JSON_FILES + _TEXT_FILES for path in folder.glob(pattern)):
        target = copy / path.relative_to(folder)
        target.parent.mkdir(exist_ok=True)
        target.write_text(read_text(path), "utf-8")
    if (folder / _SENTENCEPIECE_FILE).exists():
        (copy / _SENTENCEPIECE_FILE).symlink_to((folder / _SENTENCEPIECE_FILE).resolve())


if __name__ == "__main__":
    import_transformers_without_torch()
    try:
        loaded = load_auto_tokenizer(Path(sys.argv[1]))
    except ConfigError as failure:
        sys.exit(str(failure))
    sys.stdout.buffer.write(loaded.backend_tokenizer.to_str().encode())
