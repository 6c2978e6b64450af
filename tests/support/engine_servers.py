"""Real servers of llama.cpp, vLLM and SGLang, with a tiny model."""

import contextlib
import json
import os
import shutil
import signal

import httpx
from safetensors.torch import load_file, save_file

from benchmarks import other_engines
from tests.support.gguf_files import WIDE, write_gguf
from tests.support.models import Model, byte_tokenizer
from tests.support.programs import Program, wait_for
from tests.support.tools import free_port, need_tool

KEY = "the-servers-key"
CACHE_TOKENS = 12 * 1024


def ascii_model(tiny, folder):
    """A tiny model whose likeliest tokens are all ASCII: llama-server fails on invalid UTF-8."""
    shutil.copytree(tiny("llama", **WIDE).folder, folder)
    tensors, tokenizer = load_file(folder / "model.safetensors", backend="pread"), byte_tokenizer()
    others = [n for n in range(256) if not tokenizer.decode([n]).isascii()]
    tensors["lm_head.weight"][[*others, 256, 257]] = 0
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    # llama.cpp refuses a BPE tokenizer without merges.
    merges = {"tokenizer.ggml.merges": ["Ā Ā"]}
    write_gguf(Model(folder), folder.with_name(f"{folder.name}-F32.gguf"), metadata=merges)
    return Model(folder)


class EngineServer(Program):
    """One server, which needs `KEY`. Its `address` is the URL to give to a router."""

    def __init__(self, engine, model, port=None, flags=(), metrics=True):
        self.engine, self.port = engine, port or free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.event_port, self.replay_port = free_port(), free_port()
        ports = self.event_port, self.replay_port
        if engine == "llama-server":
            need_tool("llama-server")
            command = ["llama-server", "-m", f"{model.folder}-F32.gguf", "--threads", 1]
            command += ["--parallel", 6, "-c", CACHE_TOKENS, "-ctk", "f32", "-ctv", "f32"]
            command += ["-fa", "off", *(["--metrics"] if metrics else [])]
        elif engine == "vllm":
            command = [*other_engines.vllm_command(model.folder, *ports), "--dtype", "float32"]
            command += ["--num-gpu-blocks-override", CACHE_TOKENS // 128]
        else:
            command = [*other_engines.sglang_command(model.folder, *ports), "--dtype", "float32"]
            command += ["--max-total-tokens", CACHE_TOKENS]
        command += flags
        env = {**other_engines.ENVIRONMENT, "TORCHDYNAMO_DISABLE": "1"}  # Compiling takes seconds.
        super().__init__(*command, "--port", self.port, "--api-key", KEY, env=env, cwd=model.folder)
        headers = {"authorization": f"Bearer {KEY}"}
        self.http = httpx.Client(base_url=self.url, headers=headers, timeout=120, trust_env=False)

    def __exit__(self, *_):
        self.http.close()
        self.kill()
        super().__exit__()

    @property
    def address(self):
        if self.engine == "llama-server":
            return self.url
        return f"{self.url}?kv_events=tcp://*:{self.event_port}&replay=tcp://*:{self.replay_port}"

    def wait_until_ready(self):
        def is_ready():
            assert self.process.poll() is None, self.log
            with contextlib.suppress(httpx.TransportError):
                return self.http.get("/health").is_success

        wait_for(is_ready, f"{self.engine} to start", 500, 0.05)
        return self

    def kill(self):
        """Kill the server with its child processes, as a node's failure would."""
        if self.process.returncode is None:
            os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()

    @contextlib.contextmanager
    def paused(self):
        os.killpg(self.process.pid, signal.SIGSTOP)
        try:
            yield
        finally:
            os.killpg(self.process.pid, signal.SIGCONT)

    def generate(self, prompt, count):
        """The server's own greedy tokens, without a router."""
        body = {"temperature": 0, "ignore_eos": True}
        if self.engine == "llama-server":
            body |= {"prompt": prompt, "n_predict": count, "return_tokens": True}
            return self._post("/completion", body)["tokens"]
        if self.engine == "vllm":
            body |= {"prompt": prompt, "max_tokens": count, "return_token_ids": True}
            return self._post("/v1/completions", body)["choices"][0]["token_ids"]
        body = {"input_ids": prompt, "sampling_params": {**body, "max_new_tokens": count}}
        return self._post("/generate", body)["output_ids"]

    def _post(self, path, body):
        return json.loads(self.http.post(path, json=body).raise_for_status().content)
