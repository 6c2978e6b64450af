"""What a job may ask of its tokens, on the real role and a tiny model, step by step."""

import json
import math
import re
import shutil
import threading
import time
from collections import defaultdict
from unittest import mock

import pytest
import torch
import transformers
from llguidance import LLMatcher, LLParserLimits

from kvrelay.common import grammar_trial
from kvrelay.common.config.settings import ModelSettings
from kvrelay.common.errors import GrammarError, InvalidRequestError, KvrelayError, OverloadedError
from kvrelay.common.model.source import open_model
from kvrelay.decode.grammars import TIMEOUT_S
from kvrelay.engine.sampling.cpu import CpuSampler
from kvrelay.engine.structured_output import batch
from kvrelay.engine.structured_output.compiler import GrammarCompiler
from kvrelay.engine.structured_output.manager import GrammarManager
from kvrelay.engine.structured_output.matcher import GrammarMatcher, mask_batches
from kvrelay.proto.worker_pb2 import Handoff, Job, JobSamplingParams, LogprobEntry, Tokens, Update
from kvrelay.worker.role import JobCall
from tests.support.drafters import CHANCES, draft_eagerly
from tests.support.engines import make_engine
from tests.support.models import (
    AUX_GROUP_MODELS,
    EOS,
    VOCAB_SIZE,
    Model,
    byte_tokenizer,
    random_tokens,
    swap_tokens,
)
from tests.support.pair import Side, World, make_role

PROMPT = random_tokens(20, 0)
TOKENIZER = byte_tokenizer()
SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "pattern": "^[a-z]{30}$"}, "ok": {"type": "boolean"}},
    "required": ["name", "ok"],
    "additionalProperties": False,
}
RECORD = LLMatcher.grammar_from_json_schema(SCHEMA, {"whitespace_flexible": False})
regex = LLMatcher.grammar_from_regex


class Reply(list):
    def of(self, field):
        return [
            x
            for report in self
            if isinstance(report, Update)
            for x in getattr(report.tokens, field)
        ]

    @property
    def tokens(self):
        return self.of("token_ids")

    @property
    def text(self):
        return TOKENIZER.decode(self.tokens)


class Worker:
    def __init__(self, world, model, **settings):
        self.model, self.world = model, world
        self.engine = make_engine(model, **settings)
        run_batch = self.engine.run_batch  # On threaded ranks it takes no `reclaim`.
        object.__setattr__(self.engine, "run_batch", lambda _: run_batch())
        self.scheduler = self.engine.scheduler
        self.transfer_manager = Side(
            world, "decode"
        ).transfer_manager  # No KV moves, so a toy's will do.
        self.role = make_role("decode", self.engine, self.transfer_manager, 0, lambda: world.now_s)

    def submit(self, length, prompt=PROMPT, earlier=(), handoff=None, group=0, **how):
        how = JobSamplingParams(max_new_tokens=length, **{"top_p": 1, **how})
        job = Job(prompt_ids=prompt, output_ids=earlier, sampling_params=how, handoff=handoff)
        job.group = group
        reply = Reply()
        reply.call = JobCall(job, reply.append)
        try:
            self.role.submit(reply.call)
        except KvrelayError as error:
            reply.append(error)
        return reply

    def run_until(self, condition):
        deadline_s = time.monotonic() + 60
        while not condition():
            assert time.monotonic() < deadline_s, "the worker is stuck"
            if not self.role.step():
                time.sleep(0.002)  # Leaves the core to the grammar's trial.

    def finish(self):
        self.run_until(lambda: not len(self.role))
        assert self.scheduler.kv_cache.cache.counts().held == 0

    def run(self, *args, **how):
        reply = self.submit(*args, **how)
        self.finish()
        return reply


@pytest.fixture(scope="module")
def world():
    with World("tcp") as world:
        yield world


@pytest.fixture(scope="module")
def worker(world, tiny):
    return Worker(world, tiny())


def assert_refused(reply, words, kind=InvalidRequestError):
    assert isinstance(reply[-1], kind), reply
    assert words in str(reply[-1])


def assert_logprobs(model, before, tokens, scores, num_top):
    expected = model.logits(before, tokens).log_softmax(-1)
    assert len(scores) == len(tokens)
    for row, token, score in zip(expected, tokens, scores, strict=True):
        assert score.logprob == pytest.approx(float(row[token]), abs=1e-3)
        best = pytest.approx(row.topk(num_top).values.tolist(), abs=1e-3)
        assert list(score.top_logprobs) == best
        assert row[list(score.top_ids)].tolist() == best


def test_logprobs_come_before_temperature_penalties_bias_and_grammar(worker):
    how = {"temperature": 2, "repetition_penalty": 2, "logit_bias": {70: 3}, "top_k": 9}
    reply = worker.run(9, top_logprobs=3, prompt_logprobs=0, grammar=regex("[a-z]+"), **how)
    assert len(reply.tokens) == 9
    assert_logprobs(worker.model, PROMPT, reply.tokens, reply.of("logprobs"), 3)
    assert_logprobs(worker.model, PROMPT[:1], PROMPT[1:], reply[1].tokens.prompt_logprobs, 0)
    assert len(reply.of("prompt_logprobs")) == len(PROMPT) - 1


def test_a_schema_is_followed_and_ends_the_output_by_itself(worker):
    reply = worker.run(99, grammar=RECORD, temperature=1)
    assert json.loads(reply.text).keys() == {"name", "ok"}
    assert reply[-1].tokens.finish_reason == "stop"


def test_bias_penalty_and_min_tokens_equal_transformers(worker):
    bias, output = {EOS: 100.0, 40: 2.5, 41: 3.0, 42: -100.0}, []
    processors = transformers.LogitsProcessorList(
        [
            transformers.SequenceBiasLogitsProcessor([[[t], b] for t, b in bias.items()]),
            transformers.RepetitionPenaltyLogitsProcessor(1.4),
            transformers.MinNewTokensLengthLogitsProcessor(len(PROMPT), 12, EOS),
        ]
    )
    while EOS not in output:
        logits = worker.model.logits(PROMPT, [*output, 0])[-1:].clone()
        output.append(int(processors(torch.tensor([PROMPT + output]), logits).argmax()))
    how = {"logit_bias": bias, "repetition_penalty": 1.4, "min_tokens": 12, "stop_token_ids": [EOS]}
    assert len(output) == 13
    assert worker.run(30, **how).tokens == output
    assert worker.run(30, earlier=output[:7], **how).tokens == output[7:]


def test_min_p_of_one_is_greedy(worker):
    assert worker.run(8, temperature=3, min_p=1).tokens == worker.run(8).tokens


def test_a_plain_job_gets_no_logprobs(worker):
    reply = worker.run(2)
    assert reply.of("logprobs") == reply.of("prompt_logprobs") == []


@pytest.mark.parametrize("length", [1, 2])
def test_the_shortest_prompts_are_scored(worker, length):
    reply = worker.run(1, PROMPT[:length], prompt_logprobs=1)
    assert (len(reply.tokens), len(reply.of("prompt_logprobs"))) == (1, length - 1)


def test_a_scored_prompt_takes_no_handoff_and_no_cached_page(worker):
    prompt, handoff = random_tokens(150, 1), Handoff(room=1, peer=worker.transfer_manager.me)
    first = worker.run(3, prompt)
    reply = worker.run(3, prompt, first.tokens[:2], handoff, prompt_logprobs=2)
    assert not reply[0].accepted.awaits_handoff
    assert reply.tokens == first.tokens[2:]
    assert_logprobs(worker.model, prompt[:1], prompt[1:], reply.of("prompt_logprobs"), 2)


@pytest.mark.parametrize("ranks", [{"pp_size": 2}, {"tp_size": 2}])
def test_logprobs_are_right_on_several_ranks(world, tiny, ranks):
    worker = Worker(world, tiny(), chunked_prefill_size=7, **ranks)
    replies = [worker.submit(3, prompt_logprobs=n, top_logprobs=n) for n in (1, 2)]
    worker.finish()
    for num_top, reply in enumerate(replies, 1):
        scores = reply.of("prompt_logprobs") + reply.of("logprobs")
        assert_logprobs(worker.model, PROMPT[:1], PROMPT[1:] + reply.tokens, scores, num_top)


@pytest.mark.parametrize("pp_size", [1, 2])
def test_batching_and_retraction_change_no_score_and_no_grammar(world, worker, pp_size):
    how = {"prompt_logprobs": 2, "top_logprobs": 3, "temperature": 1, "frequency_penalty": 1}
    alone = worker.run(99, grammar=RECORD, **how)
    busy = Worker(world, worker.model, chunked_prefill_size=5, pp_size=pp_size)
    reply = busy.submit(99, grammar=RECORD, **how)
    busy.run_until(lambda: busy.scheduler.started)
    [request] = busy.scheduler.started
    other = busy.submit(200, random_tokens(9, 2), top_logprobs=1)
    for num_computed in (10, 15, len(PROMPT) - 1, len(PROMPT), len(PROMPT) + 20):
        busy.run_until(lambda least=num_computed: request.num_computed >= least)
        if pp_size > 1:  # Leaves a step on its way, to be voided.
            busy.run_until(lambda: request.num_launched > request.num_computed)
        busy.scheduler._take_pages(request)
    assert other.tokens
    busy.role.cancel(other.call)
    busy.finish()
    assert busy.scheduler.totals.retractions == 5
    assert reply.tokens == alone.tokens
    for field in ("logprobs", "prompt_logprobs"):
        if busy.engine.info.kernels == "torch":  # Only the tuned kernels promise the same bits.
            logprobs = [score.logprob for score in alone.of(field)]
            assert [s.logprob for s in reply.of(field)] == pytest.approx(logprobs, abs=1e-3)
        else:
            assert reply.of(field) == alone.of(field)


def test_hisparse_refuses_to_score_a_prompt_that_it_cannot_stage(world, tiny):
    sizes = {"hisparse_top_k": 48, "hisparse_device_buffer_size": 96, "hisparse_host_tokens": 4096}
    worker = Worker(world, tiny(), enable_hisparse=True, max_total_tokens=256, **sizes)
    reply = worker.run(1, random_tokens(600, 0), prompt_logprobs=0)
    assert_refused(reply, "for the prompt's logprobs")
    reply = worker.run(1, prompt_logprobs=1)
    assert_logprobs(worker.model, PROMPT[:1], PROMPT[1:], reply.of("prompt_logprobs"), 1)


def test_another_worker_continues_a_grammar_from_the_outputs(worker):
    whole = worker.run(99, grammar=RECORD, temperature=1).tokens
    for cut in (1, 17, len(whole) - 1):
        rest = worker.run(99, earlier=whole[:cut], grammar=RECORD, temperature=1)
        assert (rest.tokens, rest[-1].tokens.finish_reason) == (whole[cut:], "stop")
    assert_refused(worker.run(99, earlier=whole[1:5], grammar=RECORD), "cannot be used")


def test_json_mode_can_make_a_single_token(worker):
    reply = worker.run(1, grammar=LLMatcher.grammar_from_json_schema({"type": "object"}))
    assert (reply.text, reply[-1].tokens.finish_reason) == ("{", "length")


@pytest.mark.parametrize(
    ("how", "length", "reason"),
    [
        ({"stop_token_ids": [257, EOS]}, 4, "stop"),
        ({"stop_token_ids": [EOS], "min_tokens": 5}, 6, "stop"),
        ({"stop_token_ids": []}, 9, "length"),
    ],
)
def test_a_stop_token_comes_only_where_the_grammar_accepts(worker, how, length, reason):
    eager = {256: 100, EOS: 90}  # The first is the end that llguidance knows.
    reply = worker.run(9, grammar=regex("[0-9]{3,}"), logit_bias=eager, **how)
    assert (len(reply.tokens), reply[-1].tokens.finish_reason) == (length, reason)
    assert re.fullmatch("[0-9]+", reply.text)
    assert len(reply.text) == length - (reason == "stop")


def test_the_grammar_overrules_whatever_would_leave_no_token(worker):
    a, b = TOKENIZER.encode("ab").ids
    how = {"temperature": 1e300, "top_k": 5, "top_p": 0.1, "min_p": 0.9, "min_tokens": 9}
    reply = worker.run(9, grammar=regex("ab"), logit_bias={a: -100}, stop_token_ids=[b], **how)
    assert (reply.text, reply[-1].tokens.finish_reason) == ("ab", "stop")


def test_tokens_that_the_tokenizer_lacks_are_forbidden(world, tiny):
    worker = Worker(world, tiny(vocab_size=300))
    assert worker.run(3, grammar=regex("[a-z]+"), logit_bias={299: 100}).text.isalpha()


def chain_of_refs(length):
    links = {str(n): {"items": {"$ref": f"#/$defs/{n + 1}"}} for n in range(length)}
    schema = {"$ref": "#/$defs/0", "$defs": {**links, str(length): {}}}
    return LLMatcher.grammar_from_json_schema(schema)


@pytest.mark.parametrize(
    ("grammar", "words"),
    [
        pytest.param("junk", "Expected token", id="syntax"),
        pytest.param(regex(""), "leaves no token", id="empty"),
        pytest.param(chain_of_refs(5000), "nested too deeply", id="overflows the stack"),
        pytest.param(regex("a?" * 30_000), "too long to compile", id="outlasts the fuel"),
    ],
)
def test_a_bad_grammar_is_refused_before_the_job_is_accepted(worker, grammar, words):
    reply = worker.run(5, grammar=grammar)
    assert len(reply) == 1
    assert_refused(reply, words, GrammarError)


def test_a_grammar_that_fails_in_mid_stream_ends_only_its_own_request(worker):
    reply = worker.submit(9, grammar=regex("[x-z]{2}a{100000000}"))
    worker.run_until(lambda: reply)
    other = worker.run(9)
    assert reply.tokens
    assert_refused(reply, "failed in the middle of the output", GrammarError)
    assert len(other.tokens) == 9


def test_streams_go_on_while_a_grammar_waits_until_its_deadline_or_a_cancel(worker, monkeypatch):
    gate, compiled, compile_ = threading.Event(), [], GrammarCompiler.compile

    def slow(compiler, grammar):
        compiled.append(grammar)
        assert gate.wait(60)
        return compile_(compiler, grammar)

    monkeypatch.setattr(GrammarCompiler, "compile", slow)
    late, cancelled = (worker.submit(1, grammar=regex(text)) for text in ("late", "cancelled"))
    other = worker.submit(3)
    worker.run_until(lambda: compiled and other[-1].tokens.finish_reason)
    worker.role.cancel(cancelled.call)
    assert (late, len(worker.role)) == ([], 1)
    worker.world.now_s += TIMEOUT_S
    worker.finish()
    assert_refused(late, "not compiled within", OverloadedError)
    gate.set()
    assert worker.run(9, grammar=regex("late")).text == "late"
    assert (compiled, cancelled) == ([regex("late")] * 2, [])  # Once for each output.


def test_outputs_of_one_grammar_do_not_use_up_each_others_lexer_states(world, tiny, monkeypatch):
    # An output adds up to two states for each token. Real vocabularies reach the real limit.
    monkeypatch.setattr(grammar_trial, "_LIMITS", LLParserLimits(max_lexer_states=400))
    worker, grammar = Worker(world, tiny()), regex("[ab]*a[ab]{41}")
    replies = [worker.run(30, grammar=grammar, temperature=100, seed=n % 15) for n in range(16)]
    assert [len(reply.tokens) for reply in replies] == [30] * 16
    assert replies[0].tokens == replies[15].tokens


def test_a_grammar_does_not_wait_for_all_the_choices_of_another(worker, monkeypatch):
    gate, compiled, compile_ = threading.Event(), [], GrammarCompiler.compile

    def slow(compiler, grammar):
        assert gate.wait(60)
        compiled.append(grammar)
        return compile_(compiler, grammar)

    monkeypatch.setattr(GrammarCompiler, "compile", slow)
    for text in ["many"] * 9 + ["one"]:
        worker.submit(1, grammar=regex(text))
    gate.set()
    worker.finish()
    assert compiled.index(regex("one")) == 1


def test_a_request_does_not_wait_for_a_whole_batch_with_the_same_grammar(worker, monkeypatch):
    gate, outputs, match = threading.Event(), [], GrammarManager._match

    def slow(grammars, grammar, output_ids):
        assert gate.wait(60)
        outputs.append(output_ids)
        return match(grammars, grammar, output_ids)

    monkeypatch.setattr(GrammarManager, "_match", slow)
    for _ in range(9):
        worker.submit(1, grammar=regex("a+"), group=1)
    earlier = TOKENIZER.encode("a", add_special_tokens=False).ids
    worker.submit(2, earlier=earlier, grammar=regex("a+"), group=2)
    gate.set()
    worker.finish()
    assert outputs.index(earlier) == 1


@pytest.mark.parametrize("kind", CHANCES)
def test_drafts_change_no_update_of_a_stream_with_a_grammar_or_a_stop(world, tiny, kind):
    worker = Worker(world, tiny(), speculative_algorithm="off")
    how = [
        {"grammar": RECORD, "top_logprobs": 2},
        {"grammar": regex("[a-z]{11}")},  # The grammar ends the output, within a draft.
        {"grammar": regex("[a-c]+"), "stop_token_ids": [EOS], "min_tokens": 12},
        {"grammar": regex("[0-9]+"), "frequency_penalty": 1},
        {"stop_token_ids": range(40), "min_tokens": 5, "top_logprobs": 0},
    ]

    def run():
        replies = [worker.submit(60, temperature=1, seed=i, **each) for i, each in enumerate(how)]
        worker.finish()
        reasons = [[update.tokens.finish_reason for update in reply] for reply in replies]
        return [reply.tokens for reply in replies], [r.of("logprobs") for r in replies], reasons

    expected = run()
    draft_eagerly(worker.engine, expected[0], kind)
    assert run() == expected
    assert (worker.scheduler.totals.accepted_tokens > 0) == (kind != "wrong")


@pytest.mark.parametrize("failure", ["grammar", "logits"])
def test_a_failure_within_a_draft_comes_after_the_same_tokens(world, tiny, monkeypatch, failure):
    worker, how = Worker(world, tiny(), speculative_algorithm="off"), {"grammar": regex("[a-z]+")}
    whole = worker.run(20, **how).tokens
    advance, sample, read = GrammarMatcher.advance, CpuSampler.sample, defaultdict(list)

    def advance_or_fail(matcher, tokens):
        advance(matcher, tokens)
        read[matcher] += tokens
        if failure == "grammar" and len(read[matcher]) == 5:
            matcher.error = "too complex"

    def sample_or_fail(sampler, logits, requests):
        if failure == "logits" and len(requests[0].tokens) == len(PROMPT) + 4:
            logits.fill_(math.nan)
        return sample(sampler, logits, requests)

    monkeypatch.setattr(GrammarMatcher, "advance", advance_or_fail)
    monkeypatch.setattr(CpuSampler, "sample", sample_or_fail)
    plain = worker.run(20, **how)
    draft_eagerly(worker.engine, [whole], "right")
    drafted = worker.run(20, **how)
    assert drafted.tokens == plain.tokens == whole[:4]
    assert isinstance(drafted[-1], KvrelayError)
    assert repr(drafted[-1]) == repr(plain[-1])
    first, second = read.values()
    assert first == second
    assert worker.scheduler.totals.accepted_tokens == 3


def test_the_vocabulary_is_indexed_before_any_stream_could_be_paused(world, tiny, monkeypatch):
    worker = Worker(world, tiny())
    monkeypatch.delattr(grammar_trial, "LLTokenizer")
    assert worker.run(9, grammar=regex("ab")).text == "ab"


@pytest.mark.parametrize("overlap_schedule", ["off", "on"])
def test_costly_masks_delay_only_their_own_streams(world, tiny, monkeypatch, overlap_schedule):
    worker = Worker(world, tiny(), overlap_schedule=overlap_schedule)
    how = [{"grammar": regex("[a-z]{6}"), "temperature": 1, "seed": seed} for seed in range(8)]
    expected = [worker.run(9, **each).tokens for each in how]
    advance, costly = GrammarMatcher.advance, []

    def advance_at_a_cost(matcher, tokens):
        advance(matcher, tokens)
        is_costly = matcher.allowed.sum() != len("0123456789")
        matcher.last_cost_s = matcher.recent_cost_s = 0.1 * is_costly
        matcher.joins_batches = not is_costly
        costly.extend(tokens * int(is_costly))

    monkeypatch.setattr(GrammarMatcher, "advance", advance_at_a_cost)
    others = [worker.submit(500), worker.submit(500, grammar=regex("[0-9]+"))]
    replies = [worker.submit(9, **each) for each in how]
    worker.run_until(lambda: all(reply.tokens for reply in replies[-1:] + others))
    worker.role.cancel(replies.pop().call)
    while not all(reply[-1].tokens.finish_reason for reply in replies):
        lengths = [len(other.tokens) + 1 for other in others]
        costly.clear()
        worker.role.step()
        assert len(costly) <= 2
        assert all(len(o.tokens) >= least for o, least in zip(others, lengths, strict=True))
    assert [reply.tokens for reply in replies] == expected[:-1]
    assert {reply[-1].tokens.finish_reason for reply in replies} == {"stop"}
    for other in others:
        worker.role.cancel(other.call)
    worker.finish()


@pytest.mark.parametrize("overlap_schedule", ["off", "on"])
def test_masks_computed_in_batches_give_the_same_outputs(
    world, tiny, monkeypatch, overlap_schedule
):
    worker = Worker(world, tiny(), overlap_schedule=overlap_schedule)
    grammars = [RECORD, regex("[a-z]{20}"), regex("[0-9]{3,40}"), regex("(é|ab){12}")]
    how = [{"grammar": each, "temperature": 1, "seed": 3} for each in grammars]
    expected = [worker.run(60, **each).tokens for each in how]
    sizes, fill = [], batch.fill_next_token_bitmask_par

    def counted(executor, matchers, bits):
        sizes.append(len(matchers))
        fill(executor, matchers, bits)

    monkeypatch.setattr(batch, "fill_next_token_bitmask_par", counted)
    monkeypatch.setattr("kvrelay.engine.structured_output.matcher._COSTLY_MASK_S", 1e9)
    replies = [worker.submit(60, **each) for each in how]
    worker.finish()
    assert [reply.tokens for reply in replies] == expected
    assert {reply[-1].tokens.finish_reason for reply in replies} == {"stop"}
    assert sum(sizes) >= 20


def test_a_matcher_that_fails_or_ends_in_a_batch_does_not_affect_the_others():
    manager = GrammarManager(TOKENIZER.to_str(), VOCAB_SIZE, lambda: None)
    failed, ended, running = (manager.start(regex(r), []).result(60) for r in ("b", "a", "ac"))
    GrammarMatcher.advance_batch([failed, ended, running], [TOKENIZER.token_to_id("a")] * 3)
    assert (bool(failed.error), ended.error, running.error) == (True, "", "")
    assert (failed.is_complete, ended.is_complete, running.is_complete) == (False, True, False)
    assert running.allowed.nonzero()[0].tolist() == [TOKENIZER.token_to_id("c")]


def test_after_a_costly_batch_only_the_costly_matcher_stays_alone(monkeypatch):
    manager = GrammarManager(TOKENIZER.to_str(), VOCAB_SIZE, lambda: None)
    clock = mock.Mock(**{"thread_time.return_value": 0})
    monkeypatch.setattr("kvrelay.engine.structured_output.matcher.time", clock)
    matchers = [manager.start(regex("a+"), []).result(60) for _ in range(3)]
    batcher, token = matchers[0].batcher, TOKENIZER.token_to_id("a")
    batcher.max_batch_size, compute = 4, batcher.compute
    assert list(mask_batches(matchers)) == [slice(0, 3)]
    monkeypatch.setattr(batcher, "compute", lambda each: (compute(each)[0], 0.1))
    GrammarMatcher.advance_batch(matchers, [token] * 3)
    assert len(list(mask_batches(matchers))) == 3
    assert not any(matcher.is_slow for matcher in matchers)
    for index, cost_s in ((0, 0), (1, 0), (2, 0.1), (2, 0)):
        clock.thread_time.side_effect = [0, cost_s]
        matchers[index].advance([token])
    assert list(mask_batches(matchers)) == [slice(0, 2), slice(2, 3)]


def test_a_sleeping_loop_is_woken_when_a_compile_has_ended(worker):
    woken = threading.Event()
    future = GrammarManager(TOKENIZER.to_str(), VOCAB_SIZE, woken.set).start(regex("a"), [])
    assert woken.wait(60)
    assert future.result(timeout=0).allowed.sum() == 1


def test_a_grammar_may_name_a_token_of_a_tokenizer_saved_on_windows(tiny, tmp_path):
    shutil.copy(tiny().folder / "config.json", tmp_path)
    (tmp_path / "tokenizer.json").write_text(TOKENIZER.to_str(), encoding="utf-8-sig")
    source = open_model(ModelSettings(str(tmp_path)))
    matcher = GrammarCompiler(source.tokenizer, VOCAB_SIZE).compile("start: <|start|>")
    assert matcher.consume_token(TOKENIZER.token_to_id("<|start|>"))


def test_a_grammar_uses_the_tokenizer_that_the_worker_started_with(world, tiny, tmp_path):
    worker = Worker(world, model := Model(shutil.copytree(tiny().folder, tmp_path / "model")))
    swap_tokens(model, "a", "z")
    assert worker.run(9, grammar=regex("abc")).text == "abc"


def test_a_window_model_serves_a_request_longer_than_its_pool(world, tiny):
    model, prompt = tiny(**AUX_GROUP_MODELS["mistral"]), random_tokens(400, 0)
    worker = Worker(world, model, max_total_tokens=256, chunked_prefill_size=32)
    assert (
        worker.scheduler.kv_cache.cache.counts().total * worker.scheduler.kv_cache.cache.page_size
        < len(prompt)
    )
    model.assert_greedy(prompt, worker.run(4, prompt).tokens, 4)


def test_only_the_first_token_tells_how_long_the_job_was_queued(worker):
    reply = worker.submit(2)
    worker.world.now_s += 3
    worker.finish()
    assert [update.tokens.queued_s for update in reply] == [0, 3, 0]


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("logit_bias", {VOCAB_SIZE: 1}),
        ("logit_bias", {1: math.nan}),
        ("logit_bias", {1: 101}),
        ("stop_token_ids", [VOCAB_SIZE]),
        ("min_p", 1.5),
        ("min_tokens", 6),
        ("frequency_penalty", math.inf),
        ("presence_penalty", math.nan),
        ("repetition_penalty", -1),
        ("top_logprobs", VOCAB_SIZE + 1),
        ("prompt_logprobs", VOCAB_SIZE + 1),
        pytest.param("grammar", " " * (2 << 20), id="grammar"),
    ],
)
def test_a_bad_field_is_refused_by_name(worker, field, value):
    assert_refused(worker.run(5, **{field: value}), field)


def test_prompt_logprobs_that_no_message_could_hold_are_refused(worker):
    reply = worker.run(1, [1] * 50_000, prompt_logprobs=256)
    assert_refused(reply, "prompt_logprobs with 256 alternatives")
    most = int(re.search(r"at most (\d+)", str(reply[0]))[1])
    score = LogprobEntry(logprob=-1, top_ids=[VOCAB_SIZE - 1] * 256, top_logprobs=[-1] * 256)
    assert 63 << 20 < most * Tokens(prompt_logprobs=[score]).ByteSize() < 64 << 20
