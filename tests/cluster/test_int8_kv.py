"""int8 KV between real workers."""

import hashlib
import sys

import pytest

from tests.support.engines import generate, make_engine, tapped_logits
from tests.support.marks import slow
from tests.support.models import random_tokens
from tests.support.needs import need_compiler
from tests.support.pair import BACKENDS, need_backend
from tests.support.programs import Cluster, run

INT8 = {"kv_cache_dtype": "int8", "chunked_prefill_size": 32}
PROMPTS = [random_tokens(length, length) for length in (2, 17, 34, 150)]


def int8_cluster(model, **settings):
    return Cluster(model, max_local_prefill_tokens=0, **INT8, **settings)


@pytest.mark.parametrize("backend", [name if name == "tcp" else slow(name) for name in BACKENDS])
def test_logits_keep_their_bits_when_moved_and_a_corrupt_page_is_caught(tiny, tmp_path, backend):
    need_compiler()
    need_backend(backend)
    expected = set()

    def tap(seed, position, row):
        expected.add(f"{seed} {position} {hashlib.sha256(row.numpy()).hexdigest()}")

    with tapped_logits(tap):
        generate(make_engine(tiny(), kv_cache_dtype="int8"), PROMPTS, 4)
    command = [sys.executable, "-m", "tests.support.tapped_decode", tmp_path / "logits"]
    with int8_cluster(tiny(), transfer_backend=backend, enable_fault_injection=True) as cluster:
        api = cluster.split(command=command)
        for seed, prompt in enumerate(PROMPTS):
            api.generate(prompt, 4, seed=seed)
        assert api.total("decode-0", "received_tokens") == {backend: 1 + 16 + 33 + 149}
        api.flush()
        api.arm("decode-0", "land", "corrupt")
        api.generate(PROMPTS[3], 4, seed=3)
        assert api.total("decode-0", "checksum_mismatches") == 1
        for worker in api.workers().values():
            assert (worker["quantization"], worker["kv_cache_dtype"]) == (None, "int8")
        status = run("kvrelay", "status", "--url", api.url).stdout
        assert f"\nweights float32, revision {worker['weights_revision']}, KV int8\n" in status
    assert set((tmp_path / "logits").read_text().splitlines()) == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("prefill", "decode"),
    [({"pp_size": 2}, {"tp_size": 2}), ({"tp_size": 2}, {"pp_size": 2, "transfer_backend": "tcp"})],
)
def test_pages_are_resliced_between_tensor_and_pipeline_parallel_workers(tiny, prefill, decode):
    """The TP size changes a few codes, so the outputs are only close to an unsplit engine's."""
    with int8_cluster(tiny()) as cluster:
        workers = [cluster.worker("prefill", **prefill)], [cluster.worker("decode", **decode)]
        api = cluster.route(*workers).wait_until_ready()
        for prompt, output in zip(PROMPTS, api.generate_together(PROMPTS, 12), strict=True):
            logits = tiny().logits(prompt, output)
            assert (logits.amax(-1) - logits[range(12), output]).max() < 0.1 * logits.std()
        api.assert_clean()
        assert sum(api.total("decode-0", "received_tokens").values()) == 1 + 16 + 33 + 149


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "difference", "shown"),
    [
        ({"kv_cache_dtype": "auto"}, "the KV dtype (set by --kv-cache-dtype", ", KV float16\n"),
        ({"dtype": "float32"}, "--dtype bfloat16", "decode-0: weights float32,"),
        ({"quantization": "q8_0"}, "the quantization (set by --quantization", "q8_0 in bfloat16,"),
    ],
)
def test_workers_that_differ_do_not_pair_and_say_why(tiny, settings, difference, shown):
    with int8_cluster(tiny(), dtype="bfloat16") as cluster:
        api = cluster.route([cluster.worker("prefill")], [cluster.worker("decode", **settings)])
        for name in ("prefill-0", "decode-0"):
            api.wait_for_state(name, "ready")
        assert f"prefill-0 uses {difference}" in api.post(PROMPTS[3], 4).json()["error"]["message"]
        assert api.total("decode-0", "received_tokens") == {}
        assert shown in run("kvrelay", "status", "--url", api.url).stdout
