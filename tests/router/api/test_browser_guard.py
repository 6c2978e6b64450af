"""A web page cannot drive a router, unless the operator names the page."""

import socket

import pytest

from kvrelay.cli.commands import serve, status
from kvrelay.common.config.flags import FlagParser
from kvrelay.common.errors import ConfigError
from tests.support.lone_router import plan_of, running_router

PAGE, FOREIGN = "https://chat.test", "https://foreign.test"
ROUTES = [
    *("POST /v1/completions", "GET /v1/models", "POST /flush_cache", "GET /cluster"),
    *("GET /holdings", "GET /metrics"),
]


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


@pytest.fixture(scope="module")
def open_to_a_page(tiny):
    with running_router(tiny(), "--api-key=k", "--admin-key=a", "--allowed-origins", PAGE) as send:
        yield send


@pytest.mark.parametrize(
    "path",
    ["/v1/responses", "/v1/messages", "/v1/messages/count_tokens", "/tokenize", "/detokenize"],
)
def test_every_model_route_has_cors_and_needs_the_api_key(open_to_a_page, path):
    names = "x-api-key, anthropic-version, anthropic-beta, x-stainless-lang, content-type"
    asks = {"access_control_request_method": "POST", "access_control_request_headers": names}
    allowed = open_to_a_page(f"OPTIONS {path}", origin=PAGE, **asks)
    assert (allowed.status_code, allowed.headers["access-control-allow-headers"]) == (200, names)
    assert open_to_a_page(f"POST {path}", origin=FOREIGN, x_api_key="k").status_code == 403
    for key, expected in (("k", 400), ("a", 401), ("", 401)):  # 400 is for the missing body.
        reply = open_to_a_page(f"POST {path}", origin=PAGE, x_api_key=key)
        assert reply.status_code == expected
        assert reply.headers["access-control-allow-origin"] == PAGE


def test_a_route_that_does_not_exist_is_a_404_for_whoever_has_a_key(open_to_a_page):
    for route in ("POST /generate", "GET /api/tags", "POST /chat/completions"):
        codes = [open_to_a_page(route, authorization=f"Bearer {key}").status_code for key in "kax"]
        assert codes == [404, 404, 401]
    for route in ("POST /flush_cache", "GET /flush_cache", "DELETE /workers/decode-0"):
        assert open_to_a_page(route, authorization="Bearer k").status_code == 401


def test_probes_may_use_head(open_to_a_page):
    assert open_to_a_page("HEAD /health").status_code == 200
    assert open_to_a_page("HEAD /ready").status_code == 503  # It has no workers.
    for path in ("/v1/models", "/metrics", "/cluster"):
        reply = open_to_a_page(f"HEAD {path}", authorization="Bearer k")
        assert (reply.status_code, reply.content) == (200, b"")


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
