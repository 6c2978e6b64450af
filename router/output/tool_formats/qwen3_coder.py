"""The format of Qwen3-Coder and Qwen3.5. Only the tool's schema tells the number 1 from "1".

<tool_call>
<function=NAME>
<parameter=KEY>
VALUE
</parameter>
</function>
</tool_call>
"""

import re

from kvrelay.router.output.call_writer import CallWriter, is_json, to_json
from kvrelay.router.output.parameter_types import is_written_unquoted, parameter_schema, types_of
from kvrelay.router.output.text_reader import Reading, TextReader
from kvrelay.router.output.tool_formats.base import NAME_CHARACTERS, ParameterSyntax, ToolFormat
from kvrelay.router.output.tool_formats.xml_syntax import XmlTags

_TAGS = XmlTags(
    parameter_start="<parameter=",
    parameter_ends=("\n</parameter>", "</parameter>"),
    call_end="</function>",
    missing_end_signs=("\n<parameter=", "\n</function>\n</tool_call>"),
)
_KEY_CHARACTERS = re.compile(r"[^>\n]*")
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # The templates write these.
_TYPES_BY_FIRST_CHARACTER = {
    "{": "object",
    "[": "array",
    "t": "boolean",
    "f": "boolean",
    "n": "null",
}


def _read_call(reader: TextReader, call: CallWriter) -> Reading[None]:
    yield from reader.expect("<function=")
    call.begin((yield from reader.read_word(NAME_CHARACTERS)))
    yield from reader.expect(">")
    yield from _TAGS.read_arguments(reader, call, _read_parameter)


def _read_parameter(reader: TextReader, call: CallWriter) -> Reading[None]:
    key = yield from reader.read_word(_KEY_CHARACTERS)
    yield from reader.expect(">")
    if not (yield from reader.peek("\n</parameter>")):
        yield from reader.accept("\n")
    call.write(to_json(key) + ": ")
    schema = parameter_schema(call.schema, key)
    types = types_of(schema, call.schema)
    if is_written_unquoted(schema) if call.is_constrained else types == {"string"}:
        yield from _TAGS.write_string(reader, call)
    elif call.is_constrained:
        yield from _TAGS.write_json(reader, call)
    else:
        call.write(_as_json((yield from _TAGS.read_text(reader, call)), types))


def _as_json(text: str, types: set[str]) -> str:
    """The JSON for a value. It is a string, unless `text` is JSON of another allowed type."""
    value = _PYTHON_WORDS.get(text.strip(), text.strip())
    if is_json(value):
        kind = "string" if value[0] == '"' else _TYPES_BY_FIRST_CHARACTER.get(value[0], "number")
        if "string" not in types or kind in types - {"string"}:
            return value
    return to_json(text)


QWEN3_CODER = ToolFormat(
    opener="<tool_call>",
    prefix="\n",
    head="<function=%s>\n",
    parameters=ParameterSyntax(
        string_head="<parameter=%s>\n",
        string_tail="\n</parameter>\n",
        json_head="<parameter=%s>\n",
        json_tail="\n</parameter>\n",
        has_python_booleans=True,
    ),
    tail="</function>",
    separator="\n</tool_call>\n<tool_call>\n",
    suffix="\n",
    closer="</tool_call>",
    markers=("<tool_call>", "</tool_call>"),
    read_call=_read_call,
    call_start="<function=",
    bare_start="<function=",
    may_omit_opener=True,
    probe="<tool_call><function=probe><parameter=x>",
)
