"""The JSON of a reply in OpenAI's Responses API, whole or as server-sent events."""

import itertools
import time
from collections.abc import Mapping
from typing import Any

from kvrelay.common.errors import KvrelayError
from kvrelay.router.api.agents.blocks import Block, Ending, named_event
from kvrelay.router.api.agents.packed_thoughts import pack_thoughts
from kvrelay.router.api.agents.responses.tools import CustomTool, ToolEntry, custom_input
from kvrelay.router.api.errors import error_body, http_status
from kvrelay.router.api.replies import Json
from kvrelay.router.output.delta import Usage

_ID_PREFIXES = {"thoughts": "rs", "text": "msg", "call": "fc"}
_FAILURE_CODES = {400: "invalid_prompt", 429: "rate_limit_exceeded"}  # By HTTP status.


class ResponseEncoder:
    """The `BlockEncoder` of one response. The caller keeps `usage` up to date."""

    def __init__(
        self,
        request_id: str,
        fields: Json,
        usage: Usage,
        tools: Mapping[str, ToolEntry],
        *,
        packs_thoughts: bool,
    ) -> None:
        """`fields` are the request's fields that the response repeats.

        With `packs_thoughts`, each reasoning item also has `encrypted_content`.
        """
        self._request_id = request_id
        self._usage = usage
        self._tools = tools
        self._packs_thoughts = packs_thoughts
        self._sequence_numbers = itertools.count()
        self._empty_response = {
            "id": f"resp_{request_id}",
            "object": "response",
            "created_at": int(time.time()),
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": [],
            "usage": None,
            "store": False,
            "previous_response_id": None,
            **fields,
        }

    def start(self) -> bytes:
        names = "created", "in_progress"
        return b"".join(self._event(name, response=self._empty_response) for name in names)

    def open_block(self, block: Block) -> bytes:
        item = self._item(block)
        item["status"] = "in_progress"
        if block.kind == "call":
            return self._event("output_item.added", output_index=block.index, item=item)
        item.pop("encrypted_content", None)
        part = item["content"].pop()
        added = self._event("output_item.added", output_index=block.index, item=item)
        return added + self._part_event("content_part.added", block, part=part)

    def extend_block(self, block: Block, piece: str) -> bytes:
        if block.kind == "text":
            return self._part_event("output_text.delta", block, delta=piece, logprobs=[])
        if block.kind == "thoughts":
            return self._part_event("reasoning_text.delta", block, delta=piece)
        if self._is_custom(block):
            return b""  # The tool's text is inside a JSON string, which `close_block` decodes.
        return self._item_event("function_call_arguments.delta", block, delta=piece)

    def close_block(self, block: Block) -> bytes:
        item, text = self._item(block), block.text
        if block.kind == "text":
            done = self._part_event("output_text.done", block, text=text, logprobs=[])
        elif block.kind == "thoughts":
            done = self._part_event("reasoning_text.done", block, text=text)
        elif self._is_custom(block):
            done = self._item_event("custom_tool_call_input.delta", block, delta=item["input"])
            done += self._item_event("custom_tool_call_input.done", block, input=item["input"])
        else:
            name = item["name"]
            done = self._item_event(
                "function_call_arguments.done", block, name=name, arguments=text
            )
        if block.kind != "call":
            done += self._part_event("content_part.done", block, part=item["content"][0])
        return done + self._event("output_item.done", output_index=block.index, item=item)

    def keep_alive(self) -> bytes:
        return self._event("in_progress", response=self._empty_response)

    def end(self, blocks: list[Block], ending: Ending) -> bytes:
        response = self.whole(blocks, ending)
        return self._event(response["status"], response=response)

    def fail(self, error: KvrelayError) -> bytes:
        """Two events: OpenAI's SDKs raise at `error`; Codex reads only `response.failed`."""
        body = error_body(error)
        code = _FAILURE_CODES.get(http_status(error), "server_error")
        cause = {"code": code, "message": str(error)}
        number = next(self._sequence_numbers)
        event = {"type": "error", "sequence_number": number, **cause, "param": None, **body}
        response = self._empty_response | {"status": "failed", "error": cause}
        return named_event(event) + self._event("failed", response=response)

    def whole(self, blocks: list[Block], ending: Ending) -> Json:
        is_cut_off, usage = ending.finish_reason == "length", self._usage
        return self._empty_response | {
            "status": "incomplete" if is_cut_off else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut_off else None,
            "output": list(map(self._item, blocks)),
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {
                    "cached_tokens": usage.cached_tokens,
                    "cache_write_tokens": 0,
                },
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
                "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            },
        }

    def _item(self, block: Block) -> Json:
        status, text = "incomplete" if block.is_incomplete else "completed", block.text
        item: Json = {"id": self._item_id(block), "status": status}
        if block.kind == "text":
            part = {"type": "output_text", "text": text, "annotations": [], "logprobs": []}
            return item | {"type": "message", "role": "assistant", "content": [part]}
        if block.kind == "thoughts":
            if self._packs_thoughts:
                item["encrypted_content"] = pack_thoughts(text)
            part = {"type": "reasoning_text", "text": text}
            return item | {"type": "reasoning", "summary": [], "content": [part]}
        entry = self._tools[block.name]
        item |= {"call_id": block.call_id, "name": entry.tool.name}
        if entry.namespace:
            item["namespace"] = entry.namespace
        if self._is_custom(block):
            return item | {"type": "custom_tool_call", "input": custom_input(text)}
        return item | {"type": "function_call", "arguments": text}

    def _is_custom(self, call: Block) -> bool:
        return isinstance(self._tools[call.name].tool, CustomTool)

    def _item_id(self, block: Block) -> str:
        return f"{_ID_PREFIXES[block.kind]}_{self._request_id}_{block.index}"

    def _event(self, name: str, /, **fields: Any) -> bytes:
        number = next(self._sequence_numbers)
        return named_event({"type": f"response.{name}", "sequence_number": number, **fields})

    def _item_event(self, name: str, block: Block, /, **fields: Any) -> bytes:
        return self._event(name, item_id=self._item_id(block), output_index=block.index, **fields)

    def _part_event(self, name: str, block: Block, /, **fields: Any) -> bytes:
        """An event about the one content part of a message or of a reasoning item."""
        return self._item_event(name, block, content_index=0, **fields)
