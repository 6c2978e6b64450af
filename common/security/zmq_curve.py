"""Encrypts a ZMQ socket with CURVE, and authenticates its clients with the cluster secret."""

from typing import Any

import zmq
from zmq.utils import z85

from kvrelay.common.security.secret import derive_key


def secure_zmq_socket(socket: zmq.Socket[Any], secret: str | None, *, is_server: bool) -> None:
    """Set the socket's CURVE keys. Call this before `bind` or `connect`.

    The server's key pair is derived from the secret. CURVE never sends the server's public key, and
    a client cannot begin the handshake without it, so only holders of the secret can connect.
    """
    if not secret:
        return
    private = z85.encode(derive_key(secret, "zmq"))
    if is_server:
        socket.curve_server, socket.curve_secretkey = True, private
    else:
        socket.curve_serverkey = zmq.curve_public(private)
        socket.curve_publickey, socket.curve_secretkey = zmq.curve_keypair()
