"""Moves tensors between the ranks of one worker: over gloo on CPUs, and over NCCL on CUDA."""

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

# How long a rank waits for another. The router gives up on a stuck worker within seconds, so this
# timeout only has to end a worker that never recovers.
RANK_TIMEOUT_S = 600


class RendezvousStore(Protocol):
    """A key-value store through which a worker's ranks find each other at start-up."""

    def post(self, key: str, value: bytes) -> None: ...

    def read(self, key: str) -> bytes:
        """Return the value of `key`, waiting until some rank has posted it."""

    def has(self, key: str) -> bool: ...


class Communicator:
    """The collective operations of a worker's ranks. This base class serves a single rank."""

    rank = 0

    def minimum(self, name: str, number: int) -> int:
        """Return the smallest `number` that any rank gives. Use each `name` only once."""
        return number

    def check_same(self, name: str, value: str) -> None:
        """Raise on every rank unless all ranks give the same value. Use each `name` only once."""

    def all_reduce(self, x: Tensor) -> Tensor:
        """Sum `x` over the tensor-parallel ranks of this stage. `x` may be overwritten."""
        return x

    def send(self, x: Tensor) -> None:
        """Send `x` to the next pipeline stage, without waiting for that stage."""
        raise RuntimeError("there is no next stage")

    def receive(self, into: Tensor) -> Tensor:
        """Fill `into` with the tensor that the previous pipeline stage sent, and return it."""
        raise RuntimeError("there is no earlier stage")


class DistributedCommunicator(Communicator):
    """The `Communicator` of a worker with several ranks. A failed peer raises `RankLostError`."""

    def __init__(
        self,
        rank: int,
        settings: EngineSettings,
        rendezvous: RendezvousStore,
        host: str,
        device: torch.device,
    ) -> None:
        self.rank = rank
        self._settings = settings
        self._rendezvous = rendezvous
        self._store = _TorchStore(rendezvous)
        self._host = host
        self._on_cpu = device.type == "cpu"
        self._pending_sends: deque[tuple[Any, Tensor]] = deque()
        (stage, tp_rank), size = divmod(rank, settings.tp_size), settings.tp_size
        with _reraise_as_rank_lost():
            self._tp_group = self._join(f"stage {stage}", tp_rank, size) if size > 1 else None
            if stage > 0:
                self._previous_stage = self._join(f"into {rank}", 1, 2)
            if stage < settings.pp_size - 1:
                self._next_stage = self._join(f"into {rank + size}", 0, 2)

    def minimum(self, name: str, number: int) -> int:
        self._rendezvous.post(f"{name} {self.rank}", b"%d" % number)
        return min(
            int(self._rendezvous.read(f"{name} {r}")) for r in range(self._settings.num_ranks)
        )

    def check_same(self, name: str, value: str) -> None:
        self._rendezvous.post(f"{name} {self.rank}", value.encode())
        values = [
            self._rendezvous.read(f"{name} {r}").decode() for r in range(self._settings.num_ranks)
        ]
        for rank, other in enumerate(values):
            if other != values[0]:
                raise ConfigError(
                    f"rank 0 loaded the {name} {values[0]}, but rank {rank} loaded {other}. "
                    "Give every rank the same files."
                )

    def all_reduce(self, x: Tensor) -> Tensor:
        if self._tp_group is None:
            return x
        with _reraise_as_rank_lost():
            if not self._on_cpu:
                self._tp_group.allreduce([x]).wait()
                return x
            # gloo's all-reduce would add in an order that depends on a token's place in the batch,
            # and so change the bits of the logits. Gathering lets every sum run in rank order.
            parts = [torch.empty_like(x) for _ in range(self._settings.tp_size)]
            self._tp_group.allgather([parts], [x]).wait()
        return reduce(Tensor.add_, parts)

    def send(self, x: Tensor) -> None:
        with _reraise_as_rank_lost():
            self._pending_sends.append((self._next_stage.send([x], 1, 0), x))
            if len(self._pending_sends) > self._settings.pp_size:
                # A pipeline has at most `pp_size` steps in flight, so the oldest send is done.
                self._pending_sends.popleft()[0].wait()

    def receive(self, into: Tensor) -> Tensor:
        with _reraise_as_rank_lost():
            self._previous_stage.recv([into], 0, 0).wait()
        return into

    def _join(self, name: str, rank: int, size: int) -> Any:
        """Join the process group `name` of `size` members, as its member number `rank`."""
        library: Any = dist
        store = library.PrefixStore(name, self._store)
        if self._on_cpu:
            options = library.ProcessGroupGloo._Options()
            options._devices = [library.ProcessGroupGloo.create_device(hostname=self._host)]
            options._timeout = timedelta(seconds=RANK_TIMEOUT_S)
            return library.ProcessGroupGloo(store, rank, size, options)
        if is_loopback(self._host):
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        # Otherwise a torch thread takes the GIL every second to poll the store, even at exit.
        os.environ.setdefault("TORCH_NCCL_DUMP_ON_TIMEOUT", "0")
        options = library.ProcessGroupNCCL.Options()
        options._timeout = timedelta(seconds=RANK_TIMEOUT_S)
        return library.ProcessGroupNCCL(store, rank, size, options)


class _TorchStore(dist.Store):  # type: ignore[name-defined,misc]
    """Presents a `RendezvousStore` as a torch store.

    torch's own TCPStore would listen on every interface, and look its clients up in DNS.
    """

    def __init__(self, rendezvous: RendezvousStore) -> None:
        super().__init__()
        self._rendezvous = rendezvous

    def set(self, key: str, value: Any) -> None:
        self._rendezvous.post(key, value.encode() if isinstance(value, str) else bytes(value))

    def get(self, key: str) -> bytes:
        return self._rendezvous.read(key)

    def check(self, keys: list[str]) -> bool:
        return all(map(self._rendezvous.has, keys))

    def clone(self) -> "_TorchStore":
        return self  # The rendezvous store is thread-safe.

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        for key in keys:
            self._rendezvous.read(key)


@contextlib.contextmanager
def _reraise_as_rank_lost() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise RankLostError(f"another rank is out of reach: {error}") from error
