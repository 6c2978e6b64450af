"""A caller with no key and no secret, for the sockets of a cluster that a test has started.

Use it only inside `in_namespaces`, where every listening socket belongs to that cluster.
"""

import contextlib
import socket
import ssl
import stat
import subprocess
from pathlib import Path

import grpc
import httpx
import zmq
from zmq.utils.monitor import recv_monitor_message

from kvrelay.common.net.addresses import join_address, split_address
from kvrelay.common.security.zmq_curve import secure_zmq_socket

_PATIENCE_S = 30
_NONCE_BYTES = 32
_ZMQ_SIGNATURE = b"\xff" + bytes(8) + b"\x7f"
_ZMQ_OUTCOMES = zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED
# For each of Ray's gRPC servers, a call that changes nothing.
_RAY_CALLS = [
    "InternalKVGcsService/InternalKVKeys",
    "NodeManagerService/GetNodeStats",
    "ObjectManagerService/FreeObjects",
    "ObjectManagerService/Pull",
    "CoreWorkerService/GetCoreWorkerStats",
    "ReporterService/HealthCheck",
]


def listening_ports(enter=()):
    """Each TCP listener of the network namespace that the command `enter` enters.

    Fails if any other kind of listener is within another account's reach.
    """
    command = [*enter, "ss", "--no-header", "--listening", "--numeric", "-A", "tcp,udp,raw,unix"]
    ports = []
    for line in subprocess.check_output(command, text=True).splitlines():
        kind, _, _, _, address, *_ = line.split()
        if kind == "tcp":
            host, port = split_address(address)
            ports.append((host.removeprefix("::ffff:"), port))
        else:
            assert address.startswith("/"), f"a socket with no file permissions: {line}"
            modes = [stat.S_IMODE(folder.stat().st_mode) for folder in Path(address).parents]
            assert 0o700 in modes, f"a socket outside any private folder: {line}"
    return ports


def protection_of(at):
    """Names what turned the stranger away at a TCP port."""
    for check in (_curve, _mutual_tls, _challenge, _ray_grpc, _ray_http):
        if protection := check(at):
            return protection
    return f"no refusal that this test knows, at {at}"


def zmq_admits(kind, at, secret=None):
    with zmq.Context() as context, context.socket(kind) as caller:
        secure_zmq_socket(caller, secret, is_server=False)
        caller.setsockopt(zmq.IPV6, ":" in at[0])
        with caller.get_monitor_socket(_ZMQ_OUTCOMES) as monitor:
            caller.connect(f"tcp://{join_address(*at)}")
            assert monitor.poll(_PATIENCE_S * 1000)
            event = recv_monitor_message(monitor)["event"]
            caller.disable_monitor()
        return event == zmq.EVENT_HANDSHAKE_SUCCEEDED


def _curve(at):
    with socket.create_connection(at, _PATIENCE_S) as connection, contextlib.suppress(OSError):
        connection.sendall(_ZMQ_SIGNATURE + b"\r\n" * 16)  # Others take it for a bad request.
        if connection.recv(10, socket.MSG_WAITALL)[::9] == _ZMQ_SIGNATURE[::9]:
            for kind in (zmq.SUB, zmq.DEALER, zmq.PUSH):
                for secret in (None, "another cluster's secret"):
                    assert not zmq_admits(kind, at, secret), f"ZMQ at {at} admits a stranger"
            return "CURVE"
    return None


def _mutual_tls(at):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    context.set_alpn_protocols(["h2"])
    try:
        connection = context.wrap_socket(socket.create_connection(at, _PATIENCE_S))
    except OSError:
        return None
    # In TLS 1.3 the server refuses a client without a certificate after the client's handshake.
    with connection, contextlib.suppress(ssl.SSLError, ConnectionError):
        assert connection.recv(1) == b"", f"TLS at {at} admits a stranger"
    return "mutual TLS"


def _challenge(at):
    """The tcp backend's port on loopback."""
    with socket.create_connection(at, _PATIENCE_S) as connection, contextlib.suppress(OSError):
        connection.sendall(bytes(2 * _NONCE_BYTES))  # A nonce, and a wrong answer.
        # Its own nonce, and then the end: an accepted caller would get an answer too.
        if len(connection.makefile("rb").read(_NONCE_BYTES + 1)) == _NONCE_BYTES:
            return "challenge"
    return None


def _ray_grpc(at):
    codes = set()
    with grpc.insecure_channel(join_address(*at), [("grpc.enable_http_proxy", 0)]) as channel:
        for name in _RAY_CALLS:
            call = channel.unary_unary(f"/ray.rpc.{name}").future(b"", timeout=_PATIENCE_S)
            codes.add(call.code())
    assert grpc.StatusCode.OK not in codes, f"Ray at {at} admits a stranger"
    return "Ray's token" if grpc.StatusCode.UNAUTHENTICATED in codes else None


def _ray_http(at):
    with contextlib.suppress(httpx.TransportError):
        reply = httpx.get(f"http://{join_address(*at)}/", trust_env=False, timeout=_PATIENCE_S)
        return "Ray's token" if reply.status_code == 401 else None
    return None
