from types import SimpleNamespace

import numpy as np
import pytest
import torch

from kvrelay.engine.batch import Entry, Kind
from kvrelay.engine.choosing import Chooser
from kvrelay.engine.request import Generation, Request


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_each_row_of_a_mixed_batch_gets_only_what_it_asked_for(device):
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    logits = torch.arange(8, dtype=dtype, device=device)
    hows = [
        Generation(9),
        Generation(9, stop_token_ids=frozenset({6, 7}), min_tokens=1, top_logprobs=2),
        Generation(9, logit_bias=((2, 9.0),), top_logprobs=0),
        Generation(9, temperature=5, min_p=1, top_logprobs=2),
    ]
    requests = [Request("r", [0], 1, how) for how in hows]
    requests[3].matcher = SimpleNamespace(allowed=np.arange(8) < 4, accepts=False)
    entries = [Entry(request, Kind.DECODE, 0, 1) for request in requests]
    assert Chooser(lambda rows: rows).choose(logits.repeat(4, 1), entries) == [7, 5, 2, 3]
    expected = torch.arange(8.0).log_softmax(-1)[[5, 2, 3]].tolist()
    assert requests[0].score is None
    assert [request.score.logprob for request in requests[1:]] == pytest.approx(expected)
    assert [request.score.top_ids for request in requests[1:]] == [[7, 6], [], [7, 6]]
