"""`kvrelay-router`"""

import uvloop

from kvrelay.common.flags import Parser, add_flags, add_model_argument, flag_type, read_flags
from kvrelay.common.model_config import open_model
from kvrelay.common.network import join_address, listen, split_address
from kvrelay.common.program import run_program
from kvrelay.common.settings import HttpSettings, ModelSettings, RouterSettings
from kvrelay.router.router import Router


def _run() -> None:
    parser = Parser(prog="kvrelay-router", description="The OpenAI API in front of workers.")
    add_model_argument(parser)
    for role in ("prefill", "decode"):
        parser.add_argument(
            f"--{role}",
            action="append",
            default=[],
            required=role == "decode",
            type=flag_type(split_address),
            metavar="HOST:PORT",
            help=f"a {role} worker; may be repeated",
        )
    add_flags(parser, HttpSettings, ModelSettings, RouterSettings)
    args = parser.parse_args()
    http = read_flags(args, HttpSettings)
    listener = listen(http.host, http.port)
    source = open_model(read_flags(args, ModelSettings))
    router = Router(source, read_flags(args, RouterSettings), http.drain_timeout_s)

    async def serve() -> None:
        for role, addresses in (("prefill", args.prefill), ("decode", args.decode)):
            for address in dict.fromkeys(addresses):
                router.registry.add(role).connect(join_address(*address))
        await router.serve(listener)

    uvloop.run(serve())


def main() -> None:
    run_program("kvrelay-router", _run)
