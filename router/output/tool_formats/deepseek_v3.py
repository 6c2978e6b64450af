"""The two formats that DeepSeek used before DSML. One function reads both.

DeepSeek-V3.1 and V3.2-Exp write a call as `NAME SEP {...}`. DeepSeek-V3, R1 and the models
distilled from R1 write `function SEP NAME`, and then the arguments in a Markdown code block.
"""

from kvrelay.router.output.call_writer import CallWriter
from kvrelay.router.output.text_reader import Reading, TextReader
from kvrelay.router.output.tool_formats.base import NAME_CHARACTERS, ToolFormat
from kvrelay.router.output.tool_formats.json_syntax import copy_value

# Each marker is between full-width vertical bars, and has U+2581 between its words.
_OPENER, _CLOSER, _CALL, _END_CALL, _SEP = MARKERS = tuple(
    f"<\uff5ctool {words}\uff5c>".replace(" ", "\u2581")
    for words in ("calls begin", "calls end", "call begin", "call end", "sep")
)


def _read_call(reader: TextReader, call: CallWriter) -> Reading[None]:
    yield from reader.expect(_CALL)
    name = yield from reader.read_word(NAME_CHARACTERS)
    yield from reader.expect(_SEP)
    yield from reader.skip_whitespace()
    if (yield from reader.next_character()) == "{":
        call.begin(name)
        yield from copy_value(reader, call.write)
    else:
        call.begin((yield from reader.read_word(NAME_CHARACTERS)))
        yield from reader.expect("```json")
        yield from copy_value(reader, call.write)
        yield from reader.expect("```")
    yield from reader.expect(_END_CALL)


DEEPSEEK_V31 = ToolFormat(
    opener=_OPENER,
    head=f"{_CALL}%s{_SEP}",
    tail=_END_CALL,
    separator="",
    closer=_CLOSER,
    markers=MARKERS,
    read_call=_read_call,
    call_start=_CALL,
    bare_start=_CALL,
    probe=f"{_CALL}probe{_SEP}",
)

DEEPSEEK_V3 = ToolFormat(
    opener=_OPENER,
    head=f"{_CALL}function{_SEP}%s\n```json\n",
    tail=f"\n```{_END_CALL}",
    separator="\n",
    closer=_CLOSER,
    markers=MARKERS,
    read_call=_read_call,
    call_start=_CALL,
    bare_start=_CALL,
    probe=f"{_CALL}function{_SEP}probe```",
)
