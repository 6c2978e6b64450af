"""The tool-call parser on each format's text: good calls, malformed ones, and any chunks."""

import json
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvrelay.common.config.settings import REASONING_PARSER_NAMES, TOOL_CALL_PARSER_NAMES
from kvrelay.router.output.delta import Delta, DeltaAccumulator
from kvrelay.router.output.reasoning_formats import REASONING_FORMATS
from kvrelay.router.output.reasoning_formats.base import Phase, Reasoning
from kvrelay.router.output.reasoning_parser import ReasoningParser
from kvrelay.router.output.text_reader import TextReader
from kvrelay.router.output.tool_formats import TOOL_FORMATS
from kvrelay.router.output.tool_parser import CallOptions, ToolCallParser
from tests.support.chat_families import DSML, FAMILIES, FAMILY_NAMES, PORT

TYPED = {
    "properties": {
        "text": {"type": "string"},
        "count": {"type": "integer"},
        "flag": {"type": "boolean"},
        "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "code": {"$ref": "#/$defs/code"},
        "rows": {"type": "array"},
    },
    "$defs": {"code": {"enum": ["1", "2"]}},
}
SCHEMAS = {"tide": PORT, "now": {}, "typed": TYPED}
CORK, OBAN, NOW = ("tide", {"port": "Cork"}), ("tide", {"port": "Oban"}), ("now", {})
JSON_CORK = '{"name": "tide", "arguments": {"port": "Cork"}}'
every_format = pytest.mark.parametrize("name", FAMILY_NAMES)
seeded = settings(derandomize=True, deadline=None, max_examples=60)


def parse(name, pieces, is_cut_short=False, **options):
    """The prose, and each call's name and the text of its arguments."""
    parser = ToolCallParser(TOOL_FORMATS[name], CallOptions(SCHEMAS, **options))
    transcript = DeltaAccumulator()
    for piece, is_last in [*((piece, False) for piece in pieces), ("", True)]:
        text, calls = parser.add(piece, is_last=is_last, is_cut_short=is_last and is_cut_short)
        transcript.add(Delta(text, calls=calls))
    whole = transcript.whole()
    assert [call.index for call in whole.calls] == list(range(len(whole.calls)))
    return whole.text, [(call.name, call.arguments) for call in whole.calls]


def read(name, text):
    """Like `parse`, with arguments as objects. Whole and streamed replies must agree."""
    prose, calls = parse(name, [text])
    assert parse(name, text) == (prose, calls)
    return prose, [(function, json.loads(arguments)) for function, arguments in calls]


def test_the_flags_name_every_format():
    assert set(TOOL_CALL_PARSER_NAMES) == {"auto", *TOOL_FORMATS} == {"auto", *FAMILIES}
    assert set(REASONING_PARSER_NAMES) == {"auto", "none", *REASONING_FORMATS}


@pytest.mark.parametrize("name", FAMILIES)
def test_a_call_is_found_and_the_prose_before_it_is_kept(name):
    family = FAMILIES[name]
    assert read(name, family.calls("Cork")) == ("", [CORK])
    if name != "llama3_json":
        assert read(name, "Let me <look>.\n\n" + family.calls("Cork")) == ("Let me <look>.", [CORK])
    if family.between_calls is not None:
        assert read(name, family.calls("Oban", "Cork")) == ("", [OBAN, CORK])


@pytest.mark.parametrize(
    ("name", "text", "prose", "calls"),
    [
        ("hermes", f"One <tool <tool_call>{JSON_CORK}</tool_call> two", "One <tool two", [CORK]),
        ("hermes", '<tool_call>{"arguments": {"port": "Cork"}, "name": "tide"}', "", [CORK]),
        ("hermes", '<tool_call>{"name": "now"}</tool_ca', "", [NOW]),
        ("hermes", '<tool_call>{"name": "now", "arguments": "{}"}', "", [NOW]),
        ("hermes", '<tool_call>{"name": "now", "arguments": "no"}', None, []),
        ("hermes", '<tool_call>{"name": "now", "arguments": [1]}', None, []),
        ("hermes", '<tool_call>{"name": "other", "arguments": {}}</tool_call>', None, []),
        ("hermes", "<tool_call>{broken}</tool_call> <tool_call> no <tool_\n\n", None, []),
        ("mistral", '[TOOL_CALLS]tide[CALL_ID]a1b2c3d4e[ARGS]{"port": "Cork"}', "", [CORK]),
        ("mistral", '[TOOL_CALLS]tide{"port": "Cork"}', "", [CORK]),
        ("mistral", f'[TOOL_CALLS] [{JSON_CORK},{{"name": "now"}}]', "", [CORK, NOW]),
        ("mistral_list", f'[TOOL_CALLS][{JSON_CORK[:-1]}, "id": "a1b2c3d4e"}}]', "", [CORK]),
        ("mistral_list", f"[TOOL_CALLS][{{bad}}, {JSON_CORK}]", "[TOOL_CALLS][{bad}, ", [CORK]),
        ("llama3_json", f' {JSON_CORK}; {{"type": "function", "name": "now"}}', "", [CORK, NOW]),
        ("llama3_json", f"<|python_tag|>{JSON_CORK}", "", [CORK]),
        ("llama3_json", '{"name": "Ada", "parameters": {}} and {"name": "now"}', None, []),
        ("llama3_json", ' {"unfinished', None, []),
        ("qwen3_coder", "So:\n<function=now>\n</function>\n</tool_call>", "So:", [NOW]),
        (
            "qwen3_coder",
            "<tool_call>\n<function=tide>\n<parameter=port>\nCork\n</function>\n</tool_call>",
            "",
            [CORK],
        ),
        (
            "deepseek_v32",
            f'<{DSML}function_calls><{DSML}invoke name="tide">{{"port": "Cork"}}</{DSML}invoke>\n'
            f'<{DSML}invoke name="now"></{DSML}invoke></{DSML}function_calls>',
            "",
            [CORK, NOW],
        ),
        (
            "gemma4",
            '<|tool_call>call:typed{rows:[{a b:None,<|"|>c<|"|>:-1.5e3},[],"d"]}<tool_call|>',
            "",
            [("typed", {"rows": [{"a b": None, "c": -1500}, [], "d"]})],
        ),
        ("gemma4", "<|tool_call>call:tide{port:Cork}<tool_call|>", None, []),
        ("gemma4", "<|tool_call>call:now{a:" + "[" * 2000, None, []),
        ("hermes", '<tool_call>{"a": ' + "[" * 2000 + "]" * 2000 + "}", None, []),
    ],
    ids=lambda value: str(value)[:30],
)
def test_odd_calls_are_read_and_what_is_no_call_stays_in_the_text(name, text, prose, calls):
    assert read(name, text) == (text if prose is None else prose, calls)


@pytest.mark.parametrize(
    "malformed",
    [
        '{"name": "tide", "arguments": {"port": "Oban"}',
        '{"name": "tide", "arguments": {"port": "Oban"',
        '{"name": "tide", "arguments": {"port": "Oban}}',
        '{"name": "tide", "arguments": {"port": "Ob"an"}}',
        '{"name": "tide", "arguments": {"port": "Oban",}}',
        '{"name": "tide", "arguments": {"port": "Ob\\an"}}',
        """{"name": "tide", "arguments": {'port': 'Oban'}}""",
        "{'name': 'tide', 'arguments': {'port': 'Oban'}}",
    ],
)
def test_a_malformed_call_stays_in_the_text_and_the_next_call_is_found(malformed):
    bad = f"<tool_call>\n{malformed}\n</tool_call>"
    assert read("hermes", f"{bad}\n{FAMILIES['hermes'].calls('Cork')}") == (bad, [CORK])
    assert read("hermes", bad) == (bad, [])


@pytest.mark.parametrize("name", [name for name in FAMILIES if name != "llama3_json"])
def test_a_call_that_breaks_off_before_its_value_does_not_take_the_next_call_with_it(name):
    call = FAMILIES[name].calls("Cork")
    broken = call[: call.index("port") - 1]
    assert read(name, f"{broken}\n{call}") == (broken, [CORK])


@every_format
def test_a_raw_newline_in_a_string_is_escaped(name):
    assert read(name, FAMILIES[name].calls("Co\n\trk")) == ("", [("tide", {"port": "Co\n\trk"})])


@pytest.mark.parametrize(
    ("key", "written", "value"),
    [
        ("text", "007", "007"),
        ("text", '  {"a": 1}\n', '  {"a": 1}\n'),
        ("text", "", ""),
        ("text", "<parameter>1</parameter>\n<b>", "<parameter>1</parameter>\n<b>"),
        ("count", "7", 7),
        ("count", "seven", "seven"),
        ("flag", "True", True),
        ("note", "None", None),
        ("note", "12", "12"),
        ("code", "1", "1"),
        ("rows", '[1, "a"]', [1, "a"]),
        ("unlisted", "1.5", 1.5),
    ],
)
def test_the_schema_gives_an_xml_value_its_type(key, written, value):
    text = f"<tool_call>\n<function=typed>\n<parameter={key}>\n{written}\n</parameter>\n</function>"
    assert read("qwen3_coder", text) == ("", [("typed", {key: value})])


@every_format
def test_a_call_that_a_limit_cuts_short_is_returned_as_far_as_it_got(name):
    call = FAMILIES[name].calls("Cork")
    cut = call[: call.index("Cork") + 2]
    assert parse(name, cut, is_cut_short=True) == ("", [("tide", '{"port": "Co')])
    assert parse(name, cut) == (cut, [])  # The model itself stopped, so the call is malformed.
    for end in range(call.index("Cork"), len(call)):
        assert parse(name, [call[:end]], is_cut_short=True)[0] == ""


@every_format
@pytest.mark.parametrize("is_constrained", [False, True])
def test_arguments_stream_only_if_a_grammar_holds_them(name, is_constrained):
    parser = ToolCallParser(TOOL_FORMATS[name], CallOptions(SCHEMAS, is_constrained=is_constrained))
    num_pieces = sum(len(parser.add(each)[1]) for each in FAMILIES[name].calls("k" * 300))
    assert num_pieces > 300 if is_constrained else num_pieces == 1


JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text('a é"\\\n{}[],:<>/'),
    lambda values: st.lists(values, max_size=3) | st.dictionaries(st.just("k"), values),
    max_leaves=5,
)


@every_format
@seeded
@given(text=st.text('a é"\\\n{}[],:<>/'), rows=st.lists(JSON_VALUES, max_size=3))
def test_a_call_that_the_router_writes_is_read_back(name, text, rows):
    arguments = {"rows": rows, "text": text}
    assert read(name, TOOL_FORMATS[name].write_call("typed", arguments)) == (
        "",
        [("typed", arguments)],
    )


@st.composite
def chunked_texts(draw, *samples):
    """A text made of pieces of the samples, and one way to cut that text into chunks."""
    places = st.integers(0, max(map(len, samples)))
    piece = st.builds(
        lambda s, a, b: s[a:] if a > b else s[a:b], st.sampled_from(samples), places, places
    )
    pieces = st.sampled_from(samples) | piece | st.sampled_from('<[{}]"\\,\n x')
    text = "".join(draw(st.lists(pieces, min_size=1, max_size=6)))
    cuts = sorted(draw(st.lists(st.integers(0, len(text)), max_size=12)))
    return text, [text[a:b] for a, b in zip([0, *cuts], [*cuts, len(text)], strict=True)]


@every_format
@seeded
@given(data=st.data(), is_cut_short=st.booleans(), parallel=st.booleans())
def test_any_split_gives_the_same_calls_and_no_text_is_lost(name, data, is_cut_short, parallel):
    call = FAMILIES[name].calls("Cork")
    samples = call, call[: call.index("Cork")]
    text, chunks = data.draw(chunked_texts(*samples))
    options = {"is_cut_short": is_cut_short, "parallel": parallel}
    prose, calls = parse(name, [text], **options)
    assert (prose, calls) == parse(name, chunks, **options) == parse(name, text, **options)
    assert calls or prose == text
    if not is_cut_short:
        assert all(isinstance(json.loads(arguments), dict) for _, arguments in calls)


def split_thoughts(name, phase, chunks):
    parser = ReasoningParser(Reasoning(REASONING_FORMATS[name], phase))
    answer = "".join(map(parser.add, chunks)) + parser.add("", is_last=True)
    return parser.pop_thoughts()[0], answer


THINKERS = {"think": "hermes", "mistral": "mistral", "gemma4": "gemma4", "gpt_oss": "gpt_oss"}


@pytest.mark.parametrize("name", REASONING_FORMATS)
@seeded
@given(data=st.data(), phase=st.sampled_from(Phase))
def test_any_split_gives_the_same_thoughts_and_answer(name, data, phase):
    family = FAMILIES[THINKERS[name]]
    samples = family.thinks("Moon."), family.answer_opener + "4 m.", family.calls("Cork")
    text, chunks = data.draw(chunked_texts(*samples))
    whole = split_thoughts(name, phase, [text])
    assert whole == split_thoughts(name, phase, chunks) == split_thoughts(name, phase, text)


def work_to_parse(parse_text, text):
    """The Python calls made, and the characters that pass through the reader's buffer."""
    work = 0

    def count(frame, event, _):
        nonlocal work
        work += 1
        if event == "return" and frame.f_code in copying:
            work += len(frame.f_locals["self"]._buffer) / 100

    copying = TextReader.feed.__code__, TextReader.mark.__code__
    sys.setprofile(count)
    try:
        parse_text([text[at : at + 4] for at in range(0, len(text), 4)])
    finally:
        sys.setprofile(None)
    return work / len(text)


@every_format
@pytest.mark.parametrize("kind", ["arguments", "unfinished calls", "blank lines"])
def test_the_work_for_each_character_stays_flat_as_calls_grow_tenfold(name, kind):
    family = FAMILIES[name]
    start = family.call.partition("PORT")[0]
    texts = {
        "arguments": lambda count: family.calls("a <b> c d e " * count),
        "unfinished calls": lambda count: start * (count // 2),
        "blank lines": lambda count: "a" + "\n" * 10 * count + start + " " * 10 * count,
    }
    short, long = (
        work_to_parse(lambda chunks: parse(name, chunks), texts[kind](count)) for count in (40, 400)
    )
    assert long < 1.3 * short


@pytest.mark.parametrize("name", REASONING_FORMATS)
def test_the_work_for_each_character_stays_flat_as_thoughts_grow_tenfold(name):
    short, long = (
        work_to_parse(
            lambda chunks: split_thoughts(name, Phase.UNDECIDED, chunks),
            FAMILIES[THINKERS[name]].thinks("a <b> [c]\n\n" * count),
        )
        for count in (100, 1000)
    )
    assert long < 1.1 * short
