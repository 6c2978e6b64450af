"""Checks a Ray cluster that kvrelay has joined, before any secret is sent through it.

The settings that Ray carries to the actors hold the cluster secret and the API keys.
"""

import logging
import os
from collections.abc import Mapping

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from kvrelay.cluster.placement import live_nodes
from kvrelay.common.config.exposure import check_ray_token
from kvrelay.common.config.settings import AccessSettings
from kvrelay.common.errors import ConfigError

logger = logging.getLogger(__name__)

_MEMORY_MONITOR = "RAY_memory_monitor_refresh_ms"
_TIMEOUT_S = 120

NodeSettings = Mapping[str, Mapping[str, str]]  # Ray's environment variables, by the node's name.


def read_node_settings(*, multi_node: bool) -> NodeSettings:
    """Read Ray's environment variables on each node that kvrelay may use.

    A node's variables may differ from this process's.
    """
    names = "RAY_AUTH_MODE", "RAY_USE_TLS", _MEMORY_MONITOR
    read = ray.remote(lambda: {name: os.environ[name] for name in names if name in os.environ})
    nodes, own_id = live_nodes(), ray.get_runtime_context().get_node_id()
    own_ip = next(node.ip for node in nodes if node.id == own_id)
    calls = {
        f"{node.id[:8]} at {node.ip}": read.options(
            num_cpus=0, scheduling_strategy=NodeAffinitySchedulingStrategy(node.id, soft=False)
        ).remote()
        for node in nodes
        if multi_node or node.ip == own_ip
    }
    try:
        return dict(zip(calls, ray.get(list(calls.values()), timeout=_TIMEOUT_S), strict=True))
    except RayError as error:
        raise ConfigError(f"cannot read the settings of Ray's nodes: {error}") from error


def check_node_settings(nodes: NodeSettings, access: AccessSettings, *, needs_tls: bool) -> None:
    """Raise for nodes without token authentication, or without TLS if `needs_tls`.

    Also logs a warning if Ray's memory monitor is on.
    """

    def nodes_without(name: str, *values: str) -> str:
        return ", ".join(n for n, env in nodes.items() if env.get(name, "").lower() not in values)

    check_ray_token(nodes_without("RAY_AUTH_MODE", "token"), access)
    if needs_tls and (unencrypted := nodes_without("RAY_USE_TLS", "1", "true")):
        raise ConfigError(
            "with --multi-node, Ray would send the cluster secret and the API keys between "
            f"machines unencrypted (nodes {unencrypted}). Start every node with RAY_USE_TLS=1, "
            "as docs/deploying.md shows; or accept that with --trusted-network."
        )
    if monitored := nodes_without(_MEMORY_MONITOR, "0"):
        logger.warning(
            "Ray's memory monitor is on (nodes %s). When a node's memory is nearly full, Ray may "
            "kill a worker, or a router and its streams. Start every node with %s=0.",
            monitored,
            _MEMORY_MONITOR,
        )
