"""The ZMQ sockets that carry the control messages of KV transfers between workers."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable

import zmq
from google.protobuf.message import DecodeError

from kvrelay.common.errors import ConfigError
from kvrelay.common.net.addresses import join_address
from kvrelay.common.security.zmq_curve import secure_zmq_socket
from kvrelay.proto.handoff_pb2 import RoomMessage
from kvrelay.transfer.control.heartbeats import HEARTBEAT_INTERVAL_S, Heartbeats
from kvrelay.transfer.control.peer_connections import PeerConnections

logger = logging.getLogger(__name__)

_MAX_MESSAGE_BYTES = 256 << 20
_MAX_QUEUED_MESSAGES = 16384


class ControlChannel:
    """One rank's inbox socket, and an outbox socket for each peer that it writes to."""

    def __init__(self, host: str, secret: str | None) -> None:
        self._secret = secret
        self._context = zmq.Context()
        # On close, messages still queued get this many milliseconds to leave.
        self._context.setsockopt(zmq.LINGER, 500)
        self._context.setsockopt(zmq.MAXMSGSIZE, _MAX_MESSAGE_BYTES)
        self._context.setsockopt(zmq.SNDHWM, _MAX_QUEUED_MESSAGES)
        self._context.setsockopt(zmq.RECONNECT_IVL_MAX, 1000)
        self._outboxes = PeerConnections(self._connect)
        self._post_lock = threading.Lock()  # A ZMQ socket is for one thread at a time.
        self._closed = False
        self._inbox = self._socket(zmq.PULL, host)
        try:
            self._inbox.bind(f"tcp://{join_address(host, 0)}")
        except zmq.ZMQError as error:
            raise ConfigError(f"cannot listen on {host}: {error}") from error
        self.port = int(self._inbox.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])

    def start(self, heartbeats: Heartbeats, deliver: Callable[[RoomMessage], object]) -> None:
        """Start the thread that runs the heartbeats, and passes other messages to `deliver`."""
        threading.Thread(
            target=self._receive, args=[heartbeats, deliver], name="kv-channel", daemon=True
        ).start()

    def post(self, address: str, message: RoomMessage) -> None:
        """Send a message without blocking, or drop it. Safe from any thread."""
        try:
            with self._post_lock:
                if not self._closed:
                    self._outboxes.get(address).send(message.SerializeToString(), zmq.NOBLOCK)
        except zmq.ZMQError as error:
            # The transfer retransmits the message, or fails at its deadline.
            logger.warning("dropped a message to %s: %s", address, error)

    def close(self) -> None:
        with self._post_lock:
            self._closed = True
            self._outboxes.close()
        self._context.term()

    def _socket(self, kind: int, host: str) -> zmq.Socket[bytes]:
        socket: zmq.Socket[bytes] = self._context.socket(kind)
        socket.setsockopt(zmq.IPV6, ":" in host)
        secure_zmq_socket(socket, self._secret, is_server=kind == zmq.PULL)
        return socket

    def _connect(self, address: str) -> zmq.Socket[bytes]:
        outbox = self._socket(zmq.PUSH, address.rpartition(":")[0])
        try:
            outbox.connect(f"tcp://{address}")
        except zmq.ZMQError:
            outbox.close()
            raise
        return outbox

    def _receive(self, heartbeats: Heartbeats, deliver: Callable[[RoomMessage], object]) -> None:
        next_beat_s = 0.0
        with self._inbox, contextlib.suppress(zmq.ContextTerminated):
            while True:
                if (now_s := time.monotonic()) >= next_beat_s:
                    heartbeats.beat()
                    next_beat_s = now_s + HEARTBEAT_INTERVAL_S
                if not self._inbox.poll(int((next_beat_s - now_s) * 1000) + 1):
                    continue
                try:
                    message = RoomMessage.FromString(self._inbox.recv())
                except DecodeError:
                    logger.warning("ignored a frame that is not a room message")
                    continue
                if heartbeats.on_message(message):
                    deliver(message)
