"""A web page cannot drive a router, unless the operator names the page."""

import asyncio
import contextlib
import socket
import threading
from unittest import mock

import httpx
import pytest

from kvrelay.cli.commands import serve, status
from kvrelay.common.config.flags import FlagParser, read_router_plan, resolve_model_argument
from kvrelay.common.errors import ConfigError
from kvrelay.common.model.source import open_model
from kvrelay.common.net.addresses import listen
from kvrelay.router.router import Router

PAGE, FOREIGN = "https://chat.test", "https://foreign.test"
ROUTES = [
    *("POST /v1/completions", "GET /v1/models", "POST /flush_cache", "GET /cluster"),
    *("GET /holdings", "GET /metrics"),
]


def plan_of(*arguments):
    serve.add_arguments(parser := FlagParser())
    resolve_model_argument(args := parser.parse_args(list(map(str, arguments))))
    return read_router_plan(args)


@contextlib.contextmanager
def running_router(model, *flags):
    """A router with no workers, on a thread. Yields a function that sends it a request."""
    plan = plan_of(model.folder, *flags)
    router, loop = Router(open_model(plan.model), plan), asyncio.new_event_loop()
    # The router must not retune the garbage collector of the tests' own process.
    with listen(plan.http.host) as listener, mock.patch("kvrelay.router.router.prepare_process"):
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread = threading.Thread(target=loop.run_until_complete, args=[router.serve(listener)])
        thread.start()
        try:
            with httpx.Client(base_url=url, trust_env=False, timeout=60) as http:
                yield lambda route, **headers: http.request(
                    *route.split(), headers={k.replace("_", "-"): v for k, v in headers.items()}
                )
        finally:
            loop.call_soon_threadsafe(router.stop)
            thread.join()
            loop.close()


@pytest.fixture(scope="module")
def default(tiny):
    with running_router(tiny()) as send:
        yield send


@pytest.mark.parametrize("route", ROUTES)
def test_a_foreign_origin_or_host_is_refused_with_the_flag_that_allows_it(default, route):
    assert default(route).status_code in (200, 400)
    for origin in (FOREIGN, "null", "", "http://127.0.0.1:1"):
        reply = default(route, origin=origin, content_type="text/plain")
        assert (reply.status_code, "--allowed-origins" in reply.text) == (403, True)
    for host in ("foreign.test:8000", "localhost.foreign.test", "127.0.0.1.foreign.test", "[x"):
        for same_origin in ({}, {"origin": f"http://{host}"}):
            reply = default(route, host=host, **same_origin)
            assert (reply.status_code, "--allowed-hosts" in reply.text) == (403, True)


@pytest.mark.parametrize(
    "host", ["localhost", "LocalHost.:9", "127.0.0.2:80", "[::1]:8000", "[::ffff:7f00:1]"]
)
def test_loopbacks_names_are_answered(default, host):
    assert default("GET /cluster", host=host).status_code == 200
    assert default("GET /cluster", host=host, origin=f"http://{host}").status_code == 200


def test_flush_cache_is_an_admin_route(default):
    assert default("POST /flush_cache").status_code == 200
    for header in ("forwarded", "x_forwarded_for", "x_forwarded_proto", "x_real_ip", "via"):
        reply = default("POST /flush_cache", **{header: "192.0.2.1"})
        assert (reply.status_code, "--admin-key" in reply.text) == (403, True)


def test_a_proxy_that_adds_no_header_and_speaks_http_1_0_is_not_a_local_program(default):
    url = default("GET /health").url
    with socket.create_connection((url.host, url.port), 60) as proxy:
        proxy.sendall(b"POST /flush_cache HTTP/1.0\r\nHost: 127.0.0.1\r\n\r\n")
        assert proxy.makefile("rb").readline().split()[1] == b"403"


def test_allowed_hosts_add_to_loopbacks_names(tiny):
    with running_router(tiny(), "--allowed-hosts", "LLM.test", "b.test:8000") as send:
        hosts = "llm.test:8000", "b.test", "localhost", "c.test"
        assert [send("GET /cluster", host=h).status_code for h in hosts] == [200, 200, 200, 403]


def test_an_allowed_origin_gets_cors_on_the_model_routes_alone_and_still_needs_the_key(tiny):
    with running_router(tiny(), "--api-key=k", "--allowed-origins", f"{PAGE}:443/") as send:
        asks = {"access_control_request_method": "POST"}
        asks["access_control_request_headers"] = "authorization"
        allowed = send("OPTIONS /v1/completions", origin=PAGE, **asks).headers
        assert allowed["access-control-allow-origin"] == PAGE
        assert allowed["access-control-allow-headers"] == "authorization"
        assert send("OPTIONS /v1/completions", origin=FOREIGN, **asks).status_code == 403
        key = {"authorization": "Bearer k", "host": "any.test"}
        for headers, expected in ((key, 200), ({}, 401)):
            reply = send("GET /v1/models", origin=PAGE, **headers)
            assert reply.status_code == expected
            assert reply.headers["access-control-allow-origin"] == PAGE
        for route in ("GET /cluster", "POST /flush_cache"):
            assert send(route, origin=PAGE, **key).status_code == 403


def test_the_lists_come_from_repeated_flags_or_a_config_file(tmp_path):
    (config := tmp_path / "c.yaml").write_text("allowed-hosts: [a.test, '::2']")
    flags = "--allowed-origins=http://a:1", "--allowed-origins=app://b"
    router = plan_of("m", "--config", config, *flags).router
    assert router.allowed_hosts == ["a.test", "::2"]
    assert router.allowed_origins == ["http://a:1", "app://b"]


@pytest.mark.parametrize("model", ["mymodel", "My-Model-2.5"])
def test_a_list_flag_does_not_swallow_the_model_in_silence(monkeypatch, tmp_path, model):
    monkeypatch.setenv("KVRELAY_MODEL", "default")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "My-Model-2.5").mkdir()
    for later_flags in ([], ["--port", 0], ["--allowed-hosts", "b.test"]):
        with pytest.raises(ConfigError, match="If that is the model, put it before the flag"):
            plan_of("--allowed-hosts", "a.test", model, *later_flags)
    assert plan_of(model, "--allowed-hosts", "a.test", "proxy").model.model == model
    plan = plan_of("--allowed-hosts", "a.test", "b.test", "--allowed-hosts=proxy")
    assert plan.model.model == "default"
    assert plan.router.allowed_hosts == ["a.test", "b.test", "proxy"]


@pytest.mark.parametrize(
    "flag",
    [
        *("--allowed-origins=chat.test", "--allowed-origins=https://chat.test/page"),
        *("--allowed-origins=null", "--allowed-hosts=http://a.test", "--allowed-hosts=a,b"),
    ],
)
def test_a_name_that_could_never_match_is_refused(flag):
    with pytest.raises(ConfigError, match=r"is not an? (origin|host name) such as"):
        plan_of("m", flag)


@pytest.mark.parametrize(
    ("command", "flag"),
    [
        *((serve, f"--{name}") for name in ("api-key", "admin-key", "metrics-key")),
        *((serve, "--cluster-secret"), (status, "--api-key")),
    ],
)
def test_a_key_that_is_given_twice_is_an_error_that_shows_neither(command, flag):
    command.add_arguments(parser := FlagParser())
    with pytest.raises(ConfigError, match=f"{flag}: it is given twice") as raised:
        parser.parse_args([flag, "hush" * 4, flag, "hush" * 5])
    assert "hush" not in str(raised.value)
