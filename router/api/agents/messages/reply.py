"""The JSON of a reply in Anthropic's Messages API, whole or as server-sent events."""

import pydantic_core

from kvrelay.common.errors import KvrelayError
from kvrelay.router.api.agents.blocks import Block, Ending, named_event
from kvrelay.router.api.agents.packed_thoughts import pack_thoughts
from kvrelay.router.api.errors import anthropic_error_body
from kvrelay.router.api.replies import Json
from kvrelay.router.output.delta import Usage

# For each kind of block: the type of its deltas, and the key of their text.
_DELTAS = {
    "thoughts": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class MessageEncoder:
    """The `BlockEncoder` of one message. The caller keeps `usage` up to date."""

    def __init__(
        self,
        request_id: str,
        model: str,
        usage: Usage,
        max_tokens: int | None,
        *,
        shows_thoughts: bool,
    ) -> None:
        """Without `shows_thoughts`, the thoughts are only in the signature of their block."""
        self._request_id = request_id
        self._model = model
        self._usage = usage
        self._max_tokens = max_tokens
        self._shows_thoughts = shows_thoughts

    def start(self) -> bytes:
        message = self._message([], {"stop_reason": None, "stop_sequence": None})
        return named_event({"type": "message_start", "message": message})

    def open_block(self, block: Block) -> bytes:
        content = self._content(block) | ({"signature": ""} if block.kind == "thoughts" else {})
        return _block_event("start", block, content_block=content)

    def extend_block(self, block: Block, piece: str) -> bytes:
        if block.kind == "thoughts" and not self._shows_thoughts:
            return b""
        kind, key = _DELTAS[block.kind]
        return _block_event("delta", block, delta={"type": kind, key: piece})

    def close_block(self, block: Block) -> bytes:
        if block.kind != "thoughts":
            return _block_event("stop", block)
        signature = {"type": "signature_delta", "signature": self._content(block)["signature"]}
        return _block_event("delta", block, delta=signature) + _block_event("stop", block)

    def keep_alive(self) -> bytes:
        return named_event({"type": "ping"})

    def end(self, blocks: list[Block], ending: Ending) -> bytes:
        last = {"type": "message_delta", "delta": self._stop(ending), "usage": self._usage_json()}
        return named_event(last) + named_event({"type": "message_stop"})

    def fail(self, error: KvrelayError) -> bytes:
        return named_event(anthropic_error_body(error, self._request_id))

    def whole(self, blocks: list[Block], ending: Ending) -> Json:
        return self._message(blocks, self._stop(ending))

    def _message(self, blocks: list[Block], stop: Json) -> Json:
        return {
            "id": f"msg_{self._request_id}",
            "type": "message",
            "role": "assistant",
            "model": self._model,
            "content": list(map(self._content, blocks)),
            **stop,
            "usage": self._usage_json(),
        }

    def _content(self, block: Block) -> Json:
        text = block.text
        if block.kind == "text":
            return {"type": "text", "text": text}
        if block.kind == "thoughts":
            shown, hidden = (text, "") if self._shows_thoughts else ("", text)
            return {"type": "thinking", "thinking": shown, "signature": pack_thoughts(hidden)}
        return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": _input(text)}

    def _stop(self, ending: Ending) -> Json:
        if ending.finish_reason == "length":
            is_at_limit = self._usage.completion_tokens == self._max_tokens
            reason = "max_tokens" if is_at_limit else "model_context_window_exceeded"
        elif ending.finish_reason == "tool_calls":
            reason = "tool_use"
        else:
            reason = "stop_sequence" if ending.stop_string else "end_turn"
        return {"stop_reason": reason, "stop_sequence": ending.stop_string}

    def _usage_json(self) -> Json:
        """In this API, `input_tokens` leaves out the tokens that were read from the cache."""
        usage = self._usage
        return {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,
            "cache_read_input_tokens": usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
        }


def _block_event(step: str, block: Block, **fields: Json) -> bytes:
    return named_event({"type": f"content_block_{step}", "index": block.index, **fields})


def _input(arguments: str) -> Json:
    """A call's arguments as an object. If the call was cut off, only the complete ones."""
    try:
        parsed = pydantic_core.from_json(arguments, allow_partial=True)
    except ValueError:
        return {}
    return parsed if isinstance(parsed, dict) else {}
