"""The OpenAI API, through real processes and the official client."""

import json

import openai
import psutil
import pytest

from kvrelay.common.terminal import printable
from kvrelay.router.request.body.limits import MAX_BODY_BYTES
from tests.support.models import EOS, VOCAB_SIZE, byte_tokenizer, random_tokens
from tests.support.programs import Cluster, only_error, run, wait_for

MESSAGES = [{"role": "user", "content": "Say something long enough to be prefilled elsewhere."}]
TOKENIZER = byte_tokenizer()


@pytest.fixture(scope="module")
def cluster(tiny):
    with Cluster(tiny(max_position_embeddings=60_000)) as cluster:
        prefill = cluster.worker("prefill", max_total_tokens=512)
        decode = cluster.worker("decode", max_total_tokens=50_000, max_local_prefill_tokens=8)
        cluster.api = cluster.route([prefill], [decode], served_model_name="tiny")
        yield cluster


@pytest.fixture
def api(cluster):
    yield cluster.api.wait_until_ready()
    cluster.api.assert_clean()
    assert "Traceback" not in cluster.router.log


@pytest.fixture
def client(api):
    with openai.OpenAI(base_url=f"{api.url}/v1", api_key="none", max_retries=0) as client:
        yield client


def complete(client, stream, prompt, extra=None, **fields):
    """The text, token ids, finish reason and usage, whether streamed or not."""
    fields = {"temperature": 0, "extra_body": {"return_token_ids": True, **(extra or {})}, **fields}
    if stream:
        fields |= {"stream": True, "stream_options": {"include_usage": True}}
    if chat := isinstance(prompt[0], dict):
        reply = client.chat.completions.create(model="tiny", messages=prompt, **fields)
    else:
        reply = client.completions.create(model="tiny", prompt=prompt, **fields)
    chunks = list(reply) if stream else [reply]
    choices = [choice for chunk in chunks for choice in chunk.choices]
    assert not any(choice.finish_reason for choice in choices[:-1])
    if chat:
        messages = [choice.delta if stream else choice.message for choice in choices]
        assert messages[0].role == "assistant"
    text = "".join([m.content for m in messages] if chat else [c.text for c in choices])
    tokens = [token for choice in choices for token in choice.token_ids]
    assert chunks[-1].usage.completion_tokens == len(tokens)
    return text, tokens, choices[-1].finish_reason, chunks[-1].usage


streamed_or_not = pytest.mark.parametrize("stream", [False, True])


@streamed_or_not
def test_chat_applies_the_template(cluster, client, stream):
    limits = {"max_completion_tokens": 30, "extra": {"ignore_eos": True}}
    text, tokens, reason, usage = complete(client, stream, MESSAGES, **limits)
    prompt = TOKENIZER.encode(f"<|start|>user\n{MESSAGES[0]['content']}<|end|><|start|>assistant\n")
    cluster.model.assert_greedy(prompt.ids, tokens, 30)
    assert (text, reason) == (TOKENIZER.decode(tokens), "length")
    assert (usage.prompt_tokens, usage.total_tokens) == (len(prompt), len(prompt) + 30)


@streamed_or_not
def test_text_token_ids_and_typed_parts_are_the_same_prompt(client, stream):
    text = "Grüße, 世界"
    ways = [text, [text], TOKENIZER.encode(text).ids, [TOKENIZER.encode(text).ids]]
    assert len({str(complete(client, stream, prompt)[:3]) for prompt in ways}) == 1
    parts = [{"role": "user", "content": [{"type": "text", "text": MESSAGES[0]["content"]}]}]
    plain, typed = (complete(client, stream, m, max_tokens=9)[:3] for m in (MESSAGES, parts))
    assert plain == typed


@streamed_or_not
def test_a_stop_string_cuts_the_text_even_across_tokens(client, stream):
    options = {"max_tokens": 200, "extra": {"ignore_eos": True}}
    whole = complete(client, stream, "Stop me", **options)[0]
    stop = next(whole[i : i + 2] for i in range(5, 200) if whole[i : i + 2].isascii())
    text, tokens, reason, _ = complete(client, stream, "Stop me", stop=["never", stop], **options)
    assert (text, reason) == (whole[: whole.index(stop)], "stop")
    assert TOKENIZER.decode(tokens) == text + stop


@streamed_or_not
def test_the_first_token_can_end_the_request(cluster, client, api, stream):
    prompts = (random_tokens(20, seed) for seed in range(10_000))
    prompt = next(p for p in prompts if cluster.model.logits(p, [0]).argmax() == EOS)
    assert complete(client, stream, prompt)[:3] == ("", [EOS], "stop")
    assert complete(client, stream, prompt, {"ignore_eos": True}, max_tokens=1)[1:3] == (
        [EOS],
        "length",
    )
    assert len(api.generate(prompt, 5)) == 5


def test_a_seed_repeats_a_sample_and_top_k_narrows_it(api):
    def sample(**fields):
        return api.generate(random_tokens(30, 0), 30, temperature=1.5, **fields)

    assert sample(seed=-7) == sample(seed=-7) != sample(seed=8)
    assert sample() != sample()
    assert (
        sample(top_k=1)
        == sample(top_p=1e-9)
        == sample(top_p=0)
        == api.generate(random_tokens(30, 0), 30)
    )


def test_headers_name_the_workers_and_cached_tokens_count_only_what_nobody_computed(api):
    def ask(**fields):
        response = api.post(random_tokens(100, "cached"), **fields)
        assert response.headers["x-kvrelay-decode-worker"] == "decode-0"
        assert response.headers["x-request-id"] in response.json()["id"]
        cached = response.json()["usage"]["prompt_tokens_details"]["cached_tokens"]
        return response.headers.get("x-kvrelay-prefill-worker"), cached

    assert [ask(), ask(), ask(cache_salt="other")] == [
        ("prefill-0", 0),
        (None, 96),
        ("prefill-0", 0),
    ]
    api.flush()
    assert ask() == ("prefill-0", 0)


def test_the_model_is_listed_and_another_is_not_found(client):
    assert [model.id for model in client.models.list()] == ["tiny"]
    assert client.models.retrieve("tiny").max_model_len == 60_000
    with pytest.raises(openai.NotFoundError, match="serves 'tiny'"):
        client.completions.create(model="gpt-4", prompt="x")


BAD_REQUESTS = [
    ('{"prompt": ', 400, "Invalid JSON"),
    (b"\xff\xfe", 400, "Invalid JSON"),
    ("[" * 100_000, 400, "nested more than 64 deep"),
    ('{"prompt": "\\ud800"}', 400, "Invalid JSON"),
    ('{"prompt": "x", "temperature": NaN}', 400, "temperature"),
    ("[]", 400, "object"),
    ({}, 400, "prompt: Field required"),
    ({"prompt": ""}, 400, "empty"),
    ({"prompt": [1, VOCAB_SIZE]}, 400, f"token id {VOCAB_SIZE} is out of range"),
    ({"prompt": [-1]}, 400, "token id -1"),
    ({"prompt": [2**70]}, 400, "out of range"),
    ({"prompt": [1.5, True]}, 400, "token ids"),
    ({"prompt": ["a", [1]]}, 400, "a list of either"),
    ({"prompt": "x", "max_tokens": 0}, 400, "max_tokens"),
    ({"prompt": "x", "top_p": 1.5}, 400, "top_p"),
    ({"prompt": "x", "suffix": "y"}, 400, "suffix is not supported"),
    ({"prompt": "x", "max_tokens": 60_000}, 400, "maximum context length is 60000"),
    ({"prompt": "x" * 10**6}, 400, "maximum context length is 60000"),
    (
        {"prompt": "x", "max_tokens": 55_000},
        400,
        "decode worker, whose --max-total-tokens is 50000",
    ),
    ({"prompt": "x" * 600, "stream": True}, 400, "prefill worker, whose --max-total-tokens is 512"),
    (" " * (MAX_BODY_BYTES + 1), 413, "16 MiB"),
]


def test_bad_requests_get_one_clear_error_while_a_stream_goes_on(cluster, api):
    prompt = random_tokens(50, "bystander")
    with api.stream(prompt, 1500) as bystander:
        for body, status, message in BAD_REQUESTS:
            content = json.dumps(body) if isinstance(body, dict) else body
            response = api.http.post("/v1/completions", content=content)
            assert (response.status_code, message in response.json()["error"]["message"]) == (
                status,
                True,
            ), response.text
        chunks = [json.loads(line[6:]) for line in bystander.iter_lines() if "{" in line]
    cluster.model.assert_greedy(
        prompt, [t for c in chunks for t in c["choices"][0]["token_ids"]], 1500
    )


def test_a_request_too_long_for_a_workers_pool_gets_the_error_that_agents_recognize(api):
    body = {"prompt": "x", "max_tokens": 55_000}
    error = api.http.post("/v1/completions", json=body).json()["error"]
    assert error["code"] == "context_length_exceeded"
    assert "maximum context length is 50000 tokens" in error["message"]


def test_bad_messages_and_routes_get_openai_errors(api):
    image = [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]
    for messages, param in (
        ([], "messages"),
        (image, "messages.0.content"),
        ([{"role": "user", "contents": "a typo"}], "messages.0.content"),
        ([{}], "messages.0.role"),
    ):
        response = api.http.post("/v1/chat/completions", json={"messages": messages})
        assert (response.status_code, response.json()["error"]["param"]) == (400, param)
    assert "/v1/nothing" in api.http.get("/v1/nothing").json()["error"]["message"]


def test_harmless_fields_are_accepted(api):
    harmless = {
        "n": 1,
        "user": "u",
        "stop": None,
        "logprobs": None,
        "presence_penalty": 0.0,
        "x": 1,
    }
    assert api.generate("x", **harmless) == api.generate("x")


@streamed_or_not
def test_a_client_that_leaves_ends_its_request(api, stream):
    api.flush()
    with api.send_raw(api.body(random_tokens(100, "leaves"), 49_000, stream=stream)):
        wait_for(lambda: api.workers()["decode-0"]["pages"]["held"] > 8, "decoding")
    api.assert_clean()
    assert api.workers()["decode-0"]["pages"]["cached"] < 49_000 // 16


def test_the_router_has_not_loaded_torch(cluster, api):
    api.http.post(
        "/v1/chat/completions", json={"messages": MESSAGES, "max_tokens": 1}
    ).raise_for_status()
    if not psutil.LINUX:
        pytest.skip("needs the list of a process's libraries: run the tests on Linux")
    libraries = [m.path for m in psutil.Process(cluster.router.process.pid).memory_maps()]
    assert any("tokenizers" in path for path in libraries)
    assert not any("libtorch" in path for path in libraries)


def test_status_shows_the_cluster(api):
    def same_workers_from_both():
        shown = json.loads(run("kvrelay", "status", "--json", "--url", api.url).stdout)["workers"]
        return shown == list(api.workers().values()) and shown

    # An idle worker's `rss_bytes` can change between the two readings.
    workers = wait_for(same_workers_from_both, "kvrelay status to agree with GET /cluster")
    assert set(workers[0]) >= {"id", "role", "state", "host", "pids", "incarnation", "version"}
    assert set(workers[0]) >= {
        "restarts",
        "last_error",
        "running",
        "waiting",
        "rooms",
        "pages",
        "totals",
    }
    table = run("kvrelay", "status", "--url", api.url).stdout.splitlines()
    assert [row.split()[:2] for row in table[1:3]] == [
        ["prefill-0", "ready"],
        ["decode-0", "ready"],
    ]


def test_chat_keeps_the_conversation(client, api):
    options = ["--url", f"{api.url}/v1", "--temperature", 0, "--max-tokens", 6]
    result = run("kvrelay", "chat", *options, input=b"one\n\ntwo\n", text=False)
    messages = []
    for question in ("one", "two"):
        messages.append({"role": "user", "content": question})
        messages.append(
            {"role": "assistant", "content": complete(client, False, messages, max_tokens=6)[0]}
        )
    replies = f"{messages[1]['content']}\n{messages[3]['content']}\n"
    assert result.stdout.decode() == printable(replies)


@pytest.mark.slow
def test_bench_counts_tokens_and_reports_failures(api):
    load = ["--url", api.url, "--num-requests", 5, "--output-tokens", 7, "--rate", 50]
    report = json.loads(
        run("kvrelay", "bench", *load, "--gap-limit", 600, "--ttft-limit", 600, "--json").stdout
    )
    assert round(report["output_tokens_per_s"] * report["duration_s"]) == 35
    assert report["good_requests"] == 5
    assert "(0 had TTFT within 0 s" in run("kvrelay", "bench", *load, "--ttft-limit", 0).stdout
    assert "can never fit" in only_error(run("kvrelay", "bench", *load, "--input-tokens", 600))
