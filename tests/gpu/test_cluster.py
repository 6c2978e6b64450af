"""Prefill and decode workers as processes that share one GPU.

Rehearsed, the workers use the CPU's kernels: Triton's interpreter is too slow for a live cluster.
"""

import pytest

from tests.support.models import random_tokens
from tests.support.pair import BACKENDS, need_backend
from tests.support.programs import Cluster, patched, tokens_of

pytestmark = pytest.mark.gpu

SAMPLED = {"temperature": 1, "seed": 7, "top_p": 0.9, "frequency_penalty": 0.7}


def start(cluster, decode_devices):
    """From the source, since a GPU host may have no installed kvrelay."""
    prefill = cluster.worker("prefill", command=patched("prefill.main", ""))
    decodes = [
        cluster.worker(
            "decode", command=patched("decode.main", ""), max_local_prefill_tokens=0, device=device
        )
        for device in decode_devices
    ]
    router = patched("cli.router", "")
    api = cluster.route([prefill], decodes, command=router).wait_until_ready()
    for name in api.workers():
        api.wait_for_state(name, "ready")
    return api, decodes


def assert_split_output_equals_transformers(api, model, backend):
    prompts = [random_tokens(length, "split") for length in (2, 16, 17, 34, 200, 900)]
    for prompt, output in zip(prompts, api.generate_together(prompts, 12), strict=True):
        model.assert_greedy(prompt, output, 12)
    totals = api.workers()["decode-0"]["totals"]
    assert totals["received_tokens"] == {backend: sum(len(prompt) - 1 for prompt in prompts)}
    assert totals["failed_transfers"] == totals["checksum_mismatches"] == 0
    api.assert_clean()


@pytest.mark.slow
@pytest.mark.parametrize("backend", [name for name in BACKENDS if name != "shm"])
def test_a_split_cluster_equals_transformers(gpu, tiny, backend):
    """`shm` is left out, as it maps a pool in host memory."""
    need_backend(backend)
    settings = {"transfer_backend": backend, "chunked_prefill_size": 64}
    with Cluster(tiny(), device=gpu.device.type, **settings) as cluster:
        api, _ = start(cluster, [gpu.device.type])
        assert_split_output_equals_transformers(api, tiny(), backend)


@pytest.mark.slow
def test_a_cpu_decodes_what_a_gpu_prefilled(gpu, tiny):
    with Cluster(tiny(), device=gpu.device.type, transfer_backend="tcp") as cluster:
        api, _ = start(cluster, ["cpu"])
        assert_split_output_equals_transformers(api, tiny(), "tcp")


def test_a_sampled_stream_keeps_its_tokens_when_its_decode_worker_is_killed(gpu, tiny):
    settings = {"device": gpu.device.type, "enable_fault_injection": True}
    prompt, on_first = random_tokens(100, "killed"), {"x-kvrelay-prefer": "decode-0"}
    with Cluster(tiny(), **settings) as cluster:
        api, decodes = start(cluster, [gpu.device.type] * 2)
        expected = api.generate(prompt, 60, headers=on_first, **SAMPLED)
        api.pace("decode-0", 0.05)
        with api.stream(prompt, 60, headers=on_first, **SAMPLED) as response:
            lines = []
            for line in response.iter_lines():
                lines.append(line)
                if len(tokens_of(lines)) >= 10 and decodes[0].process.poll() is None:
                    decodes[0].kill()
        assert tokens_of(lines) == expected
        assert api.failovers() == 1
        api.assert_clean()
