"""Encrypts a ZMQ socket, and closes it to whoever lacks the cluster secret."""

from typing import Any

import zmq
from zmq.utils import z85

from kvrelay.common.security.secret import derive_key


def secure_zmq_socket(socket: zmq.Socket[Any], secret: str | None, *, is_server: bool) -> None:
    """Call it before `bind` or `connect`.

    CURVE never sends the server's public key, and a caller cannot begin without it.
    """
    if not secret:
        return
    private = z85.encode(derive_key(secret, "zmq"))
    if is_server:
        socket.curve_server, socket.curve_secretkey = True, private
    else:
        socket.curve_serverkey = zmq.curve_public(private)
        socket.curve_publickey, socket.curve_secretkey = zmq.curve_keypair()
