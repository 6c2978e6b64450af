"""Starts a private Ray, or joins the one that we run in.

Ray reads some settings when it is imported, so nothing may import it before `ray_runtime`.
"""

import contextlib
import logging
import os
import secrets
import signal
import site
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import psutil

from kvrelay.cluster.ray_setup.temporary_home import temporary_home
from kvrelay.common.errors import ConfigError
from kvrelay.common.machine import cache_folder

_MAX_TEMP_PATH = 24  # Ray's sockets lie some 70 characters deeper, and a socket's path has 103.
_EXIT_TIMEOUT_S = 5
OBJECT_STORE_BYTES = 80 << 20  # The least that Ray takes. We put nothing there.
# Ray's default is nice 15, at which any busy program on the machine starves ranks and routers.
_NORMAL_PRIORITY = {"RAY_worker_niceness": "0"}


@contextlib.contextmanager
def ray_runtime(num_actors: int) -> Iterator[bool]:
    """Yields whether it is private.

    Enter it on the main thread: Ray's processes die with the thread that started them.
    """
    is_private = os.environ.get("RAY_ADDRESS", "local") == "local"
    with _private(num_actors) if is_private else _joined():
        yield is_private


@contextlib.contextmanager
def _joined() -> Iterator[None]:
    import ray

    try:
        ray.init(logging_level=logging.ERROR, runtime_env={"env_vars": dict(_NORMAL_PRIORITY)})
    except (ConnectionError, RuntimeError, ValueError) as error:
        raise ConfigError(f"cannot join the Ray at {os.environ['RAY_ADDRESS']}: {error}") from error
    try:
        yield
    finally:
        ray.shutdown()


@contextlib.contextmanager
def private_home() -> Iterator[str]:
    """Sets the environment that keeps a Ray on this machine. Yields the folder for its files."""
    if "ray" in sys.modules:
        raise RuntimeError("Ray was imported too early to be kept on this machine")
    parent = tempfile.gettempdir() if len(tempfile.gettempdir()) + 12 <= _MAX_TEMP_PATH else "/tmp"
    with temporary_home(Path(parent)) as home:
        os.environ.update(_private_environment(home))
        yield str(home)


@contextlib.contextmanager
def _private(num_actors: int) -> Iterator[None]:
    with private_home() as home:
        import ray

        try:
            with signals_held_back():
                ray.init(
                    address="local",
                    num_cpus=num_actors,  # Ray starts this many workers ahead, for the actors.
                    include_dashboard=False,
                    object_store_memory=OBJECT_STORE_BYTES,
                    logging_level=logging.ERROR,
                    _temp_dir=f"{home}/ray",  # Ray opens this folder to every account.
                )
            yield
        finally:
            started = psutil.Process().children(recursive=True)
            # `shutdown` needs these two, and would wait a second on each of the others.
            daemons = psutil.Process().children()
            end_processes([each for each in daemons if each.name() not in ("raylet", "gcs_server")])
            ray.shutdown()
            end_processes(started)  # It does not wait for its workers and agents.


@contextlib.contextmanager
def signals_held_back() -> Iterator[None]:
    """Ray's processes inherit the mask, so a signal to our whole group leaves them to the drain."""
    handler = signal.getsignal(signal.SIGTERM)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM, signal.SIGHUP])
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, handler)  # Ray has put its own in place.
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _private_environment(home: Path) -> dict[str, str]:
    # Unless this file exists, Ray asks the clouds' metadata services where it runs. No setting
    # stops that, and the file is not ours to put in the user's home.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    (token := home / ".ray/auth_token").parent.mkdir(0o700)
    token.touch(0o600)
    token.write_text(secrets.token_hex(32))  # Or Ray logs making one.
    return {
        "HOME": str(home),
        # What the new HOME would otherwise move.
        "XDG_CACHE_HOME": str(cache_folder()),
        "PYTHONUSERBASE": site.getuserbase(),
        "TRITON_HOME": os.environ.get("TRITON_HOME", str(Path.home())),
        # Despite its name: use 127.0.0.1, instead of the route towards a public DNS server.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_AUTH_MODE": "token",  # Or any local account could run code beside the workers.
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_DEDUP_LOGS": "0",
        **_NORMAL_PRIORITY,
        # Bookkeeping that nobody reads here, and that keeps an idle machine awake.
        "RAY_enable_metrics_collection": "0",
        "RAY_event_stats": "0",
        "RAY_task_events_report_interval_ms": "0",
        "RAY_raylet_report_resources_period_milliseconds": "1000",
        "RAY_memory_monitor_refresh_ms": "0",  # Pools are sized up front; Ray must not kill one.
    }


def end_processes(processes: list[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(processes, timeout=_EXIT_TIMEOUT_S)
