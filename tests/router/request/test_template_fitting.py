"""A checkpoint's template and end tokens are found, and a history is fitted to the template."""

import json

import pytest

from kvrelay.common.errors import ConfigError, InvalidRequestError
from tests.support.chat_families import FAMILIES, QUESTION, TIDE, ChatModel

EACH = "{% for m in messages %}BODY{% endfor %}"
TURN = "[{{ m.role }}:{{ m.content }}]"


def write_json(path, **content):
    path.write_text(json.dumps(content))


def stop_token_ids(model):
    return model.parse(tools=None).prompts[0].choices[0].job.params.stop_token_ids


def test_end_tokens_come_from_every_file_and_from_a_vision_models_text_config(tmp_path):
    write_json(tmp_path / "config.json", text_config={"eos_token_id": 7})
    assert stop_token_ids(ChatModel(tmp_path, "template")) == {7, 256}
    write_json(tmp_path / "config.json", eos_token_id=[1, 2], text_config={"eos_token_id": [3]})
    write_json(tmp_path / "generation_config.json", eos_token_id=[1, 50])
    assert stop_token_ids(ChatModel(tmp_path, "template")) == {1, 2, 3, 50, 256}
    write_json(tmp_path / "config.json", text_config={"eos_token_id": "</s>"})
    with pytest.raises(ConfigError, match=r"config\.json: eos_token_id '</s>' is not a token id"):
        ChatModel(tmp_path, "template")


def test_a_processors_template_is_used_if_the_tokenizer_has_none(tmp_path):
    write_json(tmp_path / "chat_template.json", chat_template="processor")
    assert ChatModel(tmp_path, None).prompt(tools=None) == "processor"
    assert ChatModel(tmp_path, "tokenizer").prompt(tools=None) == "tokenizer"
    write_json(tmp_path / "chat_template.json", template="misnamed")
    with pytest.raises(ConfigError, match=r"chat_template\.json: chat_template must be the text"):
        ChatModel(tmp_path, None)


@pytest.mark.parametrize("kind", ["image_url", "image", "input_audio", "video_url"])
def test_media_is_refused_before_a_vision_template_can_write_its_placeholder(tmp_path, kind):
    model = ChatModel(tmp_path, "{{ '<|image|>' if messages[0].content is not string }}.")
    parts = [{"type": "text", "text": "What is this?"}, {"type": kind}]
    with pytest.raises(InvalidRequestError, match=f"part 1 is of type '{kind}', but only 'text'"):
        model.parse(messages=[{"role": "user", "content": parts}])


def conversation(*roles):
    return [{"role": role, "content": str(at)} for at, role in enumerate(roles)]


SYSTEM_EVERYWHERE = conversation(
    "system", "developer", "user", "system", "assistant", "system", "user", "assistant", "system"
)
IS_LATE = "m.role == 'system' and not loop.first"


@pytest.mark.parametrize(
    "body",
    [
        pytest.param(f"{{{{ raise_exception('late') if {IS_LATE} }}}}{TURN}", id="refuses"),
        pytest.param(f"{{% if not ({IS_LATE}) %}}{TURN}{{% endif %}}", id="drops"),
        pytest.param(
            "{% if m.role != 'system' or 'system' not in messages[loop.index:]"
            f" | map(attribute='role') %}}{TURN}{{% endif %}}",
            id="keeps_the_last",
        ),
    ],
)
def test_no_system_message_is_lost_to_a_template_that_takes_only_one(tmp_path, body):
    model = ChatModel(tmp_path, EACH.replace("BODY", body))
    assert model.prompt(messages=SYSTEM_EVERYWHERE, tools=None) == (
        "[system:0\n\n1][user:2\n\n3][assistant:4][user:5\n\n6][assistant:7][user:8]"
    )


def test_a_template_that_takes_system_messages_anywhere_gets_them_as_they_are(tmp_path):
    model = ChatModel(tmp_path, EACH.replace("BODY", TURN))
    assert model.prompt(messages=SYSTEM_EVERYWHERE, tools=None).count("[system:") == 5


def history(call_ids, result_ids, **fields):
    calls = [{"id": each, "function": {"name": "tide", "arguments": "{}"}} for each in call_ids]
    results = [
        {"role": "tool", "tool_call_id": each, "content": f"result {at}"}
        for at, each in enumerate(result_ids)
    ]
    return [*QUESTION, {"role": "assistant", "tool_calls": calls, **fields}, *results]


@pytest.mark.parametrize("family", ["hermes", "gpt_oss"])
@pytest.mark.parametrize(
    ("call_ids", "result_ids", "order"),
    [("abc", "cab", [1, 2, 0]), ("aba", "aba", [0, 1, 2]), ("abc", "xyz", [0, 1, 2])],
)
def test_results_follow_the_order_of_their_calls(tmp_path, family, call_ids, result_ids, order):
    model = ChatModel(tmp_path, FAMILIES[family].template())
    prompt = model.prompt(messages=history(call_ids, result_ids))
    assert sorted(range(3), key=lambda at: prompt.index(f"result {at}")) == order


def test_granite_3_lists_the_tools_itself_and_gets_earlier_calls_as_text(tmp_path):
    template = "<|tool_call|> followed by a JSON list {{ tools | tojson }}" + EACH
    model = ChatModel(tmp_path, template.replace("BODY", TURN), ["<|tool_call|>"])
    messages, call = history("ab", "ab"), '{"name": "tide", "arguments": {}}'
    assert model.prompt(messages=messages, tools=[TIDE]).endswith(
        f"}}][user:High water?][assistant:<|tool_call|>[{call}, {call}]]"
        "[tool:result 0][tool:result 1]"
    )
    ids = model.parse(messages=messages).prompts[0].choices[0].job.prompt_ids
    assert ids.count(model.tokenizer.token_to_id("<|tool_call|>")) == 2
    assert model.says(f"<|tool_call|>[{call}, {call}]") == ("", "", [{}, {}])


def test_text_before_a_call_joins_the_thoughts_only_if_the_template_has_no_place_for_it(tmp_path):
    messages = history("a", "a", content="Looking.", reasoning="Ask.")
    template = FAMILIES["gemma4"].template()
    assert "Ask.\n<channel|>Looking." in ChatModel(tmp_path, template).prompt(messages=messages)
    after_results = template.replace("{{ m.content }}", "{{ m.content if not m.tool_calls }}")
    after_results += "{{ messages[-2].content if messages[-1].role == 'tool' }}"
    refusing = template + "{{ raise_exception('both') if messages[1:] and messages[1].content }}"
    for each in (after_results, refusing):
        prompt = ChatModel(tmp_path, each).prompt(messages=messages)
        assert "Ask.\nLooking.\n<channel|>" in prompt
        assert prompt.count("Looking.") == 1
