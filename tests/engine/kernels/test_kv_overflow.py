"""KV that does not fit its dtype gives no token, and spoils no other request."""

import shutil

import pytest
from safetensors.torch import load_file, save_file

from tests.support.engines import generate, make_engine
from tests.support.models import Model, random_tokens

LOUD = 1  # `random_tokens` never gives this token.
BEFORE, AFTER = random_tokens(40, "before"), random_tokens(150, "after")
QUEST = {"enable_hisparse": True, "hisparse_top_k": 48}


def overflowing(model, folder, projection):
    """In the last layer, `projection` overflows float16 for the token `LOUD`, and for no other.

    Only that token has anything in the residual's first item, and the projection magnifies it.
    """
    tensors = load_file(model.folder / "model.safetensors", backend="pread")
    for name, tensor in tensors.items():
        if name.endswith(("o_proj.weight", "down_proj.weight")):
            tensor[0] = 0
    tensors["model.embed_tokens.weight"][:, 0] = 0
    tensors["model.embed_tokens.weight"][LOUD, 0] = 100
    tensors[f"model.layers.2.self_attn.{projection}.weight"][-1, 0] = 1e6
    save_file(tensors, shutil.copytree(model.folder, folder) / "model.safetensors")
    return Model(folder)


@pytest.mark.parametrize("kernels", ["auto", "torch"])
@pytest.mark.parametrize(
    ("family", "projection", "settings"),
    [
        ("llama", "k_proj", {}),
        ("llama", "v_proj", {}),
        ("llama", "v_proj", QUEST),
        ("deepseek_v32", "kv_a_proj_with_mqa", {}),
    ],
)
def test_overflowed_kv_ends_its_request_and_no_other(
    tiny, tmp_path, kernels, family, projection, settings
):
    model = overflowing(tiny(family), tmp_path / "model", projection)
    loud, quiet = [*BEFORE, LOUD, *AFTER], [*BEFORE, 7]
    same = {"cpu_kernels": kernels, "dtype": "bfloat16", **settings}
    [expected] = generate(make_engine(model, **same), [quiet], 4)
    assert len(expected) == 4
    engine = make_engine(model, **same)
    for _ in ("cold", "from the cache"):
        assert generate(engine, [loud], 4) == [[]]
        assert generate(engine, [quiet], 4) == [expected]
    assert engine.scheduler.totals.hit_tokens > len(loud)


def test_float32_serves_what_overflows_float16(tiny, tmp_path):
    model, loud = overflowing(tiny(), tmp_path / "model", "v_proj"), [*BEFORE, LOUD, *AFTER]
    model.assert_greedy(loud, generate(make_engine(model, dtype="float32"), [loud], 4)[0], 4)
