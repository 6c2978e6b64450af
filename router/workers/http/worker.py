"""The `Worker` protocol over HTTP, for a server of vLLM, SGLang or llama.cpp.

A server has no notion of routers, so this side keeps what a kvrelay worker would keep itself: the
*incarnation* (a random id that changes when the server restarts), the drain, and the watchdog.
"""

import asyncio
import contextlib
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from kvrelay.cache.event_log import NumberedBatch
from kvrelay.common.errors import (
    HandedBackError,
    InvalidRequestError,
    KvrelayError,
    UnavailableError,
)
from kvrelay.common.worker_state import PoolUsage, WorkerState
from kvrelay.router.workers.base import (
    FaultSpec,
    JobStream,
    NoAnswerError,
    RequestHoldings,
    WorkerRejectedError,
)
from kvrelay.router.workers.http.client import KeyRefusedError, ServerClient
from kvrelay.router.workers.http.engines.base import Engine
from kvrelay.router.workers.http.join import detect_engine, find_model_difference
from kvrelay.router.workers.http.load_monitor import LoadMonitor
from kvrelay.router.workers.http.settings import ServerSettings
from kvrelay.router.workers.http.stream import HttpJobStream, RefusedJob, prepare_request
from kvrelay.router.workers.http.url import ServerUrl
from kvrelay.router.workers.job import Job, JobHandoff, JobParams

# A server that answers its polls is stuck if jobs wait for this long and it computes nothing.
STUCK_AFTER_S = 120.0


@dataclass(frozen=True)
class _ServerProcess:
    """One run of a server, from its start to its end, as far as the router can tell."""

    engine: Engine
    monitor: LoadMonitor
    rejection: str | None  # Why the server's model is not the router's.
    incarnation: str = field(default_factory=lambda: secrets.token_hex(8))


class HttpWorker:
    """The connections to one server. `Worker` documents the methods."""

    def __init__(
        self,
        worker_id: str,
        url: ServerUrl,
        settings: ServerSettings,
        has_successor: Callable[[Job], bool],
    ) -> None:
        """`has_successor` says whether another ready worker could continue a job of this worker."""
        self._id = worker_id
        self._url = url
        self._settings = settings
        self._has_successor = has_successor
        self._client = ServerClient(worker_id, url, settings.read_key)
        self._process: _ServerProcess | None = None
        self._must_rejoin = True  # The last poll failed, so another process may answer the next.
        self._joining = asyncio.Lock()
        self._streams: set[HttpJobStream] = set()
        self._last_event_s = 0.0
        self._hand_back: asyncio.TimerHandle | None = None  # Set while the worker is drained.
        self._probe: asyncio.Task[None] | None = None  # Runs while the server is stuck.
        self._stuck_since_s = 0.0

    @property
    def is_connected(self) -> bool:
        return not self._must_rejoin

    def run(
        self, job: Job, *, incarnation: str, role: str, load_tokens: int, handoff: JobHandoff | None
    ) -> JobStream:
        process = self._process
        if self._hand_back or not process or process.incarnation != incarnation:
            return RefusedJob(HandedBackError(f"{self._id} is draining or has restarted"))
        try:
            stream = self._open_stream(process, job)
        except KvrelayError as error:
            return RefusedJob(error)
        self._streams.add(stream)
        process.monitor.note_jobs(len(self._streams))
        return stream

    def can_run(self, job: Job) -> bool:
        """Whether the server's context and flags allow `job`. Nothing is sent to the server."""
        if not self._process:
            return False
        try:
            prepare_request(job, self._client, self._process.engine, self._settings)
        except KvrelayError:
            return False
        return True

    async def get_state(self, timeout_s: float) -> WorkerState:
        asked_s = time.monotonic()
        try:
            process = await self._poll(timeout_s)
        except TimeoutError:
            if not self._process or self._last_event_s < asked_s + timeout_s / 2:
                self._must_rejoin = True
                raise NoAnswerError("timed out", timed_out=True) from None
            process = self._process  # A server that still sends tokens is just busy.
        except KeyRefusedError:
            self._must_rejoin = True
            raise WorkerRejectedError(
                "it refuses the router's API key. Put the server's key in the file of "
                "--worker-api-key-file, or in $KVRELAY_WORKER_API_KEY."
            ) from None
        except KvrelayError as error:
            self._must_rejoin = True
            raise NoAnswerError(str(error)) from None
        if process.rejection:
            raise WorkerRejectedError(process.rejection)
        process.monitor.refresh(len(self._streams))
        return self._describe(process)

    async def get_cache_snapshot(self, incarnation: str) -> NumberedBatch:
        raise self._unsupported("list its cache")

    async def get_holdings(self, request_prefix: str) -> RequestHoldings:
        count = sum(stream.request_id.startswith(request_prefix) for stream in self._streams)
        return RequestHoldings(count, count, rooms=0, held_pages=0, quarantined_pages=0)

    async def flush_cache(self) -> None:
        if not self._process:
            raise UnavailableError(f"{self._id} has not answered yet")
        await self._process.engine.flush_cache()

    async def drain(self, timeout_s: float | None, *, undo: bool) -> float:
        """Only this router stops sending jobs. The server itself is not told."""
        timeout_s = self._settings.drain_timeout_s if timeout_s is None else timeout_s
        if self._hand_back:
            self._hand_back.cancel()
        loop = asyncio.get_running_loop()
        self._hand_back = None if undo else loop.call_later(timeout_s, self._hand_back_jobs)
        return timeout_s

    async def switch_role(self, role: str, *, incarnation: str, vocabulary_digest: str) -> None:
        raise self._unsupported(f"switch to {role}")

    async def arm_fault(self, fault: FaultSpec) -> None:
        raise self._unsupported("inject faults")

    async def clear_faults(self) -> None:
        raise self._unsupported("inject faults")

    async def close(self) -> None:
        for stream in list(self._streams):
            stream.cancel()
        if self._hand_back:
            self._hand_back.cancel()
        self._forget_process()
        await self._client.close()

    def _open_stream(self, process: _ServerProcess, job: Job) -> HttpJobStream:
        settings, forget = self._settings, self._streams.discard
        return HttpJobStream(job, self._client, process.engine, settings, self._note_event, forget)

    def _note_event(self) -> None:
        self._last_event_s = time.monotonic()

    async def _poll(self, timeout_s: float) -> _ServerProcess:
        if self._process and not self._must_rejoin:
            process = self._process
            async with asyncio.timeout(timeout_s):
                if await process.engine.is_unchanged():
                    return process
            self._must_rejoin = True
        async with self._joining:
            if self._must_rejoin or not self._process:
                self._process, self._must_rejoin = await self._join(timeout_s), False
            return self._process

    async def _join(self, timeout_s: float) -> _ServerProcess:
        """Identify the process that answers now, and check its model if the process is new."""
        self._client.reload_key()
        model, known = self._settings.model, self._process
        # Only this call has the poll's timeout. Detecting the engine and comparing the vocabulary
        # can take longer on a healthy server.
        async with asyncio.timeout(timeout_s):
            await self._client.call("/v1/models")
        engine = await detect_engine(self._client, model)
        if known and engine.info.process_id and engine.info == known.engine.info:
            return known
        rejection = await find_model_difference(engine, model, self._url.model)
        self._forget_process()
        return _ServerProcess(engine, LoadMonitor(engine), rejection)

    def _forget_process(self) -> None:
        if self._process:
            self._process.monitor.close()
        if self._probe:
            self._probe.cancel()
        self._process = self._probe = None

    def _describe(self, process: _ServerProcess) -> WorkerState:
        info, monitor = process.engine.info, process.monitor
        total = info.cache_tokens // info.page_size
        held = min(-(-monitor.load.held_tokens // info.page_size), total)
        # The metrics are up to a second old, but this router knows its own jobs exactly.
        num_requests = len(self._streams) + monitor.num_other_requests
        waiting = min(monitor.load.waiting, num_requests)
        return WorkerState(
            engine=process.engine.name,
            role="decode",
            incarnation=process.incarnation,
            version=info.version,
            weights_revision=info.weights,
            quantization=info.quantization,
            dtype=info.dtype,
            kv_dtypes=(info.kv_dtype,) if info.kv_dtype else (),
            page_size=info.page_size,
            draining=self._hand_back is not None,
            overdue_s=self._stuck_s(process),
            running=num_requests - waiting,
            waiting=waiting,
            other_load_tokens=monitor.other_load_tokens,
            totals=monitor.load.totals,
            pages=PoolUsage(total, free=total - held, held=held),
        )

    def _stuck_s(self, process: _ServerProcess) -> float:
        """For how long the server has computed nothing, once that is `STUCK_AFTER_S`. Else 0."""
        now_s = time.monotonic()
        if not self._probe or self._probe.done():
            waits_s = filter(None, (stream.waiting_since_s for stream in self._streams))
            self._stuck_since_s = max(
                min(waits_s, default=now_s), self._last_event_s, process.monitor.progress_s
            )
            if now_s - self._stuck_since_s < STUCK_AFTER_S:
                return 0.0
            self._probe = asyncio.create_task(self._wait_for_a_token(process))
        return now_s - self._stuck_since_s

    async def _wait_for_a_token(self, process: _ServerProcess) -> None:
        """Return when a stuck server computes again. The router sends it no job until then."""
        job = Job(prompt_ids=[0], params=JobParams(max_new_tokens=1))
        stream = self._open_stream(process, job)
        try:
            with contextlib.suppress(KvrelayError):  # The polls find out about a failed server.
                await stream.read()
        finally:
            stream.cancel()

    def _hand_back_jobs(self) -> None:
        """Move each job to another worker, if one can take that job.

        A job that must be regenerated stays, because it fails if the new server makes other tokens.
        """
        for stream in list(self._streams):
            if not stream.whole_output_field and self._has_successor(stream.job):
                stream.fail(HandedBackError(f"{self._id} is draining"))

    def _unsupported(self, action: str) -> InvalidRequestError:
        return InvalidRequestError(f"{self._id} is another engine's server, and cannot {action}")
