"""DeepSeek-V3.2's format, DSML. Each tag's name starts with the token `DSML_TOKEN`, left out here:

<function_calls>
<invoke name="NAME">
<parameter name="KEY" string="true">TEXT</parameter>
<parameter name="KEY" string="false">JSON</parameter>
</invoke>
</function_calls>
"""

import re

from kvrelay.router.output.call_writer import CallWriter, is_json, to_json
from kvrelay.router.output.text_reader import Reading, TextReader
from kvrelay.router.output.tool_formats.base import NAME_CHARACTERS, ParameterSyntax, ToolFormat
from kvrelay.router.output.tool_formats.xml_syntax import XmlTags

DSML_TOKEN = "\uff5cDSML\uff5c"  # Between full-width vertical bars.
_INVOKE, _END_INVOKE = f'<{DSML_TOKEN}invoke name="', f"</{DSML_TOKEN}invoke>"
_PARAMETER, _END_PARAMETER = f'<{DSML_TOKEN}parameter name="', f"</{DSML_TOKEN}parameter>"
_TAGS = XmlTags(_PARAMETER, (_END_PARAMETER,), _END_INVOKE, (f"\n{_PARAMETER}", f"\n{_END_INVOKE}"))
_KEY_CHARACTERS = re.compile(r'[^"\n]*')


def _read_call(reader: TextReader, call: CallWriter) -> Reading[None]:
    yield from reader.expect(_INVOKE)
    call.begin((yield from reader.read_word(NAME_CHARACTERS)))
    yield from reader.expect('">')
    yield from _TAGS.read_arguments(reader, call, _read_parameter)


def _read_parameter(reader: TextReader, call: CallWriter) -> Reading[None]:
    call.write(to_json((yield from reader.read_word(_KEY_CHARACTERS))) + ": ")
    yield from reader.expect('"')
    if (yield from reader.expect('string="true">', 'string="false">')) == 'string="true">':
        yield from _TAGS.write_string(reader, call)
    elif call.is_constrained:
        yield from _TAGS.write_json(reader, call)
    else:
        text = yield from _TAGS.read_text(reader, call)
        call.write(text if is_json(text) else to_json(text))


DEEPSEEK_V32 = ToolFormat(
    opener=f"<{DSML_TOKEN}function_calls>",
    before_opener="\n\n",
    prefix="\n",
    head=f'{_INVOKE}%s">\n',
    parameters=ParameterSyntax(
        string_head=f'{_PARAMETER}%s" string="true">',
        string_tail=f"{_END_PARAMETER}\n",
        json_head=f'{_PARAMETER}%s" string="false">',
        json_tail=f"{_END_PARAMETER}\n",
        if_empty="\n",
    ),
    tail=_END_INVOKE,
    separator="\n",
    suffix="\n",
    closer=f"</{DSML_TOKEN}function_calls>",
    markers=(DSML_TOKEN,),
    read_call=_read_call,
    call_start=_INVOKE,
    bare_start=_INVOKE,
    probe=f'<{DSML_TOKEN}function_calls><{DSML_TOKEN}invokename="probe">',
)
