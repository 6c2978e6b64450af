"""A Ray head with its job server, and a second node, on loopback. Prints how to reach them."""

import json
import os
import secrets
import signal
from pathlib import Path

import psutil

from kvrelay.cluster.ray_setup.runtime import OBJECT_STORE_BYTES, end_processes, private_home
from tests.support.tools import free_port, self_signed

if __name__ == "__main__":
    before = dict(os.environ)
    with private_home() as home:
        os.environ.update(
            RAY_TMPDIR=home, RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex()
        )
        certificate, key = map(str, self_signed(Path(home)))
        os.environ.update(RAY_USE_TLS="1", RAY_TLS_SERVER_KEY=key)
        os.environ.update(RAY_TLS_SERVER_CERT=certificate, RAY_TLS_CA_CERT=certificate)
        del os.environ["RAY_worker_niceness"]  # noqa: SIM112 - A user's Ray has the default.
        os.environ["PATH"] = f"{Path(psutil.Process().cmdline()[0]).parent}:{os.environ['PATH']}"
        from ray.cluster_utils import Cluster

        try:
            ray, node, port = Cluster(), {"object_store_memory": OBJECT_STORE_BYTES}, free_port()
            head = {"dashboard_port": port, "dashboard_agent_listen_port": free_port()}
            first = ray.add_node(num_cpus=2, include_dashboard=True, **head, **node)
            second = ray.add_node(num_cpus=2, dashboard_agent_listen_port=free_port(), **node)
            changed = dict(os.environ.items() - before.items())
            env = {**changed, "RAY_ADDRESS": ray.address}
            env["RAY_API_SERVER_ADDRESS"] = f"http://127.0.0.1:{port}"
            nodes = [each.all_processes["raylet"][0].process.pid for each in (first, second)]
            signal.signal(signal.SIGTERM, signal.default_int_handler)  # In place of Ray's.
            print("cluster", json.dumps({"env": env, "raylets": nodes}), flush=True)
            signal.pause()
        except KeyboardInterrupt:
            pass
        finally:
            end_processes(psutil.Process().children(recursive=True))
