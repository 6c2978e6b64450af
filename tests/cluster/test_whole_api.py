"""The rest of the OpenAI API, through the official client, on a split cluster."""

import contextlib
import json
import re
import signal
import socket
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import openai
import pytest
import torch

from kvrelay.router.process import allow_files
from kvrelay.router.request.body import limits
from tests.support.models import EOS, VOCAB_SIZE, byte_tokenizer, random_tokens
from tests.support.programs import Cluster, chunks_of, patched, run, tokens_of, wait_for

TOKENIZER = byte_tokenizer()
MESSAGES = [{"role": "user", "content": "Say something long enough to fill a page or two."}]
CHAT_IDS = TOKENIZER.encode(
    f"<|start|>user\n{MESSAGES[0]['content']}<|end|><|start|>assistant\n"
).ids
SCHEMA = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "minLength": 8, "maxLength": 12},
        "days": {"type": "array", "items": {"enum": [1, 2, 3]}, "minItems": 2, "maxItems": 3},
    },
    "required": ["city", "days"],
    "additionalProperties": False,
}
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": SCHEMA}}
    for name in ("weather", "hotels")
]
ON_FIRST = {"x-kvrelay-prefer": "decode-0"}
KEY = "a-key-of-the-api"
# What a shell usually allows is less than the streams that a test opens.
FEW_FILES = """
import resource
resource.setrlimit(resource.RLIMIT_NOFILE, (256, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
import kvrelay.router.process
kvrelay.router.process.STALLED_READER_TIMEOUT_S = 3
"""

streamed_or_not = pytest.mark.parametrize("stream", [False, True])


def token_of(text):
    [token] = TOKENIZER.encode(text).ids
    return token


def as_schema(schema, **more):
    return {"type": "json_schema", "json_schema": {"name": "it", "schema": schema, **more}}


@pytest.fixture(scope="module")
def cluster(tiny):
    settings = {"enable_fault_injection": True, "max_total_tokens": 50_000}
    with Cluster(tiny(max_position_embeddings=60_000), **settings) as cluster:
        prefill = cluster.worker("prefill")
        cluster.decodes = [cluster.worker("decode", max_local_prefill_tokens=0) for _ in range(2)]
        cluster.api = cluster.route(
            [prefill],
            cluster.decodes,
            command=patched("router.main", FEW_FILES),
            served_model_name="tiny",
            api_key=KEY,
            max_concurrent_requests=1010,
            hang_timeout=30,
        )
        yield cluster


@pytest.fixture
def api(cluster):
    yield cluster.api.wait_until_ready()
    cluster.api.assert_clean()
    assert "Traceback" not in cluster.router.log


@pytest.fixture
def client(api):
    with openai.OpenAI(base_url=f"{api.url}/v1", api_key=KEY, max_retries=0) as client:
        yield client


def ask(client, stream, prompt, extra=None, **fields):
    """Each choice with its chunks joined, and the usage."""
    fields = {"temperature": 0, "extra_body": {"return_token_ids": True, **(extra or {})}, **fields}
    if stream:
        fields |= {"stream": True, "stream_options": {"include_usage": True}}
    if isinstance(prompt[0], dict):
        reply = client.chat.completions.create(model="tiny", messages=prompt, **fields)
    else:
        reply = client.completions.create(model="tiny", prompt=prompt, **fields)
    chunks = [chunk.to_dict() for chunk in (reply if stream else [reply])]
    assert all(chunk["usage"] is None for chunk in chunks[:-1])
    parts = defaultdict(list)
    for choice in (choice for chunk in chunks for choice in chunk["choices"]):
        parts[choice["index"]].append(choice)
    choices = [join(parts[index]) for index in range(len(parts))]
    usage = chunks[-1]["usage"]
    assert usage["completion_tokens"] == sum(len(choice["tokens"]) for choice in choices)
    return choices, usage


def join(parts):
    assert [bool(part["finish_reason"]) for part in parts] == [False] * (len(parts) - 1) + [True]
    messages = [part.get("delta") or part.get("message") or {} for part in parts]
    assert "text" in parts[0] or messages[0]["role"] == "assistant"
    logprobs, calls = defaultdict(list), []
    for part, message in zip(parts, messages, strict=True):
        for key, values in (part["logprobs"] or {}).items():
            logprobs[key] += values or []
        for call in message.get("tool_calls", []):
            if call.get("id"):
                calls.append([call["function"]["name"], ""])
            calls[call.get("index", -1)][1] += call["function"]["arguments"]
    texts = [part.get("text") or m.get("content") for part, m in zip(parts, messages, strict=True)]
    return {
        "text": "".join(filter(None, texts)),
        "tokens": [token for part in parts for token in part["token_ids"]],
        "reason": parts[-1]["finish_reason"],
        "logprobs": logprobs,
        "calls": calls,
    }


def one(client, stream, prompt, extra=None, **fields):
    [choice], _ = ask(client, stream, prompt, extra, **fields)
    return choice


def assert_scores(model, prompt, tokens, own, tops):
    """`tops` are the likeliest logprobs at each position, best first."""
    rows = model.logits(prompt, tokens).log_softmax(-1)
    assert own == pytest.approx(rows[range(len(tokens)), tokens].tolist(), abs=2e-3)
    torch.testing.assert_close(torch.tensor(tops), rows.topk(3).values, atol=2e-3, rtol=0)


@streamed_or_not
def test_the_first_token_can_end_any_kind_of_request(cluster, client, stream):
    prompt, letter = random_tokens(40, "first"), {"logit_bias": {token_of("a"): 100}}

    def ending(extra=None, **fields):
        choice = one(client, stream, prompt, extra, **fields)
        return choice["text"], choice["tokens"], choice["reason"]

    assert ending(max_tokens=1, **letter) == ("a", [token_of("a")], "length")
    assert ending(stop="a", **letter) == ("", [token_of("a")], "stop")
    assert ending({"stop_token_ids": [token_of("a")]}, **letter) == ("", [token_of("a")], "stop")
    assert ending(logit_bias={EOS: 100}) == ("", [EOS], "stop")
    as_json = {"response_format": {"type": "json_object"}}
    assert ending(as_json, max_tokens=1) == ("{", [token_of("{")], "length")


@streamed_or_not
def test_echoed_logprobs_equal_transformers_cold_and_warm(cluster, client, api, stream):
    text = f"Grüße, {stream}! " * 4
    prompt, fields = TOKENIZER.encode(text).ids, {"echo": True, "logprobs": 3}
    for given in (text, prompt):
        choices, usage = ask(client, stream, given, {"ignore_eos": True}, n=2, **fields)
        assert usage["prompt_tokens_details"]["cached_tokens"] == 0
        for choice in choices:
            scores, tokens = choice["logprobs"], prompt + choice["tokens"]
            assert choice["text"] == TOKENIZER.decode(tokens)
            assert (scores["token_logprobs"][0], scores["top_logprobs"][0]) == (None, None)
            tops = [sorted(top.values())[::-1][:3] for top in scores["top_logprobs"][1:]]
            assert_scores(cluster.model, tokens[:1], tokens[1:], scores["token_logprobs"][1:], tops)
            assert scores["tokens"][1:5] == ["r", "bytes:\\xc3", "bytes:\\xbc", "bytes:\\xc3"]
            assert scores["text_offset"][:7] == [0, 1, 2, 2, 3, 3, 4]
            assert scores["text_offset"][len(prompt)] == len(text)
    bare = one(client, stream, text, max_tokens=0, **fields)
    assert (bare["text"], bare["tokens"], bare["reason"]) == (text, [], "length")
    assert bare["logprobs"]["token_logprobs"] == scores["token_logprobs"][: len(prompt)]
    assert one(client, stream, text, max_tokens=0, echo=True)["text"] == text
    assert "x-kvrelay-prefill-worker" not in api.post(text, **fields).headers
    assert api.http.get("/cluster").json()["router"]["totals"]["prefill_fallbacks"] == 0


@streamed_or_not
def test_chat_logprobs_equal_transformers_and_their_bytes_are_the_texts(cluster, client, stream):
    fields = {"logprobs": True, "top_logprobs": 3, "max_completion_tokens": 30, "seed": 1}
    no_specials = dict.fromkeys(range(256, VOCAB_SIZE), -100)
    choice = one(client, stream, MESSAGES, temperature=2, logit_bias=no_specials, **fields)
    entries = choice["logprobs"]["content"]
    tops = [[rival["logprob"] for rival in entry["top_logprobs"]] for entry in entries]
    assert_scores(cluster.model, CHAT_IDS, choice["tokens"], [e["logprob"] for e in entries], tops)
    data = bytes(byte for entry in entries for byte in entry["bytes"])
    assert (len(data), data.decode(errors="replace")) == (30, choice["text"])
    assert not data.isascii()


def test_eight_requests_of_four_choices_all_finish_and_repeat(client):
    def sample(number):
        fields = {"n": 4, "best_of": 4, "seed": 5, "temperature": 1}
        return ask(client, number % 2, random_tokens(40, "n"), {"ignore_eos": True}, **fields)

    with ThreadPoolExecutor(8) as threads:
        results = list(threads.map(sample, range(8)))
    for choices, usage in results:
        assert choices == results[0][0]
        assert len({choice["text"] for choice in choices}) == 4
        assert (usage["prompt_tokens"], usage["total_tokens"]) == (40, 40 + 4 * 16)


def test_choices_share_their_prompts_pages_which_count_as_cached_only_the_second_time(client, api):
    def moved():
        return [sum(w["totals"]["received_tokens"].values()) for w in api.workers().values()]

    def cached():
        _, usage = ask(client, False, random_tokens(161, "shared"), n=6, max_tokens=40)
        return usage["prompt_tokens_details"]["cached_tokens"]

    before = moved()
    assert cached() == 0
    assert sorted(now - then for now, then in zip(moved(), before, strict=True)) == [0, 0, 160]
    assert cached() == 160


@streamed_or_not
def test_a_batch_has_n_choices_for_each_prompt_in_order(cluster, client, stream):
    texts = ["a", "another one, which is longer than a page", "third"]
    prompts = [TOKENIZER.encode(text).ids for text in texts]
    for batch in (texts, prompts):
        choices, usage = ask(client, stream, batch, {"ignore_eos": True}, n=2, max_tokens=5)
        assert (len(choices), usage["prompt_tokens"]) == (6, sum(map(len, prompts)))
        for index, choice in enumerate(choices):
            cluster.model.assert_greedy(prompts[index // 2], choice["tokens"], 5)


def test_one_refused_prompt_or_a_client_that_leaves_ends_every_choice(api):
    response = api.post([[1], [1] * 2000], 49_000, stream=True)
    assert (response.status_code, "can never fit" in response.text) == (400, True)
    api.assert_clean()
    with api.stream([[1], [2]], 40_000, n=3) as response:
        seen, lines = set(), response.iter_lines()
        while len(seen) < 6:
            seen |= {chunk["choices"][0]["index"] for chunk in chunks_of([next(lines)])}
        assert api.http.get("/cluster").json()["router"]["requests"] == 6
        assert api.post([[1]] * 1005).status_code == 429


def test_min_tokens_puts_off_every_kind_of_stop_and_min_p_narrows_a_sample(client, api):
    least, letter = {"min_tokens": 5}, {token_of("a"): 100}
    tokens = one(client, False, "x", least, logit_bias={EOS: 100})["tokens"]
    assert tokens.index(EOS) == 5
    choice = one(client, True, "x", least, logit_bias=letter, stop="aa")
    assert (choice["text"], len(choice["tokens"]), choice["reason"]) == ("aaaa", 6, "stop")
    sampled = [api.generate("x", 30, temperature=2, seed=1, min_p=cut) for cut in (0, 1)]
    assert sampled[0] != sampled[1] == api.generate("x", 30)


def test_usage_can_come_with_every_chunk(api):
    options = {"include_usage": True, "continuous_usage_stats": True}
    chunks = chunks_of(api.post("abc", 3, stream=True, stream_options=options).text.splitlines())
    assert [chunk["usage"]["total_tokens"] for chunk in chunks] == [4, 5, 6, 6]


def test_a_final_message_can_be_continued_and_parts_are_joined(cluster, client):
    parts = [{"type": "text", "text": "I"}, {"type": "refusal", "refusal": "will not"}]
    messages = [*MESSAGES, {"role": "assistant", "content": parts}]
    for extra, end in (("continue_final_message", ""), ("add_generation_prompt", "<|end|>")):
        choice = one(client, False, messages, {extra: not end, "ignore_eos": True}, max_tokens=5)
        prompt = CHAT_IDS + TOKENIZER.encode(f"I\nwill not{end}").ids
        cluster.model.assert_greedy(prompt, choice["tokens"], 5)


def test_a_schema_is_kept_to_and_split_characters_stream_whole(client):
    fields = {"temperature": 1, "seed": 3, "n": 3, "response_format": as_schema(SCHEMA)}
    choices, _ = ask(client, True, MESSAGES, **fields)
    assert choices == ask(client, False, MESSAGES, **fields)[0]
    for choice in choices:
        jsonschema.validate(json.loads(choice["text"]), SCHEMA)
        assert choice["reason"] == "stop"
    forced = one(client, True, MESSAGES, response_format=as_schema({"const": "😀 世界"}))
    assert (forced["text"], len(forced["tokens"])) == ('"😀 世界"', 13)


def test_tool_calls_stream_in_pieces_that_the_client_joins_and_can_send_back(client):
    named = {"type": "function", "function": {"name": "hotels"}}
    fields = {"model": "tiny", "messages": MESSAGES, "tools": TOOLS, "temperature": 0}
    with client.chat.completions.stream(tool_choice=named, **fields) as stream:
        pieces = [e for e in stream if e.type == "tool_calls.function.arguments.delta"]
        [streamed] = stream.get_final_completion().choices
    [whole] = client.chat.completions.create(tool_choice=named, **fields).choices
    [call], [same] = whole.message.tool_calls, streamed.message.tool_calls
    assert len(pieces) > 10
    assert (call.function.name, call.function.arguments) == ("hotels", same.function.arguments)
    assert (whole.finish_reason, streamed.finish_reason) == ("tool_calls", "tool_calls")
    assert (whole.message.content, call.type, call.id != same.id) == (None, "function", True)
    jsonschema.validate(json.loads(call.function.arguments), SCHEMA)
    result = {"role": "tool", "tool_call_id": call.id, "content": "full"}
    history = [*MESSAGES, whole.message, result]
    eager = {
        "tools": TOOLS,
        "tool_choice": "required",
        "logit_bias": {EOS: -100},
        "max_tokens": 600,
    }
    assert len(one(client, True, history, **eager)["calls"]) > 1
    single = one(client, True, history, parallel_tool_calls=False, **eager)
    assert (len(single["calls"]), single["reason"], single["text"]) == (1, "tool_calls", "")


def refusals():
    """The field, a part of the message, and the request's fields."""
    chain = {f"{i}": {"items": {"$ref": f"#/$defs/{i + 1}"}} for i in range(1400)} | {"1400": {}}
    schema, strict = "response_format.json_schema.schema", {"name": "f", "strict": True}
    image = [{"role": "user", "content": [{"type": "text", "text": ""}, {"type": "image_url"}]}]
    call = {"function": {"name": "f"}}
    return [
        ("n", "128", {"n": limits.MAX_N + 1}),
        ("n", "1024", {"prompt": ["x"] * 9, "n": 128}),
        ("n", "--max-concurrent-requests", {"prompt": ["x"] * 8, "n": 128}),
        ("prompt", "1024 prompts", {"prompt": ["x"] * 1025}),
        ("best_of", "equals n", {"best_of": 2}),
        ("stop", "64", {"stop": ["x"] * 65}),
        ("stop.0", "1024", {"stop": "x" * 1025}),
        ("stop_token_ids", "out of range", {"stop_token_ids": [VOCAB_SIZE]}),
        ("logit_bias", "out of range", {"logit_bias": {"-1": 1}}),
        ("logit_bias", "1024", {"logit_bias": dict.fromkeys(range(1025), 1)}),
        ("logit_bias.1", "100", {"logit_bias": {"1": 101}}),
        ("min_tokens", "more than", {"min_tokens": 3, "max_tokens": 2}),
        ("min_tokens", "schema", {"min_tokens": 1, "response_format": {"type": "json_object"}}),
        ("logprobs", "20", {"prompt": "x", "logprobs": 21}),
        ("logprobs", "or stream", {"logprobs": True, "top_logprobs": 20, "n": 100}),
        ("top_logprobs", "needs logprobs", {"top_logprobs": 1}),
        ("echo", "not supported", {"echo": True}),
        ("tools", "not supported", {"prompt": "x", "tools": TOOLS}),
        ("tools", "128", {"tools": TOOLS * 65}),
        ("tools", "same name", {"tools": TOOLS * 2}),
        ("tool_choice", "needs tools", {"tool_choice": "required"}),
        ("tool_choice", "'f' is not", {"tools": TOOLS, "tool_choice": call}),
        (
            "tools.1.function.parameters",
            '"not"',
            {"tools": [TOOLS[0], {"function": {**strict, "parameters": {"not": {}}}}]},
        ),
        (schema, "Invalid type", {"response_format": as_schema({"type": "text"})}),
        (schema, "64 KiB", {"response_format": as_schema({"const": "x" * 70_000})}),
        (
            schema,
            "too deeply",
            {"response_format": as_schema({"$ref": "#/$defs/0", "$defs": chain})},
        ),
        ("messages.0.content", "part 1 is of type 'image_url'", {"messages": image}),
        (None, "values", {"prompt": [1] * (limits.MAX_JSON_VALUES + 1)}),
        (None, "objects, arrays and keys", {"x": [{}] * limits.MAX_JSON_NODES}),
    ]


def test_what_cannot_be_honoured_gets_a_400_that_names_the_field(api):
    for param, cause, fields in refusals():
        route = "/v1/completions" if "prompt" in fields else "/v1/chat/completions"
        response = api.http.post(route, json={"messages": MESSAGES, **fields})
        assert response.status_code == 400, (param, cause)
        error = response.json()["error"]
        assert (error["param"], cause in error["message"]) == (param, True), error


def test_a_schema_that_fails_in_mid_output_gets_a_400_and_no_other_attempt(api):
    schema = {"type": "string", "pattern": "^[x-z]{2}a{100000000}$"}
    refused = api.post("x", 20, response_format=as_schema(schema))
    assert refused.status_code == 400, refused.text
    assert "failed in the middle of the output" in refused.json()["error"]["message"]
    with api.stream("x", 20, n=2, response_format=as_schema(schema)) as stream:
        *tokens, last = chunks_of(stream.iter_lines())
    assert tokens
    assert last["error"]["type"] == "invalid_request_error"


def open_stream(api, body, receive_bytes=1 << 16):
    data, connection = json.dumps(body | {"stream": True}).encode(), socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_bytes)
    connection.settimeout(120)
    connection.connect((api.http.base_url.host, api.http.base_url.port))
    head = f"Host: x\r\nAuthorization: Bearer {KEY}\r\nContent-Length: {len(data)}"
    connection.sendall(f"POST /v1/completions HTTP/1.1\r\n{head}\r\n\r\n".encode() + data)
    return connection


def in_router(api):
    return api.http.get("/cluster").json()["router"]["requests"]


@pytest.mark.slow
def test_a_thousand_streams_are_open_at_once(api):
    allow_files(1000)
    for name in ("decode-0", "decode-1"):
        api.pace(name, 0.2)
    with contextlib.ExitStack() as stack:
        stack.callback(api.clear_faults, "decode-0", "decode-1")
        body = api.body([1], 10_000)
        streams = [stack.enter_context(open_stream(api, body, 1 << 20)) for _ in range(1000)]
        assert {stream.recv(12) for stream in streams} == {b"HTTP/1.1 200"}
        assert in_router(api) == 1000


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has TCP_USER_TIMEOUT")
def test_a_reader_that_stalls_holds_up_nobody_and_is_dropped(cluster, api):
    prompt = random_tokens(30, "bystander")
    with open_stream(api, api.body([1], 40_000, logprobs=20), receive_bytes=1024):
        wait_for(lambda: in_router(api) == 1, "the stream")
        with api.stream(prompt, 50) as bystander:
            cluster.model.assert_greedy(prompt, tokens_of(bystander.iter_lines()), 50)
        wait_for(lambda: in_router(api) == 0, "the router to drop it", 60)


@pytest.mark.slow
def test_schemathesis_finds_no_server_error_and_no_reply_off_the_document(api, tmp_path):
    url = f"{api.url}/v1/openapi.json"
    assert api.http.get(url, headers={"authorization": "Bearer other"}).status_code == 401
    document = api.http.get(url).json()
    for body in ("CompletionBody", "ChatBody"):  # Valid requests must also be short ones.
        schema = document["components"]["schemas"][body]
        schema["required"].append("max_completion_tokens")
        for name in ("max_completion_tokens", "n"):
            schema["properties"][name] = {"type": "integer", "minimum": 1, "maximum": 3}
    (tmp_path / "api.json").write_text(json.dumps(document))
    result = run(
        "schemathesis",
        *("run", "api.json", "--url", api.url, "--header", f"Authorization: Bearer {KEY}"),
        *("--checks", "not_a_server_error,response_schema_conformance", "--phases", "fuzzing"),
        *("--exclude-path-regex", "responses|messages"),  # tests/router/api/agents has those.
        *("--max-examples", 25, "--seed", 1, "--suppress-health-check", "all", "--no-shrink"),
        cwd=tmp_path,
        timeout=400,
    )
    assert result.returncode == 0, result.stdout
    assert "Tested: 6" in result.stdout


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"guided_regex": r"\d{3}-[é-ü]{2}"}, "[0-9]{3}-[é-ü]{2}"),
        ({"structured_outputs": {"choice": ["high tide", "low"]}}, "high tide|low"),
        ({"ebnf": 'root ::= word "s!"\nword ::= [r-t]{1,9}'}, "[r-t]{1,9}s!"),
    ],
)
def test_a_regex_choices_or_a_grammar_bind_every_choice(api, fields, pattern):
    body = {"messages": MESSAGES, "n": 4, "seed": 1, "max_tokens": 50, **fields}
    choices = api.http.post("/v1/chat/completions", json=body).raise_for_status().json()["choices"]
    assert [choice["finish_reason"] for choice in choices] == ["stop"] * 4
    assert all(re.fullmatch(pattern, choice["message"]["content"]) for choice in choices)


def test_choices_scores_penalties_schemas_and_calls_outlive_a_killed_worker(cluster, client, api):
    """Last, since the worker stays dead."""
    sampled = {"temperature": 1, "seed": 9, "frequency_penalty": 0.5, "presence_penalty": 0.5}
    scored = {"logprobs": True, "top_logprobs": 2}
    long = {"ignore_eos": True, "repetition_penalty": 1.2}
    requests = [
        (
            random_tokens(40, "moved"),
            long,
            {"n": 3, "echo": True, "logprobs": 2, "max_tokens": 200},
        ),
        (MESSAGES, {}, {"n": 2, "response_format": as_schema(SCHEMA), **scored}),
        (MESSAGES, {}, {"response_format": as_schema({"const": "😀" * 40})}),
        (MESSAGES, {}, {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False}),
    ]

    def outcome(request):
        prompt, extra, fields = request
        choices, _ = ask(client, True, prompt, extra, extra_headers=ON_FIRST, **sampled, **fields)
        return choices

    def split_scores(outcomes):
        numbers = []
        for choice in (choice for choices in outcomes for choice in choices):
            scores = choice.pop("logprobs")
            numbers += scores["token_logprobs"][1:] + scores["text_offset"]
            numbers += [entry["logprob"] for entry in scores["content"]]
        return outcomes, numbers

    expected, expected_scores = split_scores(list(map(outcome, requests)))
    assert expected[3][0]["calls"]
    failovers = api.failovers()
    api.pace("decode-0", 0.3)
    with ThreadPoolExecutor(len(requests)) as threads:
        outcomes = threads.map(outcome, requests)
        wait_for(lambda: api.workers()["decode-0"]["running"] == 7, "every choice")
        api.arm("decode-0", "step", "kill", skip=12)
        assert cluster.decodes[0].process.wait(120) == -signal.SIGKILL
        moved, scores = split_scores(list(outcomes))
    assert (moved, api.failovers()) == (expected, failovers + 7)
    assert scores == pytest.approx(expected_scores, abs=2e-3)
