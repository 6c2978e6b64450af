"""The `Worker` protocol over gRPC, for kvrelay's own workers.

This is the only file in the router that knows protobuf. The service is in proto/worker.proto.
"""

import asyncio
import contextlib
import math
import re
import time
from collections.abc import Awaitable
from dataclasses import asdict
from typing import TypeVar

import grpc

from kvrelay.cache.event_log import NumberedBatch
from kvrelay.common.errors import UnavailableError
from kvrelay.common.net.addresses import split_address
from kvrelay.common.net.rpc import error_from_grpc, open_channel
from kvrelay.common.security.secret import wake_up_message
from kvrelay.common.worker_state import WorkerState
from kvrelay.proto import worker_pb2 as pb
from kvrelay.proto.handoff_pb2 import Peer
from kvrelay.proto.worker_pb2_grpc import WorkerStub
from kvrelay.router.workers.base import (
    FaultSpec,
    NoAnswerError,
    RequestHoldings,
    WorkerRejectedError,
)
from kvrelay.router.workers.job import (
    Job,
    JobAccepted,
    JobHandoff,
    JobUpdate,
    PrefillFinished,
    PrefillProgress,
    TokenLogprob,
    TokenUpdate,
)
from kvrelay.transfer.pairing import PROTOCOL_VERSION, choose_backend
from kvrelay.worker.state_message import state_from_message

_STEP_TIMEOUT_S = 120  # For calls that the worker answers only after its current step.
_QUICK_TIMEOUT_S = 10
_SWITCH_TIMEOUT_S = 600  # A first switch to decode may hash all of a large model's weights.
_WAKE_UP_TIMEOUT_S = 1
_HTTP_PROBE_TIMEOUT_S, _HTTP_PROBE_INTERVAL_S = 0.4, 5
# Matches gRPC's messages for a host that was never reached. Any other failure may be a failed TLS
# handshake, which suggests a different cluster secret.
_NOT_REACHED = re.compile("refused|unreachable|no route|timed? ?out", re.IGNORECASE)

Reply = TypeVar("Reply")


class GrpcWorker:
    """A gRPC channel to one worker. `Worker` documents the methods."""

    def __init__(self, worker_id: str, address: str, router_id: str, secret: str | None) -> None:
        self._worker_id = worker_id
        self._address = address
        self._router_id = router_id
        self._secret = secret
        self._channel = open_channel(address, secret)
        self._stub = WorkerStub(self._channel)
        # The port for `_wake_up`, from the last poll. 0 unless the worker allows fault injection.
        self._wake_up_port = 0
        self._has_answered = False
        self._is_http_server, self._probed_s = False, -math.inf  # From `_speaks_http`.

    @property
    def is_connected(self) -> bool:
        return self._channel.get_state() == grpc.ChannelConnectivity.READY

    def run(
        self, job: Job, *, incarnation: str, role: str, load_tokens: int, handoff: JobHandoff | None
    ) -> "GrpcJobStream":
        message = _job_message(job)
        message.incarnation, message.role = incarnation, role
        message.router, message.load_tokens = self._router_id, load_tokens
        if handoff:
            message.handoff.room = handoff.room
            message.handoff.peer.MergeFromString(handoff.peer)
        return GrpcJobStream(self._worker_id, self._stub.Run(message))

    async def get_state(self, timeout_s: float) -> WorkerState:
        request = pb.StateRequest(router=self._router_id)
        try:
            message = await self._stub.GetState(request, timeout=timeout_s)
        except grpc.aio.AioRpcError as failure:
            cause = failure.details() or ""
            may_be_reached = not _NOT_REACHED.search(cause)
            if may_be_reached and not self._has_answered and await self._speaks_http():
                raise WorkerRejectedError(
                    f"it is an HTTP server. For vLLM, SGLang or llama-server, give the URL "
                    f"http://{self._address} as a decode worker."
                ) from None
            if failure.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
                raise NoAnswerError(cause, timed_out=True) from None
            hint = "does it have the router's --cluster-secret?" if may_be_reached else ""
            raise NoAnswerError(cause, setup_hint=hint) from None
        self._has_answered = True
        if (version := message.peer.spec.protocol_version) != PROTOCOL_VERSION:
            raise WorkerRejectedError(
                f"it speaks protocol version {version}, but the router speaks {PROTOCOL_VERSION}. "
                "Run the same release of kvrelay on both."
            )
        # The router names the workers, and they quote these ids in their errors.
        message.peer.id = self._worker_id
        self._wake_up_port = message.wake_up_port
        return state_from_message(message)

    async def get_cache_snapshot(self, incarnation: str) -> NumberedBatch:
        request = pb.SnapshotRequest(incarnation=incarnation)
        reply = await self._await_reply(self._stub.GetSnapshot(request, timeout=_STEP_TIMEOUT_S))
        return reply.next_event, reply.payload

    async def get_holdings(self, request_prefix: str) -> RequestHoldings:
        request = pb.HoldingsRequest(request_prefix=request_prefix)
        reply = await self._await_reply(self._stub.GetHoldings(request, timeout=_STEP_TIMEOUT_S))
        return RequestHoldings(
            reply.calls, reply.requests, reply.rooms, reply.held_pages, reply.quarantined_pages
        )

    async def flush_cache(self) -> None:
        await self._await_reply(self._stub.FlushCache(pb.FlushRequest(), timeout=_STEP_TIMEOUT_S))

    async def drain(self, timeout_s: float | None, *, undo: bool) -> float:
        request = pb.DrainRequest(timeout_s=timeout_s, undo=undo)
        reply = await self._await_reply(self._stub.Drain(request, timeout=_QUICK_TIMEOUT_S))
        return reply.timeout_s

    async def switch_role(self, role: str, *, incarnation: str, vocabulary_digest: str) -> None:
        request = pb.RoleRequest(role=role, incarnation=incarnation, vocabulary=vocabulary_digest)
        await self._await_reply(self._stub.SwitchRole(request, timeout=_SWITCH_TIMEOUT_S))

    async def arm_fault(self, fault: FaultSpec) -> None:
        request = pb.FaultRequest(**asdict(fault))
        await self._await_reply(self._stub.ArmFault(request, timeout=_QUICK_TIMEOUT_S))

    async def clear_faults(self) -> None:
        await self._wake_up()
        try:
            call = self._stub.ClearFaults(pb.ClearFaultsRequest(), timeout=_QUICK_TIMEOUT_S)
        except grpc.aio.UsageError:  # The channel was closed during the wake-up.
            raise UnavailableError(f"{self._worker_id} has gone") from None
        await self._await_reply(call)

    async def close(self) -> None:
        await self._channel.close(None)

    async def _await_reply(self, call: Awaitable[Reply]) -> Reply:
        """Wait for a unary call, and turn its failure into a `KvrelayError`."""
        try:
            return await call
        except grpc.aio.AioRpcError as failure:
            raise error_from_grpc(failure, self._worker_id) from None
        except asyncio.CancelledError:
            # gRPC also raises this when the channel is closed, though nobody cancelled our task.
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            raise UnavailableError(f"{self._worker_id} has gone") from None

    async def _speaks_http(self) -> bool:
        """Whether the address answers in plain HTTP, as another engine's server does."""
        if time.monotonic() - self._probed_s > _HTTP_PROBE_INTERVAL_S:
            reply = b""
            with contextlib.suppress(OSError, EOFError):
                async with asyncio.timeout(_HTTP_PROBE_TIMEOUT_S):
                    reader, writer = await asyncio.open_connection(*split_address(self._address))
                    with contextlib.closing(writer):
                        writer.write(b"GET /v1/models HTTP/1.0\r\n\r\n")
                        reply = await reader.readexactly(5)
            self._is_http_server, self._probed_s = reply == b"HTTP/", time.monotonic()
        return self._is_http_server

    async def _wake_up(self) -> None:
        """End an injected pause. A paused worker answers no gRPC, so this has its own socket."""
        if self._wake_up_port:
            with contextlib.suppress(OSError):
                host = split_address(self._address)[0]
                _, writer = await asyncio.wait_for(
                    asyncio.open_connection(host, self._wake_up_port), _WAKE_UP_TIMEOUT_S
                )
                writer.write(wake_up_message(self._secret))
                writer.close()


class GrpcJobStream:
    """One `Run` call, with its messages as plain updates. `JobStream` documents the methods."""

    def __init__(self, worker_id: str, call: "grpc.aio.UnaryStreamCall[pb.Job, pb.Update]") -> None:
        self.next_event = 0
        self._worker_id = worker_id
        self._call = call

    async def read(self) -> JobUpdate:
        try:
            message = await self._call.read()
        except grpc.aio.AioRpcError as failure:
            raise error_from_grpc(failure, self._worker_id) from None
        if not isinstance(message, pb.Update):
            raise UnavailableError(f"{self._worker_id} ended the job without finishing it")
        self.next_event = message.next_event
        return self._to_update(message)

    def cancel(self) -> None:
        self._call.cancel()

    def _to_update(self, message: pb.Update) -> JobUpdate:
        match message.WhichOneof("kind"):
            case "tokens":
                return _to_token_update(message.tokens)
            case "accepted":
                accepted = message.accepted
                return JobAccepted(
                    accepted.awaits_handoff, accepted.output_limit, accepted.replays_outputs
                )
            case "progress":
                progress = message.progress
                return PrefillProgress(progress.tokens_to_go, progress.queued_s, progress.idle_s)
            case "kv_sent":
                return PrefillFinished()
        raise UnavailableError(f"{self._worker_id} sent an update of an unknown kind")


def choose_transfer_backend(prefill: WorkerState, decode: WorkerState) -> str:
    """The backend with which the two workers would transfer KV.

    Raises `UnavailableError`, naming the difference, if the workers are incompatible.
    """
    return choose_backend(
        Peer.FromString(prefill.handoff_peer), Peer.FromString(decode.handoff_peer)
    )


def _job_message(job: Job) -> pb.Job:
    params = job.params
    return pb.Job(
        request_id=job.request_id,
        prompt_ids=job.prompt_ids,
        output_ids=job.output_ids,
        cache_salt=job.cache_salt,
        group=job.group,
        accepted_before=job.accepted_before,
        team=job.team,
        priority=job.priority,
        waited_s=job.waited_s,
        ttft_target_s=job.targets.ttft_target_s or 0,
        itl_target_s=job.targets.itl_target_s or 0,
        local_prefill_tokens=job.local_prefill_tokens,
        sampling_params=pb.JobSamplingParams(
            max_new_tokens=params.max_new_tokens,
            earlier_output_limit=job.output_limit,
            min_tokens=params.min_tokens,
            stop_token_ids=params.stop_token_ids,
            temperature=params.temperature,
            top_k=params.top_k,
            top_p=params.top_p,
            min_p=params.min_p,
            seed=params.seed,
            choice_index=job.choice_index,
            frequency_penalty=params.frequency_penalty,
            presence_penalty=params.presence_penalty,
            repetition_penalty=params.repetition_penalty,
            logit_bias=params.logit_bias,
            top_logprobs=params.top_logprobs,
            prompt_logprobs=job.prompt_logprobs,
            grammar=params.grammar,
        ),
    )


def _to_token_update(tokens: pb.Tokens) -> TokenUpdate:
    return TokenUpdate(
        tokens.token_ids[:],
        tokens.finish_reason,
        tokens.cached_tokens,
        tokens.queued_s,
        list(map(_to_logprob, entries)) if (entries := tokens.logprobs) else (),
        # A long prompt has millions of these numbers, so they are converted lazily.
        map(_to_logprob, entries) if (entries := tokens.prompt_logprobs) else (),
    )


def _to_logprob(entry: pb.LogprobEntry) -> TokenLogprob:
    return TokenLogprob(entry.logprob, entry.top_ids[:], entry.top_logprobs[:])
