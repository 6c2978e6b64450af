"""Gathers the files of a model that llama.cpp has split into NAME-00001-of-00003.gguf and so on."""

import re
from collections import Counter
from pathlib import Path

from kvrelay.common.errors import ConfigError
from kvrelay.common.model.gguf.header import GgufFile, Metadata, read_header

_PART_NAME = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf", re.DOTALL)


def part_names(name: str) -> list[str]:
    """The names of all parts, from the name of any one. A file that is not split is one part."""
    if not (match := _PART_NAME.fullmatch(name)) or not int(match[2]):
        return [name]
    stem, count = match.groups()
    return [f"{stem}-{number:05}-of-{count}.gguf" for number in range(1, int(count) + 1)]


def without_part_number(name: str) -> str:
    """The name without ".gguf", and without a part's number."""
    return match[1] if (match := _PART_NAME.fullmatch(name)) else name[: -len(".gguf")]


def read_parts(path: Path) -> tuple[tuple[GgufFile, ...], Metadata]:
    """Read the headers of the model that `path` is any part of. The first part has the metadata."""
    first = read_header(path)
    if first[1].get("split.count", 0) in (0, 1):
        return (first[0],), first[1]
    paths = [path.with_name(name) for name in part_names(path.name)]
    if len(paths) != (count := first[1]["split.count"]):
        raise ConfigError(
            f"{path} is one of {count!r:.20} parts, but its name does not say so. Give the parts "
            "their original names, which end as in -00001-of-00003.gguf."
        )
    if missing := [each for each in paths if not each.is_file()]:
        raise ConfigError(f"{missing[0]} is missing: the model is split into {count} files")
    headers = [first if each == path else read_header(each) for each in paths]
    metadata = headers[0][1]
    names = Counter(name for file, _ in headers for name in file.tensors)
    for number, (file, own) in enumerate(headers):
        if (own.get("split.no"), own.get("split.count")) != (number, count):
            raise ConfigError(f"{file.path} does not hold part {number + 1} of {count}")
    if not len(names) == names.total() == metadata.get("split.tensors.count"):
        raise ConfigError(f"the {count} parts of {path} do not come from one split of one model")
    return tuple(file for file, _ in headers), metadata
