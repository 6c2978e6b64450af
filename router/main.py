"""`kvrelay-router`"""

import logging

import uvloop

from kvrelay.common.flags import Parser, add_flags, add_model_argument, flag_type, read_flags
from kvrelay.common.model_config import open_model
from kvrelay.common.network import listen, split_address
from kvrelay.common.program import run_program
from kvrelay.common.settings import HttpSettings, ModelSettings, RouterSettings
from kvrelay.router.router import Router

logger = logging.getLogger(__name__)


def _run() -> None:
    parser = Parser(prog="kvrelay-router", description="The OpenAI API in front of workers.")
    parser.epilog = "For a router that runs: `kvrelay-router workers` and `kvrelay-router explain`."
    add_model_argument(parser)
    for role in ("prefill", "decode"):
        parser.add_argument(
            f"--{role}",
            action="append",
            default=[],
            type=flag_type(split_address),
            metavar="HOST:PORT",
            help=f"a {role} worker, or a DNS name of several; may be repeated",
        )
    add_flags(parser, HttpSettings, ModelSettings, RouterSettings)
    args = parser.parse_args()
    http = read_flags(args, HttpSettings)
    listener = listen(http.host, http.port)
    source = open_model(read_flags(args, ModelSettings))
    router = Router(source, read_flags(args, RouterSettings), http.drain_timeout_s)

    async def serve() -> None:
        given = [
            (role, host, port) for role in ("prefill", "decode") for host, port in vars(args)[role]
        ]
        if not args.decode:
            logger.warning("no --decode was given: add one with `kvrelay-router workers add`")
        await router.discovery.start(given)
        await router.serve(listener)

    uvloop.run(serve())


def main() -> None:
    run_program("kvrelay-router", _run)
