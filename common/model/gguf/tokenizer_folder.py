"""Keeps a GGUF model's rebuilt tokenizer files in the user's cache, for `AutoTokenizer` to load.

The folder has no config.json. With one, transformers would replace the tokenizer's steps by those
that are usual for the model's family.
"""

import atexit
import functools
import json
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

import xxhash

from kvrelay.common.errors import ConfigError
from kvrelay.common.machine import cache_folder
from kvrelay.common.model.gguf.header import GgufFile, Metadata
from kvrelay.common.model.gguf.tokenizer import TOKENIZER_FILES, translate_tokenizer
from kvrelay.common.model.tokenizer.chat_template import built_in_template

_CODE_DIGEST = xxhash.xxh3_128_digest(
    b"".join(source.read_bytes() for source in sorted(Path(__file__).parent.glob("*.py")))
)


def tokenizer_folder(first_part: GgufFile, metadata: Metadata, family: str) -> Path:
    """Return the folder with the model's `TOKENIZER_FILES`, and write them if they are missing."""
    built_in = built_in_template(family) or ""
    # The folder's name covers all that the files depend on.
    name = xxhash.xxh3_128_hexdigest(_CODE_DIGEST + (first_part.header_digest + built_in).encode())
    folder = cache_folder() / "kvrelay" / "gguf" / name
    if all(os.access(folder / file, os.R_OK) for file in TOKENIZER_FILES):
        return folder
    contents = translate_tokenizer({"tokenizer.chat_template": built_in} | metadata)
    try:
        return _write_files(folder, contents)
    except OSError:  # The cache only saves time, so a home that cannot be written is no error.
        pass
    try:
        return _write_files(_temporary_folder() / name, contents)
    except OSError as error:
        raise ConfigError(
            f"cannot write the tokenizer of {first_part.path} to {folder} or to a temporary folder "
            f"({error.strerror}). Set XDG_CACHE_HOME to a folder that can be written."
        ) from error


def _write_files(folder: Path, contents: dict[str, dict[str, Any]]) -> Path:
    """Write each file whole or not at all. Programs that start together write the same bytes."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as staging:
        for name, content in contents.items():
            with (staged := Path(staging, name)).open("w", encoding="utf-8") as file:
                file.write(json.dumps(content, ensure_ascii=False))
                file.flush()
                os.fsync(file.fileno())
            staged.replace(folder / name)
    return folder


@functools.cache
def _temporary_folder() -> Path:
    folder = tempfile.mkdtemp(prefix="kvrelay-gguf-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)
