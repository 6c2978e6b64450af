"""Thoughts between two tags at the start of a reply, as in `<think>THOUGHTS</think>ANSWER`."""

import re

from kvrelay.router.output.reasoning_formats.base import (
    Phase,
    Reasoning,
    ReasoningFormat,
    ReplyParts,
)
from kvrelay.router.output.text_reader import Reading, TextReader

_NEWLINES = re.compile(r"\n*")


def _read_reply(reasoning: Reasoning, reader: TextReader, parts: ReplyParts) -> Reading[None]:
    opener, closer = reasoning.format.opener, reasoning.format.closer
    if parts.phase is not Phase.ANSWER:
        blanks = yield from reader.skip_whitespace()
        # Some models write the opener even though the prompt ends with it.
        if (yield from reader.accept(opener)) or parts.phase is Phase.THOUGHTS:
            parts.begin_thoughts()
            if reader.position == len(blanks):  # The text continues the thoughts of the prompt.
                parts.thoughts.write(blanks.lstrip("\n"))
            yield from reader.read_run(_NEWLINES)
            yield from reader.copy_until((closer,), parts.thoughts.write)
            yield from reader.accept(closer)
            parts.phase = Phase.ANSWER
            if not reasoning.answer_is_verbatim:
                yield from reader.read_run(_NEWLINES)
        else:
            parts.phase = Phase.ANSWER
            parts.answer.append(blanks)


THINK = ReasoningFormat("<think>", "</think>", ("<think>", "</think>"), _read_reply)
MISTRAL_THINK = ReasoningFormat("[THINK]", "[/THINK]", ("[THINK]", "[/THINK]"), _read_reply)
GEMMA_THOUGHT = ReasoningFormat(
    "<|channel>thought", "<channel|>", ("<|channel>", "<channel|>"), _read_reply
)
