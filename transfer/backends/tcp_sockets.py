"""The two kinds of socket of the `tcp` backend: plain, and TLS. Both check the cluster secret."""

import contextlib
import functools
import socket
import ssl
import struct
import tempfile
import time

from kvrelay.common.security.certificates import TLS_SERVER_NAME, certificates
from kvrelay.common.security.secret import authenticate

# The longest that one read of page bytes blocks. Decode waits for the read in progress when it
# aborts a transfer, so a stalled sender can delay the abort for about this long.
_READ_SLICE_S = 0.01


class PlainSocket:
    """An unencrypted connection, whose ends first prove that they have the cluster secret."""

    def __init__(self, connection: socket.socket, secret: str | None, *, is_server: bool) -> None:
        self.socket = connection
        self._secret, self._is_server = secret, is_server

    def handshake(self, timeout_s: float) -> None:
        """Authenticate both ends. Later, `send` raises `TimeoutError` if stuck for `timeout_s`."""
        self.socket.settimeout(timeout_s)
        authenticate(self.socket, self._secret, is_server=self._is_server)
        self._set_kernel_timeout(socket.SO_SNDTIMEO, timeout_s)

    def send(self, data: bytes | memoryview) -> None:
        try:
            self.socket.sendall(data)
        except BlockingIOError:
            raise TimeoutError from None

    def receive_header(self, buffer: memoryview) -> bool:
        """Fill `buffer`, however long that takes. Return False if the sender has disconnected."""
        self._set_kernel_timeout(socket.SO_RCVTIMEO, 0)
        count = self.socket.recv_into(buffer, 0, socket.MSG_WAITALL)
        self._set_kernel_timeout(socket.SO_RCVTIMEO, _READ_SLICE_S)
        return count == len(buffer)

    def receive_some(self, buffer: memoryview) -> int:
        """Fill as much of `buffer` as arrives in a few milliseconds. Return the byte count."""
        try:
            return _raise_if_closed(self.socket.recv_into(buffer, 0, socket.MSG_WAITALL))
        except BlockingIOError:
            return 0

    def _set_kernel_timeout(self, option: int, timeout_s: float) -> None:
        """Set a send or receive timeout, or 0 for none. Python's timeouts would halve the speed."""
        self.socket.settimeout(None)
        timeval = struct.pack("ll", int(timeout_s), int(timeout_s % 1 * 1e6))
        self.socket.setsockopt(socket.SOL_SOCKET, option, timeval)


class TlsSocket:
    """A connection with the methods of `PlainSocket`, over mutual TLS.

    Both ends trust only the certificate authority that is derived from the cluster secret.
    """

    def __init__(self, connection: socket.socket, secret: str, *, is_server: bool) -> None:
        self.socket = tls_context(secret, is_server=is_server).wrap_socket(
            connection,
            server_side=is_server,
            server_hostname=None if is_server else TLS_SERVER_NAME,
            do_handshake_on_connect=False,
        )

    def handshake(self, timeout_s: float) -> None:
        self.socket.settimeout(timeout_s)
        try:
            self.socket.do_handshake()
        except ssl.SSLCertVerificationError as error:
            raise PermissionError("the other end has another --cluster-secret") from error

    def send(self, data: bytes | memoryview) -> None:
        self.socket.sendall(data)

    def receive_header(self, buffer: memoryview) -> bool:
        self.socket.settimeout(None)
        while buffer and (count := self.socket.recv_into(buffer)):
            buffer = buffer[count:]
        self.socket.settimeout(_READ_SLICE_S)
        return not buffer

    def receive_some(self, buffer: memoryview) -> int:
        filled, size, until_s = 0, len(buffer), time.monotonic() + _READ_SLICE_S
        with contextlib.suppress(TimeoutError):
            while filled < size:  # Each read returns one TLS record, of at most 16 KiB.
                filled += _raise_if_closed(self.socket.recv_into(buffer[filled:], size - filled))
                if time.monotonic() > until_s:
                    break
        return filled


PageSocket = PlainSocket | TlsSocket


def wrap(
    connection: socket.socket, secret: str | None, *, tls: bool, is_server: bool
) -> PageSocket:
    """Make a connected socket a `PageSocket`. Call `handshake` on the result next."""
    if not tls:
        return PlainSocket(connection, secret, is_server=is_server)
    if not secret:
        connection.close()
        raise PermissionError("the other end wants TLS, which needs a --cluster-secret")
    return TlsSocket(connection, secret, is_server=is_server)


def interrupt(connection: socket.socket) -> None:
    """Shut the socket down, which wakes any thread that is blocked on it."""
    with contextlib.suppress(OSError):
        # SSLSocket's own method first turns TLS off, and another thread could then send plaintext.
        socket.socket.shutdown(connection, socket.SHUT_RDWR)


@functools.cache
def tls_context(secret: str, *, is_server: bool) -> ssl.SSLContext:
    authority, key, certificate = certificates(secret)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if is_server else ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.verify_mode = ssl.CERT_REQUIRED
    context.load_verify_locations(cadata=authority.decode())
    if is_server:
        context.num_tickets = 0  # Senders never read, and unread bytes turn a close into a reset.
    with tempfile.NamedTemporaryFile() as file:  # ssl reads keys only from files. The mode is 0600.
        file.write(key + certificate)
        file.flush()
        context.load_cert_chain(file.name)
    return context


def _raise_if_closed(count: int) -> int:
    if not count:
        raise ConnectionError("the sender closed the connection")
    return count
