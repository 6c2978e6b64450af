"""How every kvrelay program logs and exits."""

import asyncio
import contextlib
import logging
import os
import signal
import sys
from collections.abc import Callable, Iterator

from kvrelay.common.errors import KvrelayError
from kvrelay.common.terminal import printable


def stop_signals() -> list[signal.Signals]:
    """Those on which a server drains and ends. `nohup` has asked it to ignore SIGHUP."""
    hang_up = [] if signal.getsignal(signal.SIGHUP) is signal.SIG_IGN else [signal.SIGHUP]
    return [signal.SIGINT, signal.SIGTERM, *hang_up]


@contextlib.contextmanager
def on_stop_signals(handler: Callable[[], object]) -> Iterator[None]:
    """On the running loop. Afterwards they are ignored, so that none cuts the clean-up short."""
    loop, numbers = asyncio.get_running_loop(), stop_signals()
    for number in numbers:
        loop.add_signal_handler(number, handler)
    try:
        yield
    finally:
        for number in numbers:
            loop.remove_signal_handler(number)
            signal.signal(number, signal.SIG_IGN)


def configure_logging(name: str) -> None:
    """Sends kvrelay's log to stderr, each line marked with `name`."""
    # gRPC logs each refused connection by itself; we report the ones that matter.
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
    handler = logging.StreamHandler()
    handler.setFormatter(
        logging.Formatter(f"%(asctime)s {name} %(levelname)s %(message)s", "%H:%M:%S")
    )
    logger = logging.getLogger("kvrelay")
    logger.handlers = [handler]
    logger.setLevel(logging.INFO)
    logger.propagate = False


def run_program(name: str, body: Callable[[], None]) -> None:
    """Runs `body`. An error meant for the user becomes one line and exit status 1."""
    configure_logging(name)
    try:
        body()
    except KvrelayError as error:
        sys.exit(printable(f"{name}: error: {error}"))  # It may quote a server.
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:
        # Whoever read our output has had enough. Python would try to flush it once more.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
