import http.server
import json
import shutil
import threading

import pytest
import transformers

from kvrelay.common.config.settings import ModelSettings
from kvrelay.common.errors import ConfigError
from kvrelay.common.model.sharding import ShardSpec
from kvrelay.common.model.source import open_model, read_config
from tests.support.models import Model, swap_tokens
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


GEMMA = {"model_type": "gemma3_text", "num_hidden_layers": 7}
OLDER_GEMMA = GEMMA | {
    "sliding_window_pattern": 3,
    "rope_theta": 5e5,
    "rope_local_base_freq": 2e4,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}
GRANITE = {
    "model_type": "granitemoehybrid",
    "num_local_experts": 0,
    "layer_types": ["mamba", "attention"],
}


@pytest.mark.parametrize(
    "changes",
    [
        *({"model_type": family} for family in ("llama", "mistral", "qwen2", "qwen3")),
        GEMMA,
        OLDER_GEMMA,
        {"model_type": "gemma3", "text_config": LEAST | OLDER_GEMMA},
        GRANITE,
        GRANITE | {"position_embedding_type": "rope", "rope_theta": 500},
    ],
    ids=lambda changes: changes["model_type"],
)
def test_missing_and_older_keys_mean_what_they_do_in_transformers(tmp_path, changes):
    ours = read_config(write(tmp_path, **changes))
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
        ({"quantization_config": {"bits": 4}}, "quant_method is missing"),
        ({"hidden_act": "gelu"}, "'gelu'"),
        ({"hidden_size": None}, "hidden_size is missing"),
        ({"vocab_size": "many"}, "vocab_size must be a positive number"),
        ({"num_key_value_heads": 5}, "must divide"),
        ({"rope_scaling": {"type": "mrope"}}, "'mrope'"),
        ({"rope_scaling": {"type": "llama3", "factor": 2}}, "needs low_freq_factor"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        (GEMMA | {"final_logit_softcapping": 30.0}, "final_logit_softcapping is not"),
        (GEMMA | {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping is not"),
        (GEMMA | {"use_bidirectional_attention": True}, "use_bidirectional_attention is not"),
        (GEMMA | {"hidden_activation": "relu"}, "'relu'"),
        (GEMMA | {"layer_types": ["chunked_attention"] * 7}, "'chunked_attention'"),
        (GRANITE | {"num_local_experts": 1}, "is 2, but num_local_experts is only 1"),
        (GRANITE | {"layer_types": ["mamba"] * 2}, "no attention"),
        (GRANITE | {"layer_types": ["attention"]}, "lists 1 layers, not 2"),
        (GRANITE | {"mamba_d_head": 7}, "mamba_d_head must be"),
        (GRANITE | {"mamba_n_groups": 3}, "mamba_n_groups must divide"),
        (GRANITE | {"time_step_limit": [2, 1]}, "time_step_limit"),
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


def test_linear_scaling_stretches_a_context_only_once(tmp_path):
    def context_length(**changes):
        write(tmp_path, **changes)
        return open_model(ModelSettings(str(tmp_path))).context_length

    linear = {"type": "linear", "factor": 4}
    assert context_length(rope_scaling=linear) == 4 * 2048
    assert context_length(rope_scaling=linear | {"original_max_position_embeddings": 512}) == 2048
    assert context_length(**OLDER_GEMMA) == 131072


def test_the_vocabulary_digest_follows_the_tokens_and_not_the_file(tiny, tmp_path):
    def digest():
        return open_model(ModelSettings(str(model.folder))).vocabulary_digest

    model = Model(shutil.copytree(tiny().folder, tmp_path / "model"))
    first = digest()
    swap_tokens(model, "a", "z")
    assert digest() != first
    swap_tokens(model, "a", "z")  # The file is now laid out differently.
    assert digest() == first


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


@pytest.mark.parametrize(("width", "tp_size"), [(2880, 4), (2880, 8), (704, 4)])
def test_slices_of_gpt_oss_and_gemma_4_experts_cut_no_quantized_block(width, tp_size):
    none = range(0)
    shards = [ShardSpec(none, none, none, none, rank, tp_size) for rank in range(tp_size)]
    slices = [shard.expert_slice(width) for shard in shards]
    assert [column for own in slices for column in own] == list(range(width))
    assert all(own.start % 32 == 0 and abs(len(own) - width / tp_size) < 32 for own in slices)
