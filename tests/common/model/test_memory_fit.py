"""A model that cannot fit is refused from its config.json alone."""

import json

import pytest
from safetensors.torch import load_file

from kvrelay.common.config.settings import EngineSettings, ModelSettings
from kvrelay.common.errors import ConfigError
from kvrelay.common.model import memory_fit
from kvrelay.common.model.source import open_model
from kvrelay.engine.kernels.blocks import GGUF_FORMATS
from tests.support.engines import make_engine
from tests.support.gguf_files import WIDE, write_gguf
from tests.support.models import CURRENT_MODELS, Model, save_tokenizer
from tests.support.programs import run

# The shape of Qwen3-235B-A22B.
LARGE = {
    "model_type": "qwen3_moe",
    "dtype": "bfloat16",
    "vocab_size": 151936,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "moe_intermediate_size": 1536,
    "num_hidden_layers": 94,
    "num_attention_heads": 64,
    "head_dim": 128,
    "num_experts": 128,
}
FP8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}


@pytest.fixture
def source_of(tmp_path):
    def open_without_weights(raw):
        (tmp_path / "config.json").write_text(json.dumps(raw))
        return open_model(ModelSettings(str(tmp_path)))

    return open_without_weights


@pytest.mark.parametrize("name", CURRENT_MODELS)
def test_the_size_is_a_close_lower_bound_of_the_checkpoints(tiny, name):
    folder = tiny(**CURRENT_MODELS[name]).folder
    tensors = load_file(folder / "model.safetensors")
    stored = sum(tensor.nbytes for key, tensor in tensors.items() if key != "lm_head.weight")
    source, settings = open_model(ModelSettings(str(folder))), EngineSettings(pp_size=2, tp_size=2)
    # Both tensor-parallel ranks hold a recurrent layer's input projections.
    stored += sum(tensor.nbytes for key, tensor in tensors.items() if ".in_proj" in key)
    assert 0.9 * stored < memory_fit.weight_bytes(source, settings, range(4), on_cpu=True) <= stored


def test_a_cpu_worker_is_told_the_sizes_and_the_flags_that_would_fit(source_of, monkeypatch):
    monkeypatch.setattr(memory_fit, "total_memory_bytes", lambda: 200e9)
    source, remedies = source_of(LARGE), r"--quantization q4_0 \(132.\d GB\), or --multi-node .* 3 "
    with pytest.raises(ConfigError, match=rf"468.\d GB on this .* 200.0 GB. Use {remedies}"):
        memory_fit.check_fits_machine(source, EngineSettings(device="cpu", tp_size=4))
    memory_fit.check_fits_machine(source, EngineSettings(device="cpu", quantization="q4_0"))
    memory_fit.check_fits_host(source, EngineSettings(pp_size=3), [1])


def test_fp8_takes_half_as_much_on_a_gpu_as_on_a_cpu(source_of):
    source, settings = source_of(LARGE | FP8), EngineSettings(tp_size=4)
    on_cpu, on_gpu = (
        memory_fit.weight_bytes(source, settings, [1], on_cpu=x) for x in (True, False)
    )
    assert on_cpu == 2 * on_gpu
    memory_fit.check_fits_gpu(source, settings, 1, 80 * 10**9)
    with pytest.raises(
        ConfigError, match=r"68.0 GB of its GPU. Use a --tp-size .* at least 4 GPUs"
    ):
        memory_fit.check_fits_gpu(source, EngineSettings(tp_size=2), 1, 80 * 10**9)


def test_a_gpu_keeps_weights_quantized_in_float32_too(source_of):
    source, settings = source_of(LARGE | FP8), EngineSettings(tp_size=4, dtype="float32")
    memory_fit.check_fits_gpu(source, settings, 1, 80 * 10**9)


@pytest.fixture
def gguf_of(tiny, tmp_path):
    def convert(types):
        model = tiny("qwen3_moe", **WIDE, moe_intermediate_size=256, num_experts=3)
        return open_model(ModelSettings(str(write_gguf(model, tmp_path / "m.gguf", types).folder)))

    return convert


@pytest.mark.parametrize(
    ("block_type", "on_cpu", "bits"),
    [("Q4_K", True, 4.5), ("Q4_K", False, 16), ("Q4_0", False, 4.5), ("IQ4_XS", True, 16)],
)
def test_gguf_types_without_a_kernel_count_as_dequantized(gguf_of, block_type, on_cpu, bits):
    def size(types):
        return memory_fit.weight_bytes(gguf_of(types), EngineSettings(), [0], on_cpu=on_cpu)

    assert size(block_type) / size("BF16") == pytest.approx(bits / 16, rel=0.01)


def test_the_error_names_the_gguf_types_that_would_be_dequantized(gguf_of, monkeypatch):
    source = gguf_of("Q2_K")
    monkeypatch.setattr(memory_fit, "total_memory_bytes", lambda: source.path.stat().st_size)
    with pytest.raises(ConfigError, match=f"Q2_K .* dequantized .* {', '.join(GGUF_FORMATS)}"):
        memory_fit.check_fits_host(source, EngineSettings(), [0])


def test_serve_and_a_worker_refuse_before_they_look_for_weights(source_of):
    folder = source_of(LARGE | {"num_experts": 100_000}).folder
    with pytest.raises(ConfigError, match="does not fit"):
        make_engine(Model(folder))
    save_tokenizer(folder)
    result = run("kvrelay", "serve", folder, "--device", "cpu", "--port", 0)
    assert result.returncode != 0
    assert "does not fit" in result.stderr
