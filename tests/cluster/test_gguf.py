"""GGUF models through real clusters."""

import json
import os

import openai
import pytest

from tests.support.gguf_files import tiny_gguf, write_gguf
from tests.support.hub import NAME, running_hub
from tests.support.models import random_tokens
from tests.support.programs import Cluster, only_error, run, served

PROMPT = random_tokens(60, "gguf")


def test_the_real_model_chats_from_a_lone_gguf_file(smollm, tmp_path):
    path = write_gguf(smollm, tmp_path / "smollm-Q8_0.gguf", "Q8_0").folder
    with served(path, "--max-total-tokens", 2048) as (_, api):
        client = openai.OpenAI(base_url=f"{api.url}/v1", api_key="none", max_retries=0)
        messages = [{"role": "user", "content": "What is the capital of France? Answer briefly."}]
        request = {"model": str(path), "messages": messages, "temperature": 0}
        raw = client.chat.completions.with_raw_response.create(**request)
        assert "Paris" in raw.parse().choices[0].message.content
        assert raw.parse().choices[0].finish_reason == "stop"
        assert raw.headers["x-kvrelay-prefill-worker"] == "prefill-0"

        schema = {"type": "object", "properties": {"city": {"enum": ["Paris", "Rome"]}}}
        schema |= {"required": ["city"], "additionalProperties": False}
        shape = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
        reply = client.chat.completions.create(**request, response_format=shape)
        assert json.loads(reply.choices[0].message.content) == {"city": "Paris"}


@pytest.mark.slow
def test_the_role_binaries_serve_a_gguf_file(tiny, tmp_path):
    model = tiny_gguf(tiny, tmp_path / "model.gguf", ["Q4_K", "Q6_K"])
    with Cluster(model, dtype="float32") as cluster:
        model.assert_greedy(PROMPT, cluster.split().generate(PROMPT), 8)


@pytest.mark.slow
def test_workers_and_router_actors_serve_a_split_model_from_the_hub(tiny, tmp_path, monkeypatch):
    (folder := tmp_path / "repository" / "F32").mkdir(parents=True)
    write_gguf(tiny(), folder / "tiny-F32.gguf", max_tensors=12)
    with running_hub(tmp_path / "cache", monkeypatch) as hub:
        hub.folder = folder.parent
        env = {
            "HF_ENDPOINT": hub.url,
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": "0",
        }
        with served(f"{NAME}:F32", "--routers", 1, env=env) as (_, api):
            assert api.http.get("/v1/models").json()["data"][0]["id"] == f"{NAME}:F32"
            tiny().assert_greedy(PROMPT, api.generate(PROMPT), 8)


@pytest.mark.slow
def test_a_drill_starts_its_own_cluster_on_a_gguf_file(tiny, tmp_path):
    model = tiny_gguf(tiny, tmp_path / "model.gguf", "Q8_0")
    arguments = "kill-decode", "--model", model.folder, "--out", tmp_path / "report", "--json"
    result = run("kvrelay", "drill", *arguments, timeout=500)
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)["passed"]


def test_a_truncated_file_stops_serve_before_ray_starts(tiny, tmp_path):
    os.truncate(path := write_gguf(tiny(), tmp_path / "model.gguf").folder, 100_000)
    result = run("kvrelay", "serve", path, "--port", 0)
    assert "model.gguf is truncated: it has 100,000 bytes" in only_error(result)
