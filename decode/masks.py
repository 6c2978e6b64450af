"""Computes the next token masks of streams that follow a grammar, within a time budget per step.

A *mask* is the set of tokens that the grammar allows next. Most masks take microseconds, but some
patterns take 0.1 s for each token of each choice. A stream whose mask is left for a later step is
left out of the batches until then, and the other streams go on.
"""

from collections.abc import Sequence

from kvrelay.decode.record import DecodeRecord
from kvrelay.engine.structured_output.matcher import GrammarMatcher

STEP_BUDGET_S = 0.03


def update_masks(records: Sequence[DecodeRecord]) -> list[DecodeRecord]:
    """Updates the cheapest masks within the budget, then the oldest one so that none starves.

    `records` are the streams that await a mask, oldest first. Returns the streams whose masks were
    updated.
    """
    by_cost = sorted(records, key=lambda record: _matcher_of(record).recent_cost_s)
    updated, spent_s = [], 0.0
    for record in by_cost:
        if spent_s >= STEP_BUDGET_S:
            break
        record.request.update_mask()
        spent_s += _matcher_of(record).last_cost_s
        updated.append(record)
    if left_over := set(by_cost[len(updated) :]):
        oldest = next(record for record in records if record in left_over)
        oldest.request.update_mask()
        updated.append(oldest)
    return updated


def _matcher_of(record: DecodeRecord) -> GrammarMatcher:
    assert record.request.matcher is not None
    return record.request.matcher
