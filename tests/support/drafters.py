"""Drafters that know the output, for tests of verification."""

import random

from kvrelay.engine.speculation.speculator import Speculator
from tests.support.engines import make_engine
from tests.support.models import VOCAB_SIZE

CHANCES = {"right": 1.0, "wrong": 0.0, "random": 0.7}


class KnowingDrafter:
    """Each token is right with `chance`. `outputs` has each request's output, by its seed."""

    def __init__(self, outputs, chance, seed=0):
        self.outputs, self.chance, self.rng = outputs, chance, random.Random(seed)
        self.known = set()

    def catch_up(self, requests):
        self.known.update(requests)

    def propose(self, requests, limits):
        return list(map(self._draft, requests, limits))

    def release(self, request):
        self.known.discard(request)

    def _draft(self, request, limit):
        output = self.outputs[request.sampling_params.seed]
        future = [*output[len(request.tokens) - request.num_prompt_tokens :], *[7] * limit]
        return [t if self.rng.random() < self.chance else t ^ 1 for t in future[:limit]]


class EagerSpeculator(Speculator):
    """Drafts as if every token were right and free, however the earlier drafts fared."""

    def _draft_length(self, request, row_cost):
        return min(self._max_draft_tokens, request.num_tokens_left - 1)


def draft_eagerly(engine, outputs, kind, max_tokens=7, seed=0):
    drafter = KnowingDrafter(outputs, CHANCES[kind], seed)
    engine.scheduler.speculator = EagerSpeculator(drafter, max_tokens, VOCAB_SIZE)
    return drafter


def drafting_engine(model, draft, max_draft_tokens=7, **settings):
    """An engine that always asks the model `draft` for its longest drafts, and its drafter."""
    engine = make_engine(model, speculative_draft_model_path=str(draft.folder), **settings)
    drafter = engine.scheduler.speculator._drafter
    engine.scheduler.speculator = EagerSpeculator(drafter, max_draft_tokens, engine.info.vocab_size)
    return engine, drafter
