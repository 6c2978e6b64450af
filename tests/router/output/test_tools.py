"""Tool calls and schemas, from the chat template through the grammar to the parser."""

import json
from types import SimpleNamespace

import pytest
from llguidance import LLMatcher, LLTokenizer

from kvrelay.common.errors import ConfigError, InvalidRequestError
from kvrelay.common.model.source import ModelSource
from kvrelay.router.output.delta import DeltaAccumulator
from kvrelay.router.output.tool_formats import HERMES, LLAMA, MISTRAL
from kvrelay.router.request.body.bodies import ChatBody, CompletionBody
from kvrelay.router.request.grammar.json_schemas import MAX_BLANKS
from kvrelay.router.request.parser import RequestParser
from kvrelay.router.workers.job import TokenLogprob, TokenUpdate
from tests.support.models import EOS, TEMPLATE, byte_tokenizer

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "weather", "description": "Tells the weather", "parameters": CITY}
TOOLS = [{"type": "function", "function": f} for f in (WEATHER, {"name": "now"})]
ARGUMENTS = '{"city": "Zürich \\"}{\\\\"}'
BOTH = [("weather", ARGUMENTS), ("now", "{}")]
FIRST = f'{{"name": "weather", "arguments": {ARGUMENTS}}}'
SECOND = '{"name": "now", "arguments": {}}'
WRITTEN = {
    HERMES: f"<tool_call>\n{FIRST}\n</tool_call>\n<tool_call>\n{SECOND}\n</tool_call>",
    MISTRAL: f"[TOOL_CALLS][{FIRST}, {SECOND}]",
    LLAMA: FIRST.replace("arguments", "parameters"),
}


def template(call):
    return (
        "{{ tools | tojson }}{% for m in messages %}<|start|>{{ m.role }} {{ m.content }}"
        "{{ m.tool_call_id }}{% if 'tool_calls' in m %}{% set c = m.tool_calls[0] %}"
        f"{call}{{{{ c.id }}}}{{% endif %}}{{% endfor %}}"
    )


AS_LLAMA = '{"name": "{{ c.function.name }}", "parameters": {{ c.function.arguments | tojson }} }'
MODELS = {
    "plain": (HERMES, TEMPLATE, []),
    "hermes": (
        HERMES,
        template("<tool_call>\n{{ c.function | tojson }}"),
        ["<tool_call>", "</tool_call>", "<think>", "</think>"],
    ),
    "mistral": (MISTRAL, template("[TOOL_CALLS] [{{ c.function | tojson }}]"), ["[TOOL_CALLS]"]),
    "llama": (LLAMA, template(AS_LLAMA), ["<|python_tag|>"]),
}
HISTORY = [
    {"role": "user", "content": "Rain?"},
    {
        "role": "assistant",
        "content": None,
        "tool_calls": [
            {"id": "call_1", "function": {"name": "weather", "arguments": '{"city":"Oslo"}'}}
        ],
    },
    {"role": "tool", "tool_call_id": "call_1", "content": "wet"},
    {"role": "tool", "tool_call_id": "call_1", "content": "cold"},
]


def parser_in(folder):
    config = SimpleNamespace(vocab_size=300)
    return RequestParser(ModelSource("m", folder, config, 4096))


class Model:
    def __init__(self, folder, name="plain"):
        self.form, chat_template, markers = MODELS[name]
        self.tokenizer = byte_tokenizer()
        self.tokenizer.add_special_tokens(markers)
        self.tokenizer.save(str(folder / "tokenizer.json"))
        settings = {"eos_token": "<|end|>", "chat_template": chat_template}
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))
        self.parser = parser_in(folder)

    def choice(self, kind=ChatBody, **fields):
        usual = {"messages": HISTORY[:1], "tools": TOOLS} if kind is ChatBody else {"prompt": "x"}
        body = kind.parse(json.dumps(usual | fields).encode())
        return self.parser.parse("id", body).prompts[0].choices[0]

    def prompt(self, **fields):
        return self.tokenizer.decode(self.choice(**fields).job.prompt_ids, False)

    def allows(self, text, **fields):
        tokens = LLTokenizer(self.tokenizer.to_str(), eos_token=EOS)
        matcher = LLMatcher(tokens, self.choice(**fields).job.params.grammar, log_level=0)
        assert not matcher.get_error()
        return matcher.consume_tokens(self.tokenizer.encode(text).ids) and matcher.is_accepting()

    def says(self, text, reason="stop", **fields):
        output, transcript = self.choice(**fields).output, DeltaAccumulator()
        updates = [TokenUpdate(token_ids=[token]) for token in self.tokenizer.encode(text).ids]
        updates[-1].finish_reason = reason
        for update in updates:
            transcript.add(delta := output.add(update))
            if delta.finish_reason:
                break
        whole = transcript.whole()
        return whole.text, [(c.name, c.arguments) for c in whole.calls], whole.finish_reason


@pytest.fixture(scope="module", params=MODELS)
def model(request, tmp_path_factory):
    return Model(tmp_path_factory.mktemp("tools"), request.param)


def test_calls_in_the_templates_own_format_are_found_though_the_markers_are_special(model):
    calls = BOTH[:1] if model.form is LLAMA else BOTH
    assert model.says(WRITTEN[model.form]) == ("", calls, "tool_calls")
    assert model.says(WRITTEN[model.form], parallel_tool_calls=False)[1] == BOTH[:1]
    assert model.says(WRITTEN[model.form], tool_choice="none")[1:] == ([], "stop")
    assert model.says("No <|start|>call") == ("No call", [], "stop")
    cut = WRITTEN[model.form].partition("rich")[0]
    assert model.says(cut, "length") == ("", [("weather", '{"city": "Zü')], "length")


def test_a_required_call_is_held_to_the_format_the_names_and_the_schemas(model):
    text, now = WRITTEN[model.form], {"type": "function", "function": {"name": "now"}}
    assert model.allows(text, tool_choice="required")
    for wrong in ("Hello", text.replace("weather", "climate"), text.replace("city", "town")):
        assert not model.allows(wrong, tool_choice="required")
    assert not model.allows(text.replace('"city"', '"city": "", "x"'), tool_choice="required")
    assert model.says(text[: text.index("name")], "length", tool_choice="required")[:2] == ("", [])
    assert not model.allows(text, tool_choice=now)
    just_one = {"tool_choice": "required", "parallel_tool_calls": False}
    assert model.allows(text, **just_one) == (model.form is LLAMA)


def test_auto_is_free_unless_a_tool_is_strict_or_the_answer_has_a_format(model):
    assert not model.choice().job.params.grammar
    text, strict = WRITTEN[model.form], [{"function": WEATHER | {"strict": True}}, TOOLS[1]]
    lead = "" if model.form is LLAMA else "Let me <look>.\n"
    for fine in ("Just <words> and {braces}", text, lead + text):
        assert model.allows(fine, tools=strict)
    assert not model.allows(lead + text.replace("city", "town"), tools=strict)
    as_json = {"response_format": {"type": "json_object"}}
    allowed = [model.allows(each, **as_json) for each in (text, '{"name": "Ada"}', "words")]
    assert allowed == [True, True, False]


def test_the_model_sees_its_tools_and_earlier_calls_with_arguments_as_objects(model):
    prompt = model.prompt(messages=HISTORY)
    assert prompt.count("Tells the weather") == 1
    assert '{"city": "Oslo"}' in prompt
    assert "wet" in prompt
    assert "Tells the weather" not in model.prompt(tool_choice="none")
    assert ("call_1" in prompt) == ("<tools>" not in prompt and model.form is not MISTRAL)


def test_a_template_that_ignores_tools_gets_them_in_a_system_message(smollm):
    body = ChatBody.parse(json.dumps({"messages": HISTORY, "tools": TOOLS}).encode())
    source = SimpleNamespace(vocab_size=49152)
    parser = RequestParser(ModelSource("m", smollm.folder, source, 4096))
    ids = parser.parse("id", body).prompts[0].choices[0].job.prompt_ids
    tokens = LLTokenizer((smollm.folder / "tokenizer.json").read_text(), slices=[])
    _, system, _, call, results, _ = tokens.decode_str(list(ids)).split("<|im_start|>")
    assert system.startswith("system\n")
    assert json.dumps(TOOLS[0]) in system
    assert '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>' in call
    assert (results.split()[0], results.count("<tool_response>")) == ("user", 2)


def test_blanks_in_json_are_bounded_whatever_the_schema_says(tmp_path):
    schema = {"type": "object", "x-guidance": {"whitespace_pattern": " +"}}
    wanted = {"type": "json_schema", "json_schema": {"schema": schema}}
    model = Model(tmp_path)
    texts = ["{" + " " * count + "}" for count in (MAX_BLANKS, MAX_BLANKS + 1)]
    assert [model.allows(text, tools=[], response_format=wanted) for text in texts] == [True, False]


def test_a_logprob_of_minus_infinity_is_still_a_number(tmp_path):
    score = TokenLogprob(logprob=float("-inf"), top_ids=[299], top_logprobs=[float("-inf")])
    output = Model(tmp_path).choice(logprobs=True, top_logprobs=1).output
    [entry] = output.add(TokenUpdate(token_ids=[0], logprobs=[score])).logprobs
    entry = json.loads(bytes(entry))
    assert (entry["logprob"], entry["top_logprobs"][0]["logprob"]) == (-9999, -9999)


@pytest.mark.parametrize("arguments", ['{"city": "Os', "Oslo", "[1]", None])
def test_a_call_that_was_cut_short_or_is_malformed_can_be_sent_back(model, arguments):
    call = {"id": None, "function": {"name": "weather", "arguments": arguments}}
    prompt = model.prompt(messages=[HISTORY[0], {"role": "assistant", "tool_calls": [call]}])
    assert f": {json.dumps(arguments or {})}" in prompt.partition("assistant")[2]


def test_special_tokens_and_the_stop_string_are_shown_on_request(tmp_path):
    model, text = Model(tmp_path), "a<|start|>b. c"
    asked = {"tools": [], "stop": ["b. c", "b."]}
    assert model.says(text, **asked)[0] == "a"
    assert model.says(text, skip_special_tokens=False, **asked)[0] == "a<|start|>"
    assert model.says(text, include_stop_str_in_output=True, **asked)[0] == "ab."


def test_other_servers_fields_are_refused_only_where_they_would_change_the_answer(tmp_path):
    model = Model(tmp_path)
    idle = {"regex": "", "chat_template": "", "allowed_token_ids": [], "audio": {"voice": "ash"}}
    for most in (-1, 3):
        job = model.choice(CompletionBody, prompt="abc", truncate_prompt_tokens=most, **idle).job
        assert len(job.prompt_ids) == 3
    with pytest.raises(InvalidRequestError, match="bad_words"):
        model.choice(CompletionBody, bad_words=["x"])


def test_documents_and_any_variable_reach_the_template(tmp_path, monkeypatch):
    shown = "{{ documents[0].text }} {{ add_generation_prompt }}"
    monkeypatch.setitem(MODELS, "plain", (HERMES, shown, []))
    variables = {"add_generation_prompt": False, "continue_final_message": False}
    prompt = Model(tmp_path).prompt(documents=[{"text": "rain"}], chat_template_kwargs=variables)
    assert prompt == "rain False"


def test_an_end_token_that_the_model_cannot_make_is_no_stop_token(tmp_path):
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [7, 128001]}')
    assert set(Model(tmp_path).choice().job.params.stop_token_ids) == {7, EOS}


def test_the_models_defaults_hold_where_the_request_says_nothing(tmp_path):
    own = {"temperature": 0.5, "top_p": 0.75, "top_k": 20, "min_p": 0.25, "repetition_penalty": 2}
    asked = {"temperature": 0, "top_p": 1, "top_k": 0, "min_p": 0, "repetition_penalty": 1}

    def params_for(config, **fields):
        (tmp_path / "generation_config.json").write_text(json.dumps(config))
        return Model(tmp_path).choice(CompletionBody, **fields).job.params

    for fields, expected in (({}, own), (asked, asked), (dict.fromkeys(own), own)):
        params = params_for(own, **fields)
        assert {key: getattr(params, key) for key in own} == expected
    typed = params_for({"temperature": "0.5", "top_k": 20.0})
    assert (typed.temperature, typed.top_k) == (0.5, 20)
    greedy = {**own, "do_sample": False}
    assert (params_for(greedy).temperature, params_for(greedy, temperature=2).temperature) == (0, 2)
    (tmp_path / "generation_config.json").write_text(json.dumps({"max_new_tokens": 10**6}))
    job = Model(tmp_path).choice(CompletionBody).job
    assert (job.output_limit, job.params.max_new_tokens) == (10**6, None)
    assert params_for({"max_new_tokens": 9}, max_tokens=30).max_new_tokens == 30
    for key, value in (("temperature", "hot"), ("top_p", 7), ("max_new_tokens", 0)):
        with pytest.raises(ConfigError, match=f"generation_config.json: {key} is {value!r}"):
            params_for({key: value})
