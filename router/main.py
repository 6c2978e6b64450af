"""The `kvrelay-router` program: a router in front of workers that were started separately."""

import logging
from dataclasses import replace
from functools import partial

import uvloop

from kvrelay.common.config.exposure import check_router
from kvrelay.common.config.flags import (
    FlagParser,
    add_flags,
    add_model_argument,
    flag_type,
    read_router_plan,
    resolve_model_argument,
)
from kvrelay.common.config.settings import (
    AccessSettings,
    HttpSettings,
    LatencyTargets,
    ModelSettings,
    RouterSettings,
)
from kvrelay.common.model.source import open_model
from kvrelay.common.model.tokenizer.auto import import_transformers_without_torch
from kvrelay.common.net.addresses import listen
from kvrelay.common.program import on_stop_signals, run_program
from kvrelay.common.security.secret_file import machine_secret
from kvrelay.router.router import Router
from kvrelay.router.server_only_model import open_model_for_servers
from kvrelay.router.workers.http.url import ServerUrl, parse_worker_address

logger = logging.getLogger(__name__)

_WORKER_HELP = {
    "prefill": "a prefill worker",
    "decode": "a decode worker, the URL of a vLLM, SGLang or llama.cpp server",
}


def _run() -> None:
    parser = FlagParser(prog="kvrelay-router", description="The OpenAI API in front of workers.")
    parser.epilog = "For a router that runs: `kvrelay-router workers` and `kvrelay-router explain`."
    add_model_argument(parser)
    for role in ("prefill", "decode"):
        parser.add_argument(
            f"--{role}",
            action="append",
            default=[],
            type=flag_type(partial(parse_worker_address, role)),
            metavar="HOST:PORT" if role == "prefill" else "HOST:PORT|URL",
            help=f"{_WORKER_HELP[role]}, or a DNS name of several; may be repeated",
        )
    add_flags(parser, HttpSettings, ModelSettings, RouterSettings, AccessSettings, LatencyTargets)
    resolve_model_argument(args := parser.parse_args())
    plan = read_router_plan(args)
    plan = replace(plan, access=plan.access.with_secret(machine_secret))
    check_router(plan.http.host, plan.router, plan.access)
    listener = listen(plan.http.host, plan.http.port)
    has_only_servers = not args.prefill and set(map(type, args.decode)) == {ServerUrl}
    source = (open_model_for_servers if has_only_servers else open_model)(plan.model)
    import_transformers_without_torch()
    router = Router(source, plan)

    async def serve() -> None:
        given = [(role, address) for role in _WORKER_HELP for address in vars(args)[role]]
        if not args.decode:
            logger.warning("no --decode was given: add one with `kvrelay-router workers add`")
        await router.discovery.start(given)
        with on_stop_signals(router.stop):
            await router.serve(listener)

    uvloop.run(serve())


def main() -> None:
    run_program("kvrelay-router", _run)
