"""Regroups a choice's deltas into blocks, from which both APIs make their replies.

A *block* is one run of thoughts, one run of text or one tool call. The Messages API calls it a
content block, and the Responses API an output item. Only one block is open at a time.
"""

import time
from dataclasses import dataclass, field
from typing import Literal, Protocol

import msgspec

from kvrelay.common.errors import KvrelayError
from kvrelay.router.api.replies import Json
from kvrelay.router.output.call_writer import is_json
from kvrelay.router.output.delta import Delta, Usage

BlockKind = Literal["thoughts", "text", "call"]
# After this long without an event, the next delta sends a keep-alive. A call that is held back
# until it is complete makes no events, and agents give up on a silent stream.
MAX_SILENCE_S = 5.0


@dataclass
class Block:
    """One block, as far as the model has written it."""

    kind: BlockKind
    index: int  # Its position in the reply.
    call_id: str = ""
    name: str = ""  # The called function's name.
    pieces: list[str] = field(default_factory=list)  # Of the text, or of a call's arguments.
    is_incomplete: bool = False  # A limit cut the block off, or a call's arguments are not JSON.

    @property
    def text(self) -> str:
        return "".join(self.pieces)


@dataclass(frozen=True)
class Ending:
    """Why a choice ended."""

    finish_reason: str  # As in the chat API.
    stop_string: str | None


class BlockEncoder(Protocol):
    """Writes one reply in one API's JSON, for `BlockFormatter`.

    `whole` returns a reply that is not streamed. The other methods return server-sent events.
    """

    def start(self) -> bytes: ...

    def open_block(self, block: Block) -> bytes: ...

    def extend_block(self, block: Block, piece: str) -> bytes: ...

    def close_block(self, block: Block) -> bytes: ...

    def keep_alive(self) -> bytes: ...

    def end(self, blocks: list[Block], ending: Ending) -> bytes: ...

    def fail(self, error: KvrelayError) -> bytes: ...

    def whole(self, blocks: list[Block], ending: Ending) -> Json: ...


def named_event(content: Json) -> bytes:
    """A server-sent event that is named after its `type`."""
    return b"event: %b\ndata: %b\n\n" % (content["type"].encode(), msgspec.json.encode(content))


class BlockFormatter:
    """The `ReplyFormat` of a request with one choice, whose reply is a list of blocks."""

    def __init__(
        self, encoder: BlockEncoder, usage: Usage, *, streams: bool, shown_stops: list[str]
    ) -> None:
        """`shown_stops` are stop strings that the deltas still include.

        If one ends the text, that string is removed and reported in the `Ending`.
        """
        self.usage = usage
        self.streams = streams
        self._encoder = encoder
        self._shown_stops = sorted(filter(None, shown_stops), key=len, reverse=True)
        self._blocks: list[Block] = []  # The last one is open.
        self._ending = Ending("", None)
        self._has_started = False
        self._last_event_s = time.monotonic()
        self._events: list[bytes] = []
        self._blanks: list[str] = []  # Whitespace, which opens no block until other text follows.
        # Text and thoughts that arrived while a call's block was open. They wait, because a new
        # block would close the call, which may still get more arguments.
        self._after_call: list[tuple[BlockKind, str]] = []

    def whole_choice(self, index: int, delta: Delta) -> bytes:
        self._add(delta)
        return msgspec.json.encode(self._encoder.whole(self._blocks, self._ending))

    def whole(self, choices: list[bytes]) -> list[bytes]:
        return choices

    def chunk(self, index: int, delta: Delta) -> bytes:
        self._events = [self._start()]
        self._add(delta)
        events, now_s = b"".join(self._events), time.monotonic()
        if not events and now_s - self._last_event_s < MAX_SILENCE_S:
            return b""
        self._last_event_s = now_s
        return events or self._encoder.keep_alive()

    def stream_end(self) -> bytes:
        return self._encoder.end(self._blocks, self._ending)

    def stream_error(self, error: KvrelayError) -> bytes:
        return self._start() + self._encoder.fail(error)

    def _start(self) -> bytes:
        """The opening events, once. They wait for the first token, which brings `cached_tokens`."""
        had_started, self._has_started = self._has_started, True
        return b"" if had_started else self._encoder.start()

    def _add(self, delta: Delta) -> None:
        stop = self._remove_stop(delta) if delta.finish_reason == "stop" else None
        self._write_or_hold("thoughts", delta.reasoning)
        self._write_or_hold("text", delta.text)
        for call in delta.calls:
            if call.id:
                self._write_what_followed_the_call()
                self._open("call", call.id, call.name or "")
            self._extend(call.arguments)
        if delta.finish_reason:
            self._finish(Ending(delta.finish_reason, stop))

    def _remove_stop(self, last: Delta) -> str | None:
        """Take a stop string off the end of the last delta, and return that string."""
        for stop in self._shown_stops:
            if last.calls and (call := last.calls[-1]).arguments.endswith(stop):
                call.arguments = call.arguments.removesuffix(stop)
                return stop
            if last.text.endswith(stop):
                last.text = last.text.removesuffix(stop)
                return stop
        return None

    def _finish(self, ending: Ending) -> None:
        self._ending = ending
        self._write_what_followed_the_call()
        self._close(is_cut_off=ending.finish_reason == "length")

    def _write_or_hold(self, kind: BlockKind, piece: str) -> None:
        if piece and self._is_open("call"):
            self._after_call.append((kind, piece))
        elif piece:
            self._write(kind, piece)

    def _write_what_followed_the_call(self) -> None:
        for kind, piece in self._after_call:
            self._write(kind, piece)
        self._after_call.clear()

    def _write(self, kind: BlockKind, piece: str) -> None:
        if not self._is_open(kind):
            self._blanks.append(piece)
            if piece.isspace():
                return
            piece = "".join(self._blanks)
            self._open(kind)
        self._extend(piece)

    def _is_open(self, kind: BlockKind) -> bool:
        return bool(self._blocks) and self._blocks[-1].kind == kind

    def _open(self, kind: BlockKind, call_id: str = "", name: str = "") -> None:
        self._close(is_cut_off=False)
        self._blanks.clear()
        self._blocks.append(block := Block(kind, len(self._blocks), call_id, name))
        self._events.append(self._encoder.open_block(block))

    def _extend(self, piece: str) -> None:
        if piece:
            self._blocks[-1].pieces.append(piece)
            self._events.append(self._encoder.extend_block(self._blocks[-1], piece))

    def _close(self, *, is_cut_off: bool) -> None:
        if self._blocks:
            block = self._blocks[-1]
            block.is_incomplete = not is_json(block.text) if block.kind == "call" else is_cut_off
            self._events.append(self._encoder.close_block(block))
