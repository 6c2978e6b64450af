"""Fields that clients of other servers send are honored, or refused by name."""

import asyncio
import json
from types import SimpleNamespace

import pytest
from llguidance import LLMatcher, LLTokenizer
from tokenizers import processors

from kvrelay.common.config.settings import LatencyTargets
from kvrelay.common.errors import InvalidRequestError
from kvrelay.common.model.source import ModelSource
from kvrelay.router.request.body import constraints
from kvrelay.router.request.body.bodies import ChatBody, CompletionBody
from kvrelay.router.request.grammar.schema_checks import SchemaChecker
from kvrelay.router.request.parser import RequestParser
from tests.support.chat_families import FAMILIES, ChatModel
from tests.support.models import EOS, byte_tokenizer

BOS, CONTEXT = 257, 64
TARGETS = LatencyTargets(2.0, 0.25)
TOKENIZER = byte_tokenizer()
TOKENS = LLTokenizer(TOKENIZER.to_str(), eos_token=EOS)


@pytest.fixture(scope="module")
def parse(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("model"), byte_tokenizer()
    tokenizer.post_processor = processors.TemplateProcessing(
        "<|start|> $A", None, [("<|start|>", BOS)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"eos_token": "<|end|>", "chat_template": "{{ messages[0].content }}"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    source = ModelSource("m", folder, SimpleNamespace(vocab_size=259), CONTEXT)
    parser = RequestParser(source, targets=TARGETS)
    checker = SchemaChecker()

    def parse(chat=None, **fields):
        given = {"messages": [{"role": "user", "content": chat}]} if chat else {"prompt": "x"}
        body = (ChatBody if chat else CompletionBody).parse(json.dumps(given | fields).encode())
        parsed = parser.parse("id", body)
        asyncio.run(checker.check(parsed.schemas))
        return parsed.prompts[0]

    return parse


@pytest.fixture
def job(parse):
    return lambda *chat, **fields: parse(*chat, **fields).choices[0].job


def text_of(job):
    return TOKENIZER.decode(job.prompt_ids, skip_special_tokens=False)


def test_add_special_tokens_decides_whether_bos_is_added(job):
    assert job(prompt="<|start|>a", add_special_tokens=False).prompt_ids.count(BOS) == 1
    assert job(prompt="<|start|>a").prompt_ids.count(BOS) == 2
    for text in ("a", "a<|end|>"):
        assert text_of(job(text)) == text
        assert text_of(job(text, add_special_tokens=True)) == f"<|start|>{text}"


def test_a_chat_cannot_hold_control_tokens_but_a_completion_can(job):
    assert EOS not in job("a<|end|>").prompt_ids
    assert EOS in job(prompt="a<|end|>", add_special_tokens=False).prompt_ids


def test_every_job_has_the_requests_priority_and_the_routers_targets(parse, job):
    jobs = [choice.job for choice in parse("a", n=2, priority=-3).choices]
    assert [(each.priority, each.targets) for each in jobs] == [(-3, TARGETS)] * 2
    assert (job().priority, job(priority=None).priority) == (0, 0)
    for value in (2**31, -(2**31), 0.5, "high"):
        with pytest.raises(InvalidRequestError, match="priority"):
            job(priority=value)


def test_a_seed_of_minus_one_is_random(job):
    assert len({job(seed=-1).params.seed for _ in range(3)}) == 3
    assert [job(seed=seed).params.seed for seed in (0, 7, -2)] == [0, 7, 2**64 - 2]


def test_llama_cpps_and_sglangs_names_are_honored(job):
    params = job(n_predict=5, repeat_penalty=1.5, min_new_tokens=2).params
    assert (params.max_new_tokens, params.repetition_penalty, params.min_tokens) == (5, 1.5, 2)
    assert job(max_new_tokens=7).params.max_new_tokens == 7
    assert job(n_predict=-1).params.max_new_tokens is None
    both = job(n_predict=5, max_tokens=3, repeat_penalty=1.5, repetition_penalty=1.2).params
    assert (both.max_new_tokens, both.repetition_penalty) == (3, 1.2)


@pytest.mark.parametrize(
    ("name", "value", "idle"),
    [
        ("lora_path", "adapter", ""),
        ("lora", [{"id": 0, "scale": 1}], []),
        ("stop_regex", "a+", []),
        ("mirostat", 2, 0),
        ("typical_p", 0.9, 1.0),
        ("logits_processors", ["a.B"], None),
    ],
)
def test_a_field_that_cannot_be_honored_is_refused_unless_it_is_idle(job, name, value, idle):
    assert job(**{name: idle}).prompt_ids
    with pytest.raises(InvalidRequestError, match=f"{name} is not supported"):
        job(**{name: value})


def test_truncate_prompt_tokens_keeps_the_last_tokens(job, parse):
    long = "x" * 200_000 + "abc"
    assert text_of(job(prompt=long, truncate_prompt_tokens=2)) == "bc"
    assert text_of(job(long, truncate_prompt_tokens=3)) == "abc"
    assert job(prompt=[5, 6, 7], truncate_prompt_tokens=2).prompt_ids == (6, 7)
    assert text_of(job("abc", truncate_prompt_tokens=2, truncation_side="right")) == "ab"
    assert len(job(prompt=long, truncate_prompt_tokens=-1, max_tokens=4).prompt_ids) == CONTEXT - 4
    assert parse(prompt=long, truncate_prompt_tokens=2, echo=True).echo.text == "bc"
    with pytest.raises(InvalidRequestError, match="maximum context length"):
        job(prompt=long, truncate_prompt_tokens=CONTEXT)


def accepts(job, text):
    matcher = LLMatcher(TOKENS, job.params.grammar, log_level=0)
    assert not matcher.is_error()
    return matcher.consume_tokens(TOKENIZER.encode(text).ids) and matcher.is_accepting()


def test_a_json_schema_is_not_strict_unless_it_says_so(job):
    def response_format(**more):
        schema = {"type": "array", "uniqueItems": True}
        return {"type": "json_schema", "json_schema": {"name": "a", "schema": schema, **more}}

    lenient = job(response_format=response_format())
    assert (accepts(lenient, "[1]"), accepts(lenient, "{}")) == (True, False)
    with pytest.raises(InvalidRequestError, match="uniqueItems"):
        job(response_format=response_format(strict=True))


SPELLINGS = {
    "json": ["guided_json", "json_schema"],
    "regex": ["guided_regex", "regex"],
    "choice": ["guided_choice"],
    "grammar": ["guided_grammar", "ebnf", "grammar"],
}


@pytest.mark.parametrize(
    ("kind", "value", "good", "bad"),
    [
        ("json", {"type": "integer"}, ["12"], ["1.5"]),
        ("json", '{"enum": ["a"]}', ['"a"'], ['"b"']),
        ("json", {}, ["1", "{}"], ["a"]),
        ("regex", r"^\d{2}/[\w.]+$", ["12/a.b"], ["12/", "١٢/a", "x12/a"]),
        ("regex", 'a\n"b\\\\d', ['a\n"b\\d'], ['a\n"b1']),
        ("choice", ["a", "ab", "a|b", '"😀\n'], ["a", "ab", "a|b", '"😀\n'], ["b", "aab"]),
        ("grammar", 'root ::= "(" root ")" | [0-9]+ # Nested.', ["((4))"], ["((4)"]),
        ("grammar", 'root ::= word "s" "/start"\nword ::= [a-z]+', ["tides/start"], ["s/start"]),
        ("grammar", 'root ::= start\nstart ::= "a"', ["a"], ["b"]),
        ("grammar", '?start: INT "+" INT\n%import common.INT', ["1+22"], ["1+"]),
    ],
)
def test_each_spelling_of_a_constraint_binds_the_answer(job, kind, value, good, bad):
    for fields in [{"structured_outputs": {kind: value}}, *({n: value} for n in SPELLINGS[kind])]:
        for bound in (job(**fields), job("a chat", **fields)):
            assert [text for text in good + bad if accepts(bound, text)] == good


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"regex": "a("}, "regex: the grammar cannot be enforced"),
        ({"guided_regex": "(?=a)"}, "guided_regex: .*look-ahead"),
        ({"regex": "a" * 70_000}, "regex: is over 64 KiB"),
        ({"ebnf": "root ::= missing"}, "ebnf: is not a valid GBNF grammar.*missing"),
        ({"ebnf": "root ::= " + "(" * 9000}, "ebnf: is not a valid GBNF grammar"),
        ({"ebnf": "".join(f'r{at} ::= "a"\n' for at in range(513))}, "ebnf: has over 512 rules"),
        ({"grammar": "any words"}, "grammar: the grammar cannot be enforced"),
        ({"json_schema": "[1]"}, "json_schema: is not a JSON schema"),
        ({"json_schema": "[" * 9000}, "json_schema: .* nested"),
        ({"guided_json": {"uniqueItems": True}}, "guided_json: .*uniqueItems"),
        ({"regex": "a", "guided_choice": ["a"]}, "guided_choice: cannot go with regex"),
        ({"regex": "a", "response_format": {"type": "json_object"}}, "with response_format"),
        ({"structured_outputs": {"structural_tag": "{}"}}, "structured_outputs.structural_tag"),
        ({"regex": "a", "min_tokens": 1}, "min_tokens"),
    ],
)
def test_a_bad_constraint_gets_an_error_that_names_its_field(job, fields, words):
    with pytest.raises(InvalidRequestError, match=f"(?s){words}"):
        job(**fields)


@pytest.mark.parametrize("unclosed", ['"a \\"b \\"c', "[a [b [c"])
def test_an_unclosed_part_of_a_gbnf_grammar_is_scanned_once(unclosed):
    assert constraints._GBNF_TOKEN.findall(unclosed) == [unclosed]


def test_a_grammar_binds_only_what_follows_the_thoughts(tmp_path):
    model = ChatModel(tmp_path, FAMILIES["hermes"].template("<think>"), ["<think>", "</think>"])
    for grammar in ('root ::= [0-9] " m"', 'start: /[0-9]/ "m"\n%ignore " "'):
        assert model.allows("The moon is full.</think>4 m", grammar=grammar)
        assert not model.allows("The moon is full.</think>Four", grammar=grammar)
