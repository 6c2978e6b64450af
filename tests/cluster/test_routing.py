"""Routing by KV events, on two real workers of each role."""

import asyncio
import contextlib
import json
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.models import random_tokens
from tests.support.needs import need_module
from tests.support.programs import Cluster, only_error, run, tokens_of, wait_for
from tests.support.traces import chat_trace, lines_of

P = 16
PREFILLS, DECODES = ["prefill-0", "prefill-1"], ["decode-0", "decode-1"]


@pytest.fixture(scope="module")
def shared_cluster(tiny):
    settings = {
        "enable_fault_injection": True,
        "chunked_prefill_size": 64,
        "max_queued_requests": 20,
    }
    with Cluster(tiny(), **settings) as cluster:
        events = json.dumps({"format": "dynamo", "topic": "kv"})
        cluster.prefills = [
            cluster.worker("prefill", kv_events_config='{"open": true}'),
            cluster.worker("prefill", kv_events_config=events),
        ]
        cluster.decodes = [cluster.worker("decode") for _ in DECODES]
        cluster.api = cluster.route(cluster.prefills, cluster.decodes).wait_until_ready()
        cluster.log = cluster.router
        yield cluster


@pytest.fixture
def cluster(shared_cluster):
    api = shared_cluster.api
    api.flush()
    wait_for(lambda: not any(w["index"]["pages"] for w in api.workers().values()), "empty indexes")
    yield shared_cluster
    api.clear_faults(*PREFILLS, *DECODES)
    api.assert_clean()
    wait_for(lambda: indexes_equal_caches(api), "the indexes to equal the caches")
    assert "Traceback" not in shared_cluster.log.log


@pytest.fixture
def api(cluster):
    return cluster.api


@contextlib.contextmanager
def another_router(cluster, prefills=None, decodes=None, **settings):
    with Cluster(cluster.model) as own:
        prefills = cluster.prefills if prefills is None else prefills
        yield own.route(prefills, cluster.decodes if decodes is None else decodes, **settings)


def indexes_equal_caches(api):
    workers = api.workers().values()
    return all(w["index"]["pages"].get("device", 0) == w["pages"]["cached"] for w in workers)


def placement(response):
    assert response.status_code == 200, response.text
    return tuple(response.headers.get(f"x-kvrelay-{role}-worker") for role in ("prefill", "decode"))


def cached_tokens(response):
    return response.json()["usage"]["prompt_tokens_details"]["cached_tokens"]


def computed(api):
    return sum(worker["totals"]["prefill_tokens"] for worker in api.workers().values())


def test_each_chat_stays_with_its_workers_and_a_short_remainder_stays_on_decode(cluster, api):
    chats = {salt: random_tokens(10 * P, salt) for salt in "abcd"}
    homes = {salt: placement(api.post(chat, cache_salt=salt)) for salt, chat in chats.items()}
    assert {worker for home in homes.values() for worker in home} == {*PREFILLS, *DECODES}
    for salt in "cadb":
        chat = chats[salt] + random_tokens(5 * P, "next")
        response = api.post(chat, cache_salt=salt)
        assert (placement(response), cached_tokens(response)) == (homes[salt], 9 * P)
        response = api.post(chat := [*chat, 7, 7, 7], cache_salt=salt)
        assert placement(response) == (None, homes[salt][1])
        cluster.model.assert_greedy(chat, response.json()["choices"][0]["token_ids"], 8)


def test_salts_share_no_page_and_transferred_pages_are_not_cached_ones(api):
    prompt = random_tokens(10 * P + 1, "salted")
    for salt in ("one", "two", None):
        before = computed(api)
        assert set(api.overlaps(prompt, cache_salt=salt).values()) == {0}
        response = api.post(prompt, cache_salt=salt)
        assert (cached_tokens(response), computed(api) - before) == (0, 10 * P)
        assert all(placement(response))
        assert cached_tokens(api.post(prompt, cache_salt=salt)) == 10 * P
    api.arm("decode-0", "land", "corrupt")
    failovers = api.failovers()
    retried = api.post(prompt, cache_salt="retried", headers={"x-kvrelay-prefer": "decode-0"})
    assert (cached_tokens(retried), api.failovers()) == (0, failovers + 1)


def test_a_burst_with_one_prefix_is_computed_once(api):
    for worker in PREFILLS:
        api.pace(worker, 0.05)  # So that all are routed before any event is out.
    shared, before = random_tokens(30 * P, "shared"), computed(api)
    api.generate_together([shared + random_tokens(3 * P + 1, n) for n in range(8)], 1)
    assert computed(api) - before == 30 * P + 8 * 3 * P


def test_after_100_cancels_load_is_zero_and_a_burst_spreads(api):
    for worker in PREFILLS:
        api.pace(worker, 0.02)
    for wave in range(10):
        with contextlib.ExitStack() as clients:
            for n in range(10):
                clients.enter_context(api.send_raw(api.body(random_tokens(90, (wave, n)), 300)))
            time.sleep(0.02 * wave)
    api.assert_clean()
    with ThreadPoolExecutor(8) as pool:
        burst = pool.map(lambda n: placement(api.post(random_tokens(500, n), 1))[0], range(8))
        assert 3 <= list(burst).count("prefill-0") <= 5


@pytest.mark.parametrize(("action", "repair"), [("drop", "replays"), ("forget", "snapshots")])
@pytest.mark.parametrize("worker", PREFILLS)
def test_lost_events_are_made_up_for_and_then_repairs_stop(api, worker, action, repair):
    before, prompt = api.workers()[worker]["index"], random_tokens(12 * P + 1, action)
    api.arm(worker, "events", action, skip=1, times=2)  # The last two of its three chunks.
    api.post(prompt, cache_salt="s", headers={"x-kvrelay-prefer": worker})
    api.assert_clean()
    after = api.workers()[worker]["index"]
    assert (api.overlaps(prompt, cache_salt="s")[worker], after["in_sync"]) == (12 * P, True)
    assert after[repair] > before[repair]
    assert (after["snapshots"] == before["snapshots"]) == (action == "drop")
    assert placement(api.post(prompt + prompt, cache_salt="s"))[0] == worker


def test_a_second_router_learns_the_caches_and_sees_the_first_ones_load(cluster, api):
    prompt = random_tokens(20 * P + 1, "warm")
    home = placement(api.post(prompt, headers={"x-kvrelay-prefer": "prefill-1,decode-1"}))
    with another_router(cluster) as second:
        wait_for(lambda: indexes_equal_caches(second.wait_until_ready()), "the snapshots")
        assert placement(second.post(prompt + prompt)) == home == ("prefill-1", "decode-1")
        wait_for(lambda: api.overlaps(prompt + prompt)["prefill-1"] == 40 * P, "the first to hear")
        api.pace("decode-0", 0.1)
        with api.stream([1], 1000, headers={"x-kvrelay-prefer": "decode-0"}):
            assert second.workers()["decode-0"]["load"]["other_routers_tokens"] > 0
            assert {placement(second.post([n]))[1] for n in range(4)} == {"decode-1"}
        second.assert_clean()


def test_a_full_queue_sends_requests_elsewhere_and_only_then_is_it_429(api):
    def status(number):
        # All want the one worker that has the prefix. None ends before the pace is lifted.
        with api.stream(shared + random_tokens(400, number), 1) as response:
            statuses.append((response.status_code, response.headers.get("retry-after")))
            response.read()

    shared, statuses = random_tokens(200, "queue"), []
    api.post(shared)
    for worker in PREFILLS:
        api.pace(worker, 0.7)
    with ThreadPoolExecutor(48) as pool:
        sent = pool.map(status, range(48))
        wait_for(lambda: len(statuses) == 48, "every answer to begin")
        api.clear_faults(*PREFILLS)
        list(sent)
    assert set(statuses) == {(200, None), (429, "1")}
    assert statuses.count((200, None)) >= 40, "it gave up while other workers had room"


def test_workers_join_leave_and_drain_by_the_cli(cluster, api):
    def operate(*arguments):
        return run("kvrelay-router", *arguments, "--url", second.url, "--admin-key", "sesame")

    settings = {"admin_key": "sesame", "drain_timeout": 60, "max_concurrent_requests": 1}
    with another_router(cluster, [], [], **settings) as second:
        assert "none has been added" in second.post([1]).text
        address = cluster.decodes[0].address
        assert "needs the router's --admin-key" in only_error(
            run("kvrelay-router", "workers", "add", "decode", address, "--url", second.url)
        )
        assert "is a decode worker" in only_error(operate("workers", "add", "prefill", address))
        assert "decode-0" in operate("workers", "add", "decode", address).stdout
        assert "is already decode-0" in only_error(operate("workers", "add", "decode", address))
        api.pace("decode-0", 0.05)
        with second.wait_until_ready().stream([1], 1000) as stream, ThreadPoolExecutor() as pool:
            assert "--max-concurrent-requests" in second.post([2]).text
            operate("workers", "add", "decode", cluster.decodes[1].address).check_returncode()
            removal = pool.submit(operate, "workers", "remove", address)
            second.wait_for_state("decode-0", "draining")
            api.clear_faults("decode-0")
            cluster.model.assert_greedy([1], tokens_of(stream.iter_lines()), 1000)
            assert (removal.result().stdout, second.failovers()) == ("removed decode-0\n", 0)
        listed = json.loads(operate("workers", "list", "--json").stdout)["workers"]
        assert [worker["id"] for worker in listed] == ["decode-1"]
        assert "The workers are: decode-1" in only_error(operate("workers", "remove", "decode-0"))

        assert "decode-1 is drained" in run("kvrelay", "drain", "decode-1", "--url", api.url).stdout
        assert second.workers()["decode-1"]["state"] == "draining"
        assert {placement(api.post([n]))[1] for n in range(4)} == {"decode-0"}
        run("kvrelay", "drain", "decode-1", "--undo", "--url", api.url).check_returncode()
        assert placement(second.post([1]))[1] == "decode-1"

        assert "give --force" in only_error(operate("workers", "remove", "decode-1"))
        assert operate("workers", "remove", "decode-1", "--force").stdout == "removed decode-1\n"


def test_the_last_decode_worker_is_drained_only_by_force(api):
    def drain(worker, **body):
        return api.http.post(f"/workers/{worker}/drain", json=body)

    with ThreadPoolExecutor() as pool:
        statuses = [reply.status_code for reply in pool.map(drain, DECODES)]
    assert sorted(statuses) == [200, 400]
    command = "kvrelay", "drain", (last := DECODES[statuses.index(400)]), "--url", api.url
    assert f"{last} is the last decode worker that is ready" in only_error(run(*command))
    assert placement(api.post([1]))[1] == last
    assert f"{last} is drained" in run(*command, "--force").stdout
    for worker in DECODES:
        assert drain(worker, undo=True).json()["worker"]["state"] == "ready"


def test_explain_shows_overlap_load_and_cost_and_flush_cache_ends_the_overlap(api):
    text = "A prompt that is long enough to go to a prefill worker."
    prefill, decode = placement(api.post(text))
    shown = run("kvrelay-router", "explain", text, "--url", api.url).stdout
    rows = {line.split()[0]: line.split()[2:] for line in shown.splitlines()}
    missing = len(text) - 1 - 3 * P
    assert rows[prefill][:4] + rows[prefill][5:] == ["48", "device", str(missing), "0"]
    assert (rows[decode][-1], "would do the prefill itself" in shown) == ("chosen", True)
    longer = api.http.post("/explain", json={"prompt": text * 2}).json()["workers"]
    assert {row["id"] for row in longer if row["chosen"]} == {prefill, decode}
    [other] = set(PREFILLS) - {prefill}
    assert int(rows[other][4]) > int(rows[prefill][4])
    assert run("kvrelay", "flush-cache", prefill, "--url", api.url).stdout == f"flushed {prefill}\n"
    wait_for(lambda: api.overlaps(text)[prefill] == 0, "the flush to be heard of")
    assert api.overlaps(text)[decode] == 3 * P


@pytest.mark.parametrize(
    ("path", "body", "status", "message"),
    [
        ("/workers", {"role": "decode", "address": "nowhere"}, 400, "not HOST:PORT"),
        ("/workers", {"role": "cook", "address": "127.0.0.1:1"}, 400, "role: "),
        ("/workers/decode-9/drain", {}, 404, "there is no worker 'decode-9'"),
        ("/workers/decode-0/drain", {"timeout": 1}, 400, "timeout: Extra inputs"),
        ("/workers/decode-0/faults", {"point": "land", "action": "kill"}, 400, "land can"),
        ("/explain", {}, 400, "prompt: Field required"),
        ("/scale", {"decode": 3}, 400, "only `kvrelay serve` starts workers"),
    ],
)
def test_a_bad_admin_call_names_the_cause(shared_cluster, path, body, status, message):
    http = shared_cluster.api.http
    response = http.post(path, json=body)
    assert (response.status_code, message in response.text) == (status, True), response.text
    assert http.post(path, json=body, headers={"origin": "http://127.0.0.1"}).status_code == 403


def test_dynamos_indexer_reads_a_live_workers_stream(cluster, api):
    need_module("dynamo", "conformance")
    from dynamo._core import SelectionService

    async def converges(service, prompt, salt, pages):
        request = {"model_name": "m", "token_ids": prompt, **({"cache_salt": salt} if salt else {})}
        for _ in range(300):
            workers = (await service.overlap_scores(request))["workers"]
            if [worker["device_blocks"] for worker in workers] == [pages]:
                return True
            await asyncio.sleep(0.1)
        return False

    async def check(worker):
        service, stream = SelectionService(indexer_threads=1), api.workers()[worker]["kv_events"]
        try:
            described = {"worker_id": 1, "model_name": "m", "endpoint": api.url, "block_size": P}
            described["kv_events_endpoints"] = {0: stream["endpoint"]}
            await service.upsert_worker(described | {"replay_endpoint": stream["replay_endpoint"]})
            await asyncio.sleep(1)  # For its subscription.
            prompt, prefer = random_tokens(10 * P + 1, "dynamo"), {"x-kvrelay-prefer": worker}
            api.post(prompt, headers=prefer)
            api.post(prompt[: 6 * P + 1], cache_salt="tenant", headers=prefer)
            assert await converges(service, prompt, None, 10)
            assert await converges(service, prompt[: 4 * P] + [0] * 2 * P, None, 4)
            assert await converges(service, prompt, "tenant", 6)
            api.flush()
            assert await converges(service, prompt, None, 0)
        finally:
            service.shutdown()

    for worker in PREFILLS:  # One has each format.
        asyncio.run(check(worker))


@pytest.mark.slow
def test_bench_replays_a_trace_and_calibrates_the_simulator(cluster, api, tmp_path):
    (trace := tmp_path / "trace").write_text(lines_of(chat_trace(num_chats=4, turns=4)))
    replay = ["--trace", trace, "--speed", 100, "--block-tokens", 32, "--concurrency", 1, "--json"]
    report = json.loads(run("kvrelay", "bench", "--url", api.url, *replay).stdout)
    assert (report["requests"], report["failed"]) == (16, 0)
    assert 0.5 < report["hit_rate"] < 0.67  # An endless cache finds 63 of its 96 blocks.

    calibrate = ["--calibrate", costs := tmp_path / "costs.json", "--input-tokens", 256]
    assert "with only one" in only_error(run("kvrelay", "bench", "--url", api.url, *calibrate))
    api.pace("decode-0", 0.02)
    with another_router(cluster, decodes=cluster.decodes[:1]) as second:
        result = run("kvrelay", "bench", "--url", second.wait_until_ready().url, *calibrate)
    assert result.returncode == 0, result.stderr
    simulated = run("kvrelay", "simulate", trace, "--costs", costs, "--ratios", "1:1", "--json")
    assert json.loads(simulated.stdout)["token_gap_mean_s"] > 0.015
