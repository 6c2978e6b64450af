"""`--config FILE`: a program's flags as the keys of a YAML file, checked whole."""

import argparse
import difflib
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import yaml

from kvrelay.common.errors import ConfigError
from kvrelay.common.model.files import read_text

_SWITCHES = {"true": True, "yes": True, "on": True, "false": None, "no": None, "off": None}
_NULL = "tag:yaml.org,2002:null"


def add_config(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--config", type=Path, metavar="FILE", help="YAML with flags as keys; a flag beats its key"
    )
    parser.set_defaults(flag_parser=parser)


def apply_config(args: argparse.Namespace) -> None:
    """Fills in what the command line left out. Raises with every mistake in the file."""
    if not args.config:
        return
    actions = {
        (action.option_strings or [action.dest])[-1].removeprefix("--"): action
        for action in args.flag_parser._actions
        if action.dest not in ("help", "config")
    }
    given = {name for name, value in vars(args).items() if value not in (None, [])}
    mistakes: list[str] = []
    lines: dict[str, int] = {}
    for key, node in _entries(args.config):
        name, line = str(key.value).replace("_", "-"), key.start_mark.line + 1
        try:
            if name not in actions:
                name = re.split(r"[^\w-]", name)[
                    0
                ]  # A missing blank may have joined a value to it.
                close = difflib.get_close_matches(name, actions, 1, 0.5)
                raise ValueError(f"no such key{f'. Did you mean {close[0]}?' if close else ''}")
            if name in lines:
                raise ValueError(f"it is set on line {lines[name]} already")
            lines[name], dest = line, actions[name].dest
            if node.tag == _NULL and name.endswith(("-key", "-secret")):
                raise ValueError("it is empty. Put quotes round a value that starts with # or &")
            value = None if node.tag == _NULL else _value(node, actions[name])
            role, _, plain = dest.partition("_")
            overruled = dest in given or (role in ("prefill", "decode") and plain in given)
            if value is not None and not overruled:
                setattr(args, dest, value)
        except (ValueError, argparse.ArgumentTypeError) as error:
            mistakes.append(f"{args.config}:{line}: {name}: {error}")
    if mistakes:
        raise ConfigError("\n".join(mistakes))


def _entries(path: Path) -> list[tuple[yaml.Node, yaml.Node]]:
    try:
        root = yaml.compose(read_text(path), yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:  # Its own text would quote the line, and maybe a key.
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        problem = re.sub(r"'.{3,}'", "", error.problem or "")
        raise ConfigError(f"{path}:{line}: it is not YAML: {problem}") from None
    except (yaml.YAMLError, RecursionError):
        raise ConfigError(f"{path} is not YAML") from None
    if root is not None and not isinstance(root, yaml.MappingNode):
        raise ConfigError(f"{path} must hold keys and values, as in `decode: 2`")
    return list(root.value) if root else []


def _value(node: yaml.Node, action: argparse.Action) -> Any:
    """Scalars are read as they are written, so that `off` and `0123` stay what they say."""
    parse = cast(Callable[[str], Any], action.type or str)
    if isinstance(action, argparse._AppendAction):
        return [
            parse(_text(n)) for n in (node.value if isinstance(node, yaml.SequenceNode) else [node])
        ]
    if action.dest.endswith("_config") and isinstance(node, yaml.MappingNode):
        try:
            return parse(json.dumps(yaml.safe_load(yaml.serialize(node))))
        except (yaml.YAMLError, TypeError):
            raise ValueError("it must be plain JSON") from None
    if action.nargs != 0:
        return parse(_text(node))
    if _text(node).lower() not in _SWITCHES:
        raise ValueError("it must be true or false")
    return _SWITCHES[_text(node).lower()]


def _text(node: yaml.Node) -> str:
    if isinstance(node, yaml.ScalarNode):
        return str(node.value)
    raise ValueError("it takes one value. A role's own setting is a key like decode-tp-size")
