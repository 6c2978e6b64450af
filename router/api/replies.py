"""The JSON of OpenAI's completion and chat replies, whole or as server-sent events."""

import time
from typing import Any, Protocol

from msgspec.json import encode

from kvrelay.common.errors import KvrelayError
from kvrelay.router.api.errors import error_body
from kvrelay.router.output.delta import Delta, ToolCallDelta, Usage
from kvrelay.router.request.parsed import ReplyOptions

Json = dict[str, Any]

_MAX_JOINED_BYTES = 1 << 20
_DONE = b"data: [DONE]\n\n"


def server_sent_event(content: Json) -> bytes:
    return b"data: %b\n\n" % encode(content)


class ReplyFormat(Protocol):
    """Encodes one request's reply in one API. The caller keeps `usage` up to date."""

    usage: Usage
    streams: bool

    def whole_choice(self, index: int, delta: Delta) -> bytes:
        """Encode a finished choice for `whole`."""

    def whole(self, choices: list[bytes]) -> list[bytes]:
        """The body of a reply that is not streamed, in pieces."""

    def chunk(self, index: int, delta: Delta) -> bytes:
        """The events of a streamed reply for one delta."""

    def stream_end(self) -> bytes:
        """The last events of a stream that succeeded."""

    def stream_error(self, error: KvrelayError) -> bytes:
        """The last events of a stream that failed."""


class ReplyFormatter:
    """The `ReplyFormat` of OpenAI's completion and chat APIs."""

    def __init__(self, request_id: str, model: str, options: ReplyOptions, usage: Usage) -> None:
        self.options = options
        self.usage = usage
        self.streams = options.streams
        self._started_choices: set[int] = set()  # Only a choice's first chunk names the role.
        kind = "chat.completion" if options.is_chat else "text_completion"
        self._common_fields = {
            "id": f"{'chatcmpl' if options.is_chat else 'cmpl'}-{request_id}",
            "object": f"{kind}.chunk" if options.is_chat and options.streams else kind,
            "created": int(time.time()),
            "model": model,
        }
        # The text around the choice is the same in every chunk, so it is encoded once.
        self._chunk_head = b'data: %b,"choices":[' % encode(self._common_fields)[:-1]
        self._chunk_tail = b'],"usage":null}\n\n' if options.usage_at_end else b"]}\n\n"

    def whole_choice(self, index: int, delta: Delta) -> bytes:
        return encode(self._choice(index, delta))

    def whole(self, choices: list[bytes]) -> list[bytes]:
        """The body of a reply that is not streamed.

        A large body stays in pieces, because joining would double its memory and stall the loop.
        """
        pieces = [b'%b,"choices":[' % encode(self._common_fields)[:-1]]
        for choice in choices:
            pieces += choice, b","
        pieces[-1] = b'],"usage":%b}' % encode(self._usage_json())
        return pieces if sum(map(len, pieces)) > _MAX_JOINED_BYTES else [b"".join(pieces)]

    def chunk(self, index: int, delta: Delta) -> bytes:
        """One event of a streamed reply."""
        tail = self._chunk_tail
        if self.options.usage_in_every_chunk:
            tail = b'],"usage":%b}\n\n' % encode(self._usage_json())
        return self._chunk_head + encode(self._choice(index, delta)) + tail

    def stream_end(self) -> bytes:
        if not self.options.usage_at_end:
            return _DONE
        usage = {**self._common_fields, "choices": [], "usage": self._usage_json()}
        return server_sent_event(usage) + _DONE

    def stream_error(self, error: KvrelayError) -> bytes:
        return server_sent_event(error_body(error)) + _DONE

    def _usage_json(self) -> Json:
        usage = self.usage
        return {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        }

    def _choice(self, index: int, delta: Delta) -> Json:
        options = self.options
        logprobs = options.logprobs_format.join(delta.logprobs) if options.logprobs_format else None
        choice: Json = {"index": index, "logprobs": logprobs, "finish_reason": delta.finish_reason}
        if options.is_chat:
            choice["delta" if options.streams else "message"] = self._message(index, delta)
        else:
            choice["text"] = delta.text
        if options.with_token_ids:
            choice["token_ids"] = delta.token_ids
        return choice

    def _message(self, index: int, delta: Delta) -> Json:
        message: Json = {"content": delta.text}
        if index not in self._started_choices:
            self._started_choices.add(index)
            message = {"role": "assistant", **message}
        if delta.reasoning:  # Clients differ in which of the two fields they read.
            message["reasoning"] = message["reasoning_content"] = delta.reasoning
        if delta.calls:
            message["content"] = delta.text or None
            message["tool_calls"] = list(map(self._tool_call, delta.calls))
        return message

    def _tool_call(self, call: ToolCallDelta) -> Json:
        position: Json = {"index": call.index} if self.options.streams else {}
        if not call.id:
            return {**position, "function": {"arguments": call.arguments}}
        function = {"name": call.name, "arguments": call.arguments}
        return {**position, "id": call.id, "type": "function", "function": function}
