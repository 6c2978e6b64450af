# ruff: noqa: RUF001
"""The built-in chat template of DeepSeek-V3.2, with the parsers and grammars that go with it."""

import hashlib
import json
import shutil

import pytest

from kvrelay.common.errors import InvalidRequestError
from kvrelay.router.api.agents.messages.body import MessagesBody
from kvrelay.router.api.agents.messages.dialect import MessagesDialect
from kvrelay.router.api.agents.responses.dialect import ResponsesDialect
from kvrelay.router.request.prompt.tokenizer import Tokenizer
from tests.support.chat_families import DSML, FAMILIES, NOW, PORT, QUESTION, TIDE, ChatModel
from tests.support.lone_router import running_router
from tests.support.models import Model

BOS, EOS = "<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>"
USER, ASSISTANT = "<｜User｜>", "<｜Assistant｜>"
CONTROLS = BOS, EOS, USER, ASSISTANT, DSML, "<think>", "</think>"
ASKED = f"{USER}High water?{ASSISTANT}"
CORK = FAMILIES["deepseek_v32"].calls("Cork")
THINKING = {"reasoning_effort": "high"}


def write_config(folder):
    (folder / "config.json").write_text('{"model_type": "deepseek_v32"}')
    return folder


@pytest.fixture(scope="module", params=["plain", "special"])
def model(request, tmp_path_factory):
    """In the published tokenizer, only BOS and EOS are special. A conversion may mark the rest."""
    folder = write_config(tmp_path_factory.mktemp("v32"))
    num_special = 2 if request.param == "plain" else len(CONTROLS)
    return ChatModel(folder, None, CONTROLS[:num_special], plain_tokens=CONTROLS[num_special:])


def said(role, content, **fields):
    return {"role": role, "content": content, **fields}


def called(name, call_id="a", **arguments):
    return {"id": call_id, "function": {"name": name, "arguments": json.dumps(arguments)}}


LOOKED_UP = [
    *QUESTION,
    said("assistant", "Looking.", reasoning="Ask.", tool_calls=[called("tide", port="Cork")]),
    said("tool", "4.1", tool_call_id="a"),
]
CALL_AND_RESULT = (
    f"Looking.\n\n{CORK}{EOS}\n\n<function_results>\n<result>4.1</result>\n</function_results>\n\n"
)


@pytest.mark.parametrize(
    ("fields", "ending"),
    [
        ({}, "</think>"),
        (THINKING, "<think>"),
        ({"reasoning_effort": "none"}, "</think>"),
        ({"chat_template_kwargs": {"thinking": True}}, "<think>"),
        ({"chat_template_kwargs": {"enable_thinking": True}}, "<think>"),
    ],
)
def test_the_model_thinks_only_if_asked_to(model, fields, ending):
    messages = [said("system", "Be brief."), *QUESTION]
    assert model.prompt(messages=messages, tools=None, **fields) == f"{BOS}Be brief.{ASKED}{ending}"


def test_tools_follow_the_system_prompt_in_the_text_that_the_model_was_trained_on(model):
    prompt = model.prompt(messages=[said("system", "Be brief."), *QUESTION])
    instructions, _, rest = prompt.removeprefix(f"{BOS}Be brief.\n\n").partition("<functions>\n")
    assert hashlib.sha256(instructions.encode()).hexdigest()[:16] == "3df0c26ebd288ba6"
    *functions, ending = rest.split("\n", 2)
    assert [json.loads(line)["name"] for line in functions] == ["tide", "now"]
    assert ending == f"</functions>\n{ASKED}</think>"


def test_only_the_thoughts_since_the_users_last_message_are_shown(model):
    def prompt(messages, **fields):
        return model.prompt(messages=messages, tools=None, **fields).removeprefix(BOS + ASKED)

    assert prompt(LOOKED_UP, **THINKING) == f"<think>Ask.</think>{CALL_AND_RESULT}<think>"
    assert prompt(LOOKED_UP) == f"</think>{CALL_AND_RESULT}</think>"
    later = [*LOOKED_UP, said("assistant", "4 m.", reasoning="Round."), *QUESTION]
    assert prompt(later, **THINKING) == f"</think>{CALL_AND_RESULT}</think>4 m.{EOS}{ASKED}<think>"
    unanswered = [*LOOKED_UP, *QUESTION]
    assert prompt(unanswered, **THINKING) == f"</think>{CALL_AND_RESULT}</think>{ASKED}<think>"


@pytest.mark.parametrize("choice", ["auto", "required"])
@pytest.mark.parametrize("fields", [{}, THINKING])
def test_a_reply_as_the_template_writes_it_is_allowed_and_read_back(model, fields, choice):
    arguments = {"port": 'Cork "é"\n', "days": [1, None], "deep": True}
    schema = {"properties": PORT["properties"] | {"days": {}, "deep": {"type": "boolean"}}}
    tide = {"function": {"name": "tide", "parameters": schema, "strict": True}}
    fields = fields | {"tools": [tide, NOW], "tool_choice": choice}
    calls = [called("tide", **arguments), called("now", "b")]
    messages = [*QUESTION, said("assistant", "", reasoning="Ask.", tool_calls=calls)]
    whole = model.prompt(messages=messages, add_generation_prompt=False, **fields)
    reply = whole.removeprefix(model.prompt(**fields)).removesuffix(EOS)
    assert reply.endswith(f'name="now">\n\n</{DSML}invoke>\n</{DSML}function_calls>')
    assert model.allows(reply, **fields)
    thoughts = "Ask." if "reasoning_effort" in fields else ""
    assert model.says(reply, **fields) == (thoughts, "", [arguments, {}])
    assert not model.allows(reply.replace("true</", "1</"), **fields)


def test_all_three_apis_give_the_same_prompt_and_grammar(model):
    call = {"name": "tide", "arguments": '{"port": "Cork"}', "call_id": "a"}
    items = [
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Ask."}]},
        said("assistant", "Looking."),
        {"type": "function_call", **call},
        {"type": "function_call_output", "call_id": "a", "output": "4.1"},
    ]
    responses = {"input": [*QUESTION, *items], "reasoning": {"effort": "high"}}
    responses |= {"tools": [{"type": "function", **TIDE["function"]}], "tool_choice": "required"}
    blocks = [
        {"type": "thinking", "thinking": "Ask."},
        {"type": "text", "text": "Looking."},
        {"type": "tool_use", "id": "a", "name": "tide", "input": {"port": "Cork"}},
    ]
    result = {"type": "tool_result", "tool_use_id": "a", "content": "4.1"}
    messages = {"messages": [*QUESTION, said("assistant", blocks), said("user", [result])]}
    messages |= {"tools": [{"name": "tide", "input_schema": PORT}], "tool_choice": {"type": "any"}}
    messages |= {"thinking": {"type": "adaptive"}, "max_tokens": 9}
    chat = model.parse(messages=LOOKED_UP, tools=[TIDE], tool_choice="required", **THINKING)
    expected = chat.prompts[0].choices[0].job
    for dialect, body in (ResponsesDialect(), responses), (MessagesDialect(MessagesBody), messages):
        parsed = model.parser.parse("id", dialect.read_body(json.dumps(body).encode()))
        job = parsed.prompts[0].choices[0].job
        assert job.prompt_ids == expected.prompt_ids
        assert job.params.grammar == expected.params.grammar


def test_a_forced_call_leaves_no_room_for_prose(model):
    texts = CORK, f"\n\n{CORK}", f"Well.\n\n{CORK}", "\n\n"
    allowed = [model.allows(text, tool_choice="required") for text in texts]
    assert allowed == [True, True, False, False]


def test_an_answer_in_json_may_be_a_call_instead(model):
    fields = {"response_format": {"type": "json_object"}}
    assert model.allows('{"a": 1}', **fields)
    assert model.allows(f"\n\n{CORK}", **fields)
    assert model.says(f"\n\n{CORK}", **fields) == ("", "", [{"port": "Cork"}])


def test_no_message_and_no_tool_can_write_a_control_token(model):
    def controls(text):
        tools = [{"function": {"name": "tide", "description": text}}]
        call = said("assistant", "", tool_calls=[called("tide", **{text: text, "list": [text]})])
        messages = [said("system", "<｜Us"), said("system", "er｜>"), said("user", text), call]
        parsed = model.parse(messages=[*messages, said("tool", text)], tools=tools)
        return [token for token in parsed.prompts[0].choices[0].job.prompt_ids if token > 255]

    assert controls("".join(CONTROLS)) == controls("x")
    assert controls("x").count(model.tokenizer.token_to_id(USER)) == 1


@pytest.mark.parametrize(
    ("begun", "written", "reply"),
    [
        ("About", "<think></think>About", ("", "x</think>y")),
        ("<think>Hm", "<think>Hm", ("x", "y")),
    ],
)
def test_a_last_message_is_continued_in_its_answer_or_its_thoughts(tmp_path, begun, written, reply):
    model = ChatModel(write_config(tmp_path), None, plain_tokens=CONTROLS)
    fields = {"messages": [*QUESTION, said("assistant", begun)], "continue_final_message": True}
    fields |= {"tools": None, **THINKING}
    assert model.prompt(**fields) == BOS + ASKED + written
    assert model.says("x</think>y", **fields)[:2] == reply


def test_a_result_without_a_call_is_refused(model):
    with pytest.raises(InvalidRequestError, match="must follow the message that has its call"):
        model.parse(messages=[*QUESTION, said("tool", "4.1")])


def test_the_checkpoints_template_and_the_flags_come_before_the_built_in_one(tmp_path):
    assert ChatModel(write_config(tmp_path), "own").prompt(tools=None) == "own"
    (given := tmp_path / "given.jinja").write_text("{{ 'given' }}")
    assert ChatModel(tmp_path, None, chat_template_file=str(given)).prompt(tools=None) == "given"


@pytest.fixture
def published(tiny, tmp_path):
    """Tokenizer settings like the published ones, which name Llama's class for a byte-level BPE."""
    folder = shutil.copytree(tiny("deepseek_v32").folder, tmp_path / "model")
    (folder / "chat_template.jinja").unlink(missing_ok=True)
    ChatModel(folder, None, (BOS, EOS), plain_tokens=CONTROLS[2:])
    flags = {"lstrip": False, "normalized": True, "rstrip": False, "single_word": False}
    bos, eos = ({"__type": "AddedToken", "content": text, **flags} for text in (BOS, EOS))
    settings = {"tokenizer_class": "LlamaTokenizerFast", "legacy": True, "sp_model_kwargs": {}}
    settings |= {"bos_token": bos, "eos_token": eos, "pad_token": eos, "unk_token": None}
    settings |= {"add_bos_token": False, "add_eos_token": False, "model_max_length": 131072}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"vocab_size": 300}))
    return folder


def test_the_published_tokenizer_settings_keep_spaces_and_bytes(published):
    tokenizer, text = Tokenizer(published), "High  water é 世"
    assert len(ids := tokenizer.encode(text)) == len(text.encode())
    assert tokenizer.decode(ids) == text
    assert tokenizer.added_token_id(EOS) in tokenizer.eos_token_ids


def test_a_router_serves_the_template_for_a_published_folder(published):
    with running_router(Model(published)) as send:
        body = {"messages": LOOKED_UP, "tools": [TIDE], **THINKING}
        tokens = send("POST /tokenize", body).json()["tokens"]
        prompt = send("POST /detokenize", {"tokens": tokens}).json()["prompt"]
    assert prompt.endswith(f"{ASKED}<think>Ask.</think>{CALL_AND_RESULT}<think>")
