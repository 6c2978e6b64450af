import http.server
import json
import threading

import pytest
import transformers

from kvrelay.common.errors import ConfigError
from kvrelay.common.model_config import open_model, read_config
from kvrelay.common.settings import ModelSettings
from tests.support.programs import environment, only_error, run

LEAST = {
    "model_type": "llama",
    "vocab_size": 100,
    "hidden_size": 128,
    "intermediate_size": 8,
    "num_hidden_layers": 2,
    "num_attention_heads": 32,
}


def write(folder, encoding="utf-8", **changes):
    (folder / "config.json").write_text(
        json.dumps(LEAST | changes, indent=1), encoding, newline="\r\n"
    )
    return folder / "config.json"


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3"])
def test_missing_keys_mean_what_they_do_in_transformers(tmp_path, family):
    ours = read_config(write(tmp_path, model_type=family))
    transformers.AutoConfig.from_pretrained(tmp_path).save_pretrained(tmp_path / "whole")
    assert ours == read_config(tmp_path / "whole" / "config.json")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(tmp_path, encoding):
    assert read_config(write(tmp_path, encoding)) == read_config(write(tmp_path))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gemma"}, "'gemma' is not supported. Supported types: llama"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "does not generate text"),
        ({"quantization_config": {"bits": 4}}, "quantized"),
        ({"hidden_act": "gelu"}, "'gelu'"),
        ({"hidden_size": None}, "hidden_size is missing"),
        ({"vocab_size": "many"}, "vocab_size must be a positive number"),
        ({"num_key_value_heads": 5}, "must divide"),
        ({"rope_scaling": {"type": "mrope"}}, "'mrope'"),
        ({"rope_scaling": {"type": "llama3", "factor": 2}}, "needs low_freq_factor"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
    ],
)
def test_what_is_unsupported_is_named(tmp_path, changes, message):
    with pytest.raises(ConfigError, match=message):
        read_config(write(tmp_path, **changes))


@pytest.mark.parametrize(
    ("kind", "positions"), [("yarn", 4096), ("dynamic", 2048), ("longrope", 1024)]
)
def test_the_context_ends_where_the_rope_would_change(tmp_path, kind, positions):
    scaling = {"factor": 4, "original_max_position_embeddings": 1024, "short_factor": [1, 1]}
    write(tmp_path, rope_scaling={"type": kind, **scaling})
    assert open_model(ModelSettings(str(tmp_path))).context_length == positions
    with pytest.raises(ConfigError, match=f"more than the {positions} positions"):
        open_model(ModelSettings(str(tmp_path), context_length=positions + 1))


def test_a_name_that_the_hub_does_not_know_gets_one_line(tmp_path):
    class EmptyHub(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(404)
            self.send_header("X-Error-Code", "RepoNotFound")
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), EmptyHub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        env = environment(HF_ENDPOINT=f"http://127.0.0.1:{hub.server_port}", HF_HOME=str(tmp_path))
        error = only_error(run("kvrelay", "serve", "no/such-model", "--port", 0, env=env))
        hub.shutdown()
    assert "no/such-model is not a folder, and Hugging Face did not provide it" in error
