"""The entry point of the `kvrelay` command, which dispatches to a module in `commands/`."""

from importlib.metadata import version

from kvrelay.cli.commands import (
    batch,
    bench,
    chat,
    drain,
    drill,
    flush_cache,
    plan,
    role,
    rollout,
    scale,
    serve,
    simulate,
    status,
)
from kvrelay.common.config.flags import FlagParser
from kvrelay.common.program import run_program

# In the order in which `kvrelay --help` lists them.
_COMMANDS = (
    *(serve, chat, batch),
    *(status, scale, rollout, drain, role, flush_cache),
    *(bench, simulate, plan, drill),
)


def _run() -> None:
    parser = FlagParser(prog="kvrelay", description="Disaggregated LLM serving.")
    parser.add_argument("--version", action="version", version=version("kvrelay"))
    commands = parser.add_subparsers(required=True, metavar="COMMAND", parser_class=FlagParser)
    for module in _COMMANDS:
        name = module.__name__.rpartition(".")[2].replace("_", "-")
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    args = parser.parse_args()
    args.run(args)


def main() -> None:
    run_program("kvrelay", _run)
