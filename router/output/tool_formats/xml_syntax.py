"""Reads calls whose arguments are XML-like elements. Their values are not escaped."""

from collections.abc import Callable
from dataclasses import dataclass

from kvrelay.router.output.call_writer import CallWriter
from kvrelay.router.output.text_reader import Reading, Sink, TextEndedError, TextReader
from kvrelay.router.output.tool_formats.json_syntax import copy_value


@dataclass(frozen=True)
class XmlTags:
    """The tags within one call."""

    parameter_start: str
    parameter_ends: tuple[str, ...]
    call_end: str
    # Text that shows that the model has left out a parameter's end tag.
    missing_end_signs: tuple[str, ...]

    def read_arguments(
        self,
        reader: TextReader,
        call: CallWriter,
        read_parameter: Callable[[TextReader, CallWriter], Reading[None]],
    ) -> Reading[None]:
        """Read the rest of a call. `read_parameter` is called after each `parameter_start`."""
        yield from reader.skip_whitespace()
        if (yield from reader.peek("{")):
            yield from copy_value(reader, call.write)
            yield from reader.expect(self.call_end)
            return
        call.write("{")
        separator = ""
        while (yield from reader.expect(self.parameter_start, self.call_end)) != self.call_end:
            call.write(separator)
            yield from read_parameter(reader, call)
            separator = ", "
        call.write("}")

    def write_string(self, reader: TextReader, call: CallWriter) -> Reading[None]:
        """Read a parameter's value and end tag, and write the value as a JSON string."""
        call.write('"')
        yield from self._copy_value(reader, call, call.write_escaped)
        call.write('"')

    def write_json(self, reader: TextReader, call: CallWriter) -> Reading[None]:
        """Read and write a value that a grammar has made JSON, and read its end tag."""
        if boolean := (yield from reader.accept("True", "False")):
            call.write(boolean.lower())
        else:
            yield from copy_value(reader, call.write)
        yield from reader.expect(*self.parameter_ends)

    def read_text(self, reader: TextReader, call: CallWriter) -> Reading[str]:
        """Read a parameter's value and end tag, and return the value."""
        pieces: list[str] = []
        yield from self._copy_value(reader, call, pieces.append)
        return "".join(pieces)

    def _copy_value(self, reader: TextReader, call: CallWriter, sink: Sink) -> Reading[None]:
        """Copy a parameter's value to `sink`, and read its end tag.

        An end tag counts only before another tag of the call, because a value may itself be XML.
        """
        ends = self.parameter_ends + (() if call.is_constrained else self.missing_end_signs)
        while found := (yield from reader.copy_until(ends, sink)):
            if found in self.missing_end_signs:
                return
            passed = reader.take(len(found)) + (yield from reader.skip_whitespace())
            if (yield from reader.peek(self.parameter_start, self.call_end)):
                return
            if (yield from reader.accept_cut_off(self.parameter_start, self.call_end)):
                break
            yield from reader.next_character()
            sink(passed)
        raise TextEndedError
