"""Opening GGUF files: what is found, what is refused, and what is cached."""

import os
import random
import shutil
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import gguf
import pytest
import torch

from kvrelay.common.config.settings import ModelSettings
from kvrelay.common.errors import ConfigError
from kvrelay.common.model.gguf import tokenizer_folder
from kvrelay.common.model.gguf.header import read_header
from kvrelay.common.model.source import open_model
from tests.support.gguf_files import tiny_gguf, write_gguf
from tests.support.models import byte_tokenizer


def opened(path):
    return open_model(ModelSettings(str(path)))


@pytest.fixture
def path(tiny, tmp_path):
    return write_gguf(tiny(), tmp_path / "model.gguf", "F16").folder


@pytest.fixture
def parts(tiny, tmp_path):
    write_gguf(tiny(), tmp_path / "split.gguf", max_tensors=12)
    return sorted(tmp_path.glob("split-*.gguf"))


def test_the_header_is_read_as_the_gguf_package_reads_it(tiny, tmp_path):
    path = tiny_gguf(tiny, tmp_path / "model.gguf", ["Q4_K", "Q8_0", "BF16"]).folder
    (file, metadata), reader = read_header(path), gguf.GGUFReader(path)
    fields = {key: f.contents() for key, f in reader.fields.items() if not key.startswith("GGUF.")}
    assert metadata == {k: pytest.approx(v) if type(v) is float else v for k, v in fields.items()}
    assert [
        (name, info.type_name, info.shape[::-1], info.start, info.num_bytes)
        for name, info in file.tensors.items()
    ] == [
        (t.name, t.tensor_type.name, tuple(t.shape), t.data_offset, t.n_bytes)
        for t in reader.tensors
    ]


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3"])
def test_the_configuration_is_that_of_the_original_folder(tiny, tmp_path, family):
    converted = write_gguf(tiny(family), tmp_path / "model.gguf")
    assert opened(converted.folder).config == opened(tiny(family).folder).config


@pytest.mark.parametrize(
    ("types", "family", "file_type", "dtype", "quantization"),
    [
        ("F32", "llama", None, "float32", None),
        ("F16", "llama", 1, "float16", None),
        ("F16", "gemma3_text", 1, "bfloat16", None),
        ("Q8_0", "llama", None, "bfloat16", "Q8_0"),
        (["Q4_K", "Q6_K"], "llama", 15, "bfloat16", "Q4_K_M"),
    ],
)
def test_the_block_types_give_the_default_dtype_and_the_quantizations_name(
    tiny, tmp_path, types, family, file_type, dtype, quantization
):
    model = tiny(family, hidden_size=256, intermediate_size=256, num_attention_heads=16)
    write_gguf(model, path := tmp_path / "m.gguf", types, metadata={"general.file_type": file_type})
    source = opened(path)
    assert (source.config.dtype, source.gguf.quantization) == (dtype, quantization)


def test_a_gguf_file_opens_under_any_name(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("sha256-0a1b", "MODEL.GGUF", "a model:Q4 [é].gguf", "m-00001-of-00002.gguf"):
        shutil.copy(path, name)
        assert opened(name).path == tmp_path / name


def test_any_part_names_a_split_model(parts):
    assert len(parts) == 3
    for part in parts:
        assert [file.path for file in opened(part).gguf.files] == parts


def test_parts_that_do_not_make_a_model_are_named(parts, tiny, tmp_path):
    with pytest.raises(ConfigError, match="is one of 3 parts, but its name does not say so"):
        opened(shutil.copy(parts[0], tmp_path / "renamed.gguf"))
    write_gguf(tiny(), tmp_path / "other.gguf", max_tensors=11)
    shutil.copy(tmp_path / "other-00003-of-00003.gguf", parts[2])
    with pytest.raises(ConfigError, match="do not come from one split of one model"):
        opened(parts[0])
    shutil.copy(parts[1], parts[2])
    with pytest.raises(ConfigError, match=r"00003-of-00003\.gguf does not hold part 3 of 3"):
        opened(parts[0])
    parts[1].unlink()
    with pytest.raises(ConfigError, match=r"split-00002-of-00003\.gguf is missing"):
        opened(parts[2])


def test_a_name_that_is_no_gguf_file_says_what_to_name(path, tmp_path):
    with pytest.raises(ConfigError, match=r"holds GGUF files\. Name one .*/model\.gguf"):
        opened(tmp_path)
    for name in (tmp_path / "absent.gguf", "absent.gguf", "maker/model/absent.gguf"):
        with pytest.raises(ConfigError, match=r"absent\.gguf does not exist"):
            opened(name)


def test_a_file_that_is_cut_anywhere_is_called_truncated(path):
    header_bytes, size = read_header(path)[0].header_bytes, path.stat().st_size
    for length in [size - 64, size // 2, *range(header_bytes + 1, 0, -97), 0]:
        os.truncate(path, length)
        with pytest.raises(ConfigError, match=r"model\.gguf is truncated"):
            opened(path)


def after(data, text, skipped, new):
    start = data.index(text) + len(text) + skipped
    return data[:start] + new + data[start + len(new) :]


DAMAGE = {
    "is not a GGUF file": lambda data: b"<!DOCTYPE html>" + data,
    "is a Git LFS pointer": lambda data: b"version https://git-lfs.github.com/spec/v1\n",
    "has GGUF version 1": lambda data: after(data, b"GGUF", 0, struct.pack("<I", 1)),
    "big-endian": lambda data: after(data, b"GGUF", 0, struct.pack(">I", 3)),
    "claims more than 128 MiB": lambda data: after(data, b"ggml.token_type", 8, b"\xff" * 8),
    "unknown type 77": lambda data: after(data, b"llama.block_count", 0, b"\x4d"),
    "unknown block type 222": lambda data: after(data, b"token_embd.weight", 20, b"\xde"),
    "is out of place": lambda data: after(data, b"token_embd.weight", 24, b"\x01"),
    "block type I16 .* not supported": lambda data: after(data, b"token_embd.weight", 20, b"\x19"),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_a_damaged_header_is_refused_with_its_cause(path, cause):
    path.write_bytes(DAMAGE[cause](path.read_bytes()))
    with pytest.raises(ConfigError, match=cause):
        opened(path)


def test_random_damage_to_a_header_never_gives_a_traceback(path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    header = path.read_bytes()[: read_header(path)[0].header_bytes]
    dice, refusals = random.Random(0), 0
    for _ in range(400):
        damaged = bytearray(header)
        # Half of the changes go to the start, which has the model's settings.
        damaged[dice.randrange(dice.choice([700, len(header)]))] = dice.randrange(256)
        with path.open("r+b") as file:
            file.write(damaged)
        try:
            opened(path)
        except ConfigError:
            refusals += 1
    assert refusals > 200


@pytest.mark.parametrize(
    ("metadata", "tensors", "cause"),
    [
        ({"general.architecture": "rwkv7"}, {}, "architecture 'rwkv7' is not supported.*llama"),
        ({"general.architecture": "clip"}, {}, "mmproj"),
        ({"general.type": "adapter"}, {}, "LoRA adapter.*llama-export-lora"),
        ({"llama.expert_count": 8}, {}, r"llama\.expert_used_count is missing"),
        ({"llama.pooling_type": 3}, {}, r"llama\.pooling_type = 3 is not supported"),
        ({"llama.attention.causal": False}, {}, "causal = False is not supported"),
        ({"llama.final_logit_softcapping": 30.0}, {}, "softcapping = 30.0 is not supported"),
        ({"llama.rope.dimension_count": 8}, {}, "dimension_count = 8 is not supported"),
        ({"llama.rope.scaling.type": "longrope"}, {}, "scaling 'longrope' is not supported"),
        ({"llama.embedding_length": None}, {}, r"llama\.embedding_length is missing"),
        ({"llama.block_count": 2}, {}, r"'blk\.2\..* not supported in a llama model of 2 layers"),
        ({"llama.block_count": 2**31}, {}, "cannot make 2147483648 layers"),
        ({"tokenizer.ggml.pre": "falcon"}, {}, "pre-tokenizer 'falcon' is not supported"),
        ({"tokenizer.ggml.pre": None}, {}, "does not say how its tokenizer splits text"),
        ({"tokenizer.ggml.model": "bert"}, {}, "tokenizer 'bert' is not supported"),
        ({"tokenizer.ggml.merges": ["a b"]}, {}, "merge 'a b' does not fit"),
        ({"tokenizer.ggml.token_type": [1, 1]}, {}, "259 tokens but 2 token types"),
        ({}, {"blk.0.attn_q_norm.weight": torch.ones(16)}, r"'blk\.0\.attn_q_norm\.weight' is not"),
        ({}, {"token_embd.weight": None}, "the file has no weights"),
        ({}, {"rope_freqs.weight": torch.zeros(8)}, "rope_freqs.weight is corrupt"),
    ],
)
def test_what_cannot_be_mapped_exactly_is_refused(tiny, tmp_path, metadata, tensors, cause):
    write_gguf(tiny(), path := tmp_path / "model.gguf", metadata=metadata, tensors=tensors)
    with pytest.raises(ConfigError, match=rf"model\.gguf: .*{cause}"):
        opened(path)


def test_the_tokenizer_is_rebuilt_only_when_the_header_or_the_cache_changes(path, tiny):
    def files():
        return {file: file.stat().st_ino for file in opened(path).folder.iterdir()}

    assert files() == (first := files())
    (opened(path).folder / "generation_config.json").unlink()
    assert files().keys() == first.keys()
    write_gguf(tiny(), path, "F16", metadata={"tokenizer.chat_template": "new"})
    assert '"new"' in (opened(path).folder / "tokenizer_config.json").read_text()


def test_programs_that_start_together_all_read_a_whole_tokenizer(path, cache):
    with ThreadPoolExecutor(8) as pool:
        [digest] = set(pool.map(lambda _: opened(path).vocabulary_digest, range(16)))
    assert digest
    assert len(list((cache / "kvrelay" / "gguf").iterdir())) == 1


def test_a_cache_that_cannot_be_written_is_no_error(path, monkeypatch):
    monkeypatch.setattr(tokenizer_folder, "cache_folder", lambda: path / "under-a-file")
    assert len(opened(path).tokenizer) > len(byte_tokenizer().get_vocab())


def test_only_a_gguf_model_imports_gguf_and_neither_imports_transformers(path, tiny, tmp_path):
    program = (
        "import sys\n"
        "from kvrelay.common.config.settings import ModelSettings\n"
        "from kvrelay.common.model.source import open_model\n"
        "open_model(ModelSettings(sys.argv[1]))\n"
        "print(sorted({'gguf', 'torch', 'transformers'} & sys.modules.keys()))\n"
        "open_model(ModelSettings(sys.argv[2]))\n"
        "print(sorted({'gguf', 'torch', 'transformers'} & sys.modules.keys()))\n"
    )
    command = [sys.executable, "-P", "-c", program, tiny().folder, path]
    printed = subprocess.check_output(command, env=os.environ | {"XDG_CACHE_HOME": str(tmp_path)})
    assert printed.split() == [b"[]", b"['gguf']"]
