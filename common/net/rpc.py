"""What the router's gRPC client and a worker's gRPC server share: options, TLS, error codes."""

import grpc

from kvrelay.common.errors import (
    ContextLengthError,
    GrammarError,
    HandedBackError,
    InvalidRequestError,
    KvrelayError,
    KVTransferError,
    NeedsPrefillError,
    OverloadedError,
    UnavailableError,
)

# The status code that carries each of our errors from a worker to the router.
_STATUS_BY_ERROR: dict[type[KvrelayError], grpc.StatusCode] = {
    InvalidRequestError: grpc.StatusCode.INVALID_ARGUMENT,
    GrammarError: grpc.StatusCode.ALREADY_EXISTS,  # A code that gRPC itself never sends.
    OverloadedError: grpc.StatusCode.RESOURCE_EXHAUSTED,
    KVTransferError: grpc.StatusCode.ABORTED,
    HandedBackError: grpc.StatusCode.FAILED_PRECONDITION,
    NeedsPrefillError: grpc.StatusCode.OUT_OF_RANGE,
    UnavailableError: grpc.StatusCode.UNAVAILABLE,
    # Not INTERNAL, which gRPC sends for broken connections.
    KvrelayError: grpc.StatusCode.DATA_LOSS,
}
_HANDOFF_CANCELLED = grpc.StatusCode.NOT_FOUND  # A KV transfer was cancelled, and did not fail.
# By default gRPC drops calls once about 1,000 wait for the server's event loop, as in any large
# burst. Raise that limit, so that the worker's own limits, which give a clear error, come first.
_MAX_PENDING_CALLS = 1 << 17

# A healthy call may be silent for a long time, so calls have no deadline. Keep-alive pings end the
# calls of a peer that has stopped.
_COMMON_OPTIONS = [
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.ping_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.max_receive_message_length", 64 << 20),
]
SERVER_OPTIONS = [
    *_COMMON_OPTIONS,
    ("grpc.http2.min_ping_interval_without_data_ms", 1000),
    ("grpc.server.max_pending_requests", _MAX_PENDING_CALLS),
    ("grpc.server.max_pending_requests_hard_limit", _MAX_PENDING_CALLS),
    ("grpc.so_reuseport", 0),  # Otherwise a second worker could silently share the port.
]
CHANNEL_OPTIONS = [
    *_COMMON_OPTIONS,
    ("grpc.enable_http_proxy", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
]


def open_channel(address: str, secret: str | None) -> grpc.aio.Channel:
    """Open a channel to a worker, with mutual TLS if there is a cluster secret."""
    if not secret:
        return grpc.aio.insecure_channel(address, CHANNEL_OPTIONS)
    from kvrelay.common.security.certificates import TLS_SERVER_NAME, certificates

    options = [*CHANNEL_OPTIONS, ("grpc.ssl_target_name_override", TLS_SERVER_NAME)]
    return grpc.aio.secure_channel(
        address, grpc.ssl_channel_credentials(*certificates(secret)), options
    )


def add_server_port(server: grpc.aio.Server, address: str, secret: str | None) -> int:
    """Make `server` listen, with mutual TLS if there is a cluster secret. Return the port."""
    if not secret:
        return server.add_insecure_port(address)
    from kvrelay.common.security.certificates import certificates

    authority, key, certificate = certificates(secret)
    credentials = grpc.ssl_server_credentials(
        [(key, certificate)], authority, require_client_auth=True
    )
    return server.add_secure_port(address, credentials)


def grpc_status_for(error: KvrelayError) -> grpc.StatusCode:
    """The status code with which a worker ends a call that failed with `error`."""
    if isinstance(error, KVTransferError) and error.cancelled:
        return _HANDOFF_CANCELLED
    return _STATUS_BY_ERROR.get(type(error), _STATUS_BY_ERROR[KvrelayError])


def error_from_grpc(failure: grpc.aio.AioRpcError, worker_id: str) -> KvrelayError:
    """Rebuild a worker's error from its status code. Other codes mean `UnavailableError`."""
    if failure.code() == _HANDOFF_CANCELLED:
        return KVTransferError(f"{worker_id}: {failure.details()}", cancelled=True)
    kind = next(
        (kind for kind, code in _STATUS_BY_ERROR.items() if code == failure.code()),
        UnavailableError,
    )
    if kind is InvalidRequestError and ContextLengthError.WORDS in (failure.details() or ""):
        kind = ContextLengthError  # gRPC has no status code left for it.
    return kind(f"{worker_id}: {failure.details()}")
