"""A router in front of two real servers: llama-server in the quick tier.

The slow tier runs this file again for vLLM and for SGLang, in a network namespace that has only
loopback. The last test kills a server.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from unittest import mock

import pytest
import torch

from benchmarks import other_engines
from kvrelay.router.workers.http.engines.llama_server import LlamaServer
from tests.support.engine_servers import CACHE_TOKENS, KEY, EngineServer, ascii_model
from tests.support.event_relay import LossyRelay, cached_prefixes
from tests.support.lone_router import running_router
from tests.support.models import EOS, Model, byte_tokenizer, random_tokens, swap_tokens
from tests.support.needs import need_namespaces
from tests.support.programs import ROOT, Api, Cluster, chunks_of, run, tokens_of, wait_for

ENGINE = os.environ.get("KVRELAY_TEST_ENGINE", "llama-server")
NO_EOS = {"logit_bias": {EOS: -100}}  # With ignore_eos, only llama-server would never sample it.
decode = byte_tokenizer().decode


def only_for(*engines):
    def decorate(test):
        test.__test__ = ENGINE in engines
        return test

    return decorate


@only_for("llama-server")
@pytest.mark.slow
@pytest.mark.timeout(3000)
@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_the_same_holds_for(engine):
    need_namespaces()
    getattr(other_engines, f"{engine}_python")()  # Install it while the network is in reach.
    command = [*other_engines.IN_LOOPBACK_NAMESPACE, sys.executable, "-m", "pytest", __file__]
    env = {**os.environ, "KVRELAY_TEST_ENGINE": engine}
    assert subprocess.run([*command, "-qx", "--tb=short"], env=env, cwd=ROOT).returncode == 0


@dataclass
class Fleet:
    model: Model
    servers: list[EngineServer]
    cluster: Cluster
    api: Api

    def only(self, *workers):
        """Route new requests to these workers alone, or with None to all."""
        for name in self.api.workers():
            body = {"undo": name in workers or None in workers, "force": True, "timeout_s": 600}
            self.api.http.post(f"/workers/{name}/drain", json=body).raise_for_status()

    def chat(self, **fields):
        body = {"messages": [{"role": "user", "content": "Hi"}], "temperature": 0, **fields}
        return self.api.http.post("/v1/chat/completions", json=body)


@pytest.fixture(scope="module")
def started(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("servers")
    model = ascii_model(tiny, folder / "tiny-chat")
    (folder / "key").write_text(f"{KEY}\n")
    with Cluster(model) as cluster:
        servers = [cluster.enter_context(EngineServer(ENGINE, model)) for _ in range(2)]
        for server in servers:
            server.wait_until_ready()
        # A hang is not under test, and a loaded machine may stall a server for seconds.
        api = cluster.route([], servers, worker_api_key_file=folder / "key", hang_timeout=30)
        yield Fleet(model, servers, cluster, api.wait_until_ready())


@pytest.fixture
def fleet(started):
    yield started
    started.only(None)
    started.api.assert_clean()


def worker_of(response):
    assert response.status_code == 200, response.read()
    return response.headers["x-kvrelay-decode-worker"]


def test_greedy_output_equals_the_servers_own(fleet):
    prompts = [random_tokens(length, "greedy") for length in (1, 30, 300)]
    for prompt, output in zip(prompts, fleet.api.generate_together(prompts, 24), strict=True):
        assert output == fleet.servers[0].generate(prompt, 24)
    fleet.model.assert_greedy(prompts[1], fleet.api.generate(prompts[1], 8), 8)


def test_all_three_apis_give_one_answer(fleet):
    text = fleet.chat(max_tokens=16).json()["choices"][0]["message"]["content"]
    body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 16, "temperature": 0}
    message = fleet.api.http.post("/v1/messages", json=body).json()
    body = {"input": "Hi", "max_output_tokens": 16, "temperature": 0}
    response = fleet.api.http.post("/v1/responses", json=body).json()
    assert len(text) > 8
    assert message["content"][0]["text"] == response["output"][0]["content"][0]["text"] == text


def test_stop_tokens_and_stop_strings_end_the_output(fleet):
    prompt = random_tokens(20, "stops")
    whole = fleet.api.generate(prompt, 16)
    end = whole.index(whole[6]) + 1
    for stop in ({"stop_token_ids": [whole[6]]}, {"stop": decode([whole[6]])}):
        reply = fleet.api.post(prompt, 16, **stop).json()
        [choice] = reply["choices"]
        assert (choice["text"], choice["finish_reason"]) == (decode(whole[: end - 1]), "stop")
        assert reply["usage"]["completion_tokens"] == end
    [choice] = fleet.api.post(prompt, ignore_eos=False, logit_bias={EOS: 100}).json()["choices"]
    assert (choice["token_ids"], choice["finish_reason"]) == ([EOS], "stop")


def test_a_seed_repeats_and_its_choices_differ(fleet):
    def sample(seed):
        reply = fleet.api.post([5, 6], 12, temperature=1, top_k=20, seed=seed, n=2).json()
        return [choice["token_ids"] for choice in reply["choices"]]

    first = sample(-7)
    assert first == sample(-7) != sample(8)
    assert first[0] != first[1]


def test_a_returning_conversation_goes_to_the_server_that_holds_it(fleet):
    chats = [random_tokens(300, f"chat {n}") for n in range(4)]
    homes = []
    for n, chat in enumerate(chats):
        fleet.only(f"decode-{n // 2}")
        homes.append(worker_of(fleet.api.post(chat)))
    fleet.only(None)
    fleet.api.assert_clean()  # No page is merely expected any longer.
    for chat, home in zip(chats, homes, strict=True):
        assert [name for name, n in fleet.api.overlaps(chat).items() if n >= 256] == [home]
        response = fleet.api.post(chat + random_tokens(20, "turn"))
        assert worker_of(response) == home
        assert response.json()["usage"]["prompt_tokens_details"]["cached_tokens"] >= 256
    source = "prompts" if ENGINE == "llama-server" else "events"
    assert {worker["index"]["source"] for worker in fleet.api.workers().values()} == {source}


def test_constraints_hold_and_characters_of_several_tokens_arrive_whole(fleet):
    schema = {"type": "object", "properties": {"a": {"type": "boolean"}}, "required": ["a"]}
    schema["additionalProperties"] = False
    blanks = {byte_tokenizer().encode(blank).ids[0]: -100 for blank in " \n\t\r"}
    response_format = {"type": "json_schema", "json_schema": {"name": "s", "schema": schema}}
    reply = fleet.chat(response_format=response_format, logit_bias=blanks, max_tokens=60).json()
    assert json.loads(reply["choices"][0]["message"]["content"]) in ({"a": True}, {"a": False})
    reply = fleet.chat(guided_choice=["é😀!"], return_token_ids=True).json()
    assert reply["choices"][0]["token_ids"] == [*byte_tokenizer().encode("é😀!").ids, EOS]
    assert reply["choices"][0]["message"]["content"] == "é😀!"
    [choice] = fleet.chat(guided_choice=["é😀!"], max_tokens=4).json()["choices"]
    assert (choice["message"]["content"][0], choice["finish_reason"]) == ("é", "length")


def test_a_grammar_ends_the_output_despite_ignore_eos(fleet):
    reply = fleet.chat(guided_choice=["ab"], ignore_eos=True, temperature=1, top_k=20).json()
    assert reply["choices"][0]["message"]["content"] == "ab"


def test_a_limit_within_a_character_loses_no_token(fleet):
    token_ids = byte_tokenizer().encode("😀😀").ids
    for limit in (1, 6):
        reply = fleet.chat(guided_choice=["😀😀"], max_tokens=limit, return_token_ids=True).json()
        assert reply["choices"][0]["token_ids"] == token_ids[:limit]


def forced_call(fleet):
    parameters = {"type": "object", "properties": {"on": {"type": "boolean"}}, "required": ["on"]}
    parameters["additionalProperties"] = False
    tools = [{"type": "function", "function": {"name": "lamp", "parameters": parameters}}]
    blanks = {byte_tokenizer().encode(blank).ids[0]: -100 for blank in " \n\t\r"}
    return fleet.chat(
        tools=tools,
        tool_choice="required",
        parallel_tool_calls=False,
        logit_bias=blanks,
        max_tokens=200,
    )


@only_for("vllm")
def test_a_forced_tool_call_is_valid(fleet):
    [call] = forced_call(fleet).json()["choices"][0]["message"]["tool_calls"]
    assert call["function"]["name"] == "lamp"
    assert json.loads(call["function"]["arguments"]) in ({"on": True}, {"on": False})


@only_for("vllm", "sglang")
def test_logprobs_equal_those_of_transformers(fleet):
    prompt = [n % 90 for n in random_tokens(9, "logprobs")]
    [choice] = fleet.api.post(prompt, 4, echo=True, logprobs=2).json()["choices"]
    tokens = prompt + choice["token_ids"]
    rows = torch.log_softmax(fleet.model.logits(tokens[:1], tokens[1:]), -1)
    own, top = (choice["logprobs"][name][1:] for name in ("token_logprobs", "top_logprobs"))
    assert own == pytest.approx(
        [row[n].item() for row, n in zip(rows, tokens[1:], strict=True)], abs=2e-3
    )
    best = [value for each in top for value in sorted(each.values(), reverse=True)[:2]]
    assert best == pytest.approx(rows.topk(2).values.flatten().tolist(), abs=2e-3)
    assert (
        len(fleet.api.post(prompt, 4, logprobs=0).json()["choices"][0]["logprobs"]["tokens"]) == 4
    )


def test_a_field_that_the_engine_cannot_honour_gets_a_400_that_names_it(fleet):
    fields = {
        "llama-server": {
            "logprobs": 1,
            "min_tokens": 2,
            "frequency_penalty": 1,
            "regex": "a+",
            "cache_salt": "s",
            "priority": 1,
        },
        "vllm": {"temperature": 50},
        "sglang": {"priority": 1, "repetition_penalty": 3},
    }[ENGINE]
    for name, value in fields.items():
        response = fleet.api.post([5, 6], stream=True, **{name: value})
        assert (response.status_code, response.json()["error"]["param"]) == (400, name)
    if ENGINE != "vllm":
        assert forced_call(fleet).json()["error"]["param"] == "tools"


@only_for("llama-server")
def test_a_grammar_that_would_crash_llama_server_is_refused(fleet):
    for field in ({"guided_choice": ["a\0b"]}, {"grammar": r'root ::= "a" "\x00"'}):
        assert fleet.chat(**field).json()["error"]["param"] == next(iter(field))
    grammar = r'root ::= [^"\x00-\x1F] "\\x00" ["]'
    assert fleet.chat(grammar=grammar).json()["choices"][0]["message"]["content"][1:] == r'\x00"'


@only_for("llama-server")
def test_a_servers_own_stop_string_has_no_effect(fleet):
    prompt = random_tokens(20, "own stop")
    whole = fleet.api.generate(prompt, 8)
    stop = next(filter(str.isalnum, decode(whole[:6])))
    with (
        EngineServer(ENGINE, fleet.model, flags=["--reverse-prompt", stop]) as server,
        running_router(fleet.model, "--worker-api-key", KEY) as call,
    ):
        address = server.wait_until_ready().address
        call("POST /workers", {"role": "decode", "address": address}).raise_for_status()
        [choice] = call("POST /v1/completions", Api.body(prompt, 8)).json()["choices"]
    assert choice["token_ids"] == whole


@only_for("llama-server")
def test_teams_share_no_cache_on_a_server_without_salts(fleet, tmp_path):
    (tmp_path / "teams.yaml").write_text(f"red: {{key: {'r' * 20}}}\nblue: {{key: {'b' * 20}}}")
    flags = (
        "--api-keys-file",
        tmp_path / "teams.yaml",
        "--admin-key",
        "root",
        "--worker-api-key",
        KEY,
    )
    with running_router(fleet.model, *flags) as call:
        server = {"role": "decode", "address": fleet.servers[0].address}
        call("POST /workers", server, authorization="Bearer root").raise_for_status()
        for key in ("r" * 20, "b" * 20):
            body = Api.body(random_tokens(300, "teams"), 2)
            usage = call("POST /v1/completions", body, authorization=f"Bearer {key}").json()[
                "usage"
            ]
            assert usage["prompt_tokens_details"]["cached_tokens"] == 0


@only_for("vllm", "sglang")
def test_a_salted_prompt_is_cached_only_for_its_salt(fleet):
    def cached(**salt):
        usage = fleet.api.post(random_tokens(300, "salted"), **salt).json()["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    fleet.only("decode-1")
    assert [cached(cache_salt="a/b"), cached(cache_salt="c"), cached()] == [0, 0, 0]
    fleet.api.assert_clean()
    assert fleet.api.overlaps(random_tokens(300, "salted"), cache_salt="a/b")["decode-1"] >= 256
    assert cached(cache_salt="a/b") >= 256


def test_the_load_of_other_clients_comes_from_the_servers_metrics(fleet):
    def other_load():
        return fleet.api.workers()["decode-0"]["load"]["other_routers_tokens"]

    is_seen = threading.Event()

    def keep_busy():
        while not is_seen.is_set():
            fleet.servers[0].generate([5, 6], 500)

    with ThreadPoolExecutor() as pool:
        busy = pool.submit(keep_busy)
        try:
            wait_for(other_load, "the other client's load", 60)
        finally:
            is_seen.set()
        busy.result()
    wait_for(lambda: not other_load(), "the other client's load to end")


@only_for("llama-server")
def test_other_clients_work_counts_as_progress_on_a_server_without_metrics(fleet):
    counters = []

    async def read_load(engine, original=LlamaServer.read_load):
        counters.append((load := await original(engine)).work_counter)
        return load

    with (
        EngineServer(ENGINE, fleet.model, metrics=False) as server,
        mock.patch.object(LlamaServer, "read_load", read_load),
        running_router(fleet.model, "--worker-api-key", KEY) as call,
    ):
        address = server.wait_until_ready().url
        call("POST /workers", {"role": "decode", "address": address}).raise_for_status()
        wait_for(lambda: len(counters) > 1, "two readings of the idle server")
        assert len(set(counters)) == 1
        server.generate([5, 6], 4)
        wait_for(lambda: len(set(counters)) > 1, "a reading that shows the work", 20)


def test_the_commands_show_and_drain_a_server(fleet):
    url = ("--url", fleet.api.url)
    assert f"{ENGINE} " in run("kvrelay", "status", *url).stdout
    up = rf'kvrelay_worker_up{{address="{fleet.servers[0].url}".*}} 1'
    assert re.search(up, fleet.api.http.get("/metrics").text)
    drained = run("kvrelay", "drain", fleet.servers[0].address, *url)
    assert "decode-0 is drained" in drained.stdout, drained.stderr
    assert {worker_of(fleet.api.post([n])) for n in range(3)} == {"decode-1"}
    refusal = fleet.api.http.post("/workers/decode-1/role", json={"role": "prefill"})
    assert "can only be a decode worker" in refusal.json()["error"]["message"]


def test_a_server_with_another_model_tokenizer_or_key_is_refused(fleet, tmp_path):
    other = Model(shutil.copytree(fleet.model.folder, tmp_path / "other-chat"))
    swap_tokens(other, "y", "z")
    server = fleet.servers[0]
    name = server.http.get("/v1/models").json()["data"][0]["id"]
    (key_file := tmp_path / "key").write_text("wrong")
    with running_router(other, "--worker-api-key-file", key_file) as call:

        def refusal(address):
            response = call("POST /workers", {"role": "decode", "address": address})
            assert response.status_code == 400, response.text
            return response.json()["error"]["message"]

        assert "refuses the router's API key" in refusal(server.url)
        key_file.write_text(KEY)
        assert re.search("serves the model .*tiny-chat.* has .*other-chat", refusal(server.url))
        assert "its tokenizer is not the router's" in refusal(f"{server.url}?model={name}")
        assert f"give the URL {server.url}" in refusal(server.url.removeprefix("http://"))
        assert call("GET /cluster").json()["workers"] == []


@only_for("vllm", "sglang")
def test_the_index_equals_the_event_stream_after_a_gap(fleet):
    server = fleet.servers[0]
    prompts = [random_tokens(1000, f"gap {n}") for n in range(CACHE_TOKENS // 1000 + 4)]
    with (
        LossyRelay(server.event_port) as relay,
        running_router(fleet.model, "--worker-api-key", KEY) as call,
    ):
        address = f"{server.url}?kv_events=tcp://*:{relay.port}&replay=tcp://*:{server.replay_port}"
        call("POST /workers", {"role": "decode", "address": address}).raise_for_status()
        for n, prompt in enumerate(prompts):
            relay.drops = n % 4 != 0  # The last batches are dropped too, which leaves no gap.
            server.generate(prompt, 2)

        def overlap(prompt):
            [row] = call("POST /explain", {"prompt": prompt}).json()["workers"]
            return row["overlap_tokens"]["device"]

        def is_equal():
            held = cached_prefixes(server.replay_port, prompts)
            return [n // 16 * 16 for n in held] == list(map(overlap, prompts)) and held

        held = wait_for(is_equal, "the index to equal the stream", 30, 0.5)
        assert (held[0], held[-1] >= 896) == (0, True)  # The first prompt was evicted.
        assert relay.num_dropped
        assert call("GET /cluster").json()["workers"][0]["index"]["replays"]


@only_for("llama-server")
def test_one_router_holds_a_server_and_its_own_workers(fleet):
    api, prompt = fleet.api, random_tokens(100, "mixed")
    workers = {"prefill": fleet.cluster.worker("prefill")}
    workers["decode"] = fleet.cluster.worker("decode", max_local_prefill_tokens=0)
    for role, worker in workers.items():
        api.http.post("/workers", json={"role": role, "address": worker.address}).raise_for_status()
    api.wait_for_state("decode-2", "ready")
    api.wait_for_state("prefill-0", "ready")
    for name in ("decode-0", "decode-2"):
        fleet.only(name, "prefill-0")
        response = api.post(prompt)
        assert worker_of(response) == name
        fleet.model.assert_greedy(prompt, response.json()["choices"][0]["token_ids"], 8)
    fleet.only(None)
    assert api.total("decode-2", "received_tokens")
    assert worker_of(api.post(prompt, logprobs=1)) == "decode-2"  # llama-server refuses the field.
    assert [w["last_error"] for w in api.workers().values()] == [None] * 4
    for name in ("prefill-0", "decode-2"):
        api.http.delete(f"/workers/{name}").raise_for_status()


def test_a_server_that_is_killed_in_mid_stream_costs_no_request(started):
    fleet, api, count = started, started.api, 900
    prompts = [random_tokens(40, f"killed {n}") for n in range(4)]
    text = decode(api.generate(prompts[1], count, **NO_EOS))
    stop = next(
        text[n : n + 9] for n in range(count - 99, 0, -1) if text.find(text[n : n + 9]) == n
    )
    grammar = "root ::= [a-z]{450} [0-9]{449}"
    requests = [
        NO_EOS,
        {"stop": stop, **NO_EOS},
        {"temperature": 1, "top_k": 20, **NO_EOS},
        {"grammar": grammar, "ignore_eos": False},
    ]
    all_stream = threading.Barrier(len(requests) + 1, timeout=300)

    def read(prompt, fields):
        with api.stream(prompt, count, stream_options={"include_usage": True}, **fields) as reply:
            lines = reply.iter_lines()
            first = next(lines)
            all_stream.wait()
            return [first, *lines]

    fleet.only("decode-0")
    with ThreadPoolExecutor(len(requests)) as pool:
        with fleet.servers[0].paused():  # Or one stream could end before the last has begun.
            replies = pool.map(read, prompts, requests)
            wait_for(lambda: api.workers()["decode-0"]["load"]["requests"] == 4, "the four jobs")
        all_stream.wait()
        fleet.servers[0].kill()
        fleet.only(None)
        greedy, stopped, sampled, constrained = replies = list(replies)
    assert api.failovers() >= len(requests)
    texts = ["".join(c["text"] for k in chunks_of(r) for c in k["choices"]) for r in replies]
    for reply in replies:
        usage = chunks_of(reply)[-1]["usage"]
        assert (usage["prompt_tokens"], usage["completion_tokens"]) == (40, len(tokens_of(reply)))
    logits = fleet.model.logits(prompts[0], tokens_of(greedy)).clone()
    logits[:, EOS] -= 100
    fleet.model.assert_greedy(prompts[0], tokens_of(greedy), count, logits)
    assert texts[1] == text[: text.index(stop)]
    assert chunks_of(stopped)[-2]["choices"][0]["finish_reason"] == "stop"
    assert len(tokens_of(sampled)) == count
    assert re.fullmatch("[a-z]{450}[0-9]{449}", texts[3])
    assert tokens_of(constrained)[-1] == EOS
    assert api.workers()["decode-0"]["state"] == "unreachable"
    if ENGINE == "llama-server":  # The others take a minute to start.
        fleet.cluster.enter_context(EngineServer(ENGINE, fleet.model, fleet.servers[0].port))
        fleet.only(None)
        api.wait_for_state("decode-0", "ready")
        assert api.workers()["decode-0"]["restarts"] == 1
        assert api.overlaps(prompts[0])["decode-0"] == 0
    api.assert_clean()
