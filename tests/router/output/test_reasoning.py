"""Thoughts, from the chat template through the grammar to the parser, for each model family."""

import pytest

from tests.support.chat_families import FAMILIES, FAMILY_NAMES, NOW, PORT, QUESTION, TIDE, ChatModel

MOON, CORK = "Moon is full.", {"port": "Cork"}
AS_JSON = {"type": "json_schema", "json_schema": {"schema": PORT}}
STRICT = [{"function": TIDE["function"] | {"strict": True}}, NOW]
HERMES = FAMILIES["hermes"]
PLAIN = "{% for m in messages %}<|role|>{{ m.content }}{% endfor %}<|role|>"


@pytest.fixture(scope="module", params=FAMILY_NAMES)
def family(request):
    return FAMILIES[request.param]


@pytest.fixture(scope="module", params=["tokens", "text"])
def model(request, family, tmp_path_factory):
    markers = family.markers if request.param == "tokens" else ()
    model = ChatModel(tmp_path_factory.mktemp("thinker"), family.template(), markers)
    model.family = family
    return model


@pytest.fixture(scope="module", params=[HERMES.markers, ()], ids=["tokens", "text"])
def opened(request, tmp_path_factory):
    """A model whose template opens the thoughts, unless thinking is switched off."""
    ending = "<think>{{ '</think>' if enable_thinking is false else '\\n' }}"
    return ChatModel(tmp_path_factory.mktemp("opened"), HERMES.template(ending), request.param)


def test_thoughts_come_apart_from_the_answer_and_their_tokens_are_counted(model):
    thought, answer = model.family.thinks(MOON), model.family.answer_opener + "About 4 m."
    for tools in ([], [TIDE]):
        assert model.says(thought + answer, tools=tools) == (MOON, "About 4 m.", [])
        assert model.says(answer, tools=tools) == ("", "About 4 m.", [])
    counted = thought.rstrip("\n").removesuffix("<|start|>assistant")
    assert model.reply(thought + answer).num_reasoning_tokens == len(
        model.tokenizer.encode(counted)
    )
    assert model.reply(answer).num_reasoning_tokens == 0
    assert model.says(thought[: thought.index(" full")], "length") == ("Moon is", "", [])


def test_a_call_that_the_model_only_drafts_in_its_thoughts_is_no_call(model):
    family = model.family
    draft = '{"port": "Oban"}' if family.answer_opener else family.calls("Oban")
    text = family.thinks(draft) + family.calls("Cork")
    for fields in ({}, {"tools": STRICT}, {"tool_choice": "required"}):
        assert model.says(text, **fields) == (draft, "", [CORK])
        assert not fields or model.allows(text, **fields)
    assert model.reply(text).finish_reason == "tool_calls"


def test_a_grammar_binds_the_answer_and_not_the_thoughts(model):
    family = model.family
    thought, header, call = family.thinks(MOON), family.answer_opener, family.calls("Cork")
    cases = [
        ({"response_format": AS_JSON, "tools": []}, header + '{"port": "Cork"}', header + "Cork"),
        ({"response_format": AS_JSON}, call, header + "{}"),
        ({"tool_choice": "required"}, call, header + "Cork"),
        ({"tools": STRICT}, header + "Any words.", call.replace("port", "town")),
        ({"regex": "[0-9] m", "tools": []}, header + "4 m", header + "four"),
        ({"guided_choice": ["ebb", "flood"], "tools": []}, header + "ebb", header + "slack"),
    ]
    for fields, good, bad in cases:
        for lead in ("", thought.rstrip("\n")):
            assert model.allows(lead + good, **fields)
            assert not model.allows(lead + bad, **fields)
        assert not model.allows(thought[: thought.index("full")], **fields)


def test_stop_strings_apply_to_the_answer_only(model):
    text = model.family.thinks(MOON) + model.family.answer_opener + "It is full. Go."
    assert model.says(text, stop=["full", "\n"]) == (MOON, "It is ", [])


@pytest.mark.parametrize("field", ["reasoning", "reasoning_content"])
def test_earlier_thoughts_and_the_effort_reach_the_template(model, field):
    history = [*QUESTION, {"role": "assistant", "content": "4 m", field: MOON}, *QUESTION]
    prompt = model.prompt(messages=history, reasoning_effort="xhigh")
    assert model.family.thinks(MOON) + "4 m" in prompt
    assert "xhigh" in prompt


def test_a_template_may_open_the_thoughts(opened):
    text = f"{MOON}\n</think>\n\n"
    assert opened.says(text + "4 m") == opened.says(f"<think>{text}4 m") == (MOON, "4 m", [])
    assert opened.says(MOON) == (MOON, "", [])
    cases = {"response_format": AS_JSON}, {"tool_choice": "required"}
    for fields, answer in zip(cases, ['{"port": "Cork"}', HERMES.calls("Cork")], strict=True):
        assert opened.allows(text + answer, **fields)
        assert not opened.allows(answer, **fields)  # These would be thoughts that never end.
        assert not opened.allows(text + "Cork", **fields)


def test_a_closer_in_plain_characters_does_not_get_past_the_grammar(opened):
    spelled = [
        token for character in "</think>" for token in opened.tokenizer.encode(character).ids
    ]
    assert opened.allows('a</think>{"port": ""}', response_format=AS_JSON)
    assert not opened.allows([*spelled, *opened.tokenizer.encode("a</think>{}").ids], regex=r"\{\}")


def test_thinking_can_be_switched_off_by_the_effort_or_by_a_variable(opened):
    for fields in (
        {"reasoning_effort": "none"},
        {"reasoning_effort": "high", "chat_template_kwargs": {"enable_thinking": False}},
    ):
        assert opened.says("4 m", **fields) == ("", "4 m", [])
        assert opened.allows("{}", response_format={"type": "json_object"}, **fields)
        assert not opened.allows("<think></think>{}", response_format=AS_JSON, **fields)


def test_an_answer_that_a_regex_must_match_keeps_its_newlines(opened):
    assert opened.allows("a</think>\n4", regex="\n4")
    assert opened.says("a</think>\n4", regex="\n4") == ("a", "\n4", [])
    assert not opened.allows("a</think>\n4", regex="4")


def test_only_a_tag_at_the_start_of_the_reply_opens_thoughts(tmp_path):
    model = ChatModel(tmp_path, HERMES.template(), HERMES.markers)
    asked = [{"role": "user", "content": "Explain <think>"}]
    assert model.says(" Use <think>a</think>.", messages=asked) == (
        "",
        " Use <think>a</think>.",
        [],
    )

    def continues(begun, text):
        messages = [*QUESTION, {"role": "assistant", "content": begun}]
        return model.says(text, messages=messages, continue_final_message=True)[:2]

    assert continues("<think>Moon is", " full.</think>4 m") == (" full.", "4 m")
    assert continues("<think>a</think>About", " 4 m") == ("", " 4 m")
    assert continues("The tag is", "<think>a") == ("", "a")


def test_the_flags_override_what_is_detected(tmp_path):
    text, as_json = f"<think>{MOON}</think>{{}}", {"response_format": {"type": "json_object"}}
    unknown = ChatModel(tmp_path, PLAIN)
    assert unknown.says(text) == (MOON, "{}", [])
    assert not unknown.allows(text, **as_json)
    assert ChatModel(tmp_path, PLAIN, reasoning_parser="think").allows(text, **as_json)
    assert ChatModel(tmp_path, PLAIN, ["<think>", "</think>"]).allows(text, **as_json)
    assert ChatModel(tmp_path, PLAIN, reasoning_parser="none").says(text) == ("", text, [])
    call = FAMILIES["qwen3_coder"].calls("Cork")
    assert unknown.says(call) == ("", call, [])
    told = ChatModel(tmp_path, PLAIN, tool_call_parser="qwen3_coder")
    assert told.says(call) == ("", "", [CORK])
    assert "<function=the_function>\n<parameter=an_argument>\nits value\n" in told.prompt()


def test_gpt_oss_messages_are_sorted_by_channel_and_recipient(tmp_path):
    family = FAMILIES["gpt_oss"]
    model = ChatModel(tmp_path, family.template(), family.markers)
    preamble = "<|channel|>commentary<|message|>Looking.<|end|><|start|>assistant"
    for header in (
        " to=functions.tide<|channel|>commentary json",
        "<|channel|>commentary to=functions.tide<|constrain|>json",
        "<|channel|>analysis to=functions.tide code",
    ):
        call = f'{header}<|message|>{{"port": "Cork"}}<|call|>{family.answer_opener}Made up.'
        text = family.thinks("One.") + family.thinks("Two.") + preamble + call
        assert model.says(text) == ("One.\nTwo.", "Looking.", [CORK])
    assert model.says("<|channel|>analysis to=python<|message|>1 + 1") == ("1 + 1", "", [])
    assert model.says("No header.") == ("", "No header.", [])
    assert model.says("<|channel|>ana", "length") == ("", "", [])


def test_a_template_gets_earlier_thoughts_in_the_form_that_it_takes(tmp_path):
    call = {"id": "1", "function": {"name": "now"}}
    said = {"role": "assistant", "content": "Looking.", "reasoning": MOON, "tool_calls": [call]}
    parts = (
        "{% for m in messages %}{% if m.content is string %}{{ m.content }}{% else %}"
        "{% for p in m.content %}{{ p.text or '[THINK]' + p.thinking + '[/THINK]' }}{% endfor %}"
        "{% endif %}{% endfor %}"
    )
    model = ChatModel(tmp_path, parts, ["[THINK]", "[/THINK]"])
    assert f"[THINK]{MOON}[/THINK]Looking." in model.prompt(messages=[*QUESTION, said])
    family = FAMILIES["gpt_oss"]
    model = ChatModel(tmp_path, family.template(), family.markers)
    assert family.thinks(f"{MOON}\nLooking.") + " to=" in model.prompt(messages=[*QUESTION, said])
