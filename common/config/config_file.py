"""Reads `--config FILE`: a YAML file whose keys are a program's flags."""

import argparse
import difflib
import json
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple, cast

import yaml

from kvrelay.common.config.vllm_flags import advice_for
from kvrelay.common.errors import ConfigError

# A switch that is off maps to None, which is also the value of a flag that was not given.
_SWITCH_VALUES = {"true": True, "yes": True, "on": True, "false": None, "no": None, "off": None}
_NULL_TAG = "tag:yaml.org,2002:null"


class DeclaredFlag(NamedTuple):
    """A flag or positional argument of a program, which a config file may set."""

    action: argparse.Action
    is_list: bool  # The flag may be repeated, so the file may give it a list.


def apply_config_file(path: Path, flags: Iterable[DeclaredFlag], args: argparse.Namespace) -> None:
    """Copy the file's values into `args`, except where the command line gave the flag.

    Raises one `ConfigError` that lists every mistake in the file, each with its line.
    """
    flags_by_key = {
        (flag.action.option_strings or [flag.action.dest])[-1].removeprefix("--"): flag
        for flag in flags
        if flag.action.dest not in ("help", "config")
    }
    on_command_line = {name for name, value in vars(args).items() if value not in (None, [])}
    mistakes: list[str] = []
    lines_by_key: dict[str, int] = {}
    for key_node, node in _read_entries(path):
        key, line = str(key_node.value).replace("_", "-"), key_node.start_mark.line + 1
        try:
            if key not in flags_by_key:
                # In `api-key:VALUE`, YAML takes the value as part of the key. Do not show it.
                key = re.split(r"[^\w-]", key)[0]
                if advice := advice_for(key, flags_by_key, ""):
                    raise ValueError(f"no such key. That is vLLM's spelling: {advice}")
                close = difflib.get_close_matches(key, flags_by_key, 1, 0.5)
                raise ValueError(f"no such key{f'. Did you mean {close[0]}?' if close else ''}")
            if key in lines_by_key:
                raise ValueError(f"it is set on line {lines_by_key[key]} already")
            lines_by_key[key], dest = line, flags_by_key[key].action.dest
            if node.tag == _NULL_TAG and key.endswith(("-key", "-secret")):
                raise ValueError("it is empty. Put quotes round a value that starts with # or &")
            value = None if node.tag == _NULL_TAG else _parse_value(node, flags_by_key[key])
            # `--tp-size` on the command line also overrides `decode-tp-size` in the file.
            role, _, plain_dest = dest.partition("_")
            is_overridden = dest in on_command_line or (
                role in ("prefill", "decode") and plain_dest in on_command_line
            )
            if value is not None and not is_overridden:
                setattr(args, dest, value)
        except (ValueError, argparse.ArgumentTypeError) as error:
            mistakes.append(f"{path}:{line}: {key}: {error}")
    if mistakes:
        raise ConfigError("\n".join(mistakes))


def _read_entries(path: Path) -> list[tuple[yaml.Node, yaml.Node]]:
    """Return the file's keys and values as YAML nodes, which know their lines."""
    try:
        root = yaml.compose(path.read_bytes(), yaml.SafeLoader)
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from error
    except yaml.MarkedYAMLError as error:
        # PyYAML's own message quotes the line, which may hold an API key or the cluster secret.
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        problem = re.sub(r"'.{3,}'", "", error.problem or "")
        raise ConfigError(f"{path}:{line}: it is not YAML: {problem}") from None
    except (yaml.YAMLError, RecursionError) as error:
        if isinstance(error.__context__, UnicodeDecodeError):
            raise ConfigError(f"{path} is not UTF-8 text: {error.__context__}") from None
        raise ConfigError(f"{path} is not YAML") from None
    if root is not None and not isinstance(root, yaml.MappingNode):
        raise ConfigError(f"{path} must hold keys and values, as in `decode: 2`")
    return list(root.value) if root else []


def _parse_value(node: yaml.Node, flag: DeclaredFlag) -> Any:
    """Parse a value with its flag's own parser.

    The parser gets a scalar's text as written, because YAML would turn `off` into false and `0123`
    into 83.
    """
    parse = cast(Callable[[str], Any], flag.action.type or str)
    if flag.is_list:
        items = node.value if isinstance(node, yaml.SequenceNode) else [node]
        return [parse(_scalar_text(item)) for item in items]
    if flag.action.dest.endswith("_config") and isinstance(node, yaml.MappingNode):
        try:  # A flag that takes JSON may be written as a YAML mapping.
            return parse(json.dumps(yaml.safe_load(yaml.serialize(node))))
        except (yaml.YAMLError, TypeError):
            raise ValueError("it must be plain JSON") from None
    if flag.action.nargs != 0:
        return parse(_scalar_text(node))
    if _scalar_text(node).lower() not in _SWITCH_VALUES:
        raise ValueError("it must be true or false")
    return _SWITCH_VALUES[_scalar_text(node).lower()]


def _scalar_text(node: yaml.Node) -> str:
    if isinstance(node, yaml.ScalarNode):
        return str(node.value)
    raise ValueError("it takes one value. A role's own setting is a key like decode-tp-size")
