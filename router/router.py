"""A whole router. `kvrelay serve` and `kvrelay-router` both wrap this."""

import asyncio
import contextlib
import logging
import math
import signal
import socket
from collections.abc import Iterator

import uvicorn

from kvrelay.common.errors import UnavailableError
from kvrelay.common.model_config import ModelSource
from kvrelay.common.network import join_address
from kvrelay.common.program import stop_signals
from kvrelay.common.settings import RouterSettings
from kvrelay.router.app import build_app
from kvrelay.router.completions import Completions
from kvrelay.router.dispatch import Dispatcher
from kvrelay.router.policies import POLICIES
from kvrelay.router.registry import Registry

logger = logging.getLogger(__name__)


_LAST_WORDS_S = 2  # After the drain, for telling the clients that are left.


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """uvicorn's own raises the signal again at the end, which would skip our clean-up."""
        yield


class Router:
    def __init__(
        self, source: ModelSource, settings: RouterSettings, drain_timeout_s: float
    ) -> None:
        self.registry = Registry(source.config.fingerprint)
        self.model_name = settings.served_model_name or source.name
        dispatcher = Dispatcher(self.registry, POLICIES[settings.policy]())
        self._completions = Completions(self.model_name, source, dispatcher)
        self._drain_timeout_s = drain_timeout_s
        self._server = _Server(
            uvicorn.Config(
                build_app(self._completions, self.registry, source.context_length),
                log_level="warning",
                access_log=False,
                lifespan="off",
                ws="none",
                timeout_keep_alive=75,  # Longer than clients', so that they close first.
                timeout_graceful_shutdown=math.ceil(drain_timeout_s) + _LAST_WORDS_S,
            )
        )

    async def serve(self, listener: socket.socket) -> None:
        """Until `stop` or a signal, and then the drain. Signals are ignored from then on."""
        url = f"http://{join_address(*listener.getsockname()[:2])}"
        logger.info("listening on %s", url)
        tasks = [asyncio.create_task(job) for job in (self.registry.watch(), self._announce(url))]
        loop, numbers = asyncio.get_running_loop(), stop_signals()
        for number in numbers:
            loop.add_signal_handler(number, self.stop)
        try:
            await self._server.serve([listener])
        finally:
            for number in numbers:
                loop.remove_signal_handler(number)
                signal.signal(number, signal.SIG_IGN)
            for task in tasks:
                task.cancel()
            await self.registry.close()

    def stop(self) -> None:
        """Starts the drain. A second call ends it."""
        delay_s = 0 if self._server.should_exit else self._drain_timeout_s
        asyncio.get_running_loop().call_later(delay_s, self._completions.closing.set)
        self._server.should_exit = True

    async def _announce(self, url: str) -> None:
        await self.registry.all_joined.wait()
        with contextlib.suppress(UnavailableError):  # The registry has logged why not.
            self.registry.check_ready()
            logger.info("ready: %s is served at %s/v1", self.model_name, url)
