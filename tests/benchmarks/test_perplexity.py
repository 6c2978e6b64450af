"""The perplexity benchmark scores the tokens that llama.cpp's would."""

import math
from statistics import fmean

import pytest
import torch

from benchmarks import perplexity
from tests.support.models import random_tokens


def test_the_perplexity_is_that_of_transformers_on_the_second_half_of_each_window(tiny, tmp_path):
    from transformers import AutoTokenizer

    text = "".join(chr(ord("a") + token % 26) for token in random_tokens(200, "text"))
    (tmp_path / "text").write_text(text, encoding="utf-8-sig")
    tokens, losses = AutoTokenizer.from_pretrained(tiny().folder).encode(text), []
    for window in torch.tensor(tokens[:120]).view(3, 40).tolist():
        logprobs = tiny().logits(window[:21], window[21:]).log_softmax(-1)
        losses += (-logprobs[range(19), window[21:]]).tolist()
    flags = "--windows 3 --window-tokens 40 --kv-cache-dtype int8 --device cpu --threads 1"
    arguments = [str(tiny().folder), "--text", str(tmp_path / "text"), *flags.split()]
    with_int8, without = perplexity.measure(perplexity.parse_arguments(arguments)).values()
    assert without == pytest.approx(math.exp(fmean(losses)), rel=1e-4)
    assert 0 < abs(with_int8 / without - 1) < 0.05


def test_each_window_starts_with_the_bos_token_and_a_short_text_is_refused():
    assert perplexity.cut_windows([9, 1, 2, 3, 4, 5, 6], [9], 3, 2) == [[9, 1, 2], [9, 4, 5]]
    with pytest.raises(SystemExit, match="5 tokens, too few for 2 windows of 3"):
        perplexity.cut_windows([1] * 5, [], 3, 2)
