"""`ArchitectureKeys`, through which a file's configuration is read.

A file is refused if it sets a key of its architecture ("llama.*") that nothing reads, because the
key may change what the model computes.
"""

from collections.abc import Collection
from typing import Any

from kvrelay.common.model.config_values import read_count, read_positive
from kvrelay.common.model.gguf.header import Metadata

# Keys that may go unread. They repeat what the tensors' shapes say, or describe experts or Mamba-2
# layers, and llama.cpp's converter writes them even for a model that has no such tensors.
_HARMLESS_KEYS = (
    *("vocab_size", "tensor_data_layout", "rope.scaling.finetuned", "expert_used_count"),
    *("ssm.conv_kernel", "ssm.state_size", "ssm.group_count", "ssm.inner_size"),
    "ssm.time_step_rank",
)


class ArchitectureKeys:
    """The metadata keys of one architecture, such as "llama.block_count", without the prefix.

    GGUF records a few settings only in its tensors, so those are here too.
    """

    def __init__(
        self,
        metadata: Metadata,
        architecture: str,
        tensor_names: Collection[str],
        rope_factors: list[float] | None,
    ) -> None:
        self.tensor_names = tensor_names
        self.rope_factors = rope_factors  # The tensor "rope_freqs", if the file has it.
        self._metadata, self._prefix = metadata, f"{architecture}."
        self._read = {self._prefix + key for key in _HARMLESS_KEYS}

    def get(self, key: str, default: Any = None) -> Any:
        return self._metadata.get(self._full_name(key), default)

    def count(self, key: str, default: int | None = None) -> int:
        return read_count(self._metadata, self._full_name(key), default)

    def positive(self, key: str, default: float | None = None) -> float:
        return read_positive(self._metadata, self._full_name(key), default)

    def per_layer(self, key: str, num_layers: int, default: Any = None) -> list[Any]:
        """Read a key that has either one value for all layers, or a list with one for each."""
        if (found := self.get(key, default)) is None:
            raise ValueError(f"{self._prefix}{key} is missing")
        if not isinstance(found, list):
            return [found] * num_layers
        if len(found) < num_layers:
            raise ValueError(f"{self._prefix}{key} lists {len(found)} layers, not {num_layers}")
        return found[:num_layers]  # Any others are for multi-token prediction.

    def require(self, key: str, value: object) -> None:
        """Refuse the file if it has `key` with another value."""
        if (found := self.get(key, value)) != value:
            raise ValueError(f"{self._prefix}{key} = {found!r:.80} is not supported, only {value}")

    def refuse_unread(self) -> None:
        for key, value in self._metadata.items():
            if key.startswith(self._prefix) and key not in self._read and value:
                raise ValueError(f"the setting {key:.80} = {value!r:.80} is not supported")

    def _full_name(self, key: str) -> str:
        self._read.add(name := self._prefix + key)
        return name
