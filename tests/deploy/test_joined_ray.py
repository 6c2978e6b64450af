"""What kvrelay asks of a Ray cluster that it joins. `test_ray_job.py` joins one that passes."""

import sys

import pytest

from kvrelay.common.config.settings import AccessSettings
from kvrelay.common.errors import ConfigError
from tests.support.programs import Program, environment, only_error, run

CLOSED = {"RAY_AUTH_MODE": "token", "RAY_USE_TLS": "1", "RAY_memory_monitor_refresh_ms": "0"}


def check(*, without=None, needs_tls=True, **access):
    from kvrelay.cluster.ray_setup.node_checks import check_node_settings

    nodes = {"head": CLOSED, "other": {k: v for k, v in CLOSED.items() if k != without}}
    check_node_settings(nodes, AccessSettings(**access), needs_tls=needs_tls)


def test_a_node_without_a_token_needs_allow_insecure():
    with pytest.raises(ConfigError, match=r"nodes other\).*RAY_AUTH_MODE=token.*--allow-insecure"):
        check(without="RAY_AUTH_MODE")
    check(without="RAY_AUTH_MODE", allow_insecure=True)


def test_a_node_without_tls_is_refused_only_where_tls_is_needed():
    with pytest.raises(ConfigError, match=r"nodes other\).*RAY_USE_TLS=1.*--trusted-network"):
        check(without="RAY_USE_TLS")
    check(without="RAY_USE_TLS", needs_tls=False)


def test_the_log_names_the_nodes_whose_memory_monitor_is_on(caplog):
    check()
    assert not caplog.text
    check(without="RAY_memory_monitor_refresh_ms")
    assert "memory monitor is on (nodes other)" in caplog.text


@pytest.mark.slow
def test_serve_refuses_a_real_ray_that_has_neither_token_nor_tls(tiny):
    script = """
import os, signal
from kvrelay.cluster.ray_setup.runtime import OBJECT_STORE_BYTES, private_home
with private_home() as home:
    os.environ["RAY_AUTH_MODE"] = "disabled"
    import ray
    options = {"include_dashboard": False, "object_store_memory": OBJECT_STORE_BYTES}
    ray.init(address="local", num_cpus=1, _temp_dir=f"{home}/ray", **options)
    print("head", ray.get_runtime_context().gcs_address, home, flush=True)
    signal.pause()
"""
    with Program(sys.executable, "-P", "-c", script) as head:
        address, home = head.wait_for_log(r"head (\S+) (\S+)\n").groups()
        env = environment(RAY_ADDRESS=address, HOME=home, RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
        command = "kvrelay", "serve", tiny().folder, "--port", 0
        env["RAY_AUTH_MODE"] = "disabled"
        refused = run(*command, env=env)
        assert "Ray does not authenticate" in only_error(refused)
        # The driver's own setting says nothing about the cluster's. A recent Ray refuses first.
        refused = run(*command, env={**env, "RAY_AUTH_MODE": "token"})
        assert "authenticat" in only_error(refused)
        refused = run(*command, "--multi-node", "--allow-insecure", env=env)
        assert "RAY_USE_TLS=1" in only_error(refused)
