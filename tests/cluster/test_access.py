"""Each route and socket refuses a caller without the right key, and no log tells a secret."""

import asyncio
import contextlib
import http.server
import socket
import ssl
import threading
from itertools import islice
from types import SimpleNamespace

import grpc
import httpx
import psutil
import pytest
import zmq

from kvrelay.common.config.exposure import check_router, check_worker
from kvrelay.common.config.kv_events import KVEventsConfig
from kvrelay.common.config.settings import (
    AccessSettings,
    RouterSettings,
    WorkerPlan,
    WorkerSettings,
)
from kvrelay.common.errors import ConfigError
from kvrelay.common.net.addresses import split_address
from kvrelay.common.net.rpc import CHANNEL_OPTIONS, open_channel
from kvrelay.common.security.certificates import TLS_SERVER_NAME, certificates
from kvrelay.common.security.secret import authenticate
from kvrelay.common.security.zmq_curve import secure_zmq_socket
from kvrelay.proto.handoff_pb2 import Heartbeat, RoomMessage
from kvrelay.proto.worker_pb2 import StateRequest
from kvrelay.proto.worker_pb2_grpc import WorkerStub
from kvrelay.transfer.backends.tcp_streams import HEADER, MAGIC
from tests.support.models import random_tokens
from tests.support.needs import need_module
from tests.support.programs import Api, Cluster, environment, only_error, run, wait_for
from tests.support.tools import self_signed

SECRET, WRONG = "the cluster's own secret", "another cluster's secret"
KEYS = {"api": "key-of-clients", "admin": "key-of-admins", "metrics": "key-of-scrapers"}
ADMIN = [
    *("POST /workers", "DELETE /workers/x", "POST /workers/x/drain", "POST /workers/x/faults"),
    *("DELETE /workers/x/faults", "GET /holdings", "POST /explain", "POST /scale"),
    "POST /flush_cache",
]
API = ["POST /v1/completions", "POST /v1/chat/completions", "GET /v1/models", "GET /v1/models/x"]
API += ["POST /v1/responses", "POST /v1/messages", "POST /tokenize", "POST /detokenize"]
OPENED_BY = {
    **dict.fromkeys(ADMIN, "admin"),
    **dict.fromkeys(API, "api"),
    "GET /cluster": "api admin",
    "GET /no/such/route": "api admin",  # Either key gets a 404.
    "GET /metrics": "api admin metrics",
    **dict.fromkeys(["GET /health", "GET /ready"], "api admin metrics wrong none"),
}


@contextlib.contextmanager
def span_collector():
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            bodies.append((self.path, self.rfile.read(int(self.headers["content-length"]))))
            self.send_response(200)
            self.end_headers()

    bodies = []
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"127.0.0.1:{server.server_port}", bodies
        server.shutdown()


@pytest.fixture(scope="module")
def site(tiny, tmp_path_factory):
    need_module("opentelemetry.exporter.otlp", "otel")
    certificate, key = self_signed(tmp_path_factory.mktemp("tls"))
    shared = {"cluster_secret": SECRET, "metrics_key": KEYS["metrics"]}
    own = {"transfer_backend": "tcp", "enable_fault_injection": True, "metrics_port": 0}
    with span_collector() as (collector, spans), Cluster(tiny(), **shared, **own) as cluster:
        prefill, decode = cluster.worker("prefill"), cluster.worker("decode", drain_timeout=60)
        url = cluster.route(
            [prefill],
            [decode],
            **shared,
            **{f"{kind}_key": KEYS[kind] for kind in ("api", "admin")},
            ssl_certfile=certificate,
            ssl_keyfile=key,
            log_requests=True,
            otlp_traces_endpoint=collector,
        ).url
        trust = ssl.create_default_context(cafile=certificate)
        keys = {**KEYS, "wrong": KEYS["api"] + "x", "none": None}
        callers = {kind: Api(url, key, trust) for kind, key in keys.items()}
        api, admin = callers["api"].wait_until_ready(), callers["admin"]
        yield SimpleNamespace(**locals())


def state_of(address, secret):
    async def call():
        async with open_channel(address, secret) as channel:
            return await WorkerStub(channel).GetState(StateRequest(), timeout=10)

    return asyncio.run(call())


@pytest.mark.parametrize("route", OPENED_BY)
def test_a_route_opens_to_its_keys_alone(site, route):
    replies = {kind: api.http.request(*route.split()) for kind, api in site.callers.items()}
    assert (
        " ".join(k for k, reply in replies.items() if reply.status_code != 401) == OPENED_BY[route]
    )


def test_with_all_keys_it_serves_and_the_commands_work(site):
    prompt = random_tokens(100, "keys")
    site.cluster.model.assert_greedy(prompt, site.api.generate(prompt), 8)
    assert site.api.total("decode-0", "received_tokens")["tcp"] >= 99
    wait_for(lambda: site.admin.overlaps(prompt)["prefill-0"] == 96, "the events")
    env = environment(SSL_CERT_FILE=str(site.certificate), KVRELAY_API_KEY=KEYS["api"])
    assert "decode-0" in run("kvrelay", "status", "--url", site.url, env=env).stdout
    assert (
        run("kvrelay", "chat", "hi", "--max-tokens", 2, "--url", site.url, env=env).returncode == 0
    )
    assert "--admin-key" in only_error(run("kvrelay", "flush-cache", "--url", site.url, env=env))
    assert "certificate" in only_error(run("kvrelay", "status", "--url", site.url))
    with pytest.raises(httpx.TransportError):
        httpx.get(site.url.replace("https", "http") + "/health", trust_env=False)


def test_grpc_refuses_no_secret_another_secret_and_no_certificate(site):
    assert state_of(site.decode.address, SECRET).role == "decode"
    for secret in (None, WRONG):
        with pytest.raises(grpc.RpcError):
            state_of(site.decode.address, secret)
    # These callers trust the worker, so it is the worker that refuses.
    options = [*CHANNEL_OPTIONS, ("grpc.ssl_target_name_override", TLS_SERVER_NAME)]
    for own in ((), certificates(WRONG)[1:]):
        credentials = grpc.ssl_channel_credentials(certificates(SECRET)[0], *own)
        channel = grpc.secure_channel(site.decode.address, credentials, options)
        with channel, pytest.raises(grpc.RpcError):
            WorkerStub(channel).GetState(StateRequest(), timeout=10)


def test_the_zmq_sockets_answer_only_those_with_the_secret(site):
    state, secrets, heard = state_of(site.decode.address, SECRET), (None, WRONG, SECRET), set()
    with zmq.Context() as context, contextlib.ExitStack() as stack:
        context.setsockopt(zmq.LINGER, 0)

        def connect(kind, secret, address):
            secure_zmq_socket(
                made := stack.enter_context(context.socket(kind)), secret, is_server=False
            )
            made.connect(f"tcp://{address}")
            return made

        def send(socket, *frames):
            """A socket whose handshake has already been refused has nowhere to queue a message."""
            with contextlib.suppress(zmq.Again):
                socket.send_multipart(frames, zmq.NOBLOCK)

        readers = {}
        for secret in secrets:
            readers[secret, "events"] = connect(zmq.SUB, secret, state.events.address)
            readers[secret, "events"].subscribe(b"")
            readers[secret, "replay"] = connect(zmq.DEALER, secret, state.events.replay_address)
            send(readers[secret, "replay"], b"", bytes(8))
            inbox = readers[secret, "handoff"] = stack.enter_context(context.socket(zmq.PULL))
            secure_zmq_socket(inbox, SECRET, is_server=True)
            back = f"127.0.0.1:{inbox.bind_to_random_port('tcp://127.0.0.1')}"
            beat = RoomMessage(
                to_incarnation=state.peer.incarnation, from_address=back, heartbeat=Heartbeat()
            )
            send(connect(zmq.PUSH, secret, state.peer.address), beat.SerializeToString())
        for seed in range(200):
            site.api.generate(random_tokens(20, seed), 1)
            heard |= {name for name, reader in readers.items() if reader.poll(1)}
            if len(heard) >= 3 and seed > 20:
                break
    assert heard == {(SECRET, kind) for kind in ("events", "replay", "handoff")}


def test_the_tcp_transport_and_the_metrics_port_are_the_only_others(site):
    state = state_of(site.decode.address, SECRET)
    probes = site.decode.wait_for_log(r"metrics are at (http://(\S+))\n")
    known = [site.decode.address, state.peer.address, probes[2]]
    known += [state.events.address, state.events.replay_address, f"x:{state.wake_up_port}"]
    listening = psutil.Process(site.decode.process.pid).net_connections()
    ports = {each.laddr.port for each in listening if each.status == psutil.CONN_LISTEN}
    [port] = ports - {split_address(address)[1] for address in known}
    with socket.create_connection(("127.0.0.1", port), 30) as connection:
        authenticate(connection, SECRET, is_server=False)
    with (
        socket.create_connection(("127.0.0.1", port), 30) as connection,
        pytest.raises(PermissionError),
    ):
        authenticate(connection, WRONG, is_server=False)
    with socket.create_connection(("127.0.0.1", port), 30) as connection:
        connection.sendall(HEADER.pack(MAGIC, 1, 0, 1, 8))
        assert len(connection.makefile("rb").read()) == 32  # Its challenge, and then the end.

    def get(path, key):
        return Api(probes[1], key).http.get(path)

    assert [get(path, None).status_code for path in ("/health", "/ready", "/metrics")] == [
        200,
        200,
        401,
    ]
    assert get("/metrics", KEYS["api"]).status_code == 401
    assert "vllm:kv_cache_usage_perc" in get("/metrics", KEYS["metrics"]).text
    site.admin.http.post("/workers/decode-0/drain", json={"force": True}).raise_for_status()
    assert (get("/ready", None).status_code, get("/health", None).status_code) == (200, 200)
    assert "decode-0" not in site.callers["none"].http.get("/ready").text
    site.admin.http.post("/workers/decode-0/drain", json={"undo": True}).raise_for_status()


def test_only_the_secret_ends_an_injected_pause(site):
    def is_paused():
        return psutil.Process(site.prefill.process.pid).status() == psutil.STATUS_STOPPED

    port = state_of(site.prefill.address, SECRET).wake_up_port
    site.admin.arm("prefill-0", "loop", "pause", delay_s=120)
    wait_for(is_paused, "the pause")
    for _ in range(2):  # Only a waker that has gone on listening hears the second.
        with socket.create_connection(("127.0.0.1", port), 30) as connection:
            connection.sendall(b"wake")
            assert (connection.recv(1), is_paused()) == (b"", True)
    site.admin.clear_faults("prefill-0")
    site.api.wait_for_state("prefill-0", "ready")


def test_spans_and_logs_carry_the_request_id_and_no_prompt_or_key(site):
    from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

    def spans():
        batches = [ExportTraceServiceRequest.FromString(body) for _, body in site.spans]
        found = [
            s for b in batches for r in b.resource_spans for c in r.scope_spans for s in c.spans
        ]
        own = [span for span in found if span.trace_id.hex() == trace_id]
        return own if any(span.name == "request" for span in own) else None

    trace_id, prompt = "ab" * 16, "a confidential prompt " * 30
    site.admin.arm("decode-0", "land", "corrupt")
    site.admin.pace("prefill-0", 0.05)
    headers = {"x-request-id": "traced-7", "traceparent": f"00-{trace_id}-{'cd' * 8}-01"}
    site.api.generate(prompt, headers=headers)
    assert site.api.post(prompt, 10**6).status_code == 400
    *legs, root = wait_for(spans, "the spans")
    assert [leg.name for leg in legs][-6:] == [
        *("failover", "prefill_queue", "decode_queue", "prefill", "transfer", "decode")
    ]
    assert {leg.parent_span_id for leg in legs} == {root.span_id}
    assert all(span.attributes[0].value.string_value == "traced-7" for span in [root, *legs])
    assert all(leg.start_time_unix_nano <= leg.end_time_unix_nano for leg in legs)
    assert "request traced-7: status=200 prompt_tokens=660" in site.cluster.router.log
    assert "request traced-7: a handoff failed" in site.decode.log
    told = site.cluster.router.log + site.prefill.log + site.decode.log + repr(site.spans)
    assert not [secret for secret in ("confidential", SECRET, *KEYS.values()) if secret in told]


def test_a_router_with_another_secret_is_told_so(site):
    with Cluster(site.cluster.model) as own:
        api = own.route([], [site.decode], cluster_secret=WRONG)
        wait_for(lambda: "--cluster-secret" in api.http.get("/ready").text, "the cause")


@pytest.mark.parametrize(
    ("host", "settings", "message"),
    [
        ("0.0.0.0", {}, "Give --api-key; or accept that with --allow-insecure"),
        ("::", {"api_key": "k"}, "Give --ssl-certfile, or --allow-plaintext"),
        ("localhost", {"api_key": "k", "admin_key": "k"}, "must differ"),
        ("localhost", {"ssl_certfile": __file__}, "PEM certificate"),
    ],
)
def test_what_a_router_needs_to_listen(host, settings, message):
    with pytest.raises(ConfigError, match=message):
        check_router(host, RouterSettings(**settings), AccessSettings())
    check_router(host, RouterSettings(), AccessSettings(allow_insecure=True))
    check_router(host, RouterSettings(api_key="k", allow_plaintext=True), AccessSettings())


def test_what_a_worker_needs_to_listen(tiny):
    for command in ("kvrelay-decode", "kvrelay-router"):
        assert "--allow-insecure" in only_error(run(command, tiny().folder, "--host", "0.0.0.0"))
    events = WorkerSettings(kv_events_config=KVEventsConfig.parse('{"endpoint": "tcp://*:5557"}'))
    with pytest.raises(ConfigError, match="Give --cluster-secret"):
        check_worker(WorkerPlan("decode", None, worker=events))
    check_worker(WorkerPlan("decode", None, worker=events, access=AccessSettings(SECRET)))


def test_a_worker_that_is_shutting_down_is_alive_but_not_ready(site):
    probes = Api(site.decode.wait_for_log(r"metrics are at (\S+)\n")[1]).http
    site.admin.pace("decode-0", 0.1)
    with site.api.stream([1], 1000) as response:
        next(lines := response.iter_lines())
        site.decode.process.terminate()
        wait_for(lambda: probes.get("/ready").status_code == 503, "it to leave")
        assert (probes.get("/health").status_code, bool(list(islice(lines, 4)))) == (200, True)
