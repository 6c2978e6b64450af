"""When `--device` means MLX."""

import platform
from dataclasses import replace
from types import SimpleNamespace

import pytest

from kvrelay.common.config.settings import EngineSettings, ModelSettings
from kvrelay.common.errors import ConfigError
from kvrelay.common.model.config import QuantizationConfig
from kvrelay.common.model.source import open_model
from kvrelay.engine.mlx import choice
from tests.support.engines import make_engine


def pretend(monkeypatch, system, machine):
    monkeypatch.setattr(platform, "system", lambda: system)
    monkeypatch.setattr(platform, "machine", lambda: machine)


@pytest.fixture
def source(tiny):
    return open_model(ModelSettings(str(tiny().folder)))


def test_auto_means_mlx_only_on_apple_silicon(tiny, source, monkeypatch):
    for system, machine in ("Linux", "aarch64"), ("Darwin", "x86_64"):
        pretend(monkeypatch, system, machine)
        assert not choice.uses_mlx(source, EngineSettings())
    pretend(monkeypatch, "Darwin", "arm64")
    assert not choice.uses_mlx(source, EngineSettings(device="cpu"))
    assert make_engine(tiny(), device="auto").info.device == "mlx"


def test_auto_means_the_cpu_if_a_flag_asks_for_speculation(source, monkeypatch):
    pretend(monkeypatch, "Darwin", "arm64")
    assert choice.uses_mlx(source, EngineSettings(speculative_algorithm="off"))
    for flags in {"speculative_algorithm": "ngram"}, {"speculative_draft_model_path": "small"}:
        assert not choice.uses_mlx(source, EngineSettings(**flags))


def test_without_the_extra_auto_means_the_cpu_and_mlx_names_the_cure(source, monkeypatch):
    pretend(monkeypatch, "Darwin", "arm64")
    monkeypatch.setattr(choice, "find_spec", lambda name: None)
    assert not choice.uses_mlx(source, EngineSettings())
    with pytest.raises(ConfigError, match=r"\./run setup mlx"):
        choice.uses_mlx(source, EngineSettings(device="mlx"))


@pytest.mark.parametrize(
    ("model", "flags", "cause"),
    [
        ({"family": "gemma3_text"}, {}, "not gemma3_text"),
        ({"gguf": object()}, {}, "GGUF"),
        ({"quantization": QuantizationConfig("awq", {}, ())}, {}, "not awq"),
        ({}, {"quantization": "q4_0"}, "--quantization"),
        ({}, {"tp_size": 2}, "--tp-size"),
        ({}, {"pp_size": 2}, "--pp-size"),
        ({}, {"enable_hisparse": True}, "--enable-hisparse"),
        ({}, {"kv_cache_dtype": "int8"}, "--kv-cache-dtype int8"),
        ({}, {"cpu_kernels": "torch"}, "--cpu-kernels"),
    ],
)
def test_what_mlx_lacks_is_refused_by_name_and_left_to_the_cpu_by_auto(
    source, monkeypatch, model, flags, cause
):
    pretend(monkeypatch, "Darwin", "arm64")
    changes = {key: value for key, value in model.items() if key != "gguf"}
    source = SimpleNamespace(config=replace(source.config, **changes), gguf=model.get("gguf"))
    assert not choice.uses_mlx(source, EngineSettings(**flags))
    with pytest.raises(ConfigError, match=cause):
        choice.uses_mlx(source, EngineSettings(device="mlx", **flags))
