"""The commands of docs/other-engines.md, with the real model on a real llama-server."""

import httpx
import pytest

from tests.support.gguf_files import write_gguf
from tests.support.programs import BIN, Api, Program, run
from tests.support.tools import free_port, need_tool

# Their outputs have characters of several tokens, whose ids llama-server withholds from a stream.
PROMPTS = ["😀😁😂🤣😃😄😅", "中文:你好,世界。中文:"]


@pytest.mark.slow
def test_the_guides_commands_put_the_router_in_front_of_a_running_server(smollm, tmp_path):
    need_tool("llama-server")
    path = write_gguf(smollm, tmp_path / "SmolLM2-135M-Instruct-Q8_0.gguf", "Q8_0").folder
    url = f"http://localhost:{(port := free_port())}"
    serve = "llama-server", "-m", path, "--port", port, "--api-key", "sk-1", "-c", 2048, "-t", 1
    route = BIN / "kvrelay-router", smollm.folder, "--port", 0, "--decode", f"{url}/v1"
    with (
        Program(*serve, "--parallel", 1),
        Program(*route, env={"KVRELAY_WORKER_API_KEY": "sk-1"}) as router,
        httpx.Client(base_url=url, headers={"x-api-key": "sk-1"}, trust_env=False) as direct,
        (api := Api(router.address)).http,
    ):
        api.wait_until_ready()
        status = run("kvrelay", "status", "--url", api.url).stdout
        assert "routed by what it was sent" in status
        question = "What is the capital of France?"
        assert "Paris" in run("kvrelay", "chat", "--url", api.url, question).stdout
        for prompt in PROMPTS:
            body = {"prompt": prompt, "n_predict": 24, "temperature": 0, "return_tokens": True}
            # llama-server rounds differently for a cached prompt, so both calls find it cached.
            direct.post("/completion", json=body, timeout=120).raise_for_status()
            own = direct.post("/completion", json=body, timeout=120).json()
            reply = api.post(prompt, 24, ignore_eos=False).json()
            [choice] = reply["choices"]
            assert (choice["text"], choice["token_ids"]) == (own["content"], own["tokens"])
            assert reply["usage"]["completion_tokens"] == own["tokens_predicted"]
        drained = run("kvrelay", "drain", url, "--force", "--url", api.url)
        assert "decode-0 is drained" in drained.stdout, drained.stderr
