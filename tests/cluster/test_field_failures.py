"""Ways in which split serving has broken for others, on real processes and every backend."""

import contextlib
import functools
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support.marks import quick_only_for, slow
from tests.support.models import random_tokens
from tests.support.pair import BACKENDS, ONE_SIDED, need_backend
from tests.support.programs import Cluster, arm, state_of, wait_for

P, POOL = 16, 512


# A one-sided backend has the most ways to fail.
@pytest.fixture(scope="module", params=quick_only_for(["mooncake"], BACKENDS))
def shared_cluster(request, tiny):
    need_backend(request.param)
    settings = {
        "max_total_tokens": POOL,
        "chunked_prefill_size": 64,
        "enable_fault_injection": True,
    }
    with Cluster(tiny(), transfer_backend=request.param, **settings) as cluster:
        cluster.backend, cluster.api = request.param, cluster.split()
        yield cluster


@pytest.fixture
def cluster(shared_cluster):
    api = shared_cluster.api
    wait_for(lambda: {w["state"] for w in api.workers().values()} == {"ready"}, "both workers")
    api.flush()
    yield shared_cluster
    api.assert_clean()


def decode_state(cluster):
    """Straight from the worker, since the router's `/cluster` waits for a paused one."""
    return state_of(cluster.decode)


def fire(cluster, worker, point, action, trigger, **options):
    """Arms a fault, calls `trigger`, and returns its result once the fault has fired."""
    name = f"{point}:{action}"
    before = state_of(worker).faults_fired[name]
    arm(worker, point, action, **options)
    result = trigger()
    wait_for(lambda: state_of(worker).faults_fired[name] > before, f"{name} to fire")
    return result


def assert_served_split(cluster, seed, length=100):
    prompt, before = random_tokens(length, seed), decode_state(cluster).totals.received_tokens
    cluster.model.assert_greedy(prompt, cluster.api.generate(prompt), 8)
    received = decode_state(cluster).totals.received_tokens[cluster.backend]
    assert received == before[cluster.backend] + length - 1
    return prompt


def assert_cached_and_right(cluster, prompt):
    reply = cluster.api.post(prompt).json()
    assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == (len(prompt) - 1) // P * P
    cluster.model.assert_greedy(prompt, reply["choices"][0]["token_ids"], 8)


def start_held_up(cluster, seed, delay_s):
    """A request whose first write has begun, and is held up."""
    body = cluster.api.body(random_tokens(200, seed), 8)
    send = lambda: cluster.api.send_raw(body)  # noqa: E731
    return fire(cluster, cluster.prefill, "write", "delay", send, delay_s=delay_s)


def test_an_aborted_requests_late_write_does_not_garble_the_next(cluster):
    start_held_up(cluster, "aborted", 1).close()
    if cluster.backend in ONE_SIDED:
        wait_for(lambda: decode_state(cluster).pages.quarantined, "the quarantine")
    # Decode fills these pages itself: a transfer would queue behind the late write, and mend them.
    victim = [7, *cluster.api.generate([7], POOL - 4 * P)]
    assert_served_split(cluster, "after the late write", P)
    assert_cached_and_right(cluster, victim)


@pytest.mark.slow
def test_a_request_for_a_paused_prefill_worker_is_served_all_the_same(cluster):
    before, prompt = decode_state(cluster).totals.failed_transfers, random_tokens(100, "frozen")
    cluster.prefill.process.send_signal(signal.SIGSTOP)
    try:
        cluster.model.assert_greedy(prompt, cluster.api.generate(prompt), 8)
    finally:
        cluster.prefill.process.send_signal(signal.SIGCONT)
    assert decode_state(cluster).totals.failed_transfers > before
    assert "prefill-0 is dead or cut off" in decode_state(cluster).last_error


def test_a_paused_sender_that_wakes_does_not_garble_reused_pages(cluster):
    before = decode_state(cluster).totals.failed_transfers
    with start_held_up(cluster, "paused", 1):
        cluster.prefill.process.send_signal(signal.SIGSTOP)
        wait_for(lambda: decode_state(cluster).totals.failed_transfers > before, "the failure")
    assert "answers no heartbeat" in decode_state(cluster).last_error
    wait_for(lambda: cluster.api.workers()["prefill-0"]["state"] == "unreachable", "the router")
    cluster.api.flush()  # So the pages have come back while the sender is still paused.
    cluster.api.generate(victim := random_tokens(POOL - 4 * P + 1, "victim"))
    cluster.prefill.process.send_signal(signal.SIGCONT)
    wait_for(lambda: cluster.api.workers()["prefill-0"]["state"] == "ready", "the sender")
    assert_served_split(cluster, "after the late write", P)
    assert_cached_and_right(cluster, victim)


@pytest.mark.slow
def test_a_paused_receiver_fails_its_rooms_and_serves_again(cluster):
    before = state_of(cluster.prefill).totals.failed_transfers
    with start_held_up(cluster, "receiver paused", 0.5):
        cluster.decode.process.send_signal(signal.SIGSTOP)
        wait_for(lambda: state_of(cluster.prefill).totals.failed_transfers > before, "the failure")
        wait_for(lambda: not state_of(cluster.prefill).pages.held, "prefill's pages")
    cluster.decode.process.send_signal(signal.SIGCONT)
    cluster.api.wait_until_ready().flush()
    assert_cached_and_right(cluster, assert_served_split(cluster, "woken", POOL - 8))


def test_clients_that_leave_at_every_stage_strand_nothing(cluster):
    api = cluster.api

    def send_ten(clients, wave):
        for i in range(10):
            body = api.body(random_tokens(150, (wave, i)), 300, stream=True)
            clients.enter_context(api.send_raw(body))

    # When a wave leaves, one is in a write and the rest queue. In the later ones, some stream.
    for wave in range(5):
        with contextlib.ExitStack() as clients:
            send = functools.partial(send_ten, clients, wave)
            fire(cluster, cluster.prefill, "write", "delay", send, delay_s=0.1)
            time.sleep(0.1 * wave)
    api.flush()
    assert_served_split(cluster, "pool-sized", POOL - 8)


@pytest.mark.parametrize(
    ("role", "point", "action"), [("prefill", "write", "fail"), ("decode", "land", "corrupt")]
)
def test_one_bad_transfer_is_retried_and_does_not_stick(cluster, role, point, action):
    # The other worker may hear of the cancelled call first, and then counts no failure.
    worker = getattr(cluster, role)
    before, prompt = state_of(worker).totals.failed_transfers, random_tokens(100, action)
    output = fire(cluster, worker, point, action, lambda: cluster.api.generate(prompt))
    cluster.model.assert_greedy(prompt, output, 8)
    for seed in range(20):
        assert_served_split(cluster, (action, seed), 40)
    assert state_of(worker).totals.failed_transfers == before + 1


@pytest.mark.slow
def test_a_page_aligned_prompt_repeated_leaks_nothing(cluster):
    prompt = random_tokens(4 * P, "aligned")
    outputs = {tuple(cluster.api.generate(prompt, 2)) for _ in range(200)}
    assert len(outputs) == 1
    cluster.model.assert_greedy(prompt, outputs.pop(), 2)


@pytest.mark.parametrize("count", [200, slow(5000)])
def test_many_short_requests_leave_sockets_threads_and_rooms_flat(cluster, count):
    programs = (cluster.prefill, cluster.decode, cluster.router)
    processes = [psutil.Process(program.process.pid) for program in programs]

    def run(seeds):
        with ThreadPoolExecutor(16) as pool:
            list(pool.map(lambda seed: cluster.api.generate(random_tokens(5, seed), 1), seeds))
        cluster.api.assert_clean()
        return [
            count for process in processes for count in (process.num_fds(), process.num_threads())
        ]

    before, totals = run(range(-300, 0)), decode_state(cluster).totals
    after, totals_after = run(range(count)), decode_state(cluster).totals
    assert (
        totals_after.received_tokens[cluster.backend]
        == totals.received_tokens[cluster.backend] + 4 * count
    )
    assert totals_after.failed_transfers == totals.failed_transfers
    # Pools of threads and connections may still grow to their bounds, but not with the requests.
    assert all(late <= early + 8 for early, late in zip(before, after, strict=True)), (
        before,
        after,
    )


@pytest.mark.slow
@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_a_worker_killed_in_a_transfer_leaves_the_other_clean_and_restarts_in_place(cluster, role):
    prompt, victim = random_tokens(200, role), getattr(cluster, role)
    with ThreadPoolExecutor() as pool:
        send = lambda: pool.submit(cluster.api.post, prompt)  # noqa: E731
        pending = fire(cluster, cluster.prefill, "write", "delay", send, delay_s=1)
        victim.kill()
        survivor = cluster.decode if role == "prefill" else cluster.prefill
        if role == "prefill":
            pending.result()  # Decode does the prefill. Without decode, the request has to wait.
        wait_for(lambda: not (state := state_of(survivor)).pages.held + state.rooms, "its pages")
        port = victim.address.rpartition(":")[2]
        setattr(cluster, role, cluster.worker(role, port=port, max_local_prefill_tokens=0))
        cluster.model.assert_greedy(prompt, pending.result().json()["choices"][0]["token_ids"], 8)
    cluster.api.assert_clean()
    wait_for(lambda: cluster.api.workers()[f"{role}-0"]["restarts"], "the restart")
    assert_served_split(cluster, ("restarted", role))
