"""`kvrelay`"""

from importlib.metadata import version

from kvrelay.cli import bench, chat, serve, status
from kvrelay.common.flags import Parser
from kvrelay.common.program import run_program


def _run() -> None:
    parser = Parser(prog="kvrelay", description="Disaggregated LLM serving.")
    parser.add_argument("--version", action="version", version=version("kvrelay"))
    commands = parser.add_subparsers(required=True, metavar="COMMAND", parser_class=Parser)
    for name, module in {"serve": serve, "chat": chat, "status": status, "bench": bench}.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    args = parser.parse_args()
    args.run(args)


def main() -> None:
    run_program("kvrelay", _run)
