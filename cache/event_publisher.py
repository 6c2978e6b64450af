"""Publishes a cache's KV events over ZMQ, and replays missed ones, in SGLang's framing."""

import contextlib
import threading

import zmq

from kvrelay.cache.base import BasePrefixCache
from kvrelay.cache.event_log import KVEventLog
from kvrelay.common.config.kv_events import KVEventsConfig
from kvrelay.common.config.settings import AccessSettings
from kvrelay.common.errors import ConfigError
from kvrelay.common.faults import FaultPoints
from kvrelay.common.net.addresses import join_address, resolve
from kvrelay.common.security.zmq_curve import secure_zmq_socket

END_OF_REPLAY = b"\xff" * 8
_MAX_REQUEST_BYTES = 4096


class KVEventPublisher:
    """A worker's two event sockets: one for live batches, and one that answers replay requests.

    The thread that owns the cache calls the methods. A separate thread answers replay requests, so
    that a replay does not wait for a long model step.
    """

    def __init__(
        self, config: KVEventsConfig, host: str, faults: FaultPoints, access: AccessSettings
    ) -> None:
        """Bind both sockets. A socket with no endpoint in `config` takes a free port on `host`."""
        # For each of the two sockets: whether it serves readers that lack the cluster secret.
        self.unauthenticated = config.unauthenticated_sockets(
            secret_is_given=access.secret_is_given
        )
        self.log = KVEventLog(config.buffer_steps, config.format)
        self._topic = config.topic.encode()
        self._faults = faults
        self._secret = access.cluster_secret
        self._context = zmq.Context()
        self._context.setsockopt(zmq.LINGER, 0)
        self._context.setsockopt(zmq.MAXMSGSIZE, _MAX_REQUEST_BYTES)
        try:
            self._live, self.live_address = self._bind(
                zmq.PUB, config.endpoint or (host, 0), config.hwm, self.unauthenticated.live
            )
            # The queue holds two full replays, each of `buffer_steps` batches and an end marker.
            # A reader that falls further behind misses the remaining batches and the end marker.
            replays, self.replay_address = self._bind(
                zmq.ROUTER,
                config.replay_endpoint or (host, 0),
                2 * config.buffer_steps + 2,
                self.unauthenticated.replay,
            )
        except ConfigError:
            self._context.destroy()
            raise
        threading.Thread(
            target=self._serve_replays, args=[replays], name="kv-replay", daemon=True
        ).start()

    def publish(self, cache: BasePrefixCache) -> None:
        """Send the cache's pending events as one batch, if there are any."""
        if not (events := cache.take_events()):
            return
        sequence, payload = self.log.append(events)
        # An injected fault drops the batch, and the action "forget" empties the replay log too.
        if not (fault := self._faults.fire("events")):
            self._live.send_multipart([self._topic, sequence.to_bytes(8), payload])
        elif fault.action == "forget":
            self.log.forget()

    def forget(self, cache: BasePrefixCache) -> None:
        """Drop the batches kept for replay, which hold prompts' tokens. Call before a flush."""
        self.publish(cache)
        self.log.forget()

    def close(self) -> None:
        self._live.close()
        self._context.term()

    def _bind(
        self, kind: int, address: tuple[str, int], max_queued: int, unauthenticated: bool
    ) -> tuple[zmq.Socket[bytes], tuple[str, int]]:
        address = resolve(address[0]), address[1]  # ZMQ cannot bind to a DNS name.
        socket: zmq.Socket[bytes] = self._context.socket(kind)
        socket.setsockopt(zmq.IPV6, ":" in address[0])
        socket.setsockopt(zmq.SNDHWM, max_queued)
        if not unauthenticated:
            secure_zmq_socket(socket, self._secret, is_server=True)
        try:
            socket.bind(f"tcp://{join_address(*address)}")
        except zmq.ZMQError as error:
            socket.close()
            raise ConfigError(f"--kv-events-config: cannot listen: {error}") from error
        port = int(socket.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])
        return socket, (address[0], port)

    def _serve_replays(self, socket: zmq.Socket[bytes]) -> None:
        with socket, contextlib.suppress(zmq.ContextTerminated):
            while True:
                match socket.recv_multipart():
                    case [reader, b"", start] if len(start) == 8:
                        for sequence, payload in self.log.since(int.from_bytes(start)):
                            frames = [reader, b"", self._topic, sequence.to_bytes(8), payload]
                            socket.send_multipart(frames)
                        socket.send_multipart([reader, b"", b"", END_OF_REPLAY, b""])
