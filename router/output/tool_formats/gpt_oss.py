"""gpt-oss's format: a message to a function, on the commentary channel.

    <|channel|>commentary to=functions.NAME <|constrain|>json<|message|>{...}

reasoning_formats/gpt_oss.py finds the messages, and rewrites the other spellings of the header.
"""

from kvrelay.router.output.call_writer import CallWriter
from kvrelay.router.output.text_reader import Reading, TextReader
from kvrelay.router.output.tool_formats.base import NAME_CHARACTERS, ToolFormat
from kvrelay.router.output.tool_formats.json_syntax import copy_value


def _read_call(reader: TextReader, call: CallWriter) -> Reading[None]:
    call.begin((yield from reader.read_word(NAME_CHARACTERS)))
    while (yield from reader.expect("<|constrain|>", "json", "<|message|>")) != "<|message|>":
        pass
    yield from copy_value(reader, call.write)


GPT_OSS = ToolFormat(
    opener="<|channel|>commentary to=functions.",
    head="%s <|constrain|>json<|message|>",
    markers=("<|channel|>", "<|constrain|>", "<|message|>"),
    read_call=_read_call,
    ends_the_reply=True,
    probe="to=functions.probe<|",
)
