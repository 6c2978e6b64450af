"""Computes the next token masks of streams that follow a grammar, within a time budget per step.

A *mask* is the set of tokens that the grammar allows next. Most masks take microseconds, but some
patterns take 0.1 s for each token of each choice. A stream whose mask is left for a later step is
left out of the batches until then, and the other streams go on.
"""

from collections.abc import Sequence

from kvrelay.decode.record import DecodeRecord
from kvrelay.engine.scheduler.masks import matcher_of, update_masks_in_batches

STEP_BUDGET_S = 0.03


def update_masks(records: Sequence[DecodeRecord]) -> list[DecodeRecord]:
    """Updates the cheapest masks within the budget, then the oldest one so that none starves.

    `records` are the streams that await a mask, oldest first. Returns the streams whose masks were
    updated.
    """
    by_cost = sorted(records, key=lambda record: matcher_of(record.request).recent_cost_s)
    num_updated, spent_s = 0, 0.0
    for batch in update_masks_in_batches([record.request for record in by_cost]):
        num_updated += len(batch)
        spent_s += sum(matcher_of(request).last_cost_s for request in batch)
        if spent_s >= STEP_BUDGET_S:
            break
    updated = by_cost[:num_updated]
    if left_over := set(by_cost[num_updated:]):
        oldest = next(record for record in records if record in left_over)
        next(update_masks_in_batches([oldest.request]))
        updated.append(oldest)
    return updated
