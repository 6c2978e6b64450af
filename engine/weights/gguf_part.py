"""`OpenPart`: reads the bytes of one GGUF file's tensors, and checks that they have not changed."""

import os

import torch
import xxhash
from torch import Tensor

from kvrelay.common.model.gguf.header import GgufFile, TensorInfo
from kvrelay.engine.weights.watched_file import WatchedFile
from kvrelay.storage.weights_revision import file_hash

_READ_BYTES = 1 << 18  # The size of one read, which stays in the CPU's cache for both hashes.


class OpenPart(WatchedFile):
    """One open GGUF file (a model that is not split has one part), and its tensors' hashes."""

    def __init__(self, file: GgufFile) -> None:
        super().__init__(file.path)
        self.tensors = file.tensors
        self._digests: dict[str, list[str]] = {}  # Of each tensor's `_spans`. Filled by `scan`.
        self._header = file

    def scan(self) -> str:
        """Hash each tensor in one pass over the file. Return the digest of the whole file."""
        file_digest, block = file_hash(), memoryview(bytearray(_READ_BYTES))

        def hash_span(start: int, end: int) -> str:
            digest = xxhash.xxh3_128()
            for at in range(start, end, _READ_BYTES):
                self._read_into(data := block[: end - at], at)
                file_digest.update(data)
                digest.update(data)
            return digest.hexdigest()

        # The configuration, the tokenizer and the tensor table came from this header.
        if hash_span(0, end := self._header.header_bytes) != self._header.header_digest:
            raise self.changed_error()
        for name, info in self.tensors.items():
            hash_span(end, info.start)  # The padding before the tensor.
            self._digests[name] = [hash_span(*span) for span in _spans(info)]
            end = info.start + info.num_bytes
        return file_digest.hexdigest()

    def digest(self, name: str) -> str:
        """A hash of a tensor's bytes."""
        return "".join(self._digests[name])

    def read(self, name: str, index: int = 0) -> Tensor:
        """Read a tensor's bytes, or in a stack only those of the matrix `index`.

        Raise `ConfigError` unless the bytes are still those that `scan` hashed.
        """
        start, end = _spans(self.tensors[name])[index]
        data = torch.empty(end - start, dtype=torch.uint8)
        self._read_into(buffer := data.numpy().data, start)
        if xxhash.xxh3_128_hexdigest(buffer) != self._digests[name][index]:
            raise self.changed_error()
        return data

    def _read_into(self, buffer: memoryview, position: int) -> None:
        while buffer:  # macOS refuses a call that asks for 2 GiB or more.
            try:
                count = os.preadv(self.file.fileno(), [buffer[: 1 << 30]], position)
            except OSError as error:
                raise self.read_error(error) from error
            if not count:
                raise self.changed_error()
            buffer, position = buffer[count:], position + count


def _spans(info: TensorInfo) -> list[tuple[int, int]]:
    """The start and the end of each span that is hashed: a whole tensor, or a stack's matrix."""
    size = info.num_bytes // (info.shape[0] if len(info.shape) == 3 else 1)
    return [(at, at + size) for at in range(info.start, info.start + info.num_bytes, size)]
