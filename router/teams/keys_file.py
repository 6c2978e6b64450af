"""Parses `--api-keys-file`: YAML that maps each team's name to its key and limits.

Any text in a broken file may be a key, even the text in the place of a name. So an error gives a
line's number, and never quotes the file.
"""

import difflib
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml

from kvrelay.common.errors import ConfigError
from kvrelay.router.teams.team import DEFAULT_TEAM, Team

MAX_FILE_BYTES = 1 << 20
MAX_TEAMS = 1024
_MAX_LIMIT = 10**12
_NAME = re.compile(r"\w[\w.@-]{0,63}")
_NAME_RULE = "1 to 64 letters, digits and _.@-, and start with a letter, a digit or _"
_KEY = re.compile(r"[!-~]{1,512}")
_EXAMPLE = "as in `search: {key: KEY}`"
_TAG_PREFIX = "tag:yaml.org,2002:"


class _NodeError(Exception):
    """A mistake at one node of the file."""

    def __init__(self, node: yaml.Node, cause: str) -> None:
        super().__init__(cause)
        self.line = node.start_mark.line + 1


def read_keys_file(path: Path) -> bytes:
    """The file's bytes. The path is resolved anew, so a swap of a symlink counts as a change."""
    try:
        if path.exists() and not path.is_file():  # Opening a pipe could block for ever.
            raise ConfigError(f"--api-keys-file {path} is not a regular file")
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"cannot read --api-keys-file {path}: {error.strerror}") from None
    if len(data) > MAX_FILE_BYTES:
        raise ConfigError(f"--api-keys-file {path} is over {MAX_FILE_BYTES >> 20} MiB")
    return data


def parse_keys_file(
    path: Path, data: bytes, other_secrets: Mapping[str, str | None]
) -> dict[str, Team]:
    """Return each key's team, or raise `ConfigError` for the first mistake in `data`.

    `other_secrets` has the router's own keys by flag. No team's key may equal one of them.
    """
    try:
        root = yaml.compose(data, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        cause = "it is not YAML. Indent with spaces, and put quotes round a key with punctuation"
        raise ConfigError(f"{path}:{line}: {cause}") from None
    except (yaml.YAMLError, RecursionError, ValueError, OverflowError):  # As for "\U00999999".
        raise ConfigError(f"{path} is not YAML in UTF-8 or UTF-16") from None
    if not isinstance(root, yaml.MappingNode) or not root.value:
        raise ConfigError(f"{path} names no team. Give each team's name and key, {_EXAMPLE}")
    if len(root.value) > MAX_TEAMS:
        raise ConfigError(f"{path} has over {MAX_TEAMS} teams")
    try:
        return _teams_by_key(root, other_secrets)
    except _NodeError as error:
        raise ConfigError(f"{path}:{error.line}: {error}") from None


def _teams_by_key(
    root: yaml.MappingNode, other_secrets: Mapping[str, str | None]
) -> dict[str, Team]:
    teams: dict[str, Team] = {}
    key_owners = {secret: flag for flag, secret in other_secrets.items() if secret}
    for name, name_node, entry in _entries(root):
        if not _NAME.fullmatch(name):
            raise _NodeError(name_node, f"a team's name must have {_NAME_RULE}")
        if name == DEFAULT_TEAM.name and other_secrets.get("--api-key"):
            raise _NodeError(name_node, f"{name} is the name of --api-key's team. Choose another")
        fields = _read_fields(name_node, entry)
        shared = fields.get("shared-cache")
        team = Team(
            name,
            fields.get("max-concurrent-requests"),
            fields.get("tokens-per-minute"),
            f"shared:{shared}" if shared else f"own:{name}",
        )
        for key, node in fields["key"]:
            if key in key_owners:
                raise _NodeError(node, f"this key must differ from {key_owners[key]}")
            key_owners[key], teams[key] = f"the key on line {node.start_mark.line + 1}", team
    return teams


def _read_fields(name_node: yaml.Node, entry: yaml.Node) -> dict[str, Any]:
    """Parse the fields of one team."""
    if not isinstance(entry, yaml.MappingNode):
        raise _NodeError(name_node, f"a team's name must be followed by its fields, {_EXAMPLE}")
    fields = {}
    for field, field_node, node in _entries(entry):
        if field not in _FIELD_PARSERS:
            close = difflib.get_close_matches(field, _FIELD_PARSERS, 1)
            hint = f"Did you mean {close[0]}?" if close else f"Use {', '.join(_FIELD_PARSERS)}"
            raise _NodeError(field_node, f"a team has no such field. {hint}")
        fields[field] = _FIELD_PARSERS[field](node)
    if "key" not in fields:
        raise _NodeError(name_node, "this team has no key")
    return fields


def _entries(mapping: yaml.MappingNode) -> Iterator[tuple[str, yaml.Node, yaml.Node]]:
    """Yield (name, name's node, value's node). Raises on a repeated name, which PyYAML allows."""
    lines: dict[str, int] = {}
    for name_node, node in mapping.value:
        name = _text(name_node)
        if name.replace("_", "-") in _FIELD_PARSERS:
            name = name.replace("_", "-")
        if name in lines:
            raise _NodeError(name_node, f"this name is on line {lines[name]} already")
        lines[name] = name_node.start_mark.line + 1
        yield name, name_node, node


def _text(node: yaml.Node) -> str:
    """A value's text as written, because YAML would turn the key `0123` into the number 83."""
    if not isinstance(node, yaml.ScalarNode):
        raise _NodeError(node, "this must be a single value")
    if node.tag == f"{_TAG_PREFIX}null" or not node.tag.startswith(_TAG_PREFIX):
        raise _NodeError(node, "a value is missing. Put quotes round one that starts with # & or !")
    return str(node.value)


def _parse_keys(node: yaml.Node) -> list[tuple[str, yaml.Node]]:
    """One key, or a list of them, so that a team can move to a new key while the old one works."""
    nodes = node.value if isinstance(node, yaml.SequenceNode) and node.value else [node]
    for each in nodes:
        if not _KEY.fullmatch(_text(each)):
            raise _NodeError(each, "a key must have 1 to 512 ASCII characters, and no blank")
    return [(_text(each), each) for each in nodes]


def _parse_limit(node: yaml.Node) -> int:
    digits = _text(node).replace("_", "")
    if not re.fullmatch(r"[0-9]{1,13}", digits) or not 1 <= int(digits) <= _MAX_LIMIT:
        cause = "a limit must be a whole number from 1 to 10^12, in digits alone"
        raise _NodeError(node, f"{cause}. For no limit, leave the field out")
    return int(digits)


def _parse_cache_name(node: yaml.Node) -> str:
    # If `false` were a name, all the teams that write `shared-cache: false` would share one cache.
    name = _text(node)
    if name.lower() in ("true", "false", "yes", "no", "on", "off", "none", "0", "1"):
        cause = "shared-cache takes a name: the teams that give the same name share cached pages"
        raise _NodeError(node, f"{cause}. To share none, leave the field out")
    if not _NAME.fullmatch(name):
        raise _NodeError(node, f"the name of a shared cache must have {_NAME_RULE}")
    return name


_FIELD_PARSERS: dict[str, Callable[[yaml.Node], Any]] = {
    "key": _parse_keys,
    "max-concurrent-requests": _parse_limit,
    "tokens-per-minute": _parse_limit,
    "shared-cache": _parse_cache_name,
}
