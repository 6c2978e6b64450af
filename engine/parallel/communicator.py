"""Tensors between the ranks of one worker: gloo on CPUs, NCCL on CUDA."""

import contextlib
import os
from collections import deque
from collections.abc import Iterator
from datetime import timedelta
from functools import reduce
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from kvrelay.common.config.settings import EngineSettings
from kvrelay.common.errors import ConfigError, RankLostError
from kvrelay.common.net.addresses import is_loopback

# The router gives up on a stuck worker within seconds. This only ends one that never recovers.
RANK_TIMEOUT_S = 600


class RendezvousStore(Protocol):
    """Where ranks that are starting leave notes for each other."""

    def post(self, key: str, value: bytes) -> None: ...

    def read(self, key: str) -> bytes:
        """Waits for it."""

    def has(self, key: str) -> bool: ...


class Communicator:
    """A worker of one rank."""

    rank = 0

    def least(self, name: str, number: int) -> int:
        """Of all ranks'. Each name is for one use."""
        return number

    def check_same(self, name: str, value: str) -> None:
        """Raises on every rank unless all give the same value. Each name is for one use."""

    def sum(self, x: Tensor) -> Tensor:
        """Over the ranks of this stage."""
        return x

    def send(self, x: Tensor) -> None:
        """To the next stage, without waiting for it."""
        raise RuntimeError("there is no next stage")

    def receive(self, into: Tensor) -> Tensor:
        raise RuntimeError("there is no earlier stage")


class DistributedCommunicator(Communicator):
    def __init__(
        self,
        rank: int,
        settings: EngineSettings,
        board: RendezvousStore,
        host: str,
        device: torch.device,
    ) -> None:
        self.rank = rank
        self._settings = settings
        self._board = board
        self._store = _TorchStore(board)
        self._host = host
        self._on_cpu = device.type == "cpu"
        self._sends: deque[tuple[Any, Tensor]] = deque()
        (stage, tp_rank), size = divmod(rank, settings.tp_size), settings.tp_size
        with _as_lost_rank():
            self._peers = self._join(f"stage {stage}", tp_rank, size) if size > 1 else None
            if stage > 0:
                self._earlier = self._join(f"into {rank}", 1, 2)
            if stage < settings.pp_size - 1:
                self._later = self._join(f"into {rank + size}", 0, 2)

    def least(self, name: str, number: int) -> int:
        self._board.post(f"{name} {self.rank}", b"%d" % number)
        return min(int(self._board.read(f"{name} {r}")) for r in range(self._settings.num_ranks))

    def check_same(self, name: str, value: str) -> None:
        self._board.post(f"{name} {self.rank}", value.encode())
        values = [self._board.read(f"{name} {r}").decode() for r in range(self._settings.num_ranks)]
        for rank, other in enumerate(values):
            if other != values[0]:
                raise ConfigError(
                    f"rank 0 loaded the {name} {values[0]}, but rank {rank} loaded {other}. "
                    "Give every rank the same files."
                )

    def sum(self, x: Tensor) -> Tensor:
        if self._peers is None:
            return x
        with _as_lost_rank():
            if not self._on_cpu:
                self._peers.allreduce([x]).wait()
                return x
            # gloo's all-reduce would add in an order that depends on a row's place in the batch.
            parts = [torch.empty_like(x) for _ in range(self._settings.tp_size)]
            self._peers.allgather([parts], [x]).wait()
        return reduce(Tensor.add_, parts)

    def send(self, x: Tensor) -> None:
        with _as_lost_rank():
            self._sends.append((self._later.send([x], 1, 0), x))
            if len(self._sends) > self._settings.pp_size:  # No more are ever on their way.
                self._sends.popleft()[0].wait()

    def receive(self, into: Tensor) -> Tensor:
        with _as_lost_rank():
            self._earlier.recv([into], 0, 0).wait()
        return into

    def _join(self, name: str, rank: int, size: int) -> Any:
        library: Any = dist
        store = library.PrefixStore(name, self._store)
        if self._on_cpu:
            options = library.ProcessGroupGloo._Options()
            options._devices = [library.ProcessGroupGloo.create_device(hostname=self._host)]
            options._timeout = timedelta(seconds=RANK_TIMEOUT_S)
            return library.ProcessGroupGloo(store, rank, size, options)
        if is_loopback(self._host):
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        # Or a thread of torch's would take the GIL every second to poll the store, even at exit.
        os.environ.setdefault("TORCH_NCCL_DUMP_ON_TIMEOUT", "0")
        options = library.ProcessGroupNCCL.Options()
        options._timeout = timedelta(seconds=RANK_TIMEOUT_S)
        return library.ProcessGroupNCCL(store, rank, size, options)


class _TorchStore(dist.Store):  # type: ignore[name-defined,misc]
    """torch's own TCPStore listens on every interface, and looks its clients up in DNS."""

    def __init__(self, board: RendezvousStore) -> None:
        super().__init__()
        self._board = board

    def set(self, key: str, value: Any) -> None:
        self._board.post(key, value.encode() if isinstance(value, str) else bytes(value))

    def get(self, key: str) -> bytes:
        return self._board.read(key)

    def check(self, keys: list[str]) -> bool:
        return all(map(self._board.has, keys))

    def clone(self) -> "_TorchStore":
        return self  # Any thread may use the board.

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        for key in keys:
            self._board.read(key)


@contextlib.contextmanager
def _as_lost_rank() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise RankLostError(f"another rank is out of reach: {error}") from error
