"""The cluster secret, and the keys that each kind of socket derives from it."""

import functools
import hashlib
import hmac
import secrets
import socket

_NONCE_BYTES = 32


@functools.cache
def _stretched(secret: str) -> bytes:
    return hashlib.scrypt(secret.encode(), salt=b"kvrelay", n=1 << 14, r=8, p=1, dklen=32)


def derive_key(secret: str, purpose: str) -> bytes:
    """32 bytes that tell nothing of the secret, nor of its other purposes' keys."""
    return hmac.digest(_stretched(secret), purpose.encode(), "sha256")


def wake_up_message(secret: str | None) -> bytes:
    """What ends an injected pause."""
    return derive_key(secret, "alarm") if secret else b"wake"


def authenticate(connection: socket.socket, secret: str | None, *, is_server: bool) -> None:
    """Each end proves that it has the secret, the caller first. Raises `OSError` if one cannot."""
    if not secret:
        return

    def read() -> bytes:
        data = b""
        while len(data) < _NONCE_BYTES and (more := connection.recv(_NONCE_BYTES - len(data))):
            data += more
        return data

    own, key = secrets.token_bytes(_NONCE_BYTES), derive_key(secret, "tcp")
    connection.sendall(own)
    nonces = own + read() if is_server else read() + own
    of_caller, of_server = (hmac.digest(key, side + nonces, "sha256") for side in (b"c", b"s"))
    if not is_server:
        connection.sendall(of_caller)
    if not hmac.compare_digest(read(), of_caller if is_server else of_server):
        raise PermissionError("the other end has another --cluster-secret")
    if is_server:
        connection.sendall(of_server)
