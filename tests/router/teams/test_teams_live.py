"""Teams on a real router and decode worker, through all the APIs."""

import contextlib
import re

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.programs import Cluster, served, wait_for

FILE = """
own: {key: key-own}
other: {key: key-other}
left: {key: key-left, shared-cache: both}
right: {key: key-right, shared-cache: both}
narrow: {key: key-narrow, max-concurrent-requests: 1}
metered: {key: key-metered, tokens-per-minute: 10}
counted: {key: key-counted}
"""
MAX_REQUESTS = 4
HI = [{"role": "user", "content": "Hi"}]
BODIES = {
    "/v1/completions": {"prompt": "Hi", "max_tokens": 2},
    "/v1/chat/completions": {"messages": HI, "max_tokens": 2},
    "/v1/responses": {"input": "Hi", "max_output_tokens": 2},
    "/v1/messages": {"messages": HI, "max_tokens": 2},
}


def key(team):
    return {"authorization": f"Bearer key-{team}"}


@pytest.fixture(scope="module")
def keys_file(tmp_path_factory):
    (path := tmp_path_factory.mktemp("keys") / "keys.yaml").write_text(FILE)
    return path


@pytest.fixture(scope="module")
def cluster(tiny, keys_file):
    with Cluster(tiny(), enable_fault_injection=True) as cluster:
        settings = {"api_key": "key-default", "api_keys_file": keys_file, "log_requests": True}
        settings |= {"max_concurrent_requests": MAX_REQUESTS, "served_model_name": "tiny"}
        cluster.decode = cluster.worker("decode")
        cluster.api = cluster.route([], [cluster.decode], failover_timeout=0, **settings)
        cluster.api.wait_until_ready()
        yield cluster


@pytest.fixture
def api(cluster):
    yield cluster.api
    assert not re.search("Traceback|key-[a-z]", cluster.router.log)


@contextlib.contextmanager
def streaming(api, *teams, headers=None):
    """Each team holds one stream during the block, and then leaves."""
    api.pace("decode-0", 0.05)
    with contextlib.ExitStack() as stack:
        streams = []
        for team in teams:
            reply = stack.enter_context(
                api.stream([1, 2, 3], 400, headers=key(team) | (headers or {}))
            )
            assert reply.status_code == 200
            streams.append(lines := reply.iter_lines())
            next(lines)
        yield streams


def settle(api):
    api.clear_faults("decode-0")
    api.assert_clean()


def samples(api, team="default"):
    text = api.http.get("/metrics", headers=key(team)).text
    return [each for family in text_string_to_metric_families(text) for each in family.samples]


def total(api, name, **labels):
    named = [each for each in samples(api) if each.name == f"kvrelay_{name}"]
    return sum(each.value for each in named if labels.items() <= each.labels.items())


def tokens(api, team):
    return [total(api, "tokens_total", team=team, kind=k) for k in ("prompt", "cached", "output")]


def cached(api, team, prompt, **fields):
    usage = api.post(prompt, 1, headers=key(team), **fields).json()["usage"]
    return usage["prompt_tokens_details"]["cached_tokens"]


def test_teams_share_cached_pages_only_if_the_file_says_so(api):
    prompt = list(range(33))
    teams = ["own", "own", "other", "left", "right"]
    assert [cached(api, team, prompt) for team in teams] == [0, 32, 0, 0, 32]
    assert cached(api, "own", prompt, cache_salt="s") == 0
    for team in ("default", "other"):
        assert cached(api, team, prompt, cache_salt="kvrelay-team:own:own/") == 0
    overlaps = [api.overlaps(prompt, team=team)["decode-0"] for team in ("own", "narrow", None)]
    assert overlaps == [32, 0, 0]


def test_each_api_refuses_a_team_past_its_concurrent_requests(api):
    with streaming(api, "narrow"):
        for path, body in BODIES.items():
            refusal = api.http.post(path, json=body | {"stream": True}, headers=key("narrow"))
            assert (refusal.status_code, refusal.headers["retry-after"]) == (429, "1")
            assert refusal.json()["error"]["type"] == "rate_limit_error"
        assert total(api, "team_requests_in_flight", team="narrow") == 1
    settle(api)
    assert total(api, "requests_total", team="narrow", team_limit="max-concurrent-requests") == 4
    for path, body in BODIES.items():
        assert api.http.post(path, json=body | {"priority": 3}, headers=key("narrow")).is_success


def test_each_api_refuses_a_team_whose_output_used_up_its_tokens(api):
    assert api.post([1], 100, headers=key("metered")).status_code == 200
    for path, body in BODIES.items():
        refusal = api.http.post(path, json=body | {"stream": True}, headers=key("metered"))
        assert refusal.status_code == 429
        assert 60 < int(refusal.headers["retry-after"]) <= 606
    assert total(api, "requests_total", team="metered", team_limit="tokens-per-minute") == 4
    assert tokens(api, "metered") == [1, 0, 100]


def test_a_team_gets_into_a_router_that_another_has_filled(api):
    with streaming(api, *["own"] * MAX_REQUESTS):
        assert api.post([1], 1, headers=key("own")).status_code == 429
        assert api.post([1], 1, headers=key("other")).status_code == 200
    settle(api)
    assert total(api, "requests_total", team="own", status="429", team_limit="") == 1


def test_tokens_are_counted_by_team_and_shown_to_no_other_team(cluster, api):
    for name in ("cold", "warm"):
        api.post([7] * 20, 3, headers=key("counted") | {"x-request-id": name})
    assert tokens(api, "counted") == [40, 16, 6]
    line = "request warm: status=200 prompt_tokens=20 cached_tokens=16 output_tokens=3 "
    cluster.router.wait_for_log(f"{line}.* team=counted\n")
    seen = samples(api, "other")
    assert {each.labels["team"] for each in seen if "team" in each.labels} == {"other"}
    assert {s.labels["model_name"] for s in seen if s.name.startswith("kvrelay_")} == {"tiny"}
    for path in ("/cluster", "/cluster/summary"):
        assert "counted" not in api.http.get(path, headers=key("other")).raise_for_status().text


def test_a_client_that_leaves_before_its_first_token_has_used_its_prompt(cluster, api):
    api.arm("decode-0", "step", "delay", times=3, delay_s=1)
    with api.stream([9] * 7, 5, headers=key("left") | {"x-request-id": "early"}) as reply:
        assert reply.status_code == 200
    cluster.router.wait_for_log("request early: status=499 prompt_tokens=7 .* team=left")
    settle(api)


def test_a_stream_that_is_cancelled_or_fails_midway_is_counted(cluster, api):
    counts = r"prompt_tokens=3 cached_tokens=0 output_tokens=([1-9]\d*) .* team=right"
    before = tokens(api, "right")
    with streaming(api, "right", headers={"x-request-id": "gone"}):
        pass
    gone = cluster.router.wait_for_log(f"request gone: status=499 {counts}")
    with streaming(api, "right", headers={"x-request-id": "lost"}) as [lines]:
        cluster.decode.kill()  # So this test must be the last that uses the cluster.
        assert any('"error"' in line for line in lines)
    lost = cluster.router.wait_for_log(f"request lost: status=503 {counts}")
    output = before[2] + int(gone[1]) + int(lost[1])
    assert tokens(api, "right") == [before[0] + 6, before[1], output]


@pytest.mark.slow
def test_stored_pages_stay_with_their_team(tiny, keys_file, tmp_path):
    with Cluster(tiny(), storage_cache=tmp_path) as cluster:
        settings = {"api_key": "key-default", "api_keys_file": keys_file}
        api = cluster.route([], [cluster.worker("decode")], **settings).wait_until_ready()
        prompt = list(range(200))
        cached(api, "own", prompt)
        api.flush()
        teams = ["other", "default", "own"]
        assert [cached(api, team, prompt) for team in teams] == [0, 0, 192]
        assert api.total("decode-0", "hit_tokens")["storage"] == 192


@pytest.mark.slow
def test_a_router_actor_follows_the_file(tiny, tmp_path):
    (path := tmp_path / "keys.yaml").write_text(FILE)
    flags = "--prefill", 0, "--routers", 1, "--max-total-tokens", 4096, "--api-keys-file", path
    with served(tiny().folder, *flags) as (_, api):
        assert [api.post([1], headers=key(t)).status_code for t in ("own", "new")] == [200, 401]
        path.write_text("new: {key: key-new}")
        wait_for(lambda: api.post([1], headers=key("new")).is_success, "the new key")
        assert api.post([1], headers=key("own")).status_code == 401
