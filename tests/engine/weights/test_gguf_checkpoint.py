"""Models in GGUF files, against transformers."""

import pytest

from tests.support.engines import generate, make_engine
from tests.support.gguf_files import tiny_gguf
from tests.support.models import random_tokens

MIXED = ["Q4_K", "Q6_K", "Q8_0", "F16", "Q5_0", "Q5_K", "Q4_0", "Q4_1"]


def assert_greedy(model, oracle=None, **settings):
    prompt = random_tokens(70, 0)
    [output] = generate(make_engine(model, dtype="float32", **settings), [prompt], 12)
    (oracle or model).assert_greedy(prompt, output, 12)


@pytest.mark.parametrize(
    "types",
    ["Q8_0", "Q4_0", "Q5_0", "Q4_K", "Q5_K", "Q6_K", "Q3_K", "IQ4_XS", "F16", "BF16", MIXED],
    ids=lambda types: types if isinstance(types, str) else "mixed",
)
def test_each_block_type_gives_transformers_tokens_for_the_same_file(tiny, tmp_path, types):
    assert_greedy(tiny_gguf(tiny, tmp_path / "model.gguf", types))
