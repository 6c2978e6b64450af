"""Derives keys from the cluster secret, and authenticates plain TCP connections with it."""

import functools
import hashlib
import hmac
import secrets
import socket

_NONCE_BYTES = 32


@functools.cache
def _stretched(secret: str) -> bytes:
    """Hash the secret with scrypt, which makes guessing a weak secret slow."""
    return hashlib.scrypt(secret.encode(), salt=b"kvrelay", n=1 << 14, r=8, p=1, dklen=32)


def derive_key(secret: str, purpose: str) -> bytes:
    """Derive a 32-byte key that reveals neither the secret nor the keys of other purposes."""
    return hmac.digest(_stretched(secret), purpose.encode(), "sha256")


def wake_up_message(secret: str | None) -> bytes:
    """The message with which a router wakes a worker that an injected fault has paused."""
    # "alarm" only labels this key's purpose. Routers and workers must use the same label.
    return derive_key(secret, "alarm") if secret else b"wake"


def authenticate(connection: socket.socket, secret: str | None, *, is_server: bool) -> None:
    """Make each end of `connection` prove that it has the secret, the client first.

    Raises `OSError` if the other end cannot. Does nothing if there is no secret.
    """
    if not secret:
        return

    def read() -> bytes:
        data = b""
        while len(data) < _NONCE_BYTES and (more := connection.recv(_NONCE_BYTES - len(data))):
            data += more
        return data

    own_nonce, key = secrets.token_bytes(_NONCE_BYTES), derive_key(secret, "tcp")
    connection.sendall(own_nonce)
    nonces = own_nonce + read() if is_server else read() + own_nonce
    client_proof, server_proof = (
        hmac.digest(key, side + nonces, "sha256") for side in (b"c", b"s")
    )
    if not is_server:
        connection.sendall(client_proof)
    if not hmac.compare_digest(read(), client_proof if is_server else server_proof):
        raise PermissionError("the other end has another --cluster-secret")
    if is_server:
        connection.sendall(server_proof)
