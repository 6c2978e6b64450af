"""Models by hub name, against the real client and a small hub of the test's own."""

import huggingface_hub
import pytest

from kvrelay.common.model.files import fetch_weights, find_model, weight_files
from tests.support.hub import NAME


@pytest.mark.parametrize("shard", ["1GB", "200KB"])
def test_files_that_another_program_left_uncached_are_fetched_once(hub, tiny, shard, capsys):
    hub.folder = tiny(shard=shard).folder
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json"):
        huggingface_hub.hf_hub_download(NAME, name)
    fetch_weights(NAME, folder := find_model(NAME, None))
    assert {path.name for path in folder.iterdir()} == {path.name for path in hub.folder.iterdir()}
    assert (len(weight_files(folder)) > 1) == (shard == "200KB")

    hub.paths.clear()
    capsys.readouterr()
    fetch_weights(NAME, find_model(NAME, None))
    assert (hub.paths, capsys.readouterr().err) == ([], "")
