"""GGUF models named as `REPOSITORY:TAG`, against the real client and a small hub."""

import shutil

import huggingface_hub
import pytest

from kvrelay.common.config.settings import ModelSettings
from kvrelay.common.errors import ConfigError
from kvrelay.common.model.source import open_model
from tests.support.gguf_files import write_gguf
from tests.support.hub import COMMIT, NAME

SINGLE_FILES = [
    *("Tiny-Q4_K.gguf", "Tiny-Q4_K_M.gguf", "Tiny-UD-Q4_K_M.gguf", "Tiny-IQ4_XS.gguf"),
    *("tiny.f16.gguf", "Tiny-BF16.gguf", "Tiny-Q5_0-imat.gguf", "Tiny_q6_k.gguf"),
    *("Small-Q2_K.gguf", "Large-Q2_K.gguf", "mmproj-Tiny-F32.gguf", "mmproj-F16.gguf"),
    "imatrix.gguf",
]
TAGS = "BF16, IQ4_XS, Large-Q2_K, Q4_K, Q4_K_M, Q5_0, Q8_0, Small-Q2_K, UD-Q4_K_M, f16, q6_k"


@pytest.fixture
def repository(hub, tiny, tmp_path):
    hub.folder = folder = tmp_path / "repository"
    (folder / "Q8_0").mkdir(parents=True)
    write_gguf(tiny(), folder / "Q8_0" / "Tiny-Q8_0.gguf", "F16", max_tensors=12)
    single = write_gguf(tiny(), tmp_path / "single.gguf", "F16").folder
    for name in SINGLE_FILES:
        shutil.copy(single, folder / name)
    return hub


def opened(tag, **settings):
    source = open_model(ModelSettings(f"{NAME}:{tag}", **settings))
    assert source.commit == COMMIT
    return [file.path.name for file in source.gguf.files]


def test_a_tag_downloads_its_own_file_and_no_other(repository):
    for tag, name in {
        "Q4_K_M": "Tiny-Q4_K_M.gguf",
        "q4_k": "Tiny-Q4_K.gguf",
        "UD-Q4_K_M": "Tiny-UD-Q4_K_M.gguf",
        "F16": "tiny.f16.gguf",
        "Q5_0": "Tiny-Q5_0-imat.gguf",
        "Q6_K": "Tiny_q6_k.gguf",
        "Large-Q2_K": "Large-Q2_K.gguf",
        "Small-Q2_K.gguf": "Small-Q2_K.gguf",
    }.items():
        repository.paths.clear()
        assert opened(tag) == [name]
        assert {p.rpartition("/")[2] for p in repository.paths if "/resolve/" in p} == {name}


@pytest.mark.parametrize("revision", [None, COMMIT])
def test_a_cached_split_model_opens_without_the_hub(repository, revision):
    parts = [f"Tiny-Q8_0-0000{number}-of-00003.gguf" for number in (1, 2, 3)]
    assert opened("Q8_0", revision=revision) == parts
    # The client now knows of files that are not cached.
    huggingface_hub.snapshot_download(NAME, allow_patterns="imatrix.gguf")
    repository.shutdown()
    repository.server_close()
    assert opened("Q8_0", revision=revision) == parts
    with pytest.raises(ConfigError, match="Hugging Face did not provide it"):
        opened("BF16", revision=revision)


def test_an_interrupted_download_of_a_split_model_is_completed(repository):
    huggingface_hub.hf_hub_download(NAME, "Q8_0/Tiny-Q8_0-00001-of-00003.gguf")
    assert len(opened("Q8_0")) == 3


@pytest.mark.parametrize(
    ("suffix", "cause"),
    [
        (":Q3_K_S", "has no file for the tag 'Q3_K_S'"),
        (":F32", "has no file for the tag 'F32'"),  # Only the image encoder has that one.
        (":K_M", "has no file for the tag 'K_M'"),
        (":", "has no file for the tag ''"),
        (":Q2_K", "has several files for the tag 'Q2_K'"),
        ("", f"Name one by its tag, as in {NAME}:BF16"),
    ],
)
def test_a_wrong_tag_is_answered_with_the_tags_that_exist(repository, suffix, cause):
    with pytest.raises(ConfigError) as raised:
        open_model(ModelSettings(NAME + suffix))
    assert cause in str(raised.value)
    assert str(raised.value).endswith(f"Its tags: {TAGS}.")
    assert not [path for path in repository.paths if path.endswith(".gguf")]


def test_a_part_that_the_hub_lacks_is_named_before_any_download(repository):
    (repository.folder / "Q8_0" / "Tiny-Q8_0-00003-of-00003.gguf").unlink()
    with pytest.raises(ConfigError, match=r"lacks Q8_0/Tiny-Q8_0-00003-of-00003\.gguf"):
        opened("Q8_0")
    assert not [path for path in repository.paths if "/resolve/" in path]


def test_a_tag_on_a_safetensors_repository_is_refused(hub, tiny):
    hub.folder = tiny().folder
    with pytest.raises(ConfigError, match="has no GGUF model"):
        opened("Q8_0")
