"""Gives requests' newest tokens to their grammars, a batch of requests at a time."""

from collections.abc import Iterator, Sequence

from kvrelay.engine.scheduler.request import Request
from kvrelay.engine.structured_output.matcher import GrammarMatcher, mask_batches


def update_masks_in_batches(requests: Sequence[Request]) -> Iterator[Sequence[Request]]:
    """Updates the masks in order, and yields each batch once it is done, so a caller may stop."""
    matchers = [matcher_of(request) for request in requests]
    for batch in mask_batches(matchers):
        tokens = [request.tokens[-1] for request in requests[batch]]
        GrammarMatcher.advance_batch(matchers[batch], tokens)
        for request in requests[batch]:
            request.finish_mask_update()
        yield requests[batch]


def matcher_of(request: Request) -> GrammarMatcher:
    assert request.matcher is not None
    return request.matcher
