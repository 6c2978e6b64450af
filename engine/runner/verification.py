"""Samples a step in which some requests have draft tokens.

A request with a draft has a row of logits for its newest token, and one for each draft token. The
rows are sampled in order by the usual sampler, and a request goes on to its next row only if the
sampled token equals the draft token from which that next row was computed. So the sampler, the
penalties and the grammar see exactly what they would see without drafts, and never see a rejected
token.
"""

from itertools import accumulate

from torch import Tensor

from kvrelay.engine.device.copies import upload_int32, wait_for_queued_work
from kvrelay.engine.sampling.base import Sampler
from kvrelay.engine.sampling.params import NO_TOKEN, Logprob, SamplingState


def sample_and_verify(
    sampler: Sampler, logits: Tensor, requests: list[SamplingState], drafts: list[list[int]]
) -> tuple[list[list[int]], dict[int, list[Logprob]]]:
    """Returns each request's new tokens, and by index the logprobs of those that want them.

    The tokens are also appended to each request's `tokens`. A request's grammar is advanced over
    every new token but the last, which is left to the scheduler. The exception is a last token that
    matched the draft and ended the grammar: the grammar has been advanced over that token too.
    """
    first_rows = [0, *accumulate(len(draft) + 1 for draft in drafts)]
    new_tokens: list[list[int]] = [[] for _ in requests]
    new_logprobs: dict[int, list[Logprob]] = {}
    active, depth, has_slow_grammar = list(range(len(requests))), 0, False
    while active:
        rows = upload_int32([first_rows[index] + depth for index in active], logits.device)
        sampled = sampler.sample(logits.index_select(0, rows), [requests[i] for i in active])
        wait_for_queued_work(logits.device)
        tokens, logprobs = sampled.read()
        for row, logprob in logprobs.items():
            new_logprobs.setdefault(active[row], []).append(logprob)
        accepted = []
        for index, token in zip(active, tokens, strict=True):
            new_tokens[index].append(token)
            if token != NO_TOKEN:
                requests[index].tokens.append(token)
            if drafts[index][depth : depth + 1] != [token]:
                continue
            if grammar := requests[index].grammar_mask:
                # After one slow mask, requests with a grammar accept no more draft tokens in this
                # step. The worker's loop computes their next masks, within its time budget.
                if has_slow_grammar:
                    continue
                grammar.advance([token])
                has_slow_grammar = grammar.is_slow
                if grammar.has_ended:
                    continue
            accepted.append(index)
        active, depth = accepted, depth + 1
    return new_tokens, new_logprobs
