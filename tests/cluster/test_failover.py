"""Requests outlive workers that die, hang, drain and restart."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.engines import generate, make_engine
from tests.support.marks import slow
from tests.support.models import byte_tokenizer, random_tokens
from tests.support.programs import Cluster, chunks_of, run, state_of, tokens_of, wait_for

DECODES = ["decode-0", "decode-1"]
ON_FIRST = {"x-kvrelay-prefer": "decode-0"}
SAMPLED = {"temperature": 1, "seed": 7, "stream_options": {"include_usage": True}}
PENALTIES = {"frequency_penalty": 0.7, "presence_penalty": 0.4, "repetition_penalty": 1.2}


class Pool(Cluster):
    def program(self, name):
        return self.programs[name]

    def revive(self):
        """Starts every dead worker again, at its old address."""
        dead = {n: p for n, p in self.programs.items() if p.process.poll() is not None}
        before = self.api.workers()
        for name, old in dead.items():
            port = old.address.rpartition(":")[2]
            self.programs[name] = self.worker(name.partition("-")[0], port=port)
        wait_for(
            lambda: all(
                worker["state"] == "ready"
                and (name not in dead or worker["incarnation"] != before[name]["incarnation"])
                for name, worker in self.api.workers().items()
            ),
            "every worker",
        )


@pytest.fixture(scope="module")
def pool(tiny):
    model = tiny(max_position_embeddings=60_000)
    with Pool(model, enable_fault_injection=True, chunked_prefill_size=64) as pool:
        workers = [pool.worker(role) for role in ("prefill", "decode", "decode")]
        pool.programs = dict(zip(["prefill-0", *DECODES], workers, strict=True))
        pool.api = pool.route(workers[:1], workers[1:]).wait_until_ready()
        pool.main_router = pool.router
        yield pool


@pytest.fixture
def api(pool):
    pool.revive()
    yield pool.api
    pool.api.clear_faults(*(n for n, p in pool.programs.items() if p.process.poll() is None))
    pool.api.assert_clean()
    assert "Traceback" not in pool.main_router.log


def streamed(api, prompt, max_tokens, **fields):
    """Its text, tokens, finish reason and usage."""
    with api.stream(prompt, max_tokens, headers=ON_FIRST, **fields) as response:
        lines = list(response.iter_lines())
    *chunks, last = chunks_of(lines)
    assert "usage" in last, last
    choices = [chunk["choices"][0] for chunk in chunks]
    text = "".join(choice["text"] for choice in choices)
    return text, tokens_of(lines), choices[-1]["finish_reason"], last["usage"]


def halfway_through_a_character(tokens):
    """How many tokens end with the first byte of a character that the next one completes."""
    decode = byte_tokenizer().decode
    return next(
        at
        for at in range(40, len(tokens))
        if len(character := decode(tokens[at - 1 : at + 1])) == 1 and character > "\x7f"
        if character != "\ufffd"
    )


def test_a_stream_moves_with_its_seed_penalties_half_a_character_and_half_a_stop_string(api, pool):
    prompt, fields = random_tokens(100, "moved"), SAMPLED | PENALTIES
    _, tokens, *_ = streamed(api, prompt, 400, cache_salt="a", **fields)
    assert tokens != streamed(api, prompt, 400, cache_salt="a", **SAMPLED)[1]
    cut = halfway_through_a_character(tokens)
    decode = byte_tokenizer().decode
    # This stop string has begun when the worker dies, and ends with that character.
    stop = decode(tokens[: cut + 1])[-3:]
    for salt, stops in (("b", []), ("c", [stop])):
        pool.revive()
        expected = streamed(api, prompt, 400, cache_salt=f"{salt}1", stop=stops, **fields)
        assert (len(expected[1]), expected[2]) == ((cut + 1, "stop") if stops else (400, "length"))
        api.assert_clean()
        with ThreadPoolExecutor() as threads:
            api.arm("decode-0", "step", "delay", skip=cut, delay_s=300)
            failovers = api.failovers()
            moved = threads.submit(
                streamed, api, prompt, 400, cache_salt=f"{salt}2", stop=stops, **fields
            )
            wait_for(lambda: api.workers()["decode-0"]["faults_fired"], "the cut")
            pool.program("decode-0").kill()
            assert (moved.result(), api.failovers()) == (expected, failovers + 1)


def test_a_stream_moves_between_workers_that_both_accept_drafts(api, pool, tiny):
    # The bias leaves two likely tokens, one of them rare, so that the text repeats itself.
    prompt, bias = random_tokens(40, "drafts"), {97: 100.0, 98: 94.0}
    plain = make_engine(tiny(max_position_embeddings=60_000), speculative_algorithm="off")
    how = {"temperature": 2, "seed": 7}
    (expected,) = generate(plain, [prompt], 300, logit_bias=tuple(bias.items()), **how)
    assert set(expected) == set(bias)

    def accepted(name):
        return api.workers()[name]["totals"]["accepted_tokens"]

    before, failovers = {name: accepted(name) for name in DECODES}, api.failovers()
    with ThreadPoolExecutor() as threads:
        api.arm("decode-0", "step", "delay", skip=150, delay_s=300)
        moved = threads.submit(streamed, api, prompt, 300, logit_bias=bias, **SAMPLED | how)
        wait_for(lambda: api.workers()["decode-0"]["faults_fired"], "the cut")
        wait_for(lambda: accepted("decode-0") > before["decode-0"], "drafts before the cut")
        pool.program("decode-0").kill()
        assert (moved.result()[1], api.failovers()) == (expected, failovers + 1)
    wait_for(lambda: accepted("decode-1") > before["decode-1"], "drafts after the cut")
    status = run("kvrelay", "status", "--url", api.url).stdout
    assert f"decode-1: accepted {accepted('decode-1')} of " in status


@pytest.mark.slow
def test_queued_requests_outlive_the_only_prefill_worker_and_it_returns_without_credit(api, pool):
    api.generate(warm := random_tokens(100, "warm"))
    assert api.overlaps(warm)["prefill-0"] == 96
    prompts = [random_tokens(300, seed) for seed in range(6)]
    api.pace("prefill-0", 0.5)
    with ThreadPoolExecutor() as threads:
        outputs = threads.submit(api.generate_together, prompts, 8)
        wait_for(lambda: api.workers()["prefill-0"]["waiting"] >= 4, "a queue")
        pool.program("prefill-0").kill()
        for prompt, output in zip(prompts, outputs.result(), strict=True):
            pool.model.assert_greedy(prompt, output, 8)
    api.assert_clean()
    pool.revive()
    assert api.overlaps(warm)["prefill-0"] == 0
    assert api.post(prompts[0] * 2).headers["x-kvrelay-prefill-worker"] == "prefill-0"


def test_a_paused_decode_worker_is_bypassed_and_rejoins(api, pool):
    process, prompt = pool.program("decode-0").process, random_tokens(50, "paused")
    api.pace("decode-0", 0.05)
    with api.stream(prompt, 200, headers=ON_FIRST) as response:
        first = next(lines := response.iter_lines())
        process.send_signal(signal.SIGSTOP)
        try:
            pool.model.assert_greedy(prompt, tokens_of([first, *lines]), 200)
            assert "silent for 3 s" in api.workers()["decode-0"]["last_error"]
        finally:
            process.send_signal(signal.SIGCONT)
    api.wait_for_state("decode-0", "ready")
    assert api.post([1], headers=ON_FIRST).headers["x-kvrelay-decode-worker"] == "decode-0"


@pytest.mark.slow
def test_a_long_honest_prefill_is_not_taken_for_a_hang(pool):
    """The prompt is doubled until its one step has outlasted the timeout several times."""
    with Cluster(pool.model, max_total_tokens=60_000, chunked_prefill_size=60_000) as cluster:
        api = cluster.route([], [cluster.worker("decode")], hang_timeout=1).wait_until_ready()
        for length in (7000, 14_000, 28_000, 56_000):
            started_s = time.monotonic()
            api.generate(random_tokens(length, "long"), 1)
            if time.monotonic() - started_s > 4:
                break
        assert api.failovers() == 0
        assert "unreachable" not in cluster.router.log


@pytest.mark.parametrize("how", ["drain", slow("SIGTERM")])
def test_a_drain_finishes_short_requests_and_moves_long_ones(api, pool, how):
    failovers = api.failovers()
    api.pace("decode-0", 0.02)
    with (
        api.stream([1], 2000, headers=ON_FIRST) as long,
        api.stream([2], 20, headers=ON_FIRST) as short,
    ):
        if how == "drain":
            api.http.post("/workers/decode-0/drain", json={"timeout_s": 3}).raise_for_status()
        else:
            pool.program("decode-0").process.terminate()
        pool.model.assert_greedy([2], tokens_of(short.iter_lines()), 20)
        pool.model.assert_greedy([1], tokens_of(long.iter_lines()), 2000)
    assert "decode-0: the worker's drain is over" in pool.main_router.log.rpartition("trying")[2]
    if how == "drain":
        assert api.failovers() == failovers + 1
        assert (
            run("kvrelay", "drain", "decode-0", "--undo", "--url", api.url).stdout
            == "decode-0 is ready\n"
        )
    else:
        assert pool.program("decode-0").process.wait(60) == 0


def test_a_client_that_leaves_frees_both_workers_before_another_step(api, pool):
    before = api.total("prefill-0", "prefill_tokens")
    api.arm("prefill-0", "step", "delay", skip=1, delay_s=300)
    with api.stream(random_tokens(640, "left"), 8, headers=ON_FIRST):
        wait_for(lambda: api.workers()["prefill-0"]["faults_fired"].get("step:delay"), "chunk two")
        assert api.workers()["decode-0"]["pages"]["held"] == 40
    wait_for(lambda: not state_of(pool.program("decode-0")).pages.held, "decode's pages")
    api.clear_faults("prefill-0")
    api.assert_clean()
    assert api.total("prefill-0", "prefill_tokens") == before + 2 * 64


@pytest.mark.slow
def test_a_request_that_keeps_killing_workers_is_given_up_and_its_neighbour_is_not(api, pool):
    with Cluster(pool.model, enable_fault_injection=True) as own:
        decodes = [*map(pool.program, DECODES), own.worker("decode"), own.worker("decode")]
        api = own.route([], decodes).wait_until_ready()
        for name in api.workers():
            api.arm(name, "step", "kill", request_prefix="poison")
        with api.stream([1], 3000, headers=ON_FIRST) as neighbour:
            first = next(lines := neighbour.iter_lines())
            response = api.post([2], headers={**ON_FIRST, "x-request-id": "poison"})
            pool.model.assert_greedy([1], tokens_of([first, *lines]), 3000)
        assert (response.status_code, response.headers["x-should-retry"]) == (503, "false")
        assert "seems to kill workers" in response.text
        assert [worker["state"] for worker in api.workers().values()].count("ready") == 1
        assert api.failovers() >= 3
        api.assert_clean()
