"""One job on a server: a streamed HTTP request, read as the updates of the `Worker` protocol."""

import asyncio
import contextlib
import re
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

import aiohttp

from kvrelay.common.errors import GrammarError, InvalidRequestError, KvrelayError, UnavailableError
from kvrelay.router.workers.http.client import BadReplyError, Json, ServerClient
from kvrelay.router.workers.http.engines.base import Engine, unsupported_field
from kvrelay.router.workers.http.grammar_check import GrammarChecker
from kvrelay.router.workers.http.settings import ServerSettings
from kvrelay.router.workers.http.token_request import TokenRequest, plan_request
from kvrelay.router.workers.job import Job, JobAccepted, JobUpdate, TokenUpdate

_TAIL_TIMEOUT_S = 1.0  # For the events after the last token, which may hold the usage.
_ABOUT_GRAMMAR = re.compile("schema|grammar|regex|ebnf|structured", re.IGNORECASE)


class NotContinuableError(KvrelayError):
    """A job's output cannot be continued rightly, so the request ends instead of being retried."""


class RefusedJob:
    """The `JobStream` of a job that was not sent."""

    next_event = 0

    def __init__(self, error: KvrelayError) -> None:
        self._error = error

    async def read(self) -> JobUpdate:
        raise self._error

    def cancel(self) -> None:
        pass


def prepare_request(
    job: Job, client: ServerClient, engine: Engine, settings: ServerSettings
) -> tuple[TokenRequest, Json]:
    """The request for `job`, and its body. Raises if the server cannot honour the job."""
    request = plan_request(
        job,
        client.worker_id,
        min(engine.info.context_length, settings.model.context_length),
        penalizes_prompt=engine.penalizes_prompt,
        router_has_teams=settings.has_teams,
    )
    if settings.has_teams and job.priority < 0:
        cause = "a server would put the request ahead of other teams' requests too"
        raise unsupported_field(client, "priority", cause)
    return request, engine.request_body(request)


class HttpJobStream:
    """The `JobStream` of a job that was sent. The constructor raises if the job cannot be sent.

    The job counts as accepted only at its first token, because vLLM and SGLang answer 200 before
    they have checked a request, and then report a refusal as an event.
    """

    next_event = 0  # A server's replies say nothing about its KV events.

    def __init__(
        self,
        job: Job,
        client: ServerClient,
        engine: Engine,
        settings: ServerSettings,
        on_event: Callable[[], None],
        on_close: Callable[["HttpJobStream"], None],
    ) -> None:
        self.request_id = job.request_id
        self.waiting_since_s: float | None = None  # Set while `read` waits for the server.
        self._is_closed = False
        request, body = prepare_request(job, client, engine, settings)
        self.job, self._request = job, request
        self.whole_output_field = request.whole_output_field
        self._client = client
        self._model = settings.model
        self._on_event = on_event
        self._on_close = on_close
        self._parse_event = engine.event_parser(request)
        self._grammar = GrammarChecker(settings.model, job.params) if job.params.grammar else None
        self._stop_token_ids = job.params.stop_token_ids
        if self._grammar:  # The end token ends a grammar's output, even under `ignore_eos`.
            self._stop_token_ids = {*self._stop_token_ids, *settings.model.eos_token_ids}
        self._num_tokens = 0  # How many this server has made, with any regenerated tokens.
        self._is_accepted = False
        self._first_update: TokenUpdate | None = None  # `read` returns it after `JobAccepted`.
        self._error: KvrelayError | None = None
        self._response: aiohttp.ClientResponse | None = None
        self._opening = asyncio.create_task(client.open_stream(engine.generate_path, body))
        self._opening.add_done_callback(self._keep_response)

    async def read(self) -> JobUpdate:
        try:
            update = self._first_update or await self._read_new_tokens()
        except (KvrelayError, asyncio.CancelledError):
            if not self._is_closed or ((task := asyncio.current_task()) and task.cancelling()):
                raise
            raise self._error or asyncio.CancelledError() from None
        if self._is_accepted:
            self._first_update = None
            return update
        self._is_accepted, self._first_update = True, update
        return JobAccepted(output_limit=self._request.output_limit)

    def cancel(self) -> None:
        """Close the connection, at which every engine drops the request."""
        self._is_closed = True
        self._on_close(self)
        self._opening.cancel()
        if self._response:
            self._response.close()  # After a whole reply, the connection is already in the pool.

    def fail(self, error: KvrelayError) -> None:
        """Like `cancel`, but `read` raises `error`."""
        if not self._is_closed:
            self._error = error
            self.cancel()

    def _keep_response(self, opening: asyncio.Task[aiohttp.ClientResponse]) -> None:
        if not opening.cancelled() and not opening.exception():
            self._response = opening.result()
            if self._is_closed:
                self._response.close()

    async def _read_new_tokens(self) -> TokenUpdate:
        """The next update that has something for the client."""
        while True:
            if self._is_closed:
                raise asyncio.CancelledError
            if not (update := await self._read_update()):
                raise UnavailableError(
                    f"{self._client.worker_id} ended the job without finishing it"
                )
            if update.finish_reason:
                await self._read_tail(update)
            self._apply_limits(update)
            num_before, made_ids = self._num_tokens, update.token_ids
            self._num_tokens += len(made_ids)
            if num_before < len(self._request.repeated_ids):
                update = self._without_repeated(update, num_before)
            await self._check_grammar(made_ids, is_last=update.finish_reason == "stop")
            if update.token_ids or update.finish_reason:
                return update

    async def _read_update(self) -> TokenUpdate | None:
        self.waiting_since_s = time.monotonic()
        try:
            event = await self._client.read_event(self._response or await self._opening)
            if event is None:
                return None
            self._on_event()
            update = self._parse_event(event)
        except InvalidRequestError as error:
            field = self._request.params.grammar_field
            # The server's error has its own name for the constraint, so add the client's field.
            if field and _ABOUT_GRAMMAR.search(str(error)):
                raise InvalidRequestError(f"{field}: {error}", field) from None
            raise
        finally:
            self.waiting_since_s = None
        if max(update.token_ids, default=0) >= self._model.vocab_size:
            raise BadReplyError(f"{self._client.worker_id} sent a token outside the vocabulary")
        has_logprobs = self._request.params.top_logprobs is not None
        if has_logprobs and len(update.logprobs) != len(update.token_ids):
            raise BadReplyError(f"{self._client.worker_id} sent tokens without their logprobs")
        return update

    async def _read_tail(self, last: TokenUpdate) -> None:
        """Read to the reply's end, for the usage and so that the connection can be used again."""
        with contextlib.suppress(KvrelayError, TimeoutError):  # The output is whole regardless.
            async with asyncio.timeout(_TAIL_TIMEOUT_S):
                while update := await self._read_update():
                    last.cached_tokens = max(last.cached_tokens, update.cached_tokens)

    def _apply_limits(self, update: TokenUpdate) -> None:
        """End the output at a stop token or at the token limit, even if the server would go on."""
        request = self._request
        for count, token in enumerate(update.token_ids, 1):
            length = self._num_tokens + count
            is_stop = token in self._stop_token_ids and length > request.min_tokens
            if is_stop or length >= request.max_tokens:
                update.finish_reason = "stop" if is_stop else "length"
                update.token_ids = update.token_ids[:count]
                update.logprobs = update.logprobs[:count]
                return

    def _without_repeated(self, update: TokenUpdate, start: int) -> TokenUpdate:
        """Drop the tokens that the client has. Raises if the server has made other tokens."""
        expected = self._request.repeated_ids[start:]
        count = min(len(expected), len(update.token_ids))
        ends_early = update.finish_reason and count < len(expected)
        if ends_early or list(update.token_ids[:count]) != list(expected[:count]):
            raise NotContinuableError(
                f"the request lost its worker, and cannot be continued: because of "
                f"{self.whole_output_field}, {self._client.worker_id} had to generate the output "
                "from its start, and made other tokens than were sent. Send the request again."
            )
        return replace(update, token_ids=update.token_ids[count:], logprobs=update.logprobs[count:])

    async def _check_grammar(self, token_ids: Sequence[int], *, is_last: bool) -> None:
        """Raise before the client gets a token that breaks the grammar."""
        if not (self._grammar and (token_ids or is_last)):
            return
        if not await asyncio.to_thread(self._grammar.accepts, token_ids, is_last=is_last):
            field = self._request.params.grammar_field
            raise GrammarError(
                f"{field}: the output of {self._client.worker_id} does not keep to it. That "
                "server's engine cannot enforce all of it, or runs with --reasoning-parser.",
                field,
            )
