"""`Checkpoint`, the contract between `WeightLoader` and a file format.

A *revision* here is a hash of the weights. It is unrelated to a Hugging Face revision.
"""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from kvrelay.engine.quantization.matrix import Matrix, QuantizedMatrix


class Checkpoint(Protocol):
    """A model's weight files, opened and hashed once. Call `close` after the last read.

    Tensors have the names and the layout that transformers gives them, whatever the files use. A
    tensor must still have the hash that it had when the files were opened, so the revisions
    describe exactly the weights that were loaded.
    """

    @property
    def revision(self) -> str:
        """A hash of the tensors, however they are split into files. Workers compare it to pair."""

    @property
    def files_revision(self) -> str:
        """A hash of the files, for the keys of pages in the storage tier."""

    @property
    def quantization(self) -> str | None:
        """The name that users know the quantization by, such as "Q4_K_M" or "awq", or None."""

    def __contains__(self, name: str) -> bool: ...

    def read(
        self, name: str, *shape: int, part: tuple[slice, ...] = (), as_float32: bool = False
    ) -> Tensor:
        """Read the tensor `name`, which must have this `shape`, and return only its `part`.

        The result is on the model's device, and has the model's dtype unless `as_float32` is set.
        A quantized tensor is dequantized.
        """

    def read_quantized(self, name: str, outputs: int, inputs: int) -> QuantizedMatrix | None:
        """Read the matrix `name` as it is stored. Return None if the matrix is not quantized."""

    def read_stack(
        self, name: str, count: int, outputs: int, inputs: int, *, transposed: bool = False
    ) -> Sequence[Matrix]:
        """Read a *stack*, one tensor with a matrix for each of `count` experts, as it is stored.

        The matrices are [outputs][inputs], in host memory. They may be views of one tensor, or be
        read only when indexed. With `transposed`, an unquantized stack in safetensors is stored as
        [count][inputs][outputs].
        """

    def close(self) -> None:
        """Close the files. Raise if the loaded tensors may come from two checkpoints."""
