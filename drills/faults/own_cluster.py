"""The cluster that `kvrelay drill` starts for itself: `kvrelay serve`, on two Ray nodes."""

import asyncio
import contextlib
import os
import re
import secrets
import subprocess
import sys
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kvrelay.cluster.ray_setup.two_nodes import SpareNode
from kvrelay.common.errors import ConfigError

_START_TIMEOUT_S = 1800  # For a cluster, which may download and load a large model.
_ROUTER_START_TIMEOUT_S = 120
_EXIT_TIMEOUT_S = 15


class ServerProcess:
    """A `kvrelay serve` or a `kvrelay-router` in a child process, on a free port."""

    def __init__(self, module: str, arguments: Sequence[str], log: Path, **env: str) -> None:
        self.url = ""
        self._log = log
        command = [sys.executable, "-P", "-c", f"from {module} import main; main()", *arguments]
        environment = {
            k: v for k, v in os.environ.items() if not re.match("KVRELAY_.*_KEY", k)
        } | env
        with log.open("wb") as output:
            self._process = subprocess.Popen(
                [*command, "--port=0", "--drain-timeout=1"],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=environment,
                # Keep Ctrl-C from the child. The drill gets the signal, and shuts the child down
                # cleanly.
                start_new_session=True,
            )

    def wait_until_ready(self, timeout_s: float) -> None:
        """Wait for the log's "ready" line, and take `url` from it. Raise if the process ends."""
        deadline_s = time.monotonic() + timeout_s
        while time.monotonic() < deadline_s:
            ended, log = self._process.poll() is not None, self._log.read_text(errors="replace")
            if ready := re.search(r"ready: .* is served at (\S+)/v1", log):
                self.url = ready[1]
                return
            if ended:
                causes = re.findall(r"^kvrelay\S*: error: (.*)", log, re.MULTILINE)
                raise ConfigError(causes[-1] if causes else f"the cluster ended. See {self._log}.")
            time.sleep(0.1)
        raise ConfigError(f"the cluster was not ready in {timeout_s} s. See {self._log}.")

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()

    def close(self) -> None:
        """Stop the process with SIGTERM, and kill it if it does not exit in time."""
        self._process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_TIMEOUT_S)
        self.kill()


@dataclass(frozen=True)
class OwnCluster:
    """A running cluster that `kvrelay drill` has started.

    It has no other clients, so drills may kill its routers and its Ray nodes too.
    """

    url: str
    spare_node: SpareNode
    model_arguments: list[str]
    logs: Path
    secret: str = field(repr=False)  # The cluster secret, which a second router needs too.

    @contextlib.asynccontextmanager
    async def router(self, workers: list[dict[str, Any]]) -> AsyncIterator[ServerProcess]:
        """Run a second router for `workers`. Given in order, they get the same ids there."""
        addresses = [f"--{worker['role']}={worker['address']}" for worker in workers]
        log = self.logs / "second-router.log"
        arguments = [*self.model_arguments, *addresses]
        server = ServerProcess(
            "kvrelay.router.main", arguments, log, KVRELAY_CLUSTER_SECRET=self.secret
        )
        try:
            await asyncio.to_thread(server.wait_until_ready, _ROUTER_START_TIMEOUT_S)
            yield server
        finally:
            server.kill()


@contextlib.contextmanager
def own_cluster(
    ray: tuple[str, SpareNode], model_arguments: list[str], flags: list[str], log: Path
) -> Iterator[OwnCluster]:
    """Run `kvrelay serve` for the length of the block. `ray` is what `two_nodes` yields."""
    arguments = ["serve", *model_arguments, *flags, "--enable-fault-injection", "--cpus-per-rank=0"]
    secret = secrets.token_hex()
    env = {"RAY_ADDRESS": ray[0], "KVRELAY_CLUSTER_SECRET": secret}
    with contextlib.closing(ServerProcess("kvrelay.cli.main", arguments, log, **env)) as server:
        server.wait_until_ready(_START_TIMEOUT_S)
        yield OwnCluster(server.url, ray[1], model_arguments, log.parent, secret)
