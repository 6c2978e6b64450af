"""Closed by default: no socket gives prompts or KV to a stranger, and neither travels in clear.

Each test runs this file inside namespaces, so that it sees and reaches only its own cluster.
"""

import contextlib
import os
import socket
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
import torch
import zmq

from kvrelay.cache.event_publisher import END_OF_REPLAY
from kvrelay.common.config.exposure import check_ray_version
from kvrelay.common.config.settings import AccessSettings
from kvrelay.common.errors import ConfigError
from kvrelay.common.net.addresses import is_loopback, split_address
from kvrelay.common.security.secret_file import machine_secret
from kvrelay.common.security.zmq_curve import secure_zmq_socket
from tests.support.models import random_tokens
from tests.support.namespaces import (
    add_network,
    forward,
    in_namespaces,
    own_hosts_file,
    run_scenario,
)
from tests.support.programs import BIN, Api, Cluster, patched, served, wait_for
from tests.support.stranger import listening_ports, protection_of

SECRET, SALT = "the cluster's own secret", "a-tenants-private-salt"
# Ids below 128 take one byte each in both protobuf and msgpack.
PROMPT = [token % 125 + 3 for token in random_tokens(300, "private")]
# Each worker has gRPC, and ZMQ for the handoff, the events and their replay. Decode also has the
# tcp backend's port, which has TLS beyond loopback.
ON_LOOPBACK = {"mutual TLS": 2, "CURVE": 6, "challenge": 1}
ON_A_NETWORK = {"prefill": {"mutual TLS": 1, "CURVE": 3}, "decode": {"mutual TLS": 2, "CURVE": 3}}
_EVERY_PROTOCOL = 3  # ETH_P_ALL


def shows_the_prompt(data):
    part = PROMPT[16:32]
    forms = [numpy.array(part, kind).tobytes() for kind in ("u1", "<u2", "<u4", "<u8")]
    forms += [SALT.encode(), *(gap.join(map(str, part)).encode() for gap in (",", ", "))]
    return any(form in data for form in forms)


def count_kv_values(model, data):
    """How many of the prompt's float32 keys and values, as transformers has them, are in `data`."""
    with torch.inference_mode():
        layers = model.oracle(torch.tensor([PROMPT]), use_cache=True).past_key_values.layers
    values = torch.cat([part.flatten() for each in layers for part in (each.keys, each.values)])
    words = [numpy.frombuffer(data, "u4", (len(data) - start) // 4, start) for start in range(4)]
    found = numpy.isin(values.numpy().view("u4"), numpy.concatenate(words))
    return int(found.sum()), len(values)


def replay_of(worker, secret):
    with zmq.Context() as context, context.socket(zmq.DEALER) as reader:
        reader.setsockopt(zmq.RCVTIMEO, 30_000)
        secure_zmq_socket(reader, secret, is_server=False)
        reader.connect(worker["kv_events"]["replay_endpoint"])
        reader.send_multipart([b"", bytes(8)])
        payloads = []
        while (frames := reader.recv_multipart())[-2] != END_OF_REPLAY:
            payloads.append(frames[-1])
        return b"".join(payloads)


def serve_the_prompt(model, api, backend):
    model.assert_greedy(PROMPT, api.generate(PROMPT, cache_salt=SALT), 8)
    assert api.total("decode-0", "received_tokens") == {backend: len(PROMPT) - 1}
    wait_for(lambda: all(w["index"]["pages"] for w in api.workers().values()), "the events")


def protections_beside_the_router(api):
    """Checks the router's own port, and counts the kinds of protection at all the others."""
    ports = listening_ports()
    assert all(is_loopback(host) for host, _ in ports), ports
    ports.remove(split_address(api.url.removeprefix("http://")))
    for path in ("/cluster", "/holdings", "/metrics", "/ready", "/v1/models"):
        assert not shows_the_prompt(api.http.get(path).raise_for_status().content), path
    with ThreadPoolExecutor(32) as pool:  # Some of Ray's ports answer a stranger with silence.
        return Counter(pool.map(protection_of, ports))


@contextlib.contextmanager
def wiretap(interfaces):
    """Yields all the bytes that cross this namespace's links to the workers."""
    seen, stop = {name: bytearray() for name in interfaces}, threading.Event()

    def record():
        while True:
            try:
                packet, (interface, *_) = tap.recvfrom(1 << 17)
            except TimeoutError:
                if stop.is_set():
                    return
            else:
                seen.get(interface, bytearray()).extend(packet)

    with socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(_EVERY_PROTOCOL)) as tap:
        tap.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 16 << 20)
        tap.settimeout(0.05)
        (recorder := threading.Thread(target=record)).start()
        try:
            yield seen
        finally:
            stop.set()
            recorder.join()


def with_ray(model, folder):
    # The user's setting for other Ray clusters must not open the private one.
    with served(model.folder, env={"RAY_AUTH_MODE": "disabled"}) as (_, api):
        serve_the_prompt(model, api, "shm")
        protections = protections_beside_the_router(api)
        assert protections.pop("Ray's token", 0) >= 5, protections  # GCS, raylet, driver, actors.
        assert protections == ON_LOOPBACK, protections


def with_role_binaries(model, folder):
    """As an account with no usable home, on a machine without Ray."""
    os.environ.pop("XDG_STATE_HOME", None)
    os.environ.update(HOME="/dev/null", TMPDIR=str(folder))
    no_ray = "import sys; sys.modules['ray'] = None"
    with Cluster(model, cpu_kernels="torch") as cluster:
        prefill, decode = (
            cluster.worker(role, command=patched(f"{role}.main", no_ray))
            for role in ("prefill", "decode")
        )
        api = cluster.route([prefill], [decode], command=patched("cli.router", no_ray))
        serve_the_prompt(model, api.wait_until_ready(), "shm")
        protections = protections_beside_the_router(api)
        assert protections == ON_LOOPBACK, protections
        for worker in api.workers().values():
            assert shows_the_prompt(replay_of(worker, machine_secret()))
        api.flush()
        for worker in api.workers().values():
            assert not shows_the_prompt(replay_of(worker, machine_secret()))


def across_two_networks(model, folder):
    """Each worker has a network. This one, the router's, forwards between them and listens in."""
    networks = {role: add_network(role, n) for n, role in enumerate(("prefill", "decode"), 1)}
    forward(True)
    with Cluster(model, cluster_secret=SECRET) as cluster:
        workers = []
        for n, (role, enter) in enumerate(networks.items(), 1):
            # With another user id each, the workers cannot share memory, as on two machines.
            command = [*enter, "unshare", f"--map-user={n}", BIN / f"kvrelay-{role}"]
            workers.append(cluster.worker(role, command=command, host=f"10.77.{n}.2"))
        with wiretap(["to-prefill", "to-decode"]) as seen:
            api = cluster.route(workers[:1], workers[1:], cluster_secret=SECRET)
            serve_the_prompt(model, api.wait_until_ready(), "tcp")
        for data in map(bytes, seen.values()):
            found, total = count_kv_values(model, data)
            assert len(data) > 2 * total  # The tap saw the KV cross: each value has 4 bytes.
            assert found < total / 200, f"{found} of {total} KV values crossed in clear"
            assert not shows_the_prompt(data)
        for role, enter in networks.items():
            protections = Counter(map(protection_of, listening_ports(enter)))
            assert protections == ON_A_NETWORK[role], protections
        assert not protections_beside_the_router(api)


def over_ipv6(model, folder):
    own_hosts_file(folder).write_text("::1 six.test\n")
    with Cluster(model, cluster_secret=SECRET, transfer_backend="tcp") as cluster:
        prefill = cluster.worker("prefill", host="six.test")
        decode = cluster.worker("decode", host="::", advertise_host="six.test")
        settings = {"host": "::", "allow_insecure": True, "cluster_secret": SECRET}
        port = cluster.route([prefill], [decode], **settings).http.base_url.port
        serve_the_prompt(model, Api(f"http://127.0.0.1:{port}").wait_until_ready(), "tcp")
        assert Api(f"http://[::1]:{port}").http.post("/flush_cache").status_code == 200
        # A router that listens everywhere is still out of a local web page's reach.
        rebound = Api(f"http://127.0.0.1:{port}").http.get("/holdings", headers={"host": "a.test"})
        assert rebound.status_code == 403


def test_every_socket_of_kvrelay_serve_and_its_ray_refuses_a_stranger(tiny, tmp_path):
    in_namespaces(with_ray, tiny(), tmp_path)


def test_a_private_ray_that_has_no_tokens_is_refused():
    with pytest.raises(ConfigError, match=r"Ray 2\.51\.1 does not authenticate"):
        check_ray_version("2.51.1", AccessSettings())
    check_ray_version("2.52.0", AccessSettings())
    check_ray_version("2.49.0", AccessSettings(allow_insecure=True))


@pytest.mark.slow
def test_role_binaries_share_a_secret_of_their_own_and_a_flush_ends_the_replay(tiny, tmp_path):
    in_namespaces(with_role_binaries, tiny(), tmp_path)


@pytest.mark.slow
def test_across_networks_every_socket_refuses_a_stranger_and_all_is_encrypted(tiny, tmp_path):
    in_namespaces(across_two_networks, tiny(), tmp_path)


@pytest.mark.slow
def test_a_cluster_listens_on_both_families_and_on_a_name_with_only_ipv6(tiny, tmp_path):
    in_namespaces(over_ipv6, tiny(), tmp_path)


if __name__ == "__main__":
    run_scenario(globals())
