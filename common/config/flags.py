"""Command-line flags made from the dataclasses in `settings.py`."""

import argparse
import dataclasses
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from kvrelay.common.config.config_file import add_config, apply_config
from kvrelay.common.config.settings import (
    AccessSettings,
    HttpSettings,
    ModelSettings,
    RouterPlan,
    RouterSettings,
)
from kvrelay.common.errors import ConfigError

T = TypeVar("T")


class FlagParser(argparse.ArgumentParser):
    """Reports a bad flag in one line. Takes no abbreviations, which a new flag could break."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**{**options, "allow_abbrev": False})

    def error(self, message: str) -> NoReturn:
        if message.startswith("unrecognized"):  # What follows a misspelt flag may be a key.
            flags = [word.partition("=")[0] for word in message.split() if word.startswith("-")]
            message = f"unrecognized arguments: {' '.join(flags)}" if flags else message
        raise ConfigError(f"{message}. See `{self.prog} --help`.")


class StoreKey(argparse.Action):
    """Refuses a second key, which would silently lock out the holders of the first."""

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: Any,
        option_string: str | None = None,
    ) -> None:
        earlier = getattr(namespace, self.dest)
        if earlier is not self.default and earlier != values:
            raise argparse.ArgumentError(self, "it is given twice, but takes only one value")
        setattr(namespace, self.dest, values)


class ExtendList(argparse._ExtendAction):
    """Notes the last of several values in a row, which may have been meant as MODEL."""

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: Any,
        option_string: str | None = None,
    ) -> None:
        super().__call__(parser, namespace, values, option_string)
        if len(values) > 1 and _could_be_a_model(values[-1]):
            namespace.possible_model = option_string, values[-1]


def _could_be_a_model(name: str) -> bool:
    """A bare word, or an entry of this folder. `name` has been put in lower case by its flag.

    No list flag takes a path or an `owner/name`, so those are errors already.
    """
    is_bare_word = not set(name) & set(".:*")
    return is_bare_word or any(entry.name.lower() == name for entry in Path().glob("*"))


def flag_type(parse: Callable[[str], T]) -> Callable[[str], T]:
    """Makes argparse show the parser's own message."""

    def convert(text: str) -> T:
        try:
            return parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from error

    return convert


def add_flags(parser: argparse._ActionsContainer, *groups: type, role: str | None = None) -> None:
    """Adds each group's fields. With a `role`, adds their unlisted `--ROLE-` forms instead."""
    prefix = f"{role}_" if role else ""
    for group in groups:
        for field in dataclasses.fields(group):
            if not field.metadata:
                continue
            text = field.metadata["help"]
            options: dict[str, Any] = {"action": "store_true", "default": None}
            if parse := field.metadata.get("parse"):
                options = {"type": flag_type(parse), "metavar": "X"}
                text += "" if field.default in (None, ()) else f" (default: {field.default})"
            if "several" in field.metadata:
                options |= {"action": ExtendList, "nargs": "+"}
            if "variable" in field.metadata:
                options["action"] = StoreKey
            parser.add_argument(
                _flag(prefix + field.name),
                dest=prefix + field.name,
                help=argparse.SUPPRESS if role else text,
                **options,
            )


def add_model_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", metavar="MODEL", nargs="?", help="a hub name or a folder (default: $KVRELAY_MODEL)"
    )
    add_config(parser)


def resolve_model_argument(args: argparse.Namespace) -> None:
    """Applies the config file too."""
    if not args.model and hasattr(args, "possible_model"):
        flag, value = args.possible_model
        args.flag_parser.error(
            f"{flag} took {value!r} as one of its values. If that is the model, put it before "
            f"the flag. If it is not, write {flag}={value}"
        )
    apply_config(args)
    args.model = args.model or os.environ.get("KVRELAY_MODEL")
    if not args.model:
        args.flag_parser.error("the following arguments are required: MODEL")


def read_flags(args: argparse.Namespace, group: type[T], role: str | None = None) -> T:
    """Builds a group. A role's own flag beats the plain one, which beats the environment."""
    given = {name: value for name, value in vars(args).items() if value is not None}
    values = {}
    for field in dataclasses.fields(group):  # type: ignore[arg-type]
        for name in (field.name, f"{role}_{field.name}"):
            if name in given:
                values[field.name] = given[name]
        variable = field.metadata.get("variable", "")
        if field.name not in values and (text := os.environ.get(variable, "").strip()):
            try:
                values[field.name] = field.metadata["parse"](text)
            except ValueError as error:
                raise ConfigError(f"{variable}: {error}") from None
    return group(**values)


def read_router_plan(args: argparse.Namespace) -> RouterPlan:
    model, http = read_flags(args, ModelSettings), read_flags(args, HttpSettings)
    return RouterPlan(
        model, http, read_flags(args, RouterSettings), read_flags(args, AccessSettings)
    )


def write_flags(args: argparse.Namespace, *groups: type) -> list[str]:
    """Those of the groups' flags that were given, roles' own included, for another command."""
    names = [field.name for group in groups for field in dataclasses.fields(group)]
    given = {
        name: value
        for name, value in vars(args).items()
        if value is not None and (name in names or name.partition("_")[2] in names)
    }
    return [flag_for(name, value) for name, value in given.items()]


def flag_for(name: str, value: object) -> str:
    return _flag(name) + ("" if value is True else f"={value}")


def _flag(name: str) -> str:
    return "--" + name.removesuffix("_s").replace("_", "-")
