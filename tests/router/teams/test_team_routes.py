"""Which routes a team's key opens, on a router that has no workers."""

import pytest

from kvrelay.common.config.exposure import check_router
from kvrelay.common.config.settings import AccessSettings, RouterSettings
from kvrelay.common.errors import ConfigError
from tests.support.lone_router import running_router
from tests.support.programs import wait_for

FILE = "a: {key: key-a, tokens-per-minute: 5}\nb: {key: key-b}\n"
ADMIN = ["GET /holdings", "POST /explain", "POST /flush_cache", "POST /rollout", "POST /scale"]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    (path := tmp_path_factory.mktemp("keys") / "keys.yaml").write_text(FILE)
    return path


@pytest.fixture(scope="module")
def ask(tiny, path):
    with running_router(tiny(), "--api-keys-file", path, "--failover-timeout", 0) as ask:
        yield ask


def test_the_file_alone_closes_every_route_that_has_data(ask):
    for route in ("GET /v1/models", "GET /cluster", "GET /cluster/summary", "GET /metrics"):
        for headers in ({}, {"authorization": "Bearer key-"}, {"authorization": "Basic key-a"}):
            refusal = ask(route, **headers)
            assert refusal.json()["error"]["message"] == "this route needs a team's key"
        assert ask(route, authorization="Bearer key-a").status_code == 200
        assert ask(route, x_api_key="key-b", authorization="Bearer other").status_code == 200
    assert [ask(route).status_code for route in ("GET /", "GET /health")] == [200, 200]
    assert ask("GET /ready").json()["error"]["message"] == "not ready; see /cluster"
    assert ask("GET /v1/models", host="llm.example.com", x_api_key="key-a").status_code == 200


@pytest.mark.parametrize("route", ADMIN)
def test_a_teams_key_opens_no_admin_route_even_on_the_routers_host(ask, route):
    refusal = ask(route, {}, authorization="Bearer key-a")
    assert (refusal.status_code, "--admin-key" in refusal.text) == (401, True)


def test_the_api_key_beside_the_file_is_still_the_operators(tiny, path):
    with running_router(tiny(), "--api-keys-file", path, "--api-key", "key-api") as ask:
        statuses = [ask("GET /holdings", x_api_key=k).status_code for k in ("key-api", "key-a")]
        assert statuses == [200, 401]
        assert 'team="b"' in ask("GET /metrics", x_api_key="key-api").text


def test_a_request_that_no_worker_took_costs_no_tokens(ask):
    for _ in range(2):
        assert (
            ask("POST /v1/completions", {"prompt": [1] * 5}, x_api_key="key-a").status_code == 503
        )


def test_a_running_router_follows_the_file(ask, path):
    path.write_text("a: [")
    broken = 'kvrelay_api_keys_file_broken{model_name="'

    def is_broken():
        lines = ask("GET /metrics", x_api_key="key-a").text.splitlines()
        return [line.split()[-1] for line in lines if line.startswith(broken)] == ["1.0"]

    wait_for(is_broken, "the router to see the broken file")
    path.write_text(FILE + "c: {key: key-c}\n")
    wait_for(lambda: ask("GET /v1/models", x_api_key="key-c").is_success, "the new key")
    assert not is_broken()


def test_the_file_counts_as_a_key_beyond_loopback():
    check_router("::", RouterSettings(api_keys_file="f", allow_plaintext=True), AccessSettings())
    with pytest.raises(ConfigError, match="could use the model"):
        check_router("::", RouterSettings(allow_plaintext=True), AccessSettings())
