"""The tokenizer, the detokenizer and stop strings give the text that a whole decode would."""

import json
import random

import pytest
import tokenizers
import transformers
from hypothesis import given
from hypothesis import strategies as st

from kvrelay.common.errors import ConfigError
from kvrelay.router.output.detokenizer import Detokenizer
from kvrelay.router.output.stop_strings import StopStrings
from kvrelay.router.request.body.bodies import ChatBody
from kvrelay.router.request.prompt.tokenizer import Tokenizer
from tests.support.models import byte_tokenizer

BYTES = byte_tokenizer()


def pieces(decode, tokens, prompt=()):
    detokenizer = Detokenizer(decode, prompt)
    return [*map(detokenizer.add, tokens), detokenizer.flush()]


def test_a_character_split_across_tokens_comes_out_whole():
    assert pieces(BYTES.decode, BYTES.encode("a€😀").ids) == [
        "a",
        "",
        "",
        "€",
        "",
        "",
        "",
        "😀",
        "",
    ]


@given(st.lists(st.integers(0, 258) | st.integers(94, 187), max_size=80))
def test_any_bytes_join_up_to_the_whole_text(tokens):
    assert "".join(pieces(BYTES.decode, tokens)) == BYTES.decode(tokens)


@pytest.mark.parametrize("token", [BYTES.encode("a").ids[0], BYTES.encode("€").ids[1], 256])
def test_the_work_for_a_token_does_not_grow_with_the_output(token):
    lengths = []
    pieces(lambda ids: lengths.append(len(ids)) or BYTES.decode(ids), [token] * 500)
    assert max(lengths) <= 24


def test_a_completion_keeps_the_space_that_sentencepiece_drops_at_the_start():
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"▁to": 0, "▁be": 1}, "▁to"))
    tokenizer.decoder = tokenizers.decoders.Metaspace()
    tokenizer.add_special_tokens(["<s>"])
    assert "".join(pieces(tokenizer.decode, [1, 2, 2, 0], prompt=[0])) == " be to"
    assert "".join(pieces(tokenizer.decode, [1, 0])) == "be to"


@given(st.lists(st.text("abc", max_size=1)), st.lists(st.text("abc", max_size=4), max_size=3))
def test_text_ends_before_the_first_stop_string_to_be_complete(parts, stops):
    watcher, seen, shown = StopStrings(stops), "", ""
    for part in parts:
        seen += part
        shown += watcher.add(part)
        starts = [seen.find(stop) for stop in stops if stop and stop in seen]
        assert watcher.stopped == bool(starts)
        if starts:
            assert shown == seen[: min(starts)]
            return
    assert shown + watcher.flush() == seen


def test_the_real_tokenizer_and_template_equal_transformers(smollm):
    ours = Tokenizer(smollm.folder)
    theirs = transformers.AutoTokenizer.from_pretrained(smollm.folder)
    messages = [{"role": "user", "content": "Grüße, 世界! What is 12+345?\n\n  Say 😀."}]
    ids = ours.encode(ours.render_chat(messages), add_special_tokens=False)
    assert ids == theirs.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert ours.eos_token_ids == [theirs.eos_token_id]
    tokens = random.Random(0).choices(range(49152), k=2000)
    assert "".join(pieces(ours.decode, tokens)) == theirs.decode(tokens, skip_special_tokens=True)


@pytest.mark.parametrize(("prompt", "output"), [("a😀\n", "\n a"), ("a鬱鬱", "😀 a")])
def test_a_prompt_that_ends_in_byte_tokens_does_not_spoil_the_output(prompt, output):
    vocab = {**{f"<0x{byte:02X}>": byte for byte in range(256)}, "a": 256}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, [], byte_fallback=True))
    tokenizer.decoder = tokenizers.decoders.ByteFallback()
    prompt_ids, output_ids = (tokenizer.encode(text).ids for text in (prompt, output))
    assert "".join(pieces(tokenizer.decode, output_ids, prompt_ids)) == output


def with_settings(folder, **settings):
    BYTES.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return Tokenizer(folder)


@pytest.mark.parametrize(
    "settings",
    [
        {"eos_token": 2},
        {"eos_token": {"id": 2}},
        {"chat_template": ["x"]},
        {"chat_template": "{% if"},
    ],
)
def test_malformed_tokenizer_settings_are_refused_at_start(tmp_path, settings):
    with pytest.raises(ConfigError, match="malformed"):
        with_settings(tmp_path, **settings)


def test_the_template_gets_the_requests_variables_and_roles_that_it_knows(tmp_path):
    tokenizer = with_settings(
        tmp_path, chat_template="{{ messages[0].role }} {{ enable_thinking }}"
    )
    body = ChatBody.parse(
        b'{"messages": [{"role": "developer", "content": "x"}],'
        b' "chat_template_kwargs": {"enable_thinking": false}}'
    )
    messages = [message.model_dump() for message in body.messages]
    assert tokenizer.render_chat(messages, body.chat_template_kwargs) == "system False"


def test_a_stop_string_counts_by_where_it_ends_and_is_cut_from_where_it_began():
    watcher = StopStrings(["ab"])
    early = [watcher.add(part, may_stop=False) for part in ("a", "b")]
    assert "".join([*early, watcher.add("a"), watcher.add("bc")]) == "ab"
    assert watcher.stopped
