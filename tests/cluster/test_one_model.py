"""Real workers whose model folders differ, or change under them."""

import os
import shutil
import signal

import pytest

from tests.support.models import Model, random_tokens, retrained, swap_tokens
from tests.support.programs import Cluster, chunks_of, served, tokens_of

pytestmark = pytest.mark.slow

PROMPT = [*random_tokens(300, "one model"), 128, 129, 130]


def test_decode_comes_back_with_new_weights_and_the_cluster_serves_them_and_says_so(tiny, tmp_path):
    model, new = Model(shutil.copytree(tiny().folder, tmp_path / "model")), tiny(seed=1)
    with served(model.folder, "--max-total-tokens", 1024, "--device", "cpu") as (server, api):
        shutil.copyfile(new.folder / "model.safetensors", model.folder / "model.safetensors")
        tiny().assert_greedy(PROMPT, api.generate(PROMPT), 8)
        os.kill(api.workers()["decode-0"]["pids"][0], signal.SIGKILL)
        server.wait_for_log(r"prefill-0 uses weights revision \w+ but decode-0 uses")
        new.assert_greedy(PROMPT, api.generate(PROMPT), 8)
        assert api.http.get("/ready").status_code == 200
        prefill, decode = (api.workers()[name] for name in ("prefill-0", "decode-0"))
        assert prefill["weights_revision"] != decode["weights_revision"]
        assert decode["weights_revision"] in decode["last_error"]


def test_no_stream_goes_on_with_other_weights_and_another_vocabulary_is_refused(tiny, tmp_path):
    other = retrained(tiny(), tmp_path / "retrained")
    swap_tokens(renumbered := Model(shutil.copytree(tiny().folder, tmp_path / "tokens")), "a", "z")
    with Cluster(tiny(), enable_fault_injection=True) as cluster:
        decodes = [cluster.worker("decode", model=model) for model in (tiny(), other, renumbered)]
        api = cluster.route([], decodes, failover_timeout=1)
        for name in ("decode-0", "decode-1"):
            api.wait_for_state(name, "ready")
        api.wait_for_state("decode-2", "unreachable")
        assert "tokenizer.json has the vocabulary" in api.workers()["decode-2"]["last_error"]
        for name in ("decode-0", "decode-1"):
            api.pace(name, 0.02)
        with api.stream(PROMPT, 1500) as response:
            serving = int(response.headers["x-kvrelay-decode-worker"][-1])
            lines = response.iter_lines()
            before = [next(lines) for _ in range(6)]
            decodes[serving].kill()
            *rest, error = [line for line in lines if "{" in line]
        assert "this request uses weights revision" in chunks_of([error])[0]["error"]["message"]
        tokens = tokens_of([*before, *rest])
        (tiny(), other)[serving].assert_greedy(PROMPT, tokens, len(tokens))
        assert 0 < len(tokens) < 1500
        (other, tiny())[serving].assert_greedy(PROMPT, api.generate(PROMPT), 8)
