"""A router without workers, in the tests' own process."""

import asyncio
import contextlib
import threading
from unittest import mock

import httpx

from kvrelay.cli.commands import serve
from kvrelay.common.config.flags import FlagParser, read_router_plan, resolve_model_argument
from kvrelay.common.model.source import open_model
from kvrelay.common.net.addresses import listen
from kvrelay.router.router import Router


def plan_of(*arguments):
    serve.add_arguments(parser := FlagParser())
    resolve_model_argument(args := parser.parse_args(list(map(str, arguments))))
    return read_router_plan(args)


@contextlib.contextmanager
def running_router(model, *flags):
    """A router with no workers, on a thread. Yields a function that sends it a request."""
    plan = plan_of(model.folder, *flags)
    router, loop = Router(open_model(plan.model), plan), asyncio.new_event_loop()
    # The router must not retune the garbage collector of the tests' own process.
    with listen(plan.http.host) as listener, mock.patch("kvrelay.router.router.prepare_process"):
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread = threading.Thread(target=loop.run_until_complete, args=[router.serve(listener)])
        thread.start()
        try:
            with httpx.Client(base_url=url, trust_env=False, timeout=60) as http:
                yield lambda route, body=None, **headers: http.request(
                    *route.split(),
                    json=body,
                    headers={k.replace("_", "-"): v for k, v in headers.items()},
                )
        finally:
            loop.call_soon_threadsafe(router.stop)
            thread.join()
            loop.close()
