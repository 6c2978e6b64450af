"""gpt-oss's format, Harmony: a reply is a series of messages, each on a channel.

    <|channel|>analysis<|message|>THOUGHTS<|end|><|start|>assistant<|channel|>final<|message|>ANSWER

A message to a function is a tool call. Its header has several spellings, so the call is passed on
in the one spelling that tool_formats/gpt_oss.py reads.
"""

import re

from kvrelay.router.output.reasoning_formats.base import (
    Phase,
    Reasoning,
    ReasoningFormat,
    ReplyParts,
)
from kvrelay.router.output.text_reader import Reading, TextReader
from kvrelay.router.output.tool_formats.gpt_oss import GPT_OSS

_MESSAGE = "<|message|>"
_HEADER_STARTS = ("<|start|>", "<|channel|>")
_MESSAGE_ENDS = ("<|end|>", "<|call|>", "<|return|>")
_RECIPIENT = re.compile(r"to=(functions\.)?([^\s<]+)")


def _read_reply(_: Reasoning, reader: TextReader, parts: ReplyParts) -> Reading[None]:
    had_thoughts = False
    while True:
        if parts.phase is Phase.UNDECIDED:
            yield from _read_header(reader, parts)
        sink = parts.answer.append
        if parts.phase is Phase.THOUGHTS:
            parts.thoughts.write("\n" * had_thoughts)
            had_thoughts, sink = True, parts.thoughts.write
        if not (yield from reader.copy_until(_MESSAGE_ENDS + _HEADER_STARTS, sink)):
            return
        yield from reader.accept(*_MESSAGE_ENDS)
        parts.phase = Phase.UNDECIDED


def _read_header(reader: TextReader, parts: ReplyParts) -> Reading[None]:
    """Read a message's header, and set the phase. Text without a header is part of the answer."""
    header: list[str] = []
    yield from reader.skip_whitespace()
    if (yield from reader.peek(*_HEADER_STARTS, "to=")):
        yield from reader.copy_until((_MESSAGE,), header.append)
        yield from reader.accept(_MESSAGE)
    text = "".join(header)
    recipient = _RECIPIENT.search(text)
    if "<|channel|>analysis" in text and not (recipient and recipient[1]):
        parts.begin_thoughts()
    else:
        parts.phase = Phase.ANSWER
        if recipient:
            parts.answer.append(f"{GPT_OSS.opener}{recipient[2]}{_MESSAGE}")


GPT_OSS_CHANNELS = ReasoningFormat(
    opener=f"<|channel|>analysis{_MESSAGE}",
    closer="<|end|>",
    markers=(_MESSAGE, *_HEADER_STARTS, *_MESSAGE_ENDS, "<|constrain|>"),
    read_reply=_read_reply,
    after_thoughts="<|start|>assistant",
    answer_opener=f"<|channel|>final{_MESSAGE}",
)
