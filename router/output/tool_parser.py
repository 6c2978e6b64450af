"""Separates tool calls from prose in a model's answer, as the text arrives.

The *opener* and the *closer* are the markers around a block of calls, such as `<tool_call>` and
`</tool_call>`. *Prose* is any text that is not a call.
"""

from dataclasses import dataclass

from kvrelay.router.output.call_writer import CallWriter, Schemas
from kvrelay.router.output.delta import ToolCallDelta
from kvrelay.router.output.text_reader import (
    Reading,
    TextCollector,
    TextEndedError,
    TextReader,
    UnexpectedTextError,
)
from kvrelay.router.output.tool_formats.base import ToolFormat

# A malformed call is read again as prose, because its text may include the start of a valid call.
# To keep the time linear, the text that is read again is at most this many times the text so far.
_MAX_REREADS = 8


@dataclass(frozen=True)
class CallOptions:
    """What one request says about the calls in its replies."""

    schemas: Schemas  # The argument schemas of the functions that may be called.
    parallel: bool = True  # Whether a reply may have several calls.
    is_constrained: bool = False  # A grammar holds each call to its schema.
    is_forced: bool = False  # The grammar allows only calls, so the answer has no prose.


class ToolCallParser:
    """Finds the calls in one choice's answer.

    What looks like a call but is malformed, or names no offered tool, is passed on as prose.
    """

    def __init__(self, tool_format: ToolFormat, options: CallOptions) -> None:
        self.is_done = False  # Only one call is allowed, and it is complete.
        self.has_whole_calls = False  # There is a call, and the last call's arguments are complete.
        self._format = tool_format
        self._options = options
        self._calls = CallWriter(options.schemas, tool_format.new_id, options.is_constrained)
        self._reader = TextReader()
        self._prose = TextCollector()
        self._is_cut_short = False
        self._num_reread_chars = 0
        self._reading = self._read_answer()

    def add(
        self, text: str, *, is_last: bool = False, is_cut_short: bool = False
    ) -> tuple[str, list[ToolCallDelta]]:
        """Take more text. Return the prose and the pieces of calls that are certain by now.

        `is_cut_short` says that a limit ended the text, and not the model. A call that is under way
        is then returned as far as it got.
        """
        self._is_cut_short = is_cut_short
        self._reader.feed(text, is_last=is_last)
        next(self._reading, None)
        return self._prose.pop(), self._calls.pop_deltas()

    def _read_answer(self) -> Reading[None]:
        form, reader = self._format, self._reader
        starts: tuple[str, ...] = (form.opener,) if form.opener else ()
        with_bare_calls = starts  # A *bare* call is one that no opener precedes.
        if form.bare_start and not self._options.is_constrained:
            with_bare_calls += (form.bare_start,)
        if form.may_omit_opener:
            starts = with_bare_calls
        if not form.opener:
            yield from self._read_block()
        while not self.is_done and (yield from reader.copy_until(starts, self._prose.write)):
            if not (yield from self._read_block()):
                starts = with_bare_calls  # The rest of the block may have good calls.
        self._prose.keep_newlines()

    def _read_block(self) -> Reading[bool]:
        """Read an opener, its calls and its closer. Return False at a malformed call."""
        form, reader = self._format, self._reader
        reader.mark()
        yield from reader.accept(form.opener)
        while (yield from self._read_call()):
            if not self._options.parallel or form.ends_the_reply:
                self.is_done = True
                return True
            yield from reader.skip_whitespace()
            yield from reader.accept(",", ";")
            yield from reader.skip_whitespace()
            if (yield from reader.accept(form.closer, "]")):
                yield from reader.skip_whitespace()
                return True
            if (yield from reader.accept_cut_off(form.closer)):
                return True
            if not (yield from reader.peek(form.call_start)):
                return True
            reader.mark()
        return False

    def _read_call(self) -> Reading[bool]:
        """Read the call that began at the reader's mark. Return whether it is a good call."""
        calls = self._calls
        is_cut_short = False
        try:
            yield from self._format.read_call(self._reader, calls)
            is_good = calls.has_whole_arguments
        except UnexpectedTextError as error:
            is_cut_short = self._is_cut_short and isinstance(error, TextEndedError)
            # Only the markup after the arguments is bad. A client that has been sent all of the
            # arguments will make the call anyway, so count the call as good.
            is_good = calls.is_announced and calls.has_whole_arguments
        text = self._reader.unmark()
        is_call = is_good or (is_cut_short and bool(calls.name))
        if is_call:
            calls.announce()
            self._prose.drop_newlines()
        if not is_good and (is_call or self._options.is_forced):
            yield from self._reader.copy_until((), lambda _: None)  # Discard the rest of the text.
        elif not is_good:
            self._pass_on_as_prose(text)
        if calls.is_announced:
            self.has_whole_calls = is_good
        calls.reset()
        return is_good

    def _pass_on_as_prose(self, text: str) -> None:
        self._num_reread_chars += len(text)
        if self._num_reread_chars <= _MAX_REREADS * self._reader.position:
            # Emit the first character as prose, so that the same call is not tried again.
            self._reader.unread(text[1:])
            text = text[:1]
        self._prose.write(text)
