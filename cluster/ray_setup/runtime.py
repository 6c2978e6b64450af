"""Starts a private Ray that stays on this machine, or joins the Ray that `RAY_ADDRESS` names.

Ray reads some settings when it is imported, so nothing may import Ray before `ray_runtime` runs.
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

# Ray's Unix sockets lie about 70 characters below its temporary folder, and a socket's path may
# have at most 103.
_MAX_TEMP_PATH = 24
_EXIT_TIMEOUT_S = 5
OBJECT_STORE_BYTES = 80 << 20  # The least that Ray accepts. kvrelay stores no objects.
# Ray's default is nice 15, at which any busy program on the machine starves ranks and routers.
_NORMAL_PRIORITY = {"RAY_worker_niceness": "0"}


@contextlib.contextmanager
def ray_runtime(num_actors: int) -> Iterator[bool]:
    """Start or join Ray for the length of the `with` block.

    Yields True if this started a private Ray, and False if it joined an existing one. Enter this on
    the main thread: Ray's processes die with the thread that started them.
    """
    is_private = os.environ.get("RAY_ADDRESS", "local") == "local"
    with _private_ray(num_actors) if is_private else _joined_ray():
        yield is_private


@contextlib.contextmanager
def _joined_ray() -> Iterator[None]:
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
    """Set the environment variables that keep a Ray on this machine, and yield its folder."""
    if "ray" in sys.modules:
        raise RuntimeError("Ray was imported too early to be kept on this machine")
    parent = tempfile.gettempdir() if len(tempfile.gettempdir()) + 12 <= _MAX_TEMP_PATH else "/tmp"
    with temporary_home(Path(parent)) as home:
        os.environ.update(_private_environment(home))
        yield str(home)


@contextlib.contextmanager
def _private_ray(num_actors: int) -> Iterator[None]:
    with private_home() as home:
        import ray

        try:
            with stop_signals_blocked():
                ray.init(
                    address="local",
                    num_cpus=num_actors,  # Ray starts this many processes in advance.
                    include_dashboard=False,
                    object_store_memory=OBJECT_STORE_BYTES,
                    logging_level=logging.ERROR,
                    # A subfolder, because Ray makes its temporary folder writable for every
                    # account.
                    _temp_dir=f"{home}/ray",
                )
            yield
        finally:
            started = psutil.Process().children(recursive=True)
            # `ray.shutdown` needs the raylet and the GCS server. Kill Ray's other daemons first,
            # because it would wait a second for each of them.
            daemons = psutil.Process().children()
            end_processes([each for each in daemons if each.name() not in ("raylet", "gcs_server")])
            ray.shutdown()
            end_processes(started)  # `ray.shutdown` leaves Ray's workers and agents behind.


@contextlib.contextmanager
def stop_signals_blocked() -> Iterator[None]:
    """Block SIGTERM and SIGHUP while Ray starts its processes, which inherit the mask.

    A signal to the whole process group then reaches only this process, which can let requests
    finish before it stops Ray.
    """
    handler = signal.getsignal(signal.SIGTERM)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM, signal.SIGHUP])
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, handler)  # Ray has replaced our handler with its own.
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _private_environment(home: Path) -> dict[str, str]:
    """Prepare `home` as the HOME of a private Ray, and return the variables to set."""
    # Unless this file exists in HOME, Ray asks the clouds' metadata services where it runs. No
    # setting stops that, and we must not put the file in the user's real home.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    (token := home / ".ray/auth_token").parent.mkdir(0o700)
    token.touch(0o600)
    token.write_text(secrets.token_hex(32))  # Ray would otherwise make a token, and log that.
    return {
        "HOME": str(home),
        # Keep these where they were, although HOME changes.
        "XDG_CACHE_HOME": str(cache_folder()),
        "PYTHONUSERBASE": site.getuserbase(),
        "TRITON_HOME": os.environ.get("TRITON_HOME", str(Path.home())),
        # Despite its name, this makes Ray use 127.0.0.1. Otherwise Ray takes the address of the
        # route towards a public DNS server.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        # Without a token, any local account could run code through this Ray.
        "RAY_AUTH_MODE": "token",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_DEDUP_LOGS": "0",
        **_NORMAL_PRIORITY,
        # Turn off statistics that nobody reads here, and that keep an idle machine busy.
        "RAY_enable_metrics_collection": "0",
        "RAY_event_stats": "0",
        "RAY_task_events_report_interval_ms": "0",
        "RAY_raylet_report_resources_period_milliseconds": "1000",
        # KV pools fill the memory on purpose, so Ray must not kill a worker for that.
        "RAY_memory_monitor_refresh_ms": "0",
    }


def end_processes(processes: list[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(processes, timeout=_EXIT_TIMEOUT_S)
