"""Makes command-line flags from the dataclasses in `settings.py`, and reads them back.

A program calls `add_flags` for each settings class that it uses, parses its arguments, and builds
each class with `read_flags`. Every flag's argparse default is None, so that a flag that was not
given can be filled from the config file, the environment or the field's default, in that order.
"""

import argparse
import dataclasses
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NoReturn, Protocol, TypeVar

from kvrelay.common.config.config_file import DeclaredFlag, apply_config_file
from kvrelay.common.config.settings import (
    AccessSettings,
    HttpSettings,
    LatencyTargets,
    ModelSettings,
    RouterPlan,
    RouterSettings,
)
from kvrelay.common.config.vllm_flags import advice_for
from kvrelay.common.errors import ConfigError

T = TypeVar("T")


class FlagContainer(Protocol):
    """An argparse parser, or one of its argument groups."""

    def add_argument(self, *names: str, **options: Any) -> argparse.Action: ...


class FlagParser(argparse.ArgumentParser):
    """The argument parser of every kvrelay program. It reports a bad flag in one line.

    It takes no abbreviated flags, because adding a flag could make an abbreviation ambiguous.
    """

    def __init__(self, **options: Any) -> None:
        # The flags that `--config` may set. Flags that are added to an argument group are left out.
        self.declared_flags: list[DeclaredFlag] = []
        super().__init__(**{**options, "allow_abbrev": False})

    def add_argument(self, *names: str, **options: Any) -> argparse.Action:
        action = super().add_argument(*names, **options)
        is_list = options.get("action") in ("append", "extend", ExtendList)
        self.declared_flags.append(DeclaredFlag(action, is_list))
        return action

    def parse_known_args(  # type: ignore[override]
        self, args: Iterable[str] | None = None, namespace: argparse.Namespace | None = None
    ) -> tuple[argparse.Namespace, list[str]]:
        """Parse as argparse does, but raise if a leftover flag is vLLM's spelling of one of ours.

        argparse also calls this method on a subcommand's parser, which knows the command's flags.
        """
        parsed, leftovers = super().parse_known_args(None if args is None else [*args], namespace)
        if flags := [word.partition("=")[0] for word in leftovers if word.startswith("-")]:
            # The usage has the flags of argument groups, and `declared_flags` has the hidden ones.
            declared = (name for flag in self.declared_flags for name in flag.action.option_strings)
            known = set(re.findall(r"--([\w-]+)", " ".join([self.format_usage(), *declared])))
            advice = [
                f"{flag} is vLLM's spelling: {text}"
                for flag in flags
                if (text := advice_for(flag, known, "--"))
            ]
            if advice:
                listed = ". ".join([f"unrecognized arguments: {' '.join(flags)}", *advice])
                raise ConfigError(f"{listed}. See `{self.prog} --help`.")
        return parsed or argparse.Namespace(), leftovers

    def error(self, message: str) -> NoReturn:
        if message.startswith("unrecognized"):
            # Show only the flags' names: the word after a misspelt flag may be an API key.
            flags = [word.partition("=")[0] for word in message.split() if word.startswith("-")]
            message = f"unrecognized arguments: {' '.join(flags)}" if flags else message
        raise ConfigError(f"{message}. See `{self.prog} --help`.")


class StoreKey(argparse.Action):
    """The action of a flag that takes an API key or a secret. It refuses a second value.

    argparse would keep only the last value, and silently lock out the holders of the first.
    """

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


class ExtendList(argparse.Action):
    """The action of a flag that takes several values and may be repeated.

    In `--allowed-hosts a.example my-model`, the flag also takes the word that was meant as MODEL.
    This action records such a word, so that `resolve_model_argument` can explain the mistake.
    """

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: Any,
        option_string: str | None = None,
    ) -> None:
        setattr(namespace, self.dest, [*(getattr(namespace, self.dest) or []), *values])
        if len(values) > 1 and _could_be_a_model(values[-1]):
            namespace.possible_model = option_string, values[-1]


def _could_be_a_model(name: str) -> bool:
    """Whether a list flag's value is a bare word, or names an entry of the current folder.

    The flag's parser has put `name` in lower case. A path or an `owner/name` never gets here,
    because no list flag accepts one.
    """
    is_bare_word = not set(name) & set(".:*")
    return is_bare_word or any(entry.name.lower() == name for entry in Path().glob("*"))


def flag_type(parse: Callable[[str], T]) -> Callable[[str], T]:
    """Wrap a parser for argparse's `type=`, so that its `ValueError` message reaches the user."""

    def convert(text: str) -> T:
        try:
            return parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from error

    return convert


def add_flags(parser: FlagContainer, *groups: type, role: str | None = None) -> None:
    """Add a flag for each field of the settings classes in `groups`.

    With a `role`, add the `--ROLE-` form of each flag instead, such as `--decode-tp-size`, which
    applies to that role's workers only. `--help` does not list these forms.
    """
    prefix = f"{role}_" if role else ""
    for group in groups:
        for field in dataclasses.fields(group):
            if not field.metadata:
                continue
            help_text = field.metadata["help"]
            options: dict[str, Any] = {"action": "store_true", "default": None}
            if parse := field.metadata.get("parse"):
                options = {"type": flag_type(parse), "metavar": "X"}
                help_text += "" if field.default in (None, ()) else f" (default: {field.default})"
            if "several" in field.metadata:
                options |= {"action": ExtendList, "nargs": "+"}
            if "variable" in field.metadata:
                options["action"] = StoreKey
            parser.add_argument(
                _flag_name(prefix + field.name),
                dest=prefix + field.name,
                help=argparse.SUPPRESS if role else help_text,
                **options,
            )


def add_model_argument(parser: FlagParser) -> None:
    """Add MODEL and `--config`. Call `resolve_model_argument` after parsing."""
    parser.add_argument(
        "model",
        metavar="MODEL",
        nargs="?",
        help="a hub name, a folder, a GGUF file, or NAME:TAG for GGUF on the hub "
        "(default: $KVRELAY_MODEL)",
    )
    parser.add_argument(
        "--config", type=Path, metavar="FILE", help="YAML with flags as keys; flags override it"
    )
    parser.set_defaults(flag_parser=parser, possible_model=None)


def resolve_model_argument(args: argparse.Namespace) -> None:
    """Apply the config file to `args`, then make sure that `args.model` is set."""
    if not args.model and args.possible_model:
        flag, value = args.possible_model
        args.flag_parser.error(
            f"{flag} took {value!r} as one of its values. If that is the model, put it before "
            f"the flag. If it is not, write {flag}={value}"
        )
    if args.config:
        apply_config_file(args.config, args.flag_parser.declared_flags, args)
    args.model = args.model or os.environ.get("KVRELAY_MODEL")
    if not args.model:
        args.flag_parser.error("the following arguments are required: MODEL")


def read_flags(args: argparse.Namespace, group: type[T], role: str | None = None) -> T:
    """Build the settings class `group` from the parsed flags.

    The `--ROLE-` form of a flag overrides the plain form, which overrides the environment variable.
    """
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
    router, access = read_flags(args, RouterSettings), read_flags(args, AccessSettings)
    return RouterPlan(model, http, router, access, read_flags(args, LatencyTargets))


def write_flags(args: argparse.Namespace, *groups: type) -> list[str]:
    """Turn the given flags of `groups`, with their `--ROLE-` forms, back into arguments."""
    names = [field.name for group in groups for field in dataclasses.fields(group)]
    given = {
        name: value
        for name, value in vars(args).items()
        if value is not None and (name in names or name.partition("_")[2] in names)
    }
    return [flag_for(name, value) for name, value in given.items()]


def flag_for(name: str, value: object) -> str:
    """The command-line argument that sets the field `name` to `value`."""
    return _flag_name(name) + ("" if value is True else f"={value}")


def _flag_name(name: str) -> str:
    return "--" + name.removesuffix("_s").replace("_", "-")
