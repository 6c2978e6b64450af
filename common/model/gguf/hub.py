"""Finds and downloads the GGUF files of a Hugging Face name such as `maker/model:Q4_K_M`.

The *tag* after the colon is a piece of a file's name, usually the quantization at its end.
`_matching` has the rules. A *part* is one file of a split model.
"""

import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

import huggingface_hub as hub

from kvrelay.common.errors import ConfigError
from kvrelay.common.model.files import hub_errors_as_config_errors, list_hub_files
from kvrelay.common.model.gguf.parts import part_names, without_part_number

_QUANTIZATION = re.compile(
    r"(?<![a-z0-9])(UD-)?([IT]?Q\d\w*|BF16|FP?16|FP?32|MXFP4\w*)(?![a-z0-9])", re.IGNORECASE
)


def find_on_hub(model: str, revision: str | None) -> tuple[Path, str]:
    """Return the first file of the model `REPOSITORY:TAG`, and its commit.

    The files are downloaded here, because the configuration and the tokenizer are inside them.
    A model that is in Hugging Face's cache needs no network.
    """
    repository, _, tag = model.partition(":")
    if cached := _find_in_cache(repository, tag, revision):
        return cached
    names = list_hub_files(repository, revision)
    matches = _matching(tag, first_parts := _first_parts(names))
    if not first_parts:
        raise ConfigError(f"{repository} has no GGUF model. Leave out :{tag} to serve safetensors.")
    if len(matches) != 1:
        problem = "several files" if matches else "no file"
        raise ConfigError(
            f"{repository} has {problem} for the tag {tag!r}. "
            f"Its tags: {', '.join(_list_tags(names))}."
        )
    parts = part_names(matches[0])
    if missing := [name for name in parts if name not in names]:
        raise ConfigError(f"{repository} lacks {missing[0]}, one of the model's {len(parts)} parts")
    with hub_errors_as_config_errors(model):
        # Ask for the first part by `revision`, so that huggingface_hub caches which commit a
        # branch names. A later start needs that record to work offline.
        first = Path(hub.hf_hub_download(repository, parts[0], revision=revision))
        commit = first.parents[parts[0].count("/")].name
        for name in parts[1:]:
            hub.hf_hub_download(repository, name, revision=commit)
    return first, commit


def refuse_untagged(repository: str, revision: str) -> None:
    """Raise an error that lists the tags, if the repository has GGUF models."""
    if tags := _list_tags(list_hub_files(repository, revision)):
        raise ConfigError(
            f"{repository} holds GGUF models. Name one by its tag, as in {repository}:{tags[0]}. "
            f"Its tags: {', '.join(tags)}."
        )


def _list_tags(names: Iterable[str]) -> list[str]:
    """For each GGUF model among a repository's files, a tag that names only that model."""
    first_parts, tags = _first_parts(names), []
    for name in first_parts:
        stem = without_part_number(name)
        choices = [match[0] for match in _QUANTIZATION.finditer(stem)][-1:]
        choices += [PurePosixPath(stem).name, stem]
        tags.append(next((tag for tag in choices if _matching(tag, first_parts) == [name]), name))
    return sorted(tags)


def _first_parts(names: Iterable[str]) -> list[str]:
    """The first file of each GGUF model. Image encoders and importance matrices are left out."""
    return sorted(
        {
            part_names(name)[0]
            for name in names
            if name.lower().endswith(".gguf")
            and not re.search(r"mmproj|(^|[/.])imatrix[^/.-]*\.gguf$", name, re.IGNORECASE)
        }
    )


def _matching(tag: str, first_parts: list[str]) -> list[str]:
    """The models that `tag` names, by the first rule that any model meets.

    In order, the tag may be a file's full name, a model's whole name, the end of that name, or a
    piece from its start or middle.
    """
    if named := [name for name in first_parts if tag in part_names(name)]:
        return named[:1]
    text = re.escape(tag)
    # An underscore may come before "Q4_K_M", but "K_M" is no tag.
    start = "(^|[-./_])" if _QUANTIZATION.fullmatch(tag) else "(^|[-./])"
    for pattern in (f"^{text}$", f"{start}{text}$", f"{start}{text}[-./]"):
        found = [
            n for n in first_parts if re.search(pattern, without_part_number(n), re.IGNORECASE)
        ]
        # "Q4_K_M" does not name "UD-Q4_K_M", which is another quantization.
        found = [name for name in found if f"ud-{tag.lower()}" not in name.lower()]
        if found:
            # Some repositories have one model both as a single file and in parts.
            is_one_model = len(set(map(without_part_number, found))) == 1
            return [min(found, key=len)] if is_one_model else found
    return []


def _find_in_cache(repository: str, tag: str, revision: str | None) -> tuple[Path, str] | None:
    try:
        # With every file ignored, the client returns the folder even though files are missing.
        found = hub.snapshot_download(
            repository, revision=revision, local_files_only=True, ignore_patterns="*"
        )
    except (OSError, ValueError):  # Not cached, or not a valid name. The download will say which.
        return None
    snapshot = Path(str(found))
    names = [path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*")]
    matches = _matching(tag, _first_parts(names))
    if len(matches) == 1 and all((snapshot / name).is_file() for name in part_names(matches[0])):
        return snapshot / matches[0], snapshot.name
    return None
