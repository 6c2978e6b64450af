"""What every kvrelay program shares: its logging, its stop signals and its exit status."""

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
    """The signals on which a server drains and exits. SIGHUP is left out under `nohup`."""
    hang_up = [] if signal.getsignal(signal.SIGHUP) is signal.SIG_IGN else [signal.SIGHUP]
    return [signal.SIGINT, signal.SIGTERM, *hang_up]


@contextlib.contextmanager
def on_stop_signals(handler: Callable[[], object]) -> Iterator[None]:
    """Call `handler` on the running event loop whenever a stop signal arrives within the block.

    After the block the signals are ignored, so that none can interrupt the clean-up.
    """
    loop, signal_numbers = asyncio.get_running_loop(), stop_signals()
    for signal_number in signal_numbers:
        loop.add_signal_handler(signal_number, handler)
    try:
        yield
    finally:
        for signal_number in signal_numbers:
            loop.remove_signal_handler(signal_number)
            signal.signal(signal_number, signal.SIG_IGN)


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
        sys.exit(printable(f"{name}: error: {error}"))  # The message may quote a server's reply.
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:
        # The reader of our output has gone, as `head` does. Point stdout at /dev/null, because
        # Python flushes it once more at exit and would print another error.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
