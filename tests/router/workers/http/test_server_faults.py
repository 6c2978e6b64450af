"""A router in front of stand-in servers, which fail at exactly the token that a test chooses."""

import contextlib
import json
import shutil
import ssl
from dataclasses import dataclass
from unittest import mock

import pytest

from kvrelay.router.server_only_model import open_model_for_servers
from kvrelay.router.workers import discovery
from kvrelay.router.workers.http import worker as http_worker
from tests.support.lone_router import running_router
from tests.support.models import EOS, Model, byte_tokenizer
from tests.support.programs import BIN, Api, Program, chunks_of, run, served, tokens_of, wait_for
from tests.support.stand_in_cluster import stand_in_cluster
from tests.support.stand_in_server import StandInServer, continuation
from tests.support.tools import self_signed

PROMPT, COUNT = [5, 6, 7], 12
WHOLE = continuation(PROMPT, COUNT)
USAGE = {"stream_options": {"include_usage": True}}
decode = byte_tokenizer().decode


@dataclass
class Fleet:
    api: Api
    servers: list[StandInServer]

    def add(self, address):
        return self.api.http.post("/workers", json={"role": "decode", "address": address})

    def drain(self, worker, **fields):
        body = {"force": True, "timeout_s": 600, **fields}
        self.api.http.post(f"/workers/{worker}/drain", json=body).raise_for_status()

    @contextlib.contextmanager
    def stream_on_first(self, **fields):
        """The lines of a stream that has begun on the first server, with the second one ready."""
        self.drain("decode-1")
        with self.api.stream(PROMPT, COUNT, **USAGE, **fields) as reply:
            self.drain("decode-1", undo=True)
            yield reply.iter_lines()

    def read_broken(self, after, **fields):
        """The lines of a stream that the first server cuts off after so many tokens."""
        first = self.servers[0]
        first.stalls_after, first.breaks_after = after - 1 or None, after
        with self.stream_on_first(**fields) as lines:
            first.stalls_after = None
            return list(lines)


@contextlib.contextmanager
def fleet_of(model, num_servers, *flags, key=None):
    with contextlib.ExitStack() as stack:
        servers = [stack.enter_context(StandInServer(model.folder)) for _ in range(num_servers)]
        flags = "--drain-timeout", 1, "--hang-timeout", 60, *flags
        send = stack.enter_context(running_router(model, *flags))
        api = Api(str(send("GET /").url).removesuffix("/"), key)
        stack.enter_context(api.http)
        fleet = Fleet(api, servers)
        for server in servers:
            fleet.add(server.url).raise_for_status()
        yield fleet


@pytest.fixture
def fleet(tiny):
    with fleet_of(tiny(), 2) as fleet:
        yield fleet
        fleet.api.assert_clean()


def text_of(lines):
    return "".join(c["text"] for chunk in chunks_of(lines) for c in chunk.get("choices", []))


def error_of(lines):
    return chunks_of(lines)[-1]["error"]["message"]


def test_a_stream_goes_on_from_any_token_with_its_budget_and_its_usage(fleet):
    for after in range(2, COUNT):
        lines = fleet.read_broken(after, min_tokens=5)
        assert tokens_of(lines) == WHOLE
        usage = chunks_of(lines)[-1]["usage"]
        assert (usage["prompt_tokens"], usage["completion_tokens"]) == (len(PROMPT), COUNT)
        job = fleet.servers[1].jobs.pop()
        assert job["prompt"] == PROMPT + WHOLE[:after]
        assert (job["max_tokens"], job["min_tokens"]) == (COUNT - after, max(5 - after, 0))


def test_a_stop_string_is_found_across_a_failover(fleet):
    lines = fleet.read_broken(6, stop=decode(WHOLE[4:8]))
    assert text_of(lines) == decode(WHOLE[:4])
    assert chunks_of(lines)[-1]["usage"]["completion_tokens"] == 8
    assert fleet.servers[1].jobs


@pytest.mark.parametrize("field", [{"regex": "[a-z]+"}, {"frequency_penalty": 1}], ids=str)
def test_an_output_that_cannot_be_extended_is_made_again_or_ends_with_an_error(fleet, field):
    first, second = fleet.servers
    assert tokens_of(fleet.read_broken(5, temperature=1, **field)) == WHOLE
    assert second.jobs == first.jobs
    assert first.jobs[0]["seed"] is not None

    second.generate = lambda prompt, count: WHOLE[:3] + continuation([9], count - 3)
    lines = fleet.read_broken(5, temperature=1, **field)
    assert text_of(lines) == decode(WHOLE[:5])
    assert f"cannot be continued: because of {next(iter(field))}" in error_of(lines)


def test_an_output_that_breaks_its_grammar_is_an_error(fleet):
    for server in fleet.servers:
        server.generate = lambda prompt, count: [*WHOLE, EOS]
    assert fleet.api.generate(PROMPT, 99, regex="[a-z]+", ignore_eos=False) == [*WHOLE, EOS]
    for field in ({"regex": "[0-9]+"}, {"response_format": {"type": "json_object"}}):
        error = fleet.api.post(PROMPT, 99, ignore_eos=False, **field).json()["error"]
        assert (error["param"], "does not keep to it" in error["message"]) == (*field, True)


def write(fleet, text, end=(EOS,)):
    """Make the servers write `text`, whatever the request's grammar."""
    for server in fleet.servers:
        server.generate = lambda prompt, count: [*byte_tokenizer().encode(text).ids, *end]


def test_no_token_that_breaks_a_grammar_reaches_the_client(fleet):
    write(fleet, '{"a": oops, and more', end=())
    for field, valid in (({"regex": '[{"a: ]+'}, '{"a": '), ({"json_schema": {}}, '{"a": ')):
        for end in ({}, {"stop": "more"}):  # Neither output ends with a stop token.
            with fleet.api.stream(PROMPT, 12 + 8 * len(end), **field, **end) as reply:
                lines = list(reply.iter_lines())
            assert text_of(lines) == valid
            assert "does not keep to it" in error_of(lines)


def test_the_end_token_ends_a_grammars_output_despite_ignore_eos(fleet):
    write(fleet, "ab", end=[EOS, *WHOLE])
    [choice] = fleet.api.post(PROMPT, COUNT, regex="ab", ignore_eos=True).json()["choices"]
    assert (choice["text"], choice["finish_reason"]) == ("ab", "stop")


def test_an_output_must_fit_a_strict_schema_in_any_spelling(fleet):
    share = {"type": "number", "maximum": 1, "multipleOf": 0.1}
    properties = {"a": {"$ref": "#/$defs/share"}, "b": {"maxLength": 3}, "c": {"$ref": "#"}}
    schema = {"$defs": {"share": share}, "properties": properties, "required": ["a"]}

    def post(text, *, strict):
        write(fleet, text)
        spec = {"name": "s", "schema": schema, "strict": strict}
        response_format = {"type": "json_schema", "json_schema": spec}
        return fleet.api.post(PROMPT, 99, ignore_eos=False, response_format=response_format)

    for text in (' {"b" : "é\\/\\u00e9",\n"a":3e-1} ', '{"c":{"a":0,"d":[ ],"e":[{},1]},"a":1}'):
        assert post(text, strict=True).json()["choices"][0]["text"] == text
    for text in ('{"a":6}', "{}", '{"a":0,"b":"long"}', '{"a":0,"c":{}}'):
        assert post(text, strict=True).json()["error"]["param"] == "response_format"
        assert post(text, strict=False).status_code == 200


def test_neither_other_weights_nor_another_engine_take_over(tiny):
    model = tiny()
    with (
        StandInServer(model.folder) as first,
        StandInServer(f"{model.folder}-AWQ") as quantized,
        stand_in_cluster(model, ["decode"], "--failover-timeout", 0.3) as cluster,
    ):
        fleet = Fleet(api := Api(cluster.url), [first, quantized])
        for server in fleet.servers:
            fleet.add(server.url).raise_for_status()
        first.stalls_after = 3
        cluster.router.registry.find("decode-0").load.own_tokens += 10**6  # Routing avoids it.
        fleet.drain("decode-2")
        with contextlib.closing(api.http), api.stream(PROMPT, COUNT) as reply:
            fleet.drain("decode-2", undo=True)
            api.http.delete("/workers/decode-1").raise_for_status()
            lines = list(reply.iter_lines())
    assert text_of(lines) == decode(WHOLE[:3])
    assert "this request uses the engine vllm but decode-0 uses kvrelay" in error_of(lines)
    assert not quantized.jobs


def test_a_drain_moves_a_stream_when_its_time_is_up(fleet):
    fleet.servers[0].stalls_after = 4
    with fleet.stream_on_first() as lines:
        fleet.drain("decode-0", timeout_s=0.05)
        assert tokens_of(list(lines)) == WHOLE
    wait_for(lambda: not fleet.servers[0].num_open_streams, "the first server to drop the job")


def test_a_drain_leaves_a_stream_that_no_other_server_has_room_for(tiny):
    with fleet_of(tiny(), 1) as fleet, StandInServer(tiny().folder) as small:
        small.card["max_model_len"] = len(PROMPT) + COUNT - 1
        fleet.add(small.url).raise_for_status()
        first = fleet.servers[0]
        first.stalls_after = 4
        with fleet.stream_on_first() as lines:
            fleet.drain("decode-0", timeout_s=0)
            polls = len(first.headers_seen)
            wait_for(lambda: len(first.headers_seen) > polls + 1, "a poll after the drain's end")
            first.stalls_after = None
            assert tokens_of(list(lines)) == WHOLE
        assert (len(first.jobs), small.jobs) == (1, [])


def test_a_client_that_leaves_ends_its_job_on_the_server(fleet):
    for stalls_after in (0, 4):
        for server in fleet.servers:
            server.stalls_after = stalls_after
        with fleet.api.send_raw(Api.body(PROMPT, COUNT, stream=True)):
            wait_for(lambda: any(s.num_open_streams for s in fleet.servers), "the job")
        wait_for(lambda: not any(s.num_open_streams for s in fleet.servers), "its end", 30)


def test_a_silent_server_loses_its_streams_and_rejoins(tiny):
    with fleet_of(tiny(), 2, "--hang-timeout", 1) as fleet:
        first = fleet.servers[0]
        first.stalls_after = 4
        with fleet.stream_on_first() as lines:
            first.answers.clear()
            assert tokens_of(list(lines)) == WHOLE
        assert "silent for 1 s" in fleet.api.workers()["decode-0"]["last_error"]
        first.answers.set()
        fleet.api.wait_for_state("decode-0", "ready")


def test_a_server_that_answers_polls_but_computes_nothing_loses_its_streams(tiny):
    with (
        mock.patch.object(http_worker, "STUCK_AFTER_S", 1),
        fleet_of(tiny(), 2, "--hang-timeout", 1) as fleet,
    ):
        first = fleet.servers[0]
        first.stalls_after = 1
        with fleet.stream_on_first() as lines:
            first.generate = lambda prompt, count: setattr(first, "stalls_after", 0) or WHOLE
            wait_for(lambda: len(first.jobs) > 1, "the router's probe")
            assert tokens_of(list(lines)) == WHOLE
        first.stalls_after = None
        fleet.api.wait_for_state("decode-0", "ready")


@pytest.mark.parametrize(
    ("status", "data", "message"),
    [
        (500, b'{"error": {"message": "out of luck"}}', "out of luck"),
        (200, b'data: {"choices": [{"text": "a"}]}\n\n', "token_ids"),
        (200, b'data: {"choices": [{"token_ids": [-1]}]}\n\n', "unexpected reply"),
        (200, b'data: {"choices": [{"token_ids": [99999]}]}\n\n', "vocabulary"),
        (307, b"", "307"),
    ],
)
def test_a_faulty_reply_is_tried_elsewhere_and_then_reported(fleet, status, data, message):
    first, second = fleet.servers
    first.reply = status, {"location": f"{second.url}/v1/completions"}, data
    fleet.drain("decode-1")
    response = fleet.api.post(PROMPT, COUNT)
    assert (response.status_code, message in response.text) == (503, True), response.text
    assert (len(first.jobs), second.jobs) == (4, [])
    fleet.drain("decode-1", undo=True)
    assert [fleet.api.generate(PROMPT, COUNT) for _ in range(2)] == [WHOLE] * 2


def test_a_request_must_fit_in_the_servers_own_context(fleet):
    error = fleet.api.post([5] * 500, 13).json()["error"]
    assert error["code"] == "context_length_exceeded"
    assert "512 tokens" in error["message"]
    chat = {"messages": [{"role": "user", "content": "a" * 450}]}
    assert (
        fleet.api.http.post("/v1/chat/completions", json=chat).json()["usage"]["total_tokens"]
        == 512
    )


def test_a_server_gets_the_routers_key_and_never_a_clients(tiny):
    flags = "--api-key", "client-key", "--worker-api-key", "server-key"
    with fleet_of(tiny(), 1, *flags, key="client-key") as fleet:
        headers = {"x-api-key": "client-key", "cookie": "client-key"}
        assert fleet.api.generate(PROMPT, COUNT, headers=headers) == WHOLE
        [server] = fleet.servers
        assert {each["authorization"] for each in server.headers_seen} == {"Bearer server-key"}
        assert "client-key" not in repr([server.headers_seen, server.jobs])
        assert "server-key" not in fleet.api.http.get("/cluster").text


def test_no_team_gets_ahead_of_another_by_its_priority(tiny, tmp_path):
    (teams := tmp_path / "teams.yaml").write_text(f"red: {{key: {'r' * 20}}}")
    flags = "--api-keys-file", teams, "--admin-key", "root"
    with fleet_of(tiny(), 1, *flags, key="root") as fleet:
        headers = {"authorization": f"Bearer {'r' * 20}"}
        response = fleet.api.post(PROMPT, priority=-1, headers=headers)
        assert response.status_code == 400
        assert response.json()["error"]["param"] == "priority"
        assert fleet.api.generate(PROMPT, COUNT, priority=1, headers=headers) == WHOLE
        assert [job["priority"] for job in fleet.servers[0].jobs] == [1]


def test_a_servers_refusal_of_a_schema_names_the_clients_field(fleet):
    for server in fleet.servers:
        server.reply = 400, {}, b'{"error": {"message": "JSON schema conversion failed"}}'
    any_object = {"type": "json_object"}
    for route, body, param in (
        ("completions", {"prompt": "a", "guided_json": {}}, "guided_json"),
        ("responses", {"input": "a", "text": {"format": any_object}}, "text.format.schema"),
    ):
        error = fleet.api.http.post(f"/v1/{route}", json=body).json()["error"]
        assert (error["param"], error["message"].partition(":")[0]) == (param, param)


def test_the_servers_behind_a_dns_name_come_and_go(tiny):
    model = tiny()
    with (
        StandInServer(model.folder) as first,
        StandInServer(model.folder, "127.0.0.2", first.server_port) as second,
        mock.patch.object(discovery, "_LOOKUP_INTERVAL_S", 0.01),
        mock.patch.object(discovery, "_resolve", mock.AsyncMock()) as resolve,
        fleet_of(model, 0) as fleet,
    ):

        def list_in_dns(*servers):
            resolve.return_value = [server.url.removeprefix("http://") for server in servers]

        def ready():
            return [w["address"] for w in fleet.api.workers().values() if w["state"] == "ready"]

        list_in_dns(first)
        fleet.add(f"http://servers.test:{first.server_port}").raise_for_status()
        list_in_dns(first, second)
        wait_for(lambda: ready() == [first.url, second.url], "the second server")
        drain = f"/workers/servers.test:{first.server_port}/drain"
        assert "Name one of: decode-0, decode-1" in fleet.api.http.post(drain).text
        list_in_dns(second)
        wait_for(lambda: list(fleet.api.workers()) == ["decode-1"], "the first server to leave")
        assert fleet.api.generate(PROMPT, COUNT) == WHOLE
        assert second.headers_seen[-1]["host"] == f"servers.test:{second.server_port}"
        assert fleet.api.http.post(drain, json={"force": True}).json()["worker"]["id"] == "decode-1"


@pytest.mark.slow
def test_an_https_server_needs_a_trusted_certificate_for_its_name(tiny, tmp_path):
    certificate, key = self_signed(tmp_path)  # For 127.0.0.1, and not for localhost.
    (tls := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(certificate, key)
    server = StandInServer(tiny().folder)
    server.socket = tls.wrap_socket(server.socket, server_side=True)
    command = BIN / "kvrelay-router", tiny().folder, "--port", 0
    with (
        server,
        Program(*command, env={"SSL_CERT_FILE": str(certificate)}) as router,
        (api := Api(router.address)).http,
    ):
        fleet = Fleet(api, [server])
        [worker] = fleet.add(f"https://localhost:{server.server_port}").json()["workers"]
        assert "not valid for 'localhost'" in worker["last_error"]
        assert not server.headers_seen
        api.http.delete("/workers/decode-0?force=true").raise_for_status()
        fleet.add(f"https://127.0.0.1:{server.server_port}").raise_for_status()
        assert api.generate(PROMPT, COUNT) == WHOLE


@pytest.mark.slow
def test_a_server_joins_a_cluster_under_kvrelay_serve(tiny):
    flags = "--prefill", 0, "--max-total-tokens", 1024, "--device", "cpu"
    with StandInServer(tiny().folder) as server, served(tiny().folder, *flags) as (serve, api):
        fleet = Fleet(api, [server])
        fleet.add(server.url).raise_for_status()
        scaled = run("kvrelay", "scale", "--decode", 2, "--url", api.url)
        assert (scaled.stdout, scaled.stderr) == ("0 prefill and 2 decode workers\n", "")
        for own in ("decode-0", "decode-2"):
            fleet.drain(own)
        assert api.generate(PROMPT, COUNT) == WHOLE
        assert "has a KV pool of" not in serve.log  # The server's larger pool is no yardstick.


def test_a_server_of_an_unknown_engine_is_refused(tiny):
    with fleet_of(tiny(), 0) as fleet, StandInServer(tiny().folder) as server:
        server.card["owned_by"] = "library"
        assert "not a server of vLLM, SGLang or llama.cpp" in fleet.add(server.url).text


def test_a_server_may_run_a_family_that_kvrelay_lacks(tiny, tmp_path):
    model = Model(shutil.copytree(tiny().folder, tmp_path / "future"))
    (model.folder / "model.safetensors").unlink()
    sizes = {"vocab_size": 259, "max_position_embeddings": 64}
    config = {"model_type": "future", "text_config": sizes}
    (model.folder / "config.json").write_text(json.dumps(config))
    with (
        mock.patch("tests.support.lone_router.open_model", open_model_for_servers),
        fleet_of(model, 1) as fleet,
    ):
        assert fleet.api.generate(PROMPT, COUNT) == WHOLE
        assert "64 tokens" in fleet.api.post([5] * 64).text
