"""What a request's tools do to its grammar and its prompt, in each tool-call format."""

import json
import random

import jsonschema
import pytest

from kvrelay.common.errors import InvalidRequestError
from kvrelay.router.output.tool_formats import TOOL_FORMATS
from tests.support.chat_families import FAMILIES, FAMILY_NAMES, NOW, QUESTION, TIDE, ChatModel

SCHEMA = {
    "type": "object",
    "properties": {
        "code": {"type": "string", "pattern": "^[A-Z]{2}$"},
        "days": {"type": "integer", "maximum": 9},
        "kind": {"type": "string", "enum": ["ebb", "flood"]},
        "place": {"$ref": "#/$defs/place"},
        "text": {"type": "string"},
    },
    "required": ["days", "kind"],
    "$defs": {"place": {"type": "array", "items": {"type": "number"}}},
}


@pytest.fixture(scope="module", params=FAMILY_NAMES)
def model(request, tmp_path_factory):
    family = FAMILIES[request.param]
    model = ChatModel(tmp_path_factory.mktemp("tools"), family.template(), family.markers)
    model.family, model.form = family, TOOL_FORMATS[request.param]
    return model


@pytest.fixture(scope="module")
def hermes(tmp_path_factory):
    return ChatModel(tmp_path_factory.mktemp("tools"), FAMILIES["hermes"].template())


def block(form, *calls):
    """The calls in one block, with their arguments given as text."""
    texts = (form.head % name + arguments + form.tail for name, arguments in calls)
    return (
        form.opener + form.prefix + (form.separator or "").join(texts) + form.suffix + form.closer
    )


def forcing(schema, **function):
    tool = {"function": {"name": "f", "parameters": schema, **function}}
    return {"tools": [tool], "tool_choice": "required"}


def test_a_forced_call_follows_its_schema_and_is_read_back_with_its_types(model):
    form, fields = model.form, forcing(SCHEMA, strict=True)

    def written(arguments):
        if not (syntax := form.parameters) or "code" not in arguments:
            return form.write_call("f", arguments)
        # A string with a pattern is written as JSON.
        as_text, as_json = (syntax.write({"code": each}) for each in (arguments["code"], 12345))
        as_json = as_json.replace("12345", json.dumps(arguments["code"]))
        inner = slice(len(syntax.start), len(syntax.end) * -1 or None)
        return form.write_call("f", arguments).replace(as_text[inner], as_json[inner])

    least = {"days": 3, "kind": "ebb"}
    most = {"code": "IE", **least, "place": [51.9, -8], "text": '1 <b> "é"\n'}
    for good in (least, most, least | {"text": "null"}):
        assert model.allows(written(good), **fields)
        assert model.says(written(good), **fields) == ("", "", [good])
    wrong = {"code": "ie"}, {"days": 10}, {"kind": "slack"}, {"place": ["x"]}, {"other": 1}
    for bad in (*(most | change for change in wrong), {"days": 3}, {"kind": "ebb"}):
        assert not model.allows(written(bad), **fields)


def test_whatever_the_grammar_allows_is_read_as_calls_that_fit_the_schema(model):
    fields, rng = forcing(SCHEMA, strict=True), random.Random(0)
    family, encode = model.family, model.tokenizer.encode
    phrases = [*family.markers, *'"}]0,\n</', "</parameter>", "parameter>", family.thinks("")]
    for _ in range(12):
        matcher, tokens, wanted = model.matcher(**fields), [], []
        while not matcher.is_accepting():
            allowed = [at for at, bias in enumerate(matcher.compute_logit_bias()) if bias]
            wanted = wanted or encode(rng.choice([*phrases, family.calls("")[-40:]])).ids
            token = wanted.pop(0)
            tokens.append(token if token in allowed else rng.choice(allowed))
            assert matcher.consume_token(tokens[-1])
        _, prose, calls = model.says(text := model.tokenizer.decode(tokens, False), **fields)
        assert not prose, text
        jsonschema.validate(calls, {"items": SCHEMA, "minItems": 1, "$defs": SCHEMA["$defs"]})


def test_a_schema_that_is_no_plain_list_of_parameters_is_enforced_as_json(model):
    fields = forcing({"type": "object", "additionalProperties": {"type": "integer"}}, strict=True)
    good, bad = (block(model.form, ("f", text)) for text in ('{"a": 1}', '{"a": "1"}'))
    assert model.allows(good, **fields)
    assert model.says(good, **fields) == ("", "", [{"a": 1}])
    assert not model.allows(bad, **fields)


def test_several_calls_may_be_forced_if_the_format_has_room_for_them(model):
    form = model.form
    arguments = form.parameters.write({}) if form.parameters else "{}"
    text = block(form, ("now", arguments), ("now", arguments))
    assert model.allows(text, tool_choice="required") == (form.separator is not None)
    assert not model.allows(text, tool_choice="required", parallel_tool_calls=False)


def test_a_forced_json_value_may_hold_the_formats_own_end_tags(tmp_path):
    for name in ("qwen3_coder", "deepseek_v32"):
        form, model = TOOL_FORMATS[name], ChatModel(tmp_path, FAMILIES[name].template())
        arguments = {"rows": [form.parameters.json_tail.strip() + form.tail]}
        fields = forcing({"properties": {"rows": {"type": "array"}}})
        assert model.allows(form.write_call("f", arguments), **fields)
        assert model.says(form.write_call("f", arguments), **fields) == ("", "", [arguments])


@pytest.mark.parametrize("stream", [False, True])
def test_a_long_call_that_turns_out_malformed_is_no_call(hermes, stream):
    calls = FAMILIES["hermes"].calls
    bad = calls("k" * 500 + '"k')
    assert hermes.says(f"{bad}\n{calls('Cork')}", stream=stream) == ("", bad, [{"port": "Cork"}])


def test_python_booleans_are_allowed_where_the_model_was_trained_on_them(tmp_path):
    model = ChatModel(tmp_path, FAMILIES["qwen3_coder"].template())
    fields = forcing({"properties": {"deep": {"type": "boolean"}}})
    text = TOOL_FORMATS["qwen3_coder"].write_call("f", {"deep": "True"})
    assert model.allows(text, **fields)
    assert model.says(text, **fields)[2] == [{"deep": True}]


@pytest.mark.parametrize("pattern", ["^(?!-)[a-z-]+$", r"\bpier\b", r"(a)\1", "[^]", r"\cJ"])
@pytest.mark.parametrize("strict", [None, False])
def test_a_pattern_that_cannot_be_enforced_is_passed_over_unless_strict(hermes, pattern, strict):
    properties = {"pattern": {"type": "string", "pattern": pattern}, "n": {"type": "integer"}}
    schema = {"properties": properties, "patternProperties": {pattern: {}}}

    def call(**arguments):
        return TOOL_FORMATS["hermes"].write_call("f", arguments)

    assert hermes.allows(call(pattern="pier", n=1), **forcing(schema, strict=strict))
    assert not hermes.allows(call(pattern=1), **forcing(schema, strict=strict))
    answer = {"type": "json_schema", "json_schema": {"schema": schema, "strict": strict}}
    assert hermes.allows('{"pattern": "pier"}', response_format=answer)
    with pytest.raises(InvalidRequestError, match=r"tools\.0\.function\.parameters"):
        hermes.allows("", **forcing(schema, strict=True))


def test_a_look_ahead_leaves_the_other_patterns_in_force(hermes):
    properties = {"mail": {"pattern": "(?!a)"}, "code": {"type": "string", "pattern": "^[A-Z]+$"}}
    calls = (TOOL_FORMATS["hermes"].write_call("f", {"code": code}) for code in ("IE", "ie"))
    fields = forcing({"properties": properties})
    assert [hermes.allows(call, **fields) for call in calls] == [True, False]


def test_a_response_format_is_strict_only_if_it_says_so(hermes):
    def wanting(**strict):
        schema = {"type": "array", "uniqueItems": True}
        return {"type": "json_schema", "json_schema": {"schema": schema, **strict}}

    assert hermes.allows("[1, 2]", response_format=wanting())
    with pytest.raises(InvalidRequestError, match="uniqueItems"):
        hermes.allows("[1, 2]", response_format=wanting(strict=True))


def allowing(mode, *tools):
    named = [{"type": "function", "function": {"name": name}} for name in tools]
    return {
        "tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": named}}
    }


@pytest.mark.parametrize("mode", ["auto", "required"])
def test_allowed_tools_limit_the_calls_but_not_the_prompt(model, mode):
    tide, now = model.family.calls("Cork"), model.form.write_call("now", {})
    texts = tide, now, model.family.answer_opener + "Words."
    allowed = [model.allows(text, **allowing(mode, "tide")) for text in texts]
    assert allowed == [True, False, mode == "auto"]
    assert model.prompt(**allowing(mode, "tide")) == model.prompt()


def test_allowed_tools_must_be_among_the_tools(hermes):
    with pytest.raises(InvalidRequestError, match="'moon' is not among"):
        hermes.parse(**allowing("auto", "tide", "moon"))
    with pytest.raises(InvalidRequestError, match="needs tools"):
        hermes.parse(**allowing("required"))
    assert not hermes.reply(FAMILIES["hermes"].calls("Cork"), **allowing("auto")).calls


def history(*arguments):
    calls = [
        {"id": f"call_{at}", "function": {"name": "tide", "arguments": text}}
        for at, text in enumerate(arguments)
    ]
    results = [
        {"role": "tool", "tool_call_id": call["id"], "content": f"result {at}"}
        for at, call in enumerate(calls)
    ]
    return [*QUESTION, {"role": "assistant", "content": None, "tool_calls": calls}, *results]


def test_a_call_that_was_cut_short_is_accepted_back(model):
    assert "Cor" in model.prompt(messages=history('{"port": "Cor'))


def test_a_template_that_takes_one_call_at_a_time_gets_each_before_its_result(tmp_path):
    model = ChatModel(tmp_path, FAMILIES["llama3_json"].template())
    messages = history('{"port": "Oban"}', '{"port": "Cork"}')
    prompt = model.prompt(messages=messages)
    places = [prompt.index(part) for part in ("Oban", "result 0", "Cork", "result 1")]
    assert places == sorted(places)


def test_a_template_whose_roles_must_alternate_takes_a_users_message_after_a_result(tmp_path):
    template = (
        "{% for m in messages %}{% if m.role != loop.cycle('user', 'assistant') %}"
        "{{ raise_exception('roles must alternate') }}{% endif %}"
        "<|role|>{{ m.content }}{% endfor %}"
    )
    messages = [*history("{}", "{}"), {"role": "user", "content": "And tomorrow?"}]
    prompt = ChatModel(tmp_path, template).prompt(messages=messages, tools=[TIDE, NOW])
    assert prompt.endswith("result 1\n</tool_response>\nAnd tomorrow?")


def test_a_template_that_writes_calls_but_lists_no_tools_keeps_its_own_format(tmp_path):
    family = FAMILIES["deepseek_v31"]
    template = family.template().replace("{{ tools | tojson if tools }}", "")
    model = ChatModel(tmp_path, template, family.markers)
    call = {"id": "a", "function": {"name": "tide", "arguments": '{"port": "Cork"}'}}
    result = {"role": "tool", "tool_call_id": "a", "content": "4.1"}
    messages = [*QUESTION, {"role": "assistant", "tool_calls": [call]}, result]
    prompt = model.prompt(messages=messages)
    assert json.dumps(TIDE) in prompt
    assert f'tide{family.markers[2]}{{"port": "Cork"}}<|eos|><|role|>tool a4.1' in prompt
    ids = model.parse().prompts[0].choices[0].job.prompt_ids
    assert model.tokenizer.token_to_id(family.markers[0]) in ids  # In the example of a call.
