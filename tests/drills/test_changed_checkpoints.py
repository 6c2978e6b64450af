"""The checkpoints that the rollout drills make from any model."""

import gguf
import numpy as np
import pytest
from safetensors.torch import load_file

from kvrelay.common.config.settings import ModelSettings
from kvrelay.common.model.source import open_model
from kvrelay.drills.faults.rollout.checkpoints import changed_copy
from tests.support.gguf_files import write_gguf


def tensors_of(path):
    if path.is_file():
        return {each.name: np.array(each.data) for each in gguf.GGUFReader(path).tensors}
    files = map(load_file, path.glob("*.safetensors"))
    return {name: tensor.numpy() for file in files for name, tensor in file.items()}


@pytest.mark.parametrize("kind", ["shards", "gguf"])
def test_only_the_copys_norms_change(tiny, tmp_path, kind):
    path = tiny(shard="300KB").folder
    if kind == "gguf":
        write_gguf(tiny(), path := tmp_path / "model.gguf")
    source, before = open_model(ModelSettings(str(path))), tensors_of(path)
    retrained, nan = (
        tensors_of(changed_copy(source, change, tmp_path / change))
        for change in ("retrained", "nan")
    )
    changed = [name for name in before if (before[name] != retrained[name]).any()]
    assert changed == [name for name in before if np.isnan(nan[name]).all()] != []
    assert all(
        "norm" in name and (abs(before[name]) == abs(retrained[name])).all() for name in changed
    )
    assert all((before[name] == tensor).all() for name, tensor in tensors_of(path).items())
